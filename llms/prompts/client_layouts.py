"""Reads a prompt that a client laid out with markers. Clients guess those from the model's name, often wrongly."""

import re
from collections.abc import Iterator, Sequence

import attrs

from configs import fim
from configs.base import FimFormat, Markers
from configs.request import Editor, File
from llms.prompts.layout import Layout

# Continue sends this for CodeGeeX, wrapped as a turn of a chat.
_CODEGEEX = Markers("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>", suffix_first=True)
_CODEGEEX_HEADINGS = re.compile(r"(?m)^(?:<\|user\|>|###(?:REFERENCE|LANGUAGE|MODE):.*)\n")
_CODEGEEX_TAIL = "<|assistant|>\n"
_PLAIN_FILE_MARKERS = (r"(?m:^###PATH:)", r"(?m:^\+{5} )")
# A next-edit model, such as Zeta 2, rewrites a region. Its prompt only borrows the markers.
_NEXT_EDIT = re.compile(r"<\|user_cursor\|>|<\|marker_1\|>|<<<<<<< CURRENT\n")


@attrs.frozen
class Parts:
    markers: Markers
    """In the order in which the client gave them."""
    head: str
    """What stands before the first marker."""
    prefix: str
    suffix: str
    tail: str
    """What follows the last marker: the start of the middle."""


class ClientLayouts:
    def __init__(self, layout: Layout, known: Sequence[FimFormat], is_order_assumed: bool) -> None:
        self._layout, self._tokenizer, self._is_order_assumed = layout, layout.tokenizer, is_order_assumed
        self._markers = list({each.spellings: each for each in (*(form.markers for form in known), _CODEGEEX)}.values())
        repositories = [form.repository for form in known]
        self._name_markers = tuple({each.name_marker for each in repositories if each.name_marker})
        file_markers = {re.escape(each.file_marker) for each in repositories if each.file_marker}
        # After a space or a quotation mark it is the user's text, as in a program's usage line.
        self._file_marker = re.compile("(?<![ \"'`])(?:" + "|".join([*file_markers, *_PLAIN_FILE_MARKERS]) + ")")
        self._start = self._tokenizer.decode(self._tokenizer.start_ids)

    def split(self, prompt: str) -> Parts | None:
        """None for a prompt that has no markers, or only speaks of them."""
        prompt = prompt.removeprefix(self._start)
        for parts in (found for markers in self._markers for found in _readings(prompt, markers)):
            if parts.markers == _CODEGEEX and not self._is_spelt(parts.markers):
                head, tail = _CODEGEEX_HEADINGS.sub("", parts.head), parts.tail.removesuffix(_CODEGEEX_TAIL)
                parts = attrs.evolve(parts, head=head, tail=tail)
            if not (parts.tail and self._is_loose(parts.head)):
                return self._with_files_in_head(parts)
        return None

    def asks_for_a_middle(self, parts: Parts) -> bool:
        """A prompt that goes on with a turn of a chat asks for something else."""
        is_next_edit = parts.markers.prefix == fim.SEED_CODER.markers.prefix and _NEXT_EDIT.search(parts.prefix)
        return not is_next_edit and not self._has_special_token(parts.tail)

    def editor(self, prompt: str, parts: Parts) -> Editor:
        """What the head holds: a repository's name, other files, and the current file's path."""
        opening, *sections = self._own_file_marker(parts.head).split(parts.head)
        name = path = ""
        if marker := next((each for each in self._name_markers if opening.startswith(each)), None):
            name, _, opening = opening.removeprefix(marker).partition("\n")
        if sections and "\n" not in sections[-1].rstrip("\n"):
            path = sections.pop().strip()
        named = (File(*section.split("\n", 1)) if "\n" in section else File("", section) for section in sections)
        files = tuple(file for file in (File("", opening), *named) if file.text.strip())
        loses_head = bool(parts.head) and not (path or files)
        is_kept = self._is_spelt(parts.markers) and (loses_head or self._may_know_better(parts))
        return Editor(path=path, repository=name, files=files, laid_out=prompt if is_kept else "")

    def _may_know_better(self, parts: Parts) -> bool:
        """Whether a prompt in the model's own markers says something that a new layout would lose."""
        own = self._layout.markers
        if own is None or (self._is_order_assumed and parts.markers != own):
            return True
        head = parts.head
        for marker in self._layout.repository_format.spellings:
            head = head.replace(marker, "")
        code = f"{parts.prefix}\n{parts.suffix}"
        has_more_holes = any(marker in code for marker in own.spellings)
        return has_more_holes or self._is_loose(parts.head) or self._has_special_token(f"{head}\n{code}")

    def _with_files_in_head(self, parts: Parts) -> Parts:
        """Some formats have the files and the path after the prefix marker."""
        if not self._file_marker.match(parts.prefix):
            return parts
        *_, last = self._own_file_marker(parts.prefix).finditer(parts.prefix)
        end = parts.prefix.find("\n", last.end()) + 1
        return attrs.evolve(parts, head=parts.head + parts.prefix[:end], prefix=parts.prefix[end:])

    def _own_file_marker(self, text: str) -> re.Pattern[str]:
        """A prompt has one kind, which is its first. Other formats' markers in it are text."""
        first = self._file_marker.search(text)
        return re.compile(f"(?={re.escape(first[0])}){self._file_marker.pattern}") if first else self._file_marker

    def _is_loose(self, head: str) -> bool:
        """Whether it starts with text that no marker explains."""
        return bool(head.strip()) and not (head.startswith(self._name_markers) or self._file_marker.match(head))

    def _is_spelt(self, markers: Markers) -> bool:
        return all(self._tokenizer.added_id(spelling) is not None for spelling in markers.spellings)

    def _has_special_token(self, text: str) -> bool:
        """One just after a quotation mark is part of the user's code."""
        return any(text[max(0, at - 1) : at] not in ('"', "'", "`") for at in self._tokenizer.special_starts(text))


def _readings(prompt: str, markers: Markers) -> Iterator[Parts]:
    opening, hole, middle = markers.prefix, markers.suffix, markers.middle
    if opening.startswith(
        "▁"
    ):  # Continue writes "<PRE> prefix <SUF>suffix <MID>", and twinny leaves out the first space
        opening, hole, middle = opening[1:], " " + hole[1:], " " + middle[1:]
        prompt = prompt.replace(f"{opening} ", opening, 1)
    if opening not in prompt or hole not in prompt:
        return
    suffix_first = prompt.find(hole) < prompt.find(opening)
    head, _, rest = prompt.partition(hole if suffix_first else opening)
    first, _, rest = rest.partition(opening if suffix_first else hole)
    second, found, tail = rest.rpartition(middle) if middle else (rest, "", "")
    # With no middle marker to end it, only its start tells a prompt from a manual page's `[SUFFIX]`.
    if found or (not middle and suffix_first and head in ("", "<s>")):
        prefix, suffix = (second, first) if suffix_first else (first, second)
        yield Parts(attrs.evolve(markers, suffix_first=suffix_first), head if middle else "", prefix, suffix, tail)
