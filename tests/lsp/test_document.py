from hypothesis import given, settings
from hypothesis import strategies as st
from lsprotocol import types

from llms.lsp.document import Document

TEXTS = st.lists(st.sampled_from(["a", "é", "中", "😀", "\n", "\r\n", "\f", "\u2028", "\x85"]), max_size=12)
UNITS = {
    "utf-8": lambda code: 1 + (code > 0x7F) + (code > 0x7FF) + (code > 0xFFFF),
    "utf-16": lambda code: 1 + (code > 0xFFFF),
    "utf-32": lambda code: 1,
}


def position_after(parts, encoding):
    line = character = 0
    for part in parts:
        line, character = (line + 1, 0) if part.endswith("\n") else (line, character + UNITS[encoding](ord(part)))
    return types.Position(line, character)


@settings(max_examples=200)
@given(TEXTS, TEXTS, TEXTS, TEXTS, st.sampled_from(list(UNITS)))
def test_an_edit_lands_where_the_editor_made_it(before, old, new, after, encoding):
    document = Document(None, "".join(before + old + after), encoding)
    start, end = position_after(before, encoding), position_after(before + old, encoding)
    document.apply(types.TextDocumentContentChangePartial(types.Range(start, end), "".join(new)))
    assert document.text == "".join(before + new + after)
    assert document.position(len("".join(before))) == start


def test_a_position_past_an_end_counts_as_that_end():
    document = Document(None, "a\r\nb\rc", "utf-16")
    assert [document.offset(types.Position(*place)) for place in [(0, 9), (1, 9), (2, 0), (9, 0)]] == [1, 4, 5, 6]
