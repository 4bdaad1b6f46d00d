"""Turns a text, or a query and a document, into the tokens that the model was trained on."""

from collections.abc import Iterator, Sequence

import attrs

from configs.errors import InvalidValueError, ModelError
from configs.pooling import Pooling
from llms.prompts.token_rules import check_ids
from llms.text.tokenizer import Tokenizer

# Qwen3-Reranker was trained on exactly these words.
_BEFORE_QUESTION = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
_QUESTION = "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n<Query>:"
_BEFORE_DOCUMENT = "<Document>:"
_AFTER_QUESTION = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
# Few tokens are longer, so a text's start of this many characters for each token nearly always overflows too.
_CHARACTERS_PER_TOKEN = 16


@attrs.frozen
class Input:
    ids: Sequence[int]
    is_truncated: bool


class Inputs:
    """Builds one model's inputs. One that is too long loses its end if `truncate` is set, and is otherwise refused."""

    def __init__(self, tokenizer: Tokenizer, pooling: Pooling, limit: int) -> None:
        self._tokenizer, self._pooling, self._limit = tokenizer, pooling, limit
        self.answer_ids: tuple[int, ...] = ()
        """For a reranker that answers in words, the tokens of no and yes."""
        if pooling.asks_question:
            parts = (_BEFORE_QUESTION, _BEFORE_DOCUMENT, _AFTER_QUESTION)
            self._start, self._middle, self._end = (tokenizer.encode(each, markers=True) for each in parts)
            self._start += tokenizer.encode(_QUESTION)
        elif pooling.purpose == "rerank":
            self._start, self._middle, self._end = tokenizer.pair_wrapping
        else:
            self._start, self._middle, self._end = tokenizer.start_ids, [], tokenizer.end_ids
        if pooling.purpose == "rerank" and pooling.is_causal:
            self.answer_ids = (*tokenizer.encode("no"), *tokenizer.encode("yes"))
            if len(self.answer_ids) != 2:
                raise ModelError("This reranker's tokenizer does not have yes and no as tokens.")
        self._room = limit - len(self._start) - len(self._middle) - len(self._end)
        if self._room < 2:
            raise ModelError(f"A context of {limit} tokens leaves this model no room for a text.")

    def of_texts(self, texts: Sequence[str | Sequence[int]], truncate: bool) -> Iterator[Input]:
        for place, text in enumerate(texts):
            if isinstance(text, str):
                ids = self._encode(self._pooling.prefix + text, markers=True)
            else:
                check_ids(self._tokenizer, "input", text)
                ids = self._unwrapped(list(text))
            if len(ids) > self._room and not truncate:
                raise self._too_long("input", f"input[{place}] has more")
            if not (whole := [*self._start, *ids[: self._room], *self._end]):
                raise InvalidValueError(f"input[{place}] is empty, and this model needs a token.", "input")
            yield Input(whole, len(ids) > self._room)

    def of_pairs(self, query: str, documents: Sequence[str], truncate: bool) -> Iterator[Input]:
        """A marker's spelling stays text, so that no document can end its own part of the input."""
        # In the question, the space before each text and the line break after the query can be part of its tokens.
        space, line_break = (" ", "\n") if self._pooling.asks_question else ("", "")
        first = self._encode(space + self._pooling.prefix + query + line_break)
        for place, document in enumerate(documents):
            second = self._encode(space + document)
            is_long = len(first) + len(second) > self._room
            if is_long and not truncate:
                raise self._too_long("documents", f"the query and documents[{place}] have more")
            # The longer of the two is cut first, as in sentence-transformers.
            half = (self._room + (len(first) > len(second))) // 2
            kept = first[: max(half, self._room - len(second))]
            yield Input([*self._start, *kept, *self._middle, *second[: self._room - len(kept)], *self._end], is_long)

    def _encode(self, text: str, markers: bool = False) -> list[int]:
        """Of a text that is far too long, only enough is read to tell so and to fill the context."""
        text = text.lower() if self._pooling.lower_case else text
        enough = 2 * self._room
        if len(start := text[: enough * _CHARACTERS_PER_TOKEN]) < len(text):
            ids = self._tokenizer.encode(start, markers=markers)
            if len(ids) > enough:
                return ids
        return self._tokenizer.encode(text, markers=markers)

    def _unwrapped(self, ids: list[int]) -> list[int]:
        """Clients send token ids with the start and end tokens, or without."""
        if ids[: len(self._start)] == self._start:
            del ids[: len(self._start)]
        if self._end and ids[-len(self._end) :] == self._end:
            del ids[-len(self._end) :]
        return ids

    def _too_long(self, name: str, what: str) -> InvalidValueError:
        message = f"This model's maximum context length is {self._limit} tokens, and {what}."
        return InvalidValueError(message, name, "context_length_exceeded")
