"""A hybrid's recurrent states: which one each sequence has, and which are kept for later prompts. It holds no tensors.

A state cannot be rewound, so cached pages are of use only up to a *snapshot*: a state kept at a place in the page tree.
One is as large as the KV cache of a thousand tokens or more, so they are taken only where a prompt is likely to resume.
"""

import heapq
from collections.abc import Collection, Hashable, Iterator

from rapidfuzz.distance import Prefix

from configs.request import Priority
from llms.backends.base import Backend, Span
from llms.engine.pages import Page, PageCache
from llms.engine.sequence import Purpose, Sequence, State, Stem, Work, arrival
from llms.engine.task import Task

# Near a prompt's end there is a snapshot every so many tokens, since deleting goes back there.
_SPACING = 24
_BEHIND_CURSOR, _BEHIND_OTHER_PROMPT = 5, 2
# Computing more cached tokens than this again is worth a snapshot, where the prompts part.
_FAR = 32
# Elsewhere a long prompt has up to four, at least this far apart.
_WIDE_SPACING = 512

_END = Purpose(handicap=0, is_lasting=False)
_PARTING = Purpose(handicap=0, is_lasting=True)
_ANSWER = Purpose(handicap=0, is_lasting=True, starts_answer=True)
_ANCHOR = Purpose(handicap=6, is_lasting=True)
_JUST_BEHIND = Purpose(handicap=6, is_lasting=False)
_FURTHER_BEHIND = Purpose(handicap=12, is_lasting=False)
_IN_CASE = Purpose(handicap=18, is_lasting=True)
# Added for an idle prefill, so that a prompt which may come does not push out what the present one needs.
_UNASKED_HANDICAP = 8
# The longest conversations keep their latest snapshot for this many other requests, such as an agent's for a title.
_PATIENCE = 64


class Snapshots:
    """A snapshot, or a state that forks share, is never written. The next step reads it and writes another."""

    def __init__(self, backend: Backend, cache: PageCache) -> None:
        self._backend, self._cache = backend, cache
        self._states = [State(number) for number in range(backend.state_count)]
        # The one freed last is used first, so a state takes no memory until that many are needed at once.
        self._free = self._states[::-1]
        self._tree: dict[Hashable, dict[tuple[int, ...], State]] = {}
        """By the last whole page before each snapshot, and then by the tokens between the two."""
        self._targets: dict[Sequence, list[State]] = {}
        """What the step that is being launched writes."""
        self._requests = 0
        self._latest_turns: set[State] = set()
        """The snapshots from which long conversations will go on."""

    def plan(self, sequence: Sequence, task: Task, markers: Collection[int]) -> None:
        """Decides where a new prompt gets snapshots, and drops those that only its earlier versions needed."""
        marked = [position for position, token in enumerate(task.prompt) if token in markers][-2:]
        stem_length = max(len(task.prompt) - _FAR, (len(task.prompt) + 1) // 2, marked[-1] + 1 if marked else 0)
        sequence.snapshots, sequence.stem = _places(task, marked), Stem(task.salt, sequence.tokens[:stem_length])
        if task.priority is Priority.IDLE:
            for position, each in sequence.snapshots.items():
                sequence.snapshots[position] = Purpose(each.handicap + _UNASKED_HANDICAP, each.is_lasting)
        else:
            self._requests += 1
        sequence.keeps_last_state = task.priority is Priority.NORMAL and task.options.width == 1 and task.max_tokens > 0
        pages, length = self._cache.match(sequence.salt, sequence.tokens, len(sequence.tokens) - 1)
        path = list(self._along(sequence.salt, sequence.tokens, pages, 0, length))
        needed = {state for state in path if state is path[0] or state.position in sequence.snapshots}
        for state in needed:
            self._renew(state, sequence, sequence.snapshots.get(state.position, _FURTHER_BEHIND))
        self._latest_turns.difference_update(path[1:])
        if answer := next((state for state in path if state.starts_answer), None):
            self._renew(answer, sequence, _ANSWER)
        for state in self._states:
            if state.place and not (state.is_lasting or state in needed) and _starts_with(sequence, state.stem):
                self._drop(state)

    def resume(self, sequence: Sequence, pages: list[Page], length: int) -> tuple[list[Page], int]:
        """Gives the sequence the last snapshot within its cached tokens, if that is a gain, and cuts those to it."""
        if state := next(self._along(sequence.salt, sequence.tokens, pages, sequence.computed, length), None):
            self.hold(sequence, state)
            self._renew(state, sequence, sequence.snapshots.get(state.position, _JUST_BEHIND))
        start = state.position if state else sequence.computed
        if length - start > _FAR and (length < sequence.logits_from or sequence.priority is Priority.NORMAL):
            sequence.parts_at = length
        return pages[: self._cache.needed_for(start)], start

    def last_within(self, salt: Hashable, tokens: list[int], pages: list[Page], length: int) -> State | None:
        """The snapshot from which a prompt with these cached tokens would resume. It changes nothing."""
        return next(self._along(salt, tokens, pages, 0, length), None)

    def expect(self, salt: Hashable, tokens: list[int]) -> bool:
        """Keeps the snapshot near the end of a prompt that may come. Returns whether one is lacking, and has room."""
        state = self.last_within(salt, tokens, *self._cache.match(salt, tokens, len(tokens)))
        if len(tokens) - (state.position if state else 0) > _SPACING:
            return self._has_room_for(Purpose(_UNASKED_HANDICAP, is_lasting=False))
        if state:
            state.worth = max(state.worth, self._requests - _UNASKED_HANDICAP)
        return False

    def without_followers(self, sequences: list[Sequence]) -> list[Sequence]:
        """Of prompts that start alike, one computes what they share. The others wait for its snapshot there."""
        prefilling = sorted(
            (each for each in sequences if each.remaining > 1), key=lambda each: (-each.computed, arrival(each))
        )
        followers = {
            each for rank, each in enumerate(prefilling) if any(_leads(other, each) for other in prefilling[:rank])
        }
        return [each for each in sequences if each not in followers]

    def assign(self, batch: list[Work], spans: list[Span]) -> None:
        """Names the states that a step reads and writes. Sequences come first, and snapshots get what is left."""
        for work in batch:
            state = work.sequence.state
            is_private = state and state.users == 1 and not state.place
            self._targets[work.sequence] = [self._held(state if state and is_private else self._spare())]
        for work, span in zip(batch, spans, strict=True):
            sequence, targets = work.sequence, self._targets[work.sequence]
            for position in range(work.start + 1, work.stop):
                if (purpose := _purpose(sequence, position)) and self._has_room_for(purpose):
                    targets[-1].position = position
                    targets.append(self._held(self._spare()))
            targets[-1].position = work.stop
            span.source_state = sequence.state.number if sequence.state else 0
            span.target_states = [(each.position, each.number) for each in targets]

    def record(self, sequence: Sequence, stop: int) -> None:
        """After the pages' own `record`: of a launched step, or else of one more token of its draft."""
        if not (targets := self._targets.pop(sequence, None)):
            assert sequence.state
            self._backend.keep_drafted(sequence.state.number, stop - sequence.state.position)
            return
        self.hold(sequence, targets[-1])
        for state in targets:
            if purpose := _purpose(sequence, state.position):
                self._keep(sequence, state, state.position, purpose)
            self._release(state)

    def abandon(self, sequence: Sequence) -> None:
        """After a launch that failed, and may have written any part of its states."""
        for state in self._targets.pop(sequence, ()):
            self._release(state)
        self.hold(sequence, None)

    def let_go(self, sequence: Sequence) -> None:
        """Its state stays as a snapshot if it was preempted, was cancelled in its prompt, or may get a next turn."""
        is_of_use = not sequence.is_retired or sequence.remaining > 1 or sequence.keeps_last_state
        if (state := sequence.state) and not state.place and is_of_use:
            self._keep(sequence, state, sequence.computed, _END)
        self.hold(sequence, None)

    def hold(self, sequence: Sequence, state: State | None) -> None:
        """In place of the one that the sequence has."""
        old, sequence.state = sequence.state, state and self._held(state)
        if old:
            self._release(old)

    def _along(self, salt: Hashable, tokens: list[int], pages: list[Page], start: int, stop: int) -> Iterator[State]:
        """The snapshots of these tokens after `start` and up to `stop`, the last first."""
        size = self._cache.size
        for index in range(stop // size, start // size - 1, -1):
            if found := self._tree.get(_node(salt, pages, index)):
                for position in range(min(stop, (index + 1) * size - 1), max(start, index * size - 1), -1):
                    if state := found.get(tuple(tokens[index * size : position])):
                        yield state

    def _keep(self, sequence: Sequence, state: State, position: int, purpose: Purpose) -> None:
        index, offset = divmod(position, self._cache.size)
        place = _node(sequence.salt, sequence.pages, index), tuple(sequence.tokens[position - offset : position])
        if (kept := self._tree.setdefault(place[0], {}).setdefault(place[1], state)) is state:
            state.place, state.position, state.is_lasting, state.starts_answer = place, position, False, False
            state.worth = self._requests - purpose.handicap
        self._renew(kept, sequence, purpose)

    def _renew(self, state: State, sequence: Sequence, purpose: Purpose) -> None:
        state.worth = max(state.worth, self._requests - purpose.handicap)
        state.is_lasting, state.stem = state.is_lasting or purpose.is_lasting, sequence.stem
        is_long = sequence.priority is Priority.NORMAL and state.position >= _WIDE_SPACING
        if is_long and purpose in (_PARTING, _ANSWER):
            self._latest_turns.add(state)
        state.starts_answer |= purpose.starts_answer

    def _drop(self, state: State) -> None:
        assert state.place
        (node, tokens), state.place = state.place, None
        self._latest_turns.discard(state)
        del self._tree[node][tokens]
        if not self._tree[node]:
            del self._tree[node]
        if not state.users:
            self._free.append(state)

    def _least_worth(self) -> State | None:
        recent = (each for each in self._latest_turns if each.worth > self._requests - _PATIENCE)
        spared = heapq.nlargest(len(self._states) // 4, recent, key=lambda each: (each.position, each.number))
        unused = (each for each in self._states if not each.users)
        return min(unused, key=lambda each: (each in spared, each.worth), default=None)

    def _has_room_for(self, purpose: Purpose) -> bool:
        if self._free:
            return True
        least = self._least_worth()
        return least is not None and least.worth <= self._requests - purpose.handicap

    def _spare(self) -> State:
        if not self._free:
            least = self._least_worth()
            assert least, "There are two states for each sequence that may run."
            self._drop(least)
        return self._free.pop()

    @staticmethod
    def _held(state: State) -> State:
        state.users += 1
        return state

    def _release(self, state: State) -> None:
        state.users -= 1
        if not (state.users or state.place):
            self._free.append(state)


def _places(task: Task, marked: list[int]) -> dict[int, Purpose]:
    """Where a later prompt is likely to part from this one. `marked` has the positions of its last two markers."""
    # The cache keeps no logits, so even the same prompt runs its last token again.
    end, is_edited = len(task.prompt) - 1, task.priority is not Priority.NORMAL
    places = {end: _END}
    count, first = _BEHIND_CURSOR if is_edited else _BEHIND_OTHER_PROMPT, marked[-1] + 1 if marked else 0
    for rank, position in enumerate(range(end - 1 - (end - 1) % _SPACING, first, -_SPACING)[:count]):
        places[position] = _FURTHER_BEHIND if rank else _JUST_BEHIND
    wide = max(_WIDE_SPACING, 2 ** end.bit_length() // 4)
    places |= dict.fromkeys(range(wide, end - _FAR, wide), _IN_CASE)
    if marked:
        # An editor's text since the anchor starts here. So does a chat's reply, which a template may write anew.
        places[min(first, end)] = _ANCHOR if is_edited else _ANSWER if task.answers_user else _PARTING
    if len(marked) == 2 and is_edited:
        # The prefix ends here, and grows when the anchor moves. Its last token may then join with the next.
        places[marked[0] - 1] = _ANCHOR
    return places


def _starts_with(sequence: Sequence, stem: Stem | None) -> bool:
    if not stem or stem.salt != sequence.salt or len(stem.tokens) > len(sequence.tokens):
        return False
    length = len(stem.tokens)
    return sequence.tokens[length - 1] == stem.tokens[-1] and sequence.tokens[:length] == stem.tokens


def _purpose(sequence: Sequence, position: int) -> Purpose | None:
    return _PARTING if position == sequence.parts_at else sequence.snapshots.get(position)


def _leads(leader: Sequence, follower: Sequence) -> bool:
    """Whether `leader` is still to compute a long start that both have. If so, it will take a snapshot there."""
    least = max(leader.computed, follower.computed + _FAR) + 1
    if leader.salt != follower.salt or leader.tokens[:least] != follower.tokens[:least]:
        return False
    shared = min(Prefix.similarity(leader.tokens, follower.tokens), follower.logits_from, len(leader.tokens) - 1)
    if shared < least:
        return False
    near = range(shared, max(leader.computed, shared - _SPACING), -1)
    leader.snapshots[next((each for each in near if each in leader.snapshots), shared)] = _PARTING
    return True


def _node(salt: Hashable, pages: list[Page], index: int) -> Hashable:
    """What stands above a page in the tree. A page that is used again is another node, and its snapshots age out."""
    return (pages[index - 1], pages[index - 1].written_at) if index else (salt, None)
