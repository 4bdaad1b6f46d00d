"""Where a model's start token and markers go. Ids are joined, never strings, so a user's text stays text."""

from collections.abc import Iterable

import attrs

from configs.base import Markers
from configs.errors import InvalidValueError
from configs.request import Request
from llms.engine.planning import Prompt
from llms.text.tokenizer import Tokenizer


class Layout:
    """For a decoder. A family whose prompts look different subclasses it."""

    def __init__(self, tokenizer: Tokenizer, markers: Iterable[Markers], document_start: int) -> None:
        self.tokenizer = tokenizer
        self._document_start = document_start
        complete = (each for each in markers if all(tokenizer.added_id(one) is not None for one in each.spellings))
        self.markers = next(complete, None)

    @property
    def fills_in_the_middle(self) -> bool:
        return self.markers is not None

    def arrange(self, request: Request) -> Prompt:
        if request.suffix is not None and (request.options.echo or not isinstance(request.prompt, str)):
            other = "echo" if request.options.echo else "a prompt of token ids"
            raise InvalidValueError(f"suffix cannot be combined with {other}.", "suffix")
        prompt = self.arrange_prompt(request)
        if request.continuation is None:
            return prompt
        scored = self.tokenizer.encode(request.continuation, continues=len(prompt.ids) > prompt.lead)
        return attrs.evolve(prompt, ids=[*prompt.ids, *scored], scored=len(scored))

    def arrange_prompt(self, request: Request) -> Prompt:
        if not isinstance(request.prompt, str):
            return self._started([], request.prompt)
        if request.suffix is None:
            body = self.tokenizer.encode(request.prompt, markers=True)
        elif request.options.fill_in_the_middle:
            body = self.infill(request.prompt, request.suffix)
        else:
            body = self.tokenizer.encode(request.prompt)
        start = self.start_ids(request.options.add_bos_token)
        return self._started([] if body[: len(start)] == start else start, body)

    def start_ids(self, add_bos_token: bool | None) -> list[int]:
        if add_bos_token is None:
            return self.tokenizer.start_ids
        return self.tokenizer.start_ids or [self._document_start] if add_bos_token else []

    def infill(self, prefix: str, suffix: str) -> list[int]:
        before = self.tokenizer.encode(prefix)
        if not self.markers:
            return before
        opening, hole, middle = map(self.marker, self.markers.spellings)
        return [opening, *before, hole, *self.tokenizer.encode(suffix, continues=True), middle]

    def marker(self, spelling: str) -> int:
        if (token := self.tokenizer.added_id(spelling)) is None:
            raise InvalidValueError(f"This model's tokenizer has no {spelling}.", "suffix")
        return token

    def _started(self, start: list[int], body: Iterable[int]) -> Prompt:
        ids = [*start, *body]
        return Prompt(ids=ids, lead=len(start)) if ids else Prompt(ids=[self._document_start], lead=1)


class EncoderLayout(Layout):
    """The prompt goes to the encoder, and the decoder starts from one token."""

    def __init__(self, tokenizer: Tokenizer, decoder_start: int) -> None:
        super().__init__(tokenizer, (), decoder_start)

    def arrange_prompt(self, request: Request) -> Prompt:
        if request.options.echo:
            raise InvalidValueError("echo needs a model with no encoder; `LLM.score` works on this one.", "echo")
        ids = list(request.prompt) if not isinstance(request.prompt, str) else self.encoder_ids(request, request.prompt)
        return Prompt(ids=[self._document_start], encoder_ids=ids or [self._document_start], lead=1)

    def encoder_ids(self, request: Request, text: str) -> list[int]:
        body = self.tokenizer.encode(text, markers=request.suffix is None)
        return [*self.start_ids(request.options.add_bos_token), *body, *self.tokenizer.end_ids]
