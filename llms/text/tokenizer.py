"""A checkpoint's tokenizer, read straight from `tokenizer.json`.

transformers' wrapper is left out on purpose: it changes the ids of some code models, and tidies spaces away.
"""

import array
import bisect
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import orjson
import tokenizers

_ESCAPE = "\ufdd0"  # Unicode promises that it is no character
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_VISIBLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
# Byte-level vocabularies write a visible byte as itself, and the others as the characters from U+0100 on.
_BYTE_OF_SYMBOL = {0x100 + n: byte for n, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE_BYTES)))}


class Tokenizer:
    def __init__(
        self,
        spec: Mapping[str, Any],
        config: Mapping[str, Any],
        *,
        rows: int | None = None,
        markers: Iterable[str] = (),
        filler_prefix: str | None = None,
    ) -> None:
        """`spec` is tokenizer.json, and `config` is tokenizer_config.json.

        Fillers, and added tokens past the model's `rows`, are dropped. `markers` count as special whatever their flag.
        """
        marked = set(markers)
        added = [
            {**token, "special": token["special"] or token["content"] in marked}
            for token in added_tokens(spec, marked)
            if (rows is None or token["id"] < rows)
            and not (filler_prefix and token["content"].startswith(filler_prefix))
        ]
        self.config = config
        # The vocabulary is kept as JSON, since Python's objects for it take far more memory.
        model = orjson.Fragment(orjson.dumps(spec.get("model")))
        self._spec = {**spec, "model": model, "added_tokens": added, "truncation": None, "padding": None}
        self._with_markers = _built(self._spec)
        self._added = {token["id"]: token["content"] for token in added}
        self._added_ids = {content: token for token, content in self._added.items()}
        self.special_ids = frozenset(token["id"] for token in added if token["special"])
        size = max(self._with_markers.get_vocab_size(), max(self._added, default=0) + 1)
        self.size = min(size, rows or size)
        """The real tokens. A model may have spare rows beyond them."""

        decoders = _steps(spec.get("decoder"), "decoders")
        self._byte_level = "ByteLevel" in decoders
        self._sentencepiece = bool(decoders & {"Metaspace", "ByteFallback"})
        self._bytes: dict[int, bytes] = {}
        self.bos_id, self.eos_id = self._named_id("bos_token"), self._named_id("eos_token")
        self.start_ids, self.end_ids = self._find_wrapping()
        self.adds_space = self.join(self.encode("a")) == b" a"
        """Whether a space goes before the text, as in SentencePiece."""

    def encode(self, text: str, *, markers: bool = False, continues: bool = False) -> list[int]:
        """Adds no start token. Only with `markers` does a special token's spelling become that token.

        Text that `continues` other text gets no implicit space before it.
        """
        if continues and self.adds_space:
            encoder = self._continuing
        elif markers or not self._special_spelling.search(text):
            encoder = self._with_markers
        else:
            encoder = self._plain
        # The batch call is the one that releases the GIL.
        return encoder.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def special_starts(self, text: str) -> Iterator[int]:
        """Where the text spells a special token."""
        return (found.start() for found in self._special_spelling.finditer(text))

    def escape(self, text: str) -> str:
        """Breaks up the spelling of special tokens, for `encode_escaped`."""
        return self._special_spelling.sub(lambda found: found[0][0] + _ESCAPE + found[0][1:], text)

    def unescape(self, text: str) -> str:
        return text.replace(_ESCAPE, "")

    def escape_like(self, text: str, escaped: str) -> str:
        """`text` is an edit of `escaped`, made without its escapes. This puts them back on the same markers."""
        original = self.unescape(escaped)
        if original in text:
            return text.replace(original, escaped)
        pattern = self._special_spelling
        before, after = pattern.findall(original), pattern.findall(text)
        # Escaping splits a spelling after its first character.
        places = {found.start() - 1 - count for count, found in enumerate(re.finditer(_ESCAPE, escaped))}
        was_escaped = [found.start() in places for found in pattern.finditer(original)]
        if before != after:  # nothing says which is which now, so every marker of such a spelling stays text
            typed = set(itertools.compress(before, was_escaped))
            was_escaped = [spelling in typed for spelling in after]
        flags = iter(was_escaped)
        return pattern.sub(lambda found: self.escape(found[0]) if next(flags) else found[0], text)

    def encode_escaped(self, text: str) -> list[int]:
        """Encodes text whose markers become their tokens, except for the markers that went through `escape`."""
        if _ESCAPE not in text:
            return self.encode(text, markers=True)
        ids: list[int] = []
        for index, part in enumerate(re.split(f"({self._special_spelling.pattern})", text)):
            ids += (
                self.encode(part, markers=True)
                if index % 2
                else self.encode(part.replace(_ESCAPE, ""), continues=index > 0)
            )
        return ids

    def token_starts(self, text: str) -> list[int]:
        """Where each token of plain text starts, in characters."""
        encoder = self._plain if self._special_spelling.search(text) else self._with_markers
        return [start for start, _ in encoder.encode_batch([text], add_special_tokens=False)[0].offsets]

    def starting_with(self, data: bytes) -> list[int]:
        """The ordinary tokens whose bytes start with `data`."""
        return self._tokens_where(lambda token: self.token_bytes(token)[: len(data)], data)

    def agreeing_with(self, data: bytes) -> list[int]:
        """The ordinary tokens that start with `data`, or that `data` starts with."""
        found = self.starting_with(data)
        for length in range(1, len(data)):
            found += self._tokens_where(self.token_bytes, data[:length])
        return found

    def _tokens_where(self, spell: Callable[[int], bytes], data: bytes) -> list[int]:
        first = bisect.bisect_left(ids := self._by_spelling, data, key=spell)
        return ids[first : bisect.bisect_right(ids, data, first, key=spell)].tolist()

    def decode(self, ids: Sequence[int]) -> str:
        """The inverse of `encode`."""
        text = self.join(ids).decode(errors="replace")
        return text.removeprefix(" ") if self.adds_space else text

    def join(self, ids: Iterable[int]) -> bytes:
        return b"".join(map(self.token_bytes, ids))

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to the text, which may be part of a character."""
        if (found := self._bytes.get(token)) is None:
            found = self._bytes[token] = self._spell(token)
        return found

    def first_difference(self, other: "Tokenizer") -> int | None:
        """The first of its tokens that `other` lacks or spells in another way."""
        differing = (each for each in range(self.size) if each >= other.size or self._spell(each) != other._spell(each))
        return next(differing, None)

    def added_id(self, spelling: str) -> int | None:
        """The id of a marker or another added token."""
        return self._added_ids.get(spelling)

    def named_token(self, role: str) -> str | None:
        """The spelling of `bos_token`, `eos_token` or the like."""
        token = self.config.get(role)
        return token.get("content") if isinstance(token, dict) else token

    def _named_id(self, role: str) -> int | None:
        spelling = self.named_token(role)
        token = self._with_markers.token_to_id(spelling) if spelling else None
        return token if token is not None and token < self.size else None

    def _spell(self, token: int) -> bytes:
        if token in self._added:
            return str(self._added[token]).encode()
        symbols: str = self._with_markers.id_to_token(token) or ""
        if self._byte_level:
            try:
                return symbols.translate(_BYTE_OF_SYMBOL).encode("latin-1")
            except UnicodeEncodeError:
                return symbols.encode()
        if self._sentencepiece:
            byte = _BYTE_TOKEN.fullmatch(symbols)
            return bytes.fromhex(byte[1]) if byte else symbols.replace("▁", " ").encode()
        before = self.encode("a", markers=True)
        lead, both = (self._with_markers.decode(ids, skip_special_tokens=False) for ids in (before, [*before, token]))
        return str(both[len(lead) :]).encode()

    def _find_wrapping(self) -> tuple[list[int], list[int]]:
        probe = self._with_markers.encode("a")
        text = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None] or [0]
        start, end = probe.ids[: text[0]], probe.ids[text[-1] + 1 :]
        # DeepSeek asks for its start token in the config alone.
        if not start and self.config.get("add_bos_token") and self.bos_id is not None:
            start = [self.bos_id]
        return start, end

    @property
    def pair_wrapping(self) -> tuple[list[int], list[int], list[int]]:
        """The tokens that a cross-encoder has before, between and after its two texts."""
        probe = self._with_markers.encode("a", "b")
        first, second = ([index for index, each in enumerate(probe.sequence_ids) if each == text] for text in (0, 1))
        return probe.ids[: first[0]], probe.ids[first[-1] + 1 : second[0]], probe.ids[second[-1] + 1 :]

    @functools.cached_property
    def _by_spelling(self) -> "array.array[int]":
        ordinary = (token for token in range(self.size) if token not in self.special_ids)
        return array.array("i", sorted(ordinary, key=self._spell))

    @functools.cached_property
    def _special_spelling(self) -> re.Pattern[str]:
        # A normaliser may supply the "▁" that starts one of Code Llama's markers.
        spellings = (re.escape(self._added[token].removeprefix("▁")) for token in self.special_ids)
        return re.compile("|".join(spellings) or "(?!)")

    @functools.cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        return _without_markers(self._spec)

    @functools.cached_property
    def _continuing(self) -> tokenizers.Tokenizer:
        changed = {part: _without_implicit_space(self._spec.get(part)) for part in ("normalizer", "pre_tokenizer")}
        return _without_markers(self._spec | changed)


def added_tokens(spec: Mapping[str, Any], markers: Iterable[str]) -> list[dict[str, Any]]:
    """The added tokens of tokenizer.json, and any of `markers` that only its vocabulary lists, as Code Llama's may."""
    added, vocabulary = list(spec.get("added_tokens") or ()), spec.get("model", {}).get("vocab")
    unlisted = set(markers) - {token["content"] for token in added} if isinstance(vocabulary, dict) else ()
    flags = {"special": True, "normalized": False, "single_word": False, "lstrip": False, "rstrip": False}
    return added + [
        {"id": vocabulary[each], "content": each, **flags} for each in sorted(unlisted) if each in vocabulary
    ]


def _built(spec: Mapping[str, Any]) -> tokenizers.Tokenizer:
    # The standard library takes a third of a second to write a large vocabulary.
    tokenizer = tokenizers.Tokenizer.from_buffer(orjson.dumps(spec))
    if isinstance(tokenizer.model, tokenizers.models.BPE):
        # Each thread keeps its cache of words for ever, so each load of a model would leak megabytes of clients' text.
        tokenizer.model._resize_cache(0)
    return tokenizer


def _without_markers(spec: Mapping[str, Any]) -> tokenizers.Tokenizer:
    tokenizer = _built(spec)
    tokenizer.encode_special_tokens = True
    return tokenizer


def _steps(component: Mapping[str, Any] | None, key: str) -> set[str]:
    if not component:
        return set()
    return {component["type"]}.union(*(_steps(part, key) for part in component.get(key, ())))


def _without_implicit_space(component: Any) -> Any:
    if isinstance(component, list):
        return [changed for part in component if (changed := _without_implicit_space(part))]
    if not isinstance(component, dict):
        return component
    match component.get("type"):
        case "Prepend":
            return None
        case "Replace" if component["pattern"] == {"Regex": r"\A▁"}:  # it doubles a first space
            return None
        case "Metaspace":
            return {key: value for key, value in component.items() if key != "add_prefix_space"} | {
                "prepend_scheme": "never"
            }
        case "ByteLevel":
            return component | {"add_prefix_space": False}
        case "Sequence":
            return {key: _without_implicit_space(value) for key, value in component.items()}
    return component
