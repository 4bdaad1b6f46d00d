"""What a hybrid has to compute again, though its state cannot be rewound."""

import argparse
import queue
import threading
from pathlib import Path
from unittest import mock

import pytest

from configs.errors import GenerationError, ModelError
from llms import LLM
from llms.engine.task import join_events
from tests.support import chats, checkpoints, standins, traffic, vocabularies
from tests.support.engines import ids_of, random_logits, scripted
from tests.support.waiting import wait_until

LINES = Path(argparse.__file__).read_text().splitlines(keepends=True)
GREEDY = {"temperature": 0, "ignore_eos": True}
STEM = [1 + 7 * index % 41 for index in range(150)]
# As Qwen3.5's does, it opens the thinking of a new turn, and leaves that of earlier turns out.
FORGETFUL = chats.TEMPLATES["qwen"] + "{% if forgets %}<think>\n{% endif %}"


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    tokenizer = standins.qwen_coder_tokenizer()
    folder = checkpoints.build(
        "qwen3.5", tmp_path_factory.mktemp("long") / "model", tokenizer, max_position_embeddings=4096
    )
    with mock.patch("llms.backends.base._MOST_STATES", 16):  # as few as a large model has
        llm = LLM.from_pretrained(chats.with_template(folder, FORGETFUL), editor_context=768)
    with llm:
        yield llm


def computed(choice):
    return choice.usage.prompt_tokens - choice.usage.cached_tokens


def press(llm, prefix, suffix, **options):
    (choice,) = join_events(list(llm.stream(prefix, suffix=suffix, max_tokens=2, temperature=0, **options)))
    engine = llm._loaded.engine
    wait_until(lambda: not (engine._jobs or engine._arrivals or engine._idle_prefill))
    return choice


@pytest.mark.parametrize("suffix", ["".join(LINES[1410:]), None], ids=["in a file", "at a prompt's end"])
def test_a_typed_or_deleted_character_computes_at_most_32_tokens(llm, suffix):
    before, typed = "".join(LINES[0 if suffix else 1370 : 1400]), "".join(LINES[1400:1403])
    lengths = [*range(0, len(typed), 3), *range(len(typed), len(typed) - 90, -3)]
    _, *choices = (press(llm, before + typed[:length], suffix, cache_salt="typist") for length in lengths)
    assert llm.backend.state_count == 16
    assert llm.config.fim_format.name == "qwen"
    assert max(map(computed, choices)) <= 32
    assert sum(map(computed, choices)) < 8 * len(choices)
    assert min(choice.usage.prompt_tokens for choice in choices) > 200
    alone = press(llm, before + typed[: lengths[-1]], suffix, cache_salt=f"alone {bool(suffix)}")
    assert (alone.written_ids, alone.usage.cached_tokens) == (choices[-1].written_ids, 0)


@pytest.mark.parametrize(
    ("first", "count", "has_suffix", "is_typed"),
    [
        (1403, 7, True, True),
        (1400, 16, False, False),
        pytest.param(1400, 16, True, False, marks=pytest.mark.full),
        *(pytest.param(first, 30, True, True, marks=pytest.mark.full) for first in (100, 1400)),
    ],
)
def test_deleting_across_lines_computes_at_most_32_tokens_too(llm, monkeypatch, first, count, has_suffix, is_typed):
    monkeypatch.setattr("llms.engine.loop._IDLE_AFTER_SECONDS", 0)
    before, text = "".join(LINES[first - (first if has_suffix else 30) : first]), "".join(LINES[first : first + count])
    suffix, salt = "".join(LINES[first + count :]) if has_suffix else None, f"{first} {has_suffix} {is_typed}"
    # Most characters within a line are skipped, which only makes it harder.
    lengths = [at for at in range(1, len(text)) if "\n" in text[at - 1 : at + 1] or at % 16 == 0]
    lengths = [*lengths * is_typed, *reversed(lengths)]
    _, *choices = (press(llm, before + text[:length], suffix, cache_salt=salt) for length in lengths)
    assert max(map(computed, choices)) <= 32


def test_a_chats_next_turn_computes_only_what_is_new_though_the_template_writes_the_last_reply_anew(llm):
    messages, last_length = [], 0
    for turn in range(4):
        messages.append({"role": "user", "content": "".join(LINES[100 + 9 * turn : 109 + 9 * turn])})
        stream = llm.stream_chat(messages, max_tokens=9, chat_template_kwargs={"forgets": True}, **GREEDY)
        (choice,) = join_events(list(stream))
        messages.append({"role": "assistant", "content": "Done."})
        assert last_length - 10 <= choice.usage.cached_tokens < max(1, last_length)
        last_length = choice.usage.prompt_tokens


def test_a_question_after_many_tool_calls_resumes_where_the_answer_to_the_last_one_began(tmp_path):
    # As Qwen3.5's does, it leaves out the thinking before the user's last message.
    is_recent = 'not messages[loop.index :] | selectattr("role", "eq", "user") | list'
    template = chats.TEMPLATES["qwen"].replace(
        "{{ message.content }}",
        f'{{% if message.role == "assistant" and {is_recent} %}}<think>{{% endif %}}{{{{ message.content }}}}',
    )
    tokenizer = vocabularies.byte_level(chats.SPECIAL, chats.UNFLAGGED)
    folder = checkpoints.build("qwen3.5", tmp_path, tokenizer, max_position_embeddings=4096)

    def ask(*more):
        messages.extend(more)
        stream = llm.stream_chat(messages, max_tokens=2, chat_template_kwargs={"preserve_thinking": False}, **GREEDY)
        return join_events(list(stream))[0].usage

    messages, call = [], {"id": "1", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    with mock.patch("llms.backends.base._MOST_STATES", 16):
        llm = LLM.from_pretrained(chats.with_template(folder, template))
    with llm:
        question = ask({"role": "user", "content": "".join(LINES[100:103])})
        for hour in range(20):
            ask(
                {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": f"{hour}"}
            )
        usage = ask({"role": "assistant", "content": "Late."}, {"role": "user", "content": "Why?"})
    assert question.prompt_tokens - 16 <= usage.cached_tokens <= question.prompt_tokens


@pytest.mark.parametrize("drafts", [False, True])
def test_a_prompt_that_goes_on_from_a_reply_computes_only_what_is_new(drafts):
    with scripted(pages=200, states=8) as driver:
        reply = ids_of(driver.run(STEM, max_tokens=40, cache_salt="other", **GREEDY)[0])
        driver.run(STEM, max_tokens=40, prediction=reply if drafts else (), **GREEDY)
        assert computed(driver.run([*STEM, *reply, 5, 6], max_tokens=1)[0]) == 3  # a reply's last token never ran


def test_a_snapshot_is_taken_where_prompts_part():
    with scripted(pages=400, states=8) as driver:
        choices = [driver.run([*STEM, *[tail] * 90], max_tokens=1)[0] for tail in (50, 51, 52)]
    assert [choice.usage.cached_tokens for choice in choices] == [0, 0, len(STEM)]


def test_prompts_that_arrive_together_compute_their_common_start_once():
    visits = [
        {"ids": [*STEM, *[50 + n] * 70], "options": {"max_tokens": 1}, "arrives": 0, "cancels": None} for n in range(4)
    ]
    with scripted(pages=400, states=16) as driver:
        results = traffic.play(driver, visits)
    assert sum(computed(choice) for (choice,) in results) == len(STEM) + 4 * 70


def test_a_cancelled_prefill_is_not_lost():
    visit = {"ids": STEM, "options": {"max_tokens": 1}, "arrives": 0, "cancels": 5}
    with scripted(pages=200, states=8) as driver:
        assert traffic.play(driver, [visit]) == [None]
        done = sum(len(span.tokens) for step in driver.backend.steps for span in step)
        assert 0 < driver.run(STEM, max_tokens=1)[0].usage.cached_tokens == done


def test_typing_and_deleting_keep_few_snapshots():
    with scripted(pages=400, states=64) as driver:
        for length in (*range(50, 150), *range(150, 110, -1)):
            driver.run(STEM[:length], max_tokens=2)
        assert len(driver.backend.recurrent) <= 7


def test_a_step_that_fails_after_it_has_written_states_spoils_no_other_reply():
    def script(context):
        return 1 / 0 if context[0] == 13 and len(context) > 4 else random_logits(context)

    with scripted(script, states=8) as driver:
        expected, inbox, gate = driver.run([1], max_tokens=20, **GREEDY), queue.SimpleQueue(), threading.Event()
        driver.backend.before_step = gate.wait
        driver.stream([1], max_tokens=20, stream_interval=20, **GREEDY).start(inbox.put)
        threading.Timer(0.05, gate.set).start()
        with pytest.raises(GenerationError, match="ZeroDivisionError"):
            driver.run([13], max_tokens=20, **GREEDY)
        assert inbox.get().tokens == expected[0].tokens
        traffic.assert_nothing_is_held(driver.engine.scheduler)


def test_a_cache_too_small_for_two_states_is_refused(tiny):
    with pytest.raises(ModelError, match="raise cache_mb"):
        LLM.from_pretrained(tiny("qwen3.5"), cache_mb=0.1)
