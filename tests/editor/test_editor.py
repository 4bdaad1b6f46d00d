"""Where the anchor falls, and where a client's own rules end a suggestion."""

import argparse
import itertools
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from configs.request import Block
from llms.editor import fitting
from llms.editor.endings import client
from llms.text.pipeline import TextPipeline

SOURCE = Path(argparse.__file__).read_text()


@given(st.integers(200, 2400))
def test_the_anchor_is_near_and_depends_on_finished_lines_alone(line):
    lines = SOURCE.splitlines(keepends=True)
    prefix = "".join(lines[:line])
    rest = prefix[fitting.anchor(prefix) :]
    assert rest in ["".join(lines[line - back : line]) for back in range(18)]
    assert len(rest) >= fitting.ANCHOR_LAG > len("".join(rest.splitlines(keepends=True)[fitting.ANCHOR_LINES + 1 :]))
    window = "".join(lines[line - 50 : line]) + "  typed"
    assert window[fitting.anchor(window) :] == rest + "  typed"


def through(text_filter, text, size):
    pipeline, pieces = TextPipeline([text_filter]), []
    for start in itertools.takewhile(lambda _: not pipeline.ended_by, range(0, len(text), size)):
        pieces += pipeline.push(None, text[start : start + size].encode())
    return "".join(piece for _, piece in pieces + pipeline.finish())


every_size = pytest.mark.parametrize("size", [1, 2, 3, 100])


@every_size
@pytest.mark.parametrize(
    ("block", "kept", "dropped"),
    [
        (Block(4), "a\n    b\n\n      c", "\n\n  d\n    e"),
        (Block(4), "\n    a\n  \n", ""),
        (Block(1), "a\n\tb", "\n}"),
        (Block(0, True), "\n    a\nelse:\n    b\n)\nend", "\nelsewhere = 1"),
        (Block(4, True), "if a:\n        b\n    }", "\n    c"),
        (Block(4, True), "a", "\n}"),
        (Block(4, True), "a", "\n    el"),
    ],
)
def test_where_a_block_ends(block, kept, dropped, size):
    assert through(client.BlockEnd(block), kept + dropped, size) == kept


@given(st.text("ab \n(){}", max_size=20), st.integers(2, 6))
def test_a_blocks_end_does_not_depend_on_how_tokens_fall(reply, size):
    assert through(client.BlockEnd(Block(1, True)), reply, 1) == through(client.BlockEnd(Block(1, True)), reply, size)


@every_size
def test_a_time_limit_ends_at_a_line_break_after_some_text(size):
    assert through(client.LineDeadline(0), "\n a\nb", size) == "\n a"
    assert through(client.LineDeadline(100), "\n a\nb", size) == "\n a\nb"


@every_size
def test_line_ends_are_not_doubled(size):
    assert through(client.CarriageReturns(), "a\n\nb\r\n", size) == "a\r\n\r\nb\r\n"
