import asyncio
import collections
import functools
import queue
import threading
import time

import pytest
import torch

from configs.errors import GenerationError, UnavailableError
from tests.support import traffic, vocabularies
from tests.support.engines import END, ids_of, random_logits, reciting, scripted

both = pytest.mark.parametrize("pages", [64, 0], ids=["paged", "not paged"])
GREEDY = {"temperature": 0, "ignore_eos": True}


def visit(ids, arrives=0, cancels=None, **options):
    return {"ids": ids, "options": GREEDY | options, "arrives": arrives, "cancels": cancels}


def tokens_run(backend):
    return sum(len(span.tokens) for step in backend.steps for span in step)


@both
def test_greedy_reply_follows_the_backend_and_logprobs_ignore_bias_and_temperature(pages):
    with scripted(pages=pages) as driver:
        (choice,) = driver.run([5, 6], max_tokens=6, logprobs=3, temperature=0.5, logit_bias={9: 100})
    assert ids_of(choice) == [9] * 6
    for written, token in enumerate(choice.tokens):
        expected = random_logits([5, 6] + [9] * written).log_softmax(0)
        assert token.logprob == pytest.approx(float(expected[9]), abs=1e-5)
        assert [each.id for each in token.alternatives] == expected.topk(3).indices.tolist()


@both
def test_end_token_ends_the_reply_unless_ignored(pages):
    with scripted(reciting([40, 41]), pages=pages) as driver:
        (stopped,) = driver.run([5], temperature=0)
        (ignored,) = driver.run([5], max_tokens=5, **GREEDY)
    assert (ids_of(stopped), stopped.finish_reason, stopped.stopped_by) == ([40, 41, END], "stop", END)
    assert (len(ignored.tokens), ignored.finish_reason, ignored.text) == (5, "length", stopped.text)


@both
def test_choices_share_one_reading_of_the_prompt_and_differ(pages):
    with scripted(pages=pages) as driver:
        choices = driver.run(list(range(1, 31)), n=4, max_tokens=5, seed=1, ignore_eos=True)
        assert tokens_run(driver.backend) == 30 + 4 * 4
        (single,) = driver.run(list(range(1, 31)), max_tokens=5, seed=1, ignore_eos=True)
    assert len({choice.text for choice in choices}) == 4
    assert single.text == choices[0].text


def test_reuse_is_to_the_token_and_covers_the_reply():
    prompt = list(range(1, 15))
    with scripted() as driver:
        (first,) = driver.run(prompt, max_tokens=5, **GREEDY)

        def cached(ids, **options):
            return driver.run(ids, max_tokens=1, **options)[0].usage.cached_tokens

        assert first.usage.cached_tokens == 0
        assert cached(prompt) == 13
        assert cached([*prompt[:10], 99, 98]) == 10
        assert cached(prompt + ids_of(first)) == 18
        assert cached(prompt, cache_salt="another") == 0


def test_least_recently_used_pages_go_first():
    old, kept, new = ([token] * 12 for token in (1, 2, 3))
    with scripted(pages=7) as driver:
        for prompt in (kept, old, kept, new):
            driver.run(prompt, max_tokens=1)
        assert driver.run(kept, max_tokens=1)[0].usage.cached_tokens == 11
        assert driver.run(old, max_tokens=1)[0].usage.cached_tokens < 8


def test_requests_join_a_running_batch_and_short_prompts_go_first():
    with scripted() as driver:
        traffic.play(
            driver, [visit([1], max_tokens=20), visit([2] * 100, 1, max_tokens=1), visit([3] * 5, 2, max_tokens=1)]
        )
    firsts = [[span.tokens[0] for span in step[1:]] for step in driver.backend.steps[:3]]
    assert firsts == [[], [2], [3, 2]]
    assert all(len(step[0].tokens) == 1 for step in driver.backend.steps)


def test_a_long_prompt_is_not_starved_by_short_ones():
    crowd = [visit([10 + index] * 16, index // 2, max_tokens=1) for index in range(60)]
    with scripted(pages=400) as driver:
        traffic.play(driver, [visit([2] * 48, max_tokens=1), *crowd])
    steps = [index for index, step in enumerate(driver.backend.steps) if any(span.tokens[0] == 2 for span in step)]
    assert steps[-1] < 30


def test_identical_prompts_that_arrive_together_are_read_once():
    prompt = list(range(1, 101))
    with scripted(pages=200) as driver:
        traffic.play(driver, [visit(prompt, max_tokens=1) for _ in range(3)])
    assert tokens_run(driver.backend) == 100 + 2


def test_the_youngest_request_gives_up_its_pages():
    with scripted(pages=16) as driver:
        traffic.play(driver, [visit([1] * 8, max_tokens=50), visit([2] * 8, max_tokens=50)])
    positions = collections.defaultdict(list)
    for span in (span for step in driver.backend.steps for span in step):
        positions[span.sequence] += range(span.position, span.position + len(span.tokens))
    assert positions[0] == list(range(57))
    assert len(positions[1]) > 57


@both
@pytest.mark.parametrize(("cancels", "steps"), [(2, 1), (12, 11)], ids=["in prefill", "in decode"])
def test_cancelled_work_ends_within_a_step(pages, cancels, steps):
    with scripted(pages=pages) as driver:
        assert traffic.play(driver, [visit([1] * 100, cancels=cancels, max_tokens=100)]) == [None]
        traffic.assert_nothing_is_held(driver.engine.scheduler)
    assert len(driver.backend.steps) == steps


def test_a_request_cancelled_in_the_queue_never_starts():
    with scripted(pages=8) as driver:
        traffic.play(driver, [visit([1] * 20, max_tokens=10), visit([2] * 20, cancels=4)])
    assert {span.sequence for step in driver.backend.steps for span in step} == {0}


def test_work_for_a_cancelled_prompt_stays_cached():
    with scripted() as driver:
        traffic.play(driver, [visit([1] * 100, cancels=4)])
        assert driver.run([1] * 100, max_tokens=1)[0].usage.cached_tokens == 48


def test_leaving_a_loop_cancels_the_request():
    async def read_one(stream):
        async for _ in stream:
            break

    with scripted(pages=0) as driver:
        driver.backend.before_step = lambda: time.sleep(0.005)
        streams = [driver.stream([1], max_tokens=250, **GREEDY) for _ in range(2)]
        for _ in streams[0]:
            break
        asyncio.run(read_one(streams[1]))
        driver.run([2], max_tokens=2)
        traffic.assert_nothing_is_held(driver.engine.scheduler)


@both
@pytest.mark.parametrize(
    "options", [{"n": 2}, {"n": 2, "num_beams": 2}, {"best_of": 3}, {"penalty_alpha": 0.5, "top_k": 2}]
)
@pytest.mark.parametrize("seconds", [0, 0.05])
def test_max_time_ends_every_choice(pages, options, seconds):
    with scripted(pages=pages) as driver:
        driver.backend.before_step = lambda: time.sleep(0.005)
        choices = driver.run([1], max_tokens=200, max_time=seconds, ignore_eos=True, **options)
    assert [choice.finish_reason for choice in choices] == ["length"] * options.get("n", 1)
    assert len(choices[0].tokens) <= 11


def explode(*_):
    raise ZeroDivisionError("boom")


@both
@pytest.mark.parametrize(
    ("script", "processors", "message"),
    [
        (lambda _: torch.full((vocabularies.plain().size,), torch.nan), [], "not finite.*precision"),
        (explode, [], "ZeroDivisionError: boom"),
        (random_logits, [explode], "ZeroDivisionError: boom"),
        (random_logits, [lambda _, scores: scores - torch.inf], "ban every token"),
    ],
)
def test_a_request_fails_alone(pages, script, processors, message):
    with scripted(lambda context: (script if context[0] == 13 else random_logits)(context), pages=pages) as driver:
        expected, inbox, gate = driver.run([1], max_tokens=9, **GREEDY), queue.SimpleQueue(), threading.Event()
        driver.backend.before_step = gate.wait
        driver.stream([1], max_tokens=9, stream_interval=9, **GREEDY).start(inbox.put)
        threading.Timer(0.05, gate.set).start()
        with pytest.raises(GenerationError, match=message):
            driver.run([13], processors=processors)
        assert inbox.get().tokens == expected[0].tokens
        traffic.assert_nothing_is_held(driver.engine.scheduler)


def test_a_step_that_was_launched_past_a_replys_end_cannot_fail_it():
    def script(context):
        return explode() if context[-1] == END else reciting([40, 41, 42])(context)

    with scripted(script, is_asynchronous=True) as driver:
        (choice,) = driver.run([5], temperature=0)
        assert driver.backend.steps[-1][0].tokens == [END]
    assert (ids_of(choice), choice.finish_reason) == ([40, 41, 42, END], "stop")


def test_if_the_loop_dies_open_requests_get_an_error_and_new_ones_are_refused():
    with scripted() as driver:
        deaths = queue.SimpleQueue()
        driver.engine.on_death, driver.engine.scheduler.schedule = deaths.put, explode
        with pytest.raises(GenerationError, match="engine has stopped"):
            driver.run([1])
        assert isinstance(deaths.get(), ZeroDivisionError)
        with pytest.raises(UnavailableError):
            driver.run([1])


def test_hooks_get_one_torch_thread_and_the_callers_are_left_alone(request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    seen = []
    with scripted() as driver:
        driver.run([1], max_tokens=1, processors=[lambda _, scores: seen.append(torch.get_num_threads()) or scores])
        assert (seen, torch.get_num_threads()) == ([1], 2)


def test_a_page_table_is_sent_only_when_it_has_changed():
    with scripted(pages=64, page_size=8) as driver:
        launch, sent = driver.backend.launch, []
        driver.backend.launch = lambda spans: sent.append(len(spans[0].pages)) or launch(spans)
        driver.run([1, 2, 3], max_tokens=20, seed=0, ignore_eos=True)
    assert sent == [1, *[0] * 5, 2, *[0] * 7, 3, *[0] * 5]


@pytest.mark.parametrize(
    ("is_asynchronous", "options", "expected"),
    [
        (False, {}, "schedule launch collect text"),
        (True, {}, "schedule collect launch text"),
        (True, {"processors": [lambda _, scores: scores]}, "schedule launch collect text"),
    ],
    ids=["on a CPU", "on a GPU", "with a hook"],
)
def test_a_gpu_runs_one_step_while_the_next_is_scheduled_and_the_last_becomes_text(is_asynchronous, options, expected):
    def logging(owner, name):
        action = getattr(owner, name)
        setattr(owner, name, lambda *arguments: log.append(name) or action(*arguments))

    with scripted(reciting(range(40, 60)), is_asynchronous=is_asynchronous) as driver:
        log, ended = [], threading.Event()
        for owner, name in (
            (driver.engine.scheduler, "schedule"),
            (driver.backend, "launch"),
            (driver.backend, "collect"),
        ):
            logging(owner, name)
        stream = driver.stream([5], max_tokens=10, **GREEDY, **options)
        stream.start(lambda event: (log.append("text"), event.usage and ended.set()))
        ended.wait()
    assert " ".join([expected] * 8) in " ".join(log)
    assert log.count("launch") == 10


def test_on_a_gpu_a_request_fails_alone_while_its_other_choice_is_prefilled_again():
    def script(context):
        if context[0] == 13 and len(context) == 45:
            return torch.full((vocabularies.plain().size,), torch.nan)
        return random_logits(context)

    def evict_and_schedule():
        for sequence in [each for each in scheduler.running if each.sampling.choice and each.computed == 45]:
            scheduler._admission.preempt(sequence)
            sequence.salt = "with nothing cached"
        return schedule()

    with scripted(script, is_asynchronous=True) as driver:
        scheduler, driver.backend.cheap_tokens = driver.engine.scheduler, 0  # no drafts
        schedule, scheduler.schedule, inbox = scheduler.schedule, evict_and_schedule, queue.SimpleQueue()
        driver.stream([1], max_tokens=150, stream_interval=150, **GREEDY).start(inbox.put)
        with pytest.raises(GenerationError, match="not finite"):
            driver.run([13] * 40, n=2, max_tokens=20, **GREEDY)
        assert len(inbox.get().tokens) == 150


@pytest.mark.parametrize("options", [{}, {"temperature": 0.5}, {"top_k": 3}, {"top_p": 0.5}])
def test_samples_follow_the_distribution(options):
    logits = torch.full((vocabularies.plain().size,), -30.0)
    logits[[3, 50, 100, 200, 320]] = torch.tensor([0.4, 0.25, 0.2, 0.1, 0.05]).log()
    expected = (logits / options.get("temperature", 1)).softmax(0)
    expected[[3, 50, 100, 200, 320][options.get("top_k", 2 if "top_p" in options else 5) :]] = 0
    with scripted(lambda _: logits, pages=0, step_tokens=64) as driver:
        drawn = [
            token for choice in driver.run([1], n=40, max_tokens=50, seed=0, **options) for token in ids_of(choice)
        ]
    found = torch.bincount(torch.tensor(drawn), minlength=len(logits)) / len(drawn)
    torch.testing.assert_close(found, expected / expected.sum(), atol=0.03, rtol=0)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("beforehand", [False, True])
def test_cancelling_from_another_thread_ends_the_readers_loop(is_async, beforehand):
    async def collect():
        return [event async for event in stream]

    with scripted() as driver:
        stream, stepping, gate = driver.stream([1], max_tokens=99, **GREEDY), threading.Event(), threading.Event()
        driver.backend.before_step = lambda: (stepping.set(), gate.wait())
        if beforehand:
            stream.cancel()
        (
            reader := threading.Thread(target=lambda: asyncio.run(collect()) if is_async else list(stream), daemon=True)
        ).start()
        if not beforehand:
            stepping.wait()
            stream.cancel()
        reader.join(30)
        gate.set()
        assert not reader.is_alive()
        driver.run([2], max_tokens=2)
        traffic.assert_nothing_is_held(driver.engine.scheduler)
