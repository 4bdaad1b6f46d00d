"""Finds the passages for an editor's prompt. Each is one that the repository gave for the request's own text.

New passages void the KV cache, since they stand before the prefix. So a typist keeps those of a line above the cursor
while their prompt is cached, and the cursor's own take over once they have been prefilled in a pause.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

import attrs

from configs.request import Editor, Passage, Request
from llms.editor.fitting import without_repeats
from llms.prompts.layout import Prompt

if TYPE_CHECKING:
    from llms.editor.repository import Repository

# A pause may have prefilled the passages of the nearest lines. Those of a line further up serve if they did before.
_NEAREST_LINES, _MOST_LINES_BEHIND, _MOST_SEARCHES = 2, 32, 4
_REMEMBERED_LINES, _HASHED_CHARACTERS = 256, 200
# About what a keystroke adds to a prompt, or what two unrelated prompts may start with alike.
_FEW_TOKENS = 16


@attrs.frozen(eq=False)
class Candidate:
    editor: Editor
    prompt: Prompt


@attrs.frozen
class PassageSearch:
    _repository: Repository | None = None
    _cached_length: Callable[[Hashable, Sequence[int]], int] = lambda _salt, _ids: 0
    _used_lines: collections.deque[int] = attrs.Factory(lambda: collections.deque(maxlen=_REMEMBERED_LINES))
    """Hashes of the lines whose passages were shown. They only say where to search."""

    def choose(
        self, request: Request, editor: Editor, budget: int, shown_suffix: str, build: Callable[[Editor], Prompt]
    ) -> tuple[Candidate, Candidate]:
        """The prompt with the cursor's own passages, and the one to answer with, which may be the same."""

        @functools.cache  # neighbouring lines often find the same passages
        def showing(passages: tuple[Passage, ...]) -> Candidate:
            with_passages = attrs.evolve(editor, passages=passages)
            return Candidate(with_passages, build(with_passages))

        def candidate_at(prefix: str) -> Candidate:
            if not request.options.use_repository:
                return showing(())
            found = editor.passages  # a client knows its open buffers, so its own are better
            if self._repository and not found:
                if not request.is_served:
                    self._repository.wait_until_read()
                found = self._repository.passages(prefix, request.suffix or "", editor.path)
            if not (editor.passages and editor.keeps_passages):
                found = without_repeats(found, prefix, shown_suffix, budget)
            return showing(found)

        freshest = candidate_at(str(request.prompt))
        if self._repository and request.is_served and request.options.use_repository and not editor.passages:
            return freshest, self._prefer_cached(request, freshest, candidate_at)
        return freshest, freshest

    def _prefer_cached(
        self, request: Request, freshest: Candidate, candidate_at: Callable[[str], Candidate]
    ) -> Candidate:
        """The freshest, unless the KV cache holds clearly more of an older prompt and so leaves less to prefill."""
        salt, best, best_prefix = request.options.cache_salt, freshest, str(request.prompt)
        cached_of_freshest = self._cached_length(salt, freshest.prompt.ids)
        least_missing = len(freshest.prompt.ids) - cached_of_freshest
        for prefix in self._earlier_prefixes(salt, best_prefix):
            if least_missing <= _FEW_TOKENS:
                break
            ids = (candidate := candidate_at(prefix)).prompt.ids
            cached = self._cached_length(salt, ids)
            if cached > cached_of_freshest + _FEW_TOKENS and len(ids) - cached < least_missing:
                best, best_prefix, least_missing = candidate, prefix, len(ids) - cached
        if (line := _line_hash(salt, best_prefix)) not in self._used_lines.copy():
            self._used_lines.append(line)
        return best

    def _earlier_prefixes(self, salt: Hashable, prefix: str) -> list[str]:
        """The prefix up to each line above the cursor's that is worth a search, the nearest first."""
        used, earlier = set(self._used_lines.copy()), []
        for lines_behind in range(1, min(_MOST_LINES_BEHIND, prefix.count("\n")) + 1):
            prefix = prefix.rpartition("\n")[0]
            if lines_behind <= _NEAREST_LINES or _line_hash(salt, prefix) in used:
                earlier.append(prefix)
        return earlier[:_MOST_SEARCHES]


def _line_hash(salt: Hashable, prefix: str) -> int:
    """Tells a line by the text above it, since a client that sends a window of its file shifts the lines' numbers."""
    return hash((salt, prefix[: prefix.rfind("\n") + 1][-_HASHED_CHARACTERS:]))
