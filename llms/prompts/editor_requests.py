"""Recognises an editor's request, and puts it in one form: a prefix, a suffix and other files, with LF line ends."""

import attrs

from configs.request import Editor, File, Request
from llms.prompts.client_layouts import ClientLayouts


def recognise(request: Request, client_layouts: ClientLayouts) -> Request:
    """Returns a request whose `editor` is set exactly when the editor's steps apply."""
    options, prompt = request.options, request.prompt
    if not isinstance(prompt, str) or options.raw or request.is_chat:
        return request
    if request.editor is None and (options.echo or options.logprobs is not None):
        return request
    if request.editor is None and request.suffix is None:
        parts = client_layouts.split(prompt)
        if parts is None and not request.path:
            return request
        if parts and not client_layouts.asks_for_a_middle(parts):
            return attrs.evolve(_with_editors_temperature(request), path="")
        if parts:
            editor = client_layouts.editor(prompt, parts)
            request = attrs.evolve(request, prompt=parts.prefix + parts.tail, suffix=parts.suffix, editor=editor)
    editor = request.editor or Editor()
    return _with_plain_line_ends(
        _with_editors_temperature(request), attrs.evolve(editor, path=request.path or editor.path)
    )


def _with_editors_temperature(request: Request) -> Request:
    if request.editor_temperature is None:
        return request
    return attrs.evolve(request, options=attrs.evolve(request.options, temperature=request.editor_temperature))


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
            editor,
            uses_crlf=uses_crlf,
            files=tuple(File(each.path, _plain(each.text)) for each in editor.files),
            passages=tuple(attrs.evolve(each, text=_plain(each.text)) for each in editor.passages),
        ),
    )


def _plain(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n")
