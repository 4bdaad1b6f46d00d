"""The scheduler alone, with no model. Time is counted in rows."""

import collections
import itertools
import types

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from configs.request import Owner, Priority
from llms.engine.admission import PATIENCE
from llms.engine.priority import KEYSTROKE_WEIGHT
from llms.engine.scheduler import KEYSTROKE_BURST, KEYSTROKE_STEPS, Scheduler
from tests.support import traffic

STEP, SMALLEST_STEP, PAGE, MAX_SEQUENCES = 96, 4, 16, 64
ROWS_PER_SECOND = 500


@attrs.define(eq=False)
class Call:
    """`prompts` prompts of `length` tokens, each with `n` replies of `reply` tokens."""

    length: int
    reply: int
    n: int = 1
    prompts: int = 1
    priority: Priority = Priority.NORMAL
    key: str = "a"
    stem: int | None = None
    """Prompts with the same stem differ only in their last token."""
    arrived: int = 0
    first_token: int | None = None
    ended: int | None = None
    rows: int = 0
    unfinished: int = 0

    @property
    def work(self):
        return self.prompts * (self.length + self.n * (self.reply - 1))

    @property
    def wait(self):
        return self.ended - self.arrived


def keystroke(**changes):
    return Call(**{"length": 3, "reply": 8, "priority": Priority.KEYSTROKE} | changes)


class Simulation:
    def __init__(self, pages=20_000):
        def ignore(*_):
            pass

        sizes = {"page_count": pages, "page_size": PAGE, "step_tokens": STEP, "cheap_tokens": 3 * SMALLEST_STEP}
        sizes |= {"max_sequences": MAX_SEQUENCES, "graph_tokens": 0, "state_count": 0, "window_page_count": 0}
        backend = types.SimpleNamespace(**sizes, copy_page=ignore, fork=ignore, release=ignore, _sequences={})
        self.now, self.steps = 0, []
        self.scheduler = Scheduler(backend, clock=lambda: self.now / ROWS_PER_SECOND)
        self._calls, self._fresh = {}, itertools.count(1000)

    def send(self, call):
        call.arrived, call.unfinished = self.now, call.prompts * call.n
        for _ in range(call.prompts):
            self._calls[number := len(self._calls)] = call
            self.scheduler.add(
                job=number,
                tokens=[call.stem or next(self._fresh)] * (call.length - 1) + [next(self._fresh)],
                logits_from=call.length - 1,
                max_length=call.length + call.reply,
                priority=call.priority,
                owner=Owner(call.key, call),
            )
        return call

    def step(self):
        batch = self.scheduler.schedule()
        rows = collections.Counter()
        for work in batch:
            rows[self._calls[work.sequence.job]] += work.stop - work.start
        assert 0 < rows.total() <= STEP
        assert len(self.scheduler.running) <= MAX_SEQUENCES
        self.now += max(rows.total(), SMALLEST_STEP)
        self.steps.append(rows)
        for work in batch:
            self._accept(work, self._calls[work.sequence.job])
        return rows

    def _accept(self, work, call):
        sequence = work.sequence
        call.rows += work.stop - work.start
        self.scheduler.record(sequence, work.stop)
        if sequence.remaining:
            return
        call.first_token = call.first_token or self.now
        forks = call.n - 1 if len(sequence.tokens) == call.length else 0
        for each in [sequence, *(self.scheduler.fork(sequence) for _ in range(forks))]:
            each.tokens.append(next(self._fresh))
            if len(each.tokens) == call.length + call.reply:
                self.scheduler.retire(each)
                call.unfinished -= 1
        call.ended = None if call.unfinished else self.now

    def finish(self, *calls):
        while any(call.ended is None for call in calls):
            self.step()
        return self

    def run(self, steps):
        for _ in range(steps):
            self.step()


KEYS = st.sampled_from("abc")
KINDS = st.one_of(
    st.builds(keystroke, key=KEYS, n=st.sampled_from([1, 3])),
    st.builds(keystroke, key=KEYS, length=st.integers(1, 300), reply=st.integers(1, 100)),
    st.builds(Call, st.integers(200, 700), st.integers(1, 20), key=KEYS, stem=st.none() | st.just(1)),
    st.builds(Call, st.integers(1, 100), st.integers(1, 8), n=st.integers(20, 128), key=KEYS),
    st.builds(Call, st.integers(1, 12), st.integers(1, 3), prompts=st.integers(20, 90), key=KEYS),
    st.builds(Call, st.integers(1, 300), st.integers(1, 9), key=KEYS, priority=st.just(Priority.IDLE)),
)


@pytest.mark.full
@settings(max_examples=50)
@given(
    calls=st.lists(st.tuples(st.integers(0, 6), KINDS), min_size=1, max_size=5),
    floods=st.lists(KINDS, min_size=1, max_size=4),
    pages=st.sampled_from([0, 46, 120, 20_000]),
)
def test_every_request_ends_within_a_bound_whatever_keeps_arriving(calls, floods, pages):
    """Each flood sends its request again as soon as the last has ended, for ever.

    The bound has only what was there before the request: its work, at the smallest share that the rules allow.
    """
    simulation = Simulation(pages)
    open_floods = [simulation.send(attrs.evolve(each)) for each in floods]
    deadlines, everything = {}, list(open_floods)

    def step():
        simulation.step()
        for index, flood in enumerate(open_floods):
            if flood.ended is not None:
                everything.append(simulation.send(attrs.evolve(floods[index])))
                open_floods[index] = everything[-1]
        assert not [call for call, deadline in deadlines.items() if call.ended is None and simulation.now > deadline]

    for pause, call in calls:
        for _ in range(pause):
            step()
        everything.append(simulation.send(call))
        ahead = [each for each in everything if each.ended is None and each.priority is not Priority.IDLE]
        if call.priority is not Priority.IDLE:
            one_part_in = (KEYSTROKE_WEIGHT + 1) * len({each.key for each in everything}) * 3
            allowances = (KEYSTROKE_BURST + PATIENCE * len(ahead)) * STEP
            deadlines[call] = simulation.now + one_part_in * sum(each.work for each in ahead) + allowances
    while any(call.ended is None for call in deadlines):
        step()
    simulation.finish(*everything)
    traffic.assert_nothing_is_held(simulation.scheduler)


@settings(max_examples=40)
@given(
    st.lists(KINDS.filter(lambda call: call.priority is not Priority.KEYSTROKE), max_size=5), st.integers(0, 9), KEYS
)
def test_a_keystroke_waits_for_no_other_kind_of_request(others, steps, key):
    simulation = Simulation()
    for call in (Call(1, 50), *others):
        simulation.send(attrs.evolve(call))
    simulation.run(steps)
    simulation.finish(typed := simulation.send(keystroke(key=key)))
    assert typed.wait == typed.reply * SMALLEST_STEP


@pytest.mark.parametrize("pages", [0, 70, 20_000], ids=["not paged", "the cache is full", "the batch is full"])
@pytest.mark.parametrize("wide", [{"n": 64}, {"n": 128}, {"prompts": 64}, {"prompts": 256}], ids=str)
@pytest.mark.parametrize("small", [keystroke, lambda: Call(3, 8), lambda: Call(3, 8, key="b")], ids=["typed", "a", "b"])
def test_a_small_request_is_admitted_at_once_beside_a_wide_one(pages, wide, small):
    simulation = Simulation(pages)
    simulation.send(Call(10, 200, **wide))
    simulation.run(20)
    call = simulation.send(small())
    assert all(call in simulation.step() for _ in range(call.reply))
    assert call.ended


def prompt_beside(reply):
    simulation = Simulation()
    simulation.send(reply)
    simulation.finish(prompt := simulation.send(Call(1500, 1)))
    return prompt.wait


def test_a_long_editor_reply_slows_a_prompt_only_for_a_short_while():
    assert prompt_beside(keystroke(reply=256)) <= prompt_beside(Call(3, 256)) + KEYSTROKE_STEPS * SMALLEST_STEP


def test_editors_that_open_files_at_once_take_little_longer_than_plain_requests():
    def time(priority):
        simulation = Simulation()
        return simulation.finish(*[simulation.send(Call(700, 32, priority=priority)) for _ in range(8)]).now

    assert time(Priority.KEYSTROKE) <= 1.05 * time(Priority.NORMAL)


@pytest.mark.parametrize(("length", "least"), [(3, 0.23), (500, 0.125)], ids=["cached", "new files"])
def test_endless_keystrokes_leave_other_work_a_quarter_of_the_time(length, least):
    """Files that are being opened behind a quick keystroke take part of that quarter."""
    simulation = Simulation()
    prompt, typists = simulation.send(Call(100_000, 1)), []
    while simulation.now < 20_000:
        typists = [each for each in typists if each.ended is None]
        typists += [simulation.send(keystroke(length=length)) for _ in range(6 - len(typists))]
        simulation.step()
    assert least < prompt.rows / simulation.now < 0.4


@pytest.mark.parametrize("heavy", [{"n": 128}, {"prompts": 100}, {"length": 3000, "reply": 1}], ids=str)
def test_keys_share_evenly_however_many_requests_each_sends(heavy):
    simulation = Simulation()
    for _ in range(20):
        simulation.send(Call(**{"length": 10, "reply": 100} | heavy))
    simulation.run(5)
    simulation.finish(other := simulation.send(Call(2000, 1, key="b")))
    assert other.wait <= 2 * 2000 + STEP


def test_within_a_key_a_long_prompt_keeps_a_share_beside_endless_short_ones():
    simulation = Simulation()
    long = simulation.send(Call(1500, 1))
    while long.ended is None:
        short = simulation.send(Call(40, 1))
        simulation.step()
        assert short.ended
    assert long.wait <= 2 * 1500


def test_steps_stay_short_while_someone_types_and_grow_again_afterwards():
    simulation = Simulation()
    prompt = simulation.send(Call(5000, 1))
    assert simulation.step()[prompt] == STEP
    simulation.finish(simulation.send(keystroke()))
    assert simulation.step()[prompt] == STEP // 4
    simulation.now += 3 * ROWS_PER_SECOND
    assert simulation.step()[prompt] == STEP


def test_idle_work_runs_in_short_steps_only_while_nothing_else_waits_and_gives_up_its_pages():
    simulation = Simulation(pages=40)
    idle = simulation.send(Call(600, 1, priority=Priority.IDLE))
    assert [simulation.step()[idle] for _ in range(20)] == [STEP // 8] * 20
    other = simulation.send(Call(300, 10))
    while other.ended is None:
        assert set(simulation.step()) == {other}
    simulation.finish(idle)
    assert idle.rows <= 600 + 320  # only what the other request displaced is prefilled again


def test_the_newest_idle_prompt_is_finished_before_an_older_one_goes_on():
    simulation = Simulation(pages=80)
    older = simulation.send(Call(600, 1, priority=Priority.IDLE))
    simulation.step()
    newer = simulation.send(Call(300, 1, priority=Priority.IDLE))
    while newer.ended is None:
        assert set(simulation.step()) == {newer}
    simulation.finish(older)


@pytest.mark.full
@pytest.mark.parametrize(("length", "reply", "pages"), [(4065, 31, 256), (500, 300, 100)])
def test_choices_that_barely_fit_the_cache_finish_without_thrashing(length, reply, pages):
    simulation = Simulation(pages)
    simulation.finish(call := simulation.send(Call(length, reply, n=64)))
    assert call.rows <= 1.3 * call.work


def test_endless_keystrokes_cannot_keep_a_large_prompt_from_its_pages():
    simulation = Simulation(pages=40)
    typists, large = [simulation.send(keystroke(length=100))], simulation.send(Call(630, 5))
    while large.ended is None:
        assert len(simulation.steps) < 2 * PATIENCE
        typists += [simulation.send(keystroke(length=100))] if sum(each.ended is None for each in typists) < 2 else []
        simulation.step()
