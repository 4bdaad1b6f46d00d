"""From a request to its prompt, by way of the editor's steps where they apply."""

import functools

import attrs

from configs.errors import ContextLengthError, InvalidValueError
from configs.request import Editor, Request
from llms.editor import endings, fitting
from llms.prompts import healing, limits
from llms.prompts.layout import Layout
from llms.prompts.prompt import Prompt

_CHARACTERS_PER_TOKEN = 16


@attrs.frozen
class PromptBuilder:
    layout: Layout
    editor_context: int
    context_length: int

    def build(self, request: Request) -> Prompt:
        """A prompt that fits the context."""
        options = request.options
        if request.editor and not options.raw:
            prompt = self._for_editor(request, request.editor)
        else:
            prompt = self._healed(request, self._plain(request), by_default=False)
        if options.truncation_length and not prompt.is_fitted:
            prompt = limits.truncate(prompt, options, self.context_length, len(self.layout.tokenizer.start_ids))
        limits.require_fit(prompt, self.context_length)
        return prompt

    def _for_editor(self, request: Request, editor: Editor) -> Prompt:
        options = request.options
        # The share for the reply is fixed, so that a warm-up and the requests after it are trimmed alike.
        budget = min(self.editor_context, self.context_length * 3 // 4)
        if options.truncation_length:
            budget = min(budget, limits.prompt_room(options, self.context_length))
        fitted = fitting.Fitter(self.layout.tokenizer).fit(request, editor, budget, self.layout.shows_suffix(request))
        prefix = str(fitted.prompt)
        anchor = fitting.anchor(prefix) if options.anchor and fitted.suffix else None
        prompt = attrs.evolve(
            self.layout.arrange(attrs.evolve(fitted, anchor=anchor)),
            is_fitted=True,
            truncated=fitted.editor is not None and fitted.editor.truncated,
            endings=functools.partial(endings.editor_filters, editor, prefix, (request.suffix or "")[: 8 * budget]),
        )
        return self._healed(fitted, prompt, by_default=True)

    def _plain(self, request: Request) -> Prompt:
        prompt = self.layout.arrange(self._bounded(request))
        room = limits.prompt_room(request.options, self.context_length)
        if request.options.truncation_length and self.layout.shows_suffix(request) and len(prompt.ids) > room:
            # Keeping only the end would lose a marker.
            fitted = fitting.Fitter(self.layout.tokenizer).fit(request, Editor(), room, with_suffix=True)
            return attrs.evolve(self.layout.arrange(fitted), is_fitted=True, truncated=True)
        return prompt

    def _bounded(self, request: Request) -> Request:
        """Spares the tokenizer a huge prompt, if its start alone is too long or only its end will be kept."""
        size = _CHARACTERS_PER_TOKEN * self.context_length
        for text in (request.prompt, request.suffix if self.layout.shows_suffix(request) else None):
            if not isinstance(text, str) or len(text) <= size:
                continue
            keeps_end = request.options.truncation_length and request.suffix is None
            needed = len(self.layout.tokenizer.encode(text[-size:] if keeps_end else text[:size], markers=True))
            if needed > 2 * self.context_length and keeps_end:
                return attrs.evolve(request, prompt=text[-size:])
            if needed > 2 * self.context_length and not request.options.truncation_length:
                raise ContextLengthError(needed, self.context_length, or_more=True)
        return request

    def _healed(self, request: Request, prompt: Prompt, by_default: bool) -> Prompt:
        options = request.options
        if options.token_healing and prompt.encoder_ids is not None:
            raise InvalidValueError("token_healing needs a model with no encoder.", "token_healing")
        possible = prompt.encoder_ids is None and options.max_tokens and not (options.echo or options.searches)
        if not possible or not (by_default if options.token_healing is None else options.token_healing):
            return prompt
        tokenizer = self.layout.tokenizer
        text = request.prompt if isinstance(request.prompt, str) else tokenizer.decode(request.prompt[-32:])
        return healing.heal(prompt, text, tokenizer, self.layout.document_start)
