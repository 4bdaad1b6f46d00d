"""What a typist's pauses are used for."""

import argparse
import functools
import time
from pathlib import Path

import pytest

from configs.generation import GenerationOptions
from configs.request import Priority, Request
from llms import LLM
from llms.engine.task import join_events
from tests.support import checkpoints, standins
from tests.support.waiting import wait_until

LINES = Path(argparse.__file__).read_text().splitlines(keepends=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tokenizer = standins.qwen_coder_tokenizer()
    return checkpoints.build(
        "qwen2", tmp_path_factory.mktemp("long") / "qwen2", tokenizer, max_position_embeddings=4096
    )


def rest(llm, others):
    engine = llm._loaded.engine
    wait_until(lambda: len(engine._jobs) == others and not (engine._arrivals or engine._idle_prefill))


def type_lines(llm, first, count, others=0, **options):
    """For the start of each line but the first: the reply, and how many tokens it prefilled beyond the last line's."""
    for line in range(first, first + count):
        prefix, suffix = "".join(LINES[:line]), "".join(LINES[first + count :])
        (choice,) = join_events(list(llm.stream(prefix, suffix=suffix, max_tokens=2, temperature=0, **options)))
        typed = len(llm.tokenizer.encode("".join(LINES[line - 2 : line])))
        yield choice.written_ids, choice.usage.prompt_tokens - choice.usage.cached_tokens - typed
        rest(llm, others)


@pytest.mark.parametrize(
    ("first", "budget"), [(1400, 768), *(pytest.param(first, 1536, marks=pytest.mark.full) for first in (60, 1400))]
)
def test_no_keystroke_pays_for_a_moved_anchor_or_cut(folder, first, budget):
    load = functools.partial(LLM.from_pretrained, folder, editor_context=budget)
    with load() as llm, load(idle_prefill=False) as frugal:
        (replies, extra), (plain_replies, plain_extra) = (
            zip(*list(type_lines(each, first, 25))[1:], strict=True) for each in (llm, frugal)
        )
    assert replies == plain_replies
    assert max(extra) <= 2
    assert max(plain_extra) > (budget // 2 if first > 100 else 200)


@pytest.mark.full
def test_idle_work_stays_within_its_salt_and_ends(folder):
    with LLM.from_pretrained(folder) as llm:
        list(type_lines(llm, 1400, 6, cache_salt="mine"))
        ((_, extra),) = type_lines(llm, 1405, 1, cache_salt="theirs")
    assert extra > 700


@pytest.mark.full
def test_a_typists_next_prompts_go_before_a_warm_up_that_is_never_finished(folder):
    options = GenerationOptions(max_tokens=4000, min_tokens=4000)
    endless = Request("x", options, priority=Priority.IDLE, stopping_criteria=(lambda *_: time.sleep(0.01),))
    with LLM.from_pretrained(folder, editor_context=768) as llm:
        (warm_up := llm.stream_request(endless)).start(lambda _: None)
        _, extra = zip(*list(type_lines(llm, 1400, 25, others=1))[1:], strict=True)
        warm_up.cancel()
    assert max(extra) <= 2
