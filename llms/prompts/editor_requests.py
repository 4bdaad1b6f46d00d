"""Recognises an editor's request, and puts it in one form: a prefix, a suffix and other files, with LF line ends."""

import re
from collections.abc import Iterable

import attrs

from configs.base import Markers, ModelConfig
from configs.request import Editor, File, Request


class EditorRequests:
    """Knows every family's markers, because clients guess them from the model's name and often guess wrong."""

    def __init__(self, families: Iterable[ModelConfig]) -> None:
        configs = list(families)
        self._markers = list(dict.fromkeys(markers for config in configs for markers in config.markers))
        formats = [config.repository for config in configs]
        self._name_markers = tuple({each.name_marker for each in formats if each.name_marker})
        self._file_markers = re.compile(
            "|".join({re.escape(each.file_marker) for each in formats if each.file_marker}) or "(?!)"
        )

    def recognise(self, request: Request) -> Request:
        """Returns a request whose `editor` is set exactly when the editor's steps apply."""
        options = request.options
        if not isinstance(request.prompt, str) or options.raw or request.is_chat:
            return request
        if request.editor is None and (options.echo or options.logprobs is not None):
            return request
        if request.suffix is None and request.editor is None:
            request = self._taken_apart(request, request.prompt)
            if request.editor is None:
                return request
        return _with_plain_line_ends(request, request.editor or Editor())

    def _taken_apart(self, request: Request, prompt: str) -> Request:
        for markers in self._markers:
            if parts := _split(prompt, markers):
                head, prefix, suffix = parts
                return attrs.evolve(request, prompt=prefix, suffix=suffix, editor=self._context(head))
        return request

    def _context(self, head: str) -> Editor:
        """Reads what stands before the first marker: a repository's name, other files, and the current file's path."""
        editor = Editor()
        opening, *sections = self._file_markers.split(head)
        if marker := next((each for each in self._name_markers if opening.startswith(each)), None):
            name, _, opening = opening.removeprefix(marker).partition("\n")
            editor = attrs.evolve(editor, repository=name)
        if sections and "\n" not in sections[-1].rstrip("\n"):
            editor = attrs.evolve(editor, path=sections.pop().strip())
        files = [
            File("", opening),
            *(File(*section.split("\n", 1)) if "\n" in section else File("", section) for section in sections),
        ]
        return attrs.evolve(editor, files=tuple(file for file in files if file.text.strip()))


def _split(prompt: str, markers: Markers) -> tuple[str, str, str] | None:
    opening, hole, middle = markers.spellings
    if opening.startswith("▁"):  # clients write Code Llama's as "<PRE> prefix <SUF>suffix <MID>"
        opening, hole, middle = (opening[1:] + " ", " " + hole[1:], " " + middle[1:])
    head, _, rest = prompt.partition(opening)
    before, _, rest = rest.partition(hole)
    suffix, found, begun = rest.rpartition(middle)
    return (head, before + begun, suffix) if found else None


def _with_plain_line_ends(request: Request, editor: Editor) -> Request:
    prefix, suffix = str(request.prompt), request.suffix
    if prefix.endswith("\r") and (suffix or "").startswith("\n"):
        prefix, suffix = prefix[:-1], f"\r{suffix}"
    both = prefix + (suffix or "")
    uses_crlf = 2 * both.count("\r\n") > both.count("\n")
    return attrs.evolve(
        request,
        prompt=_plain(prefix),
        suffix=suffix and (suffix.replace("\r\n", "\n") if prefix else _plain(suffix)),
        options=attrs.evolve(request.options, stop=tuple(stop.replace("\r\n", "\n") for stop in request.options.stop)),
        editor=attrs.evolve(
            editor, uses_crlf=uses_crlf, files=tuple(File(each.path, _plain(each.text)) for each in editor.files)
        ),
    )


def _plain(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n")
