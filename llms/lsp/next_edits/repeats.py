"""Finds the places where recent edits could be repeated, and weighs the evidence for each."""

import bisect
import collections
import functools
import itertools
import math
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence

import attrs
from rapidfuzz import fuzz, process

from llms.lsp.document import Document
from llms.lsp.next_edits.history import Edit, Hunk, moved_lines
from llms.lsp.next_edits.outline import (
    IMPORT,
    NOT_AN_ATTRIBUTE,
    WORD,
    Outline,
    indent_of,
    names_defined_by,
    names_used_by,
    uses_variable,
)
from llms.lsp.next_edits.rules import LEAST_LIKENESS, BlockRule, Example, Kind, LineRule, Rule, UseRule, rules_of

_MOST_RULES, _MOST_HUNKS_OF_AN_EDIT = 300, 20
_MOST_SEARCHED_LINES, _MOST_SIMILAR_LINES = 300, 60
_PLACES_OF_A_RULE = 4
_MOST_USES_IN_ANOTHER_FILE, _MOST_WORDS_OF_A_BARE_USE = 5, 3

# Log-odds that a repeat is right, fitted to replayed commits. docs/evaluation.md has the method.
_BASE_WEIGHTS = {
    Kind.DELETED_LINES: -2.3,
    Kind.DELETED_USE: -1.3,
    Kind.INSERTED_LINES: -4.2,
    Kind.OTHER_CASE: -3.6,
    Kind.RENAME: -3.1,
    Kind.REPLACED_LINES: -3.4,
    Kind.SUBSTITUTION: -3.9,
    Kind.TEMPLATE: -4.5,
}
_WEIGHTS = {
    "surroundings_similarity": 3.0,
    "deletes_a_bare_use": 1.6,
    "log_kinds": 1.6,
    "changes_the_same_words": 0.8,
    "deletes_an_undefined_name": 0.8,
    "log_places_in_other_file": 0.8,
    "result_is_in_the_file": 0.7,
    "log_times_added": 0.6,
    "is_whole": 0.5,
    "log_length_of_removed_word": 0.5,
    "log_deleted_lines": 0.4,
    "has_the_same_indent": 0.3,
    "log_edited_files_if_in_another": 0.3,
    "log_edits": 0.3,
    "was_repeating": 0.3,
    "log_age": -0.2,
    "log_places": -0.3,
    "log_rivals": -0.3,
    "log_uses_of_removed_word": -0.3,
    "keeps_a_removed_word": -0.5,
    "is_in_another_file": -0.8,
    "deletes_a_mention": -0.9,
    "has_skipped": -0.9,
    "adds_a_word": -1.1,
    "defines_a_name_again": -1.1,
    "is_import": -1.1,
    "unbalances_brackets": -1.1,
    "was_just_written": -1.2,
    "deletes_in_another_file": -1.3,
    "is_analogy": -1.3,
    "grows_differently": -1.4,
    "is_behind": -1.5,  # set by hand, since a replay never goes back
}
# A use of a renamed definition is broken until it follows, however unlike its line is. Set by hand.
_LOG_ODDS_OF_A_BROKEN_USE = 2.2
_COMPOUND_NAME = re.compile(r"[a-z](?:_[a-z]|[A-Z])|[A-Z]_[A-Z]")


@attrs.frozen
class Repeat:
    document: Document
    hunk: Hunk
    kind: Kind
    example: Example
    """The latest change of the user's that it repeats."""
    evidence: dict[str, float]

    @functools.cached_property
    def log_odds(self) -> float:
        """How likely it is to be right, before the model has seen it."""
        total = _BASE_WEIGHTS[self.kind] + sum(weight * self.evidence[name] for name, weight in _WEIGHTS.items())
        return max(total, _LOG_ODDS_OF_A_BROKEN_USE) if self.evidence["mends_a_broken_use"] else total


@attrs.frozen(slots=False)
class _Use:
    """One time that the user made a rule's change."""

    rule: Rule
    example: Example
    edit: Edit
    hunk: Hunk
    surroundings: str

    @property
    def renames_a_definition(self) -> bool:
        """Whether the user changed just that line, and in it just the name that it defines."""
        is_plain = self.rule.kind is Kind.RENAME and self.example.is_whole and len(self.hunk.old + self.hunk.new) == 2
        return is_plain and self.rule.needle in names_defined_by(self.example.old)

    @functools.cached_property
    def renames_a_local(self) -> bool:
        if not self.renames_a_definition:
            return False
        return self._outline.is_local(self.rule.needle, self.hunk.line)

    def uses_left_undefined(self, document: Document, lines: Sequence[str], hunks: Sequence[Hunk]) -> list[Hunk]:
        """Those of the statements that can mean the definition that the user deleted, and not a namesake."""
        name, number = self.rule.needle, self.hunk.line + self.hunk.old.index(self.example.old)
        if self._outline.is_local(name, number):
            if document is not self.edit.document:
                return []
            scope = moved_lines(self._outline.function_at(number), self.edit.before.split("\n"), lines)
            return [hunk for hunk in hunks if hunk.line in scope and uses_variable(hunk.old[0], name)]
        if document is self.edit.document and self._outline.is_global_variable(name, number):
            return [hunk for hunk in hunks if uses_variable(hunk.old[0], name)]
        return list(hunks)

    @functools.cached_property
    def _outline(self) -> Outline:
        return Outline(self.edit.before.split("\n"))


_Place = tuple[Document, Hunk]


def find_repeats(edits: Sequence[Edit], texts: Mapping[Document, str], current: Document, line: int) -> list[Repeat]:
    """The likeliest comes first. `edits` have the oldest first, and `line` is the cursor's."""
    uses = collections.defaultdict[Rule, list[_Use]](list)
    for edit in reversed(edits):
        for use in _uses_in(edit):
            uses[use.rule].append(use)
    search = _Search(edits, {document: _indexed(text) for document, text in texts.items()}, current, line)
    was_repeating = any(
        used[0].edit is edits[-1] is not used[-1].edit for rule, used in uses.items() if not isinstance(rule, UseRule)
    )

    repeats = []
    # Rules that arrive at the same change support each other, and those that differ about a line are rivals.
    support = collections.defaultdict[_Place, list[_Use]](list)
    for rule, used in itertools.islice(uses.items(), _MOST_RULES):
        if not (places := search.places_of(used)):
            continue
        for place in places:
            support[place] += used
        exact = [place for place in places if not _is_analogy(rule, place[1])]
        broken = list(itertools.islice(search.broken_uses(used, places), _PLACES_OF_A_RULE))
        shared, example = search.evidence_for_rule(used, exact), used[0].example
        for document, found in dict.fromkeys(broken + exact[:_PLACES_OF_A_RULE] + places[:_PLACES_OF_A_RULE]):
            hunk = found
            for companion in example.companions:
                hunk = attrs.evolve(hunk, new=(companion.applied_to(hunk.new[0]),))
            if hunk.old != hunk.new:
                support[document, hunk] += used
                evidence = shared | search.evidence_for_place(used, document, hunk)
                evidence["mends_a_broken_use"] = (document, found) in broken
                repeats.append(Repeat(document, hunk, rule.kind, example, evidence))
    rivals = collections.Counter((document, hunk.line) for document, hunk in support)
    close = {(each.document, each.hunk.line) for each in repeats if _is_close_copy(each)}
    elsewhere = collections.Counter(document for document, _ in close if document is not current)
    for repeat in repeats:
        supporters = support[repeat.document, repeat.hunk]
        repeat.evidence.update(
            was_repeating=was_repeating,
            log_edits=math.log(len({each.edit for each in supporters})),
            log_kinds=math.log(len({each.rule.kind for each in supporters})),
            log_rivals=math.log(rivals[repeat.document, repeat.hunk.line]),
            log_places_in_other_file=math.log1p(elsewhere[repeat.document]),
        )
    return sorted(repeats, key=lambda repeat: -repeat.log_odds)


def remoteness(document: Document, hunk: Hunk, current: Document, line: int) -> tuple[int, int]:
    """Orders places onwards from the cursor's line, then back from it, and then in the other files."""
    return (hunk.line < line, abs(hunk.line - line)) if document is current else (2, 0)


@functools.lru_cache(maxsize=64)  # more than the recent edits, each of which holds its file's text
def _uses_in(edit: Edit) -> list[_Use]:
    lines = edit.before.split("\n")
    return [
        _Use(rule, example, edit, hunk, _surroundings(lines, hunk))
        for hunk in edit.hunks[:_MOST_HUNKS_OF_AN_EDIT]
        for rule, example in rules_of(hunk, lines)
    ]


class _Search:
    """The open files and the recent edits, as they are at one request."""

    def __init__(self, edits: Sequence[Edit], files: Mapping[Document, "_File"], current: Document, line: int) -> None:
        self._files, self._current, self._line = files, current, line
        self._ages = {edit: age for age, edit in enumerate(reversed(edits))}
        self._ages_of_files = {edit.document: self._ages[edit] for edit in edits}
        hunks = [hunk for edit in edits for hunk in edit.hunks]
        self._written = {each.strip() for hunk in hunks for each in hunk.new}
        self._undefined = {name for hunk in hunks for name in _defined_in(hunk.old) - _defined_in(hunk.new)}
        self._times_removed = collections.Counter(word for hunk in hunks for word in _changed_words(hunk)[0])
        self._times_added = collections.Counter(word for hunk in hunks for word in _changed_words(hunk)[1])

    def places_of(self, used: Sequence[_Use]) -> list[_Place]:
        """Where the rule applies, the nearest first."""
        rule, places = used[0].rule, list[_Place]()
        if isinstance(rule, LineRule) and any(each.renames_a_local for each in used):
            rule = attrs.evolve(rule, pattern=NOT_AN_ATTRIBUTE + rule.pattern)
        for document, file in self._files.items():
            hunks = file.changes_by(rule)
            if isinstance(rule, UseRule):
                if document is not used[0].edit.document and file.words[rule.needle] > _MOST_USES_IN_ANOTHER_FILE:
                    continue
                hunks = [hunk for hunk in hunks if not file.outline.is_defined(rule.needle, hunk.line)]
                if not hunks:
                    continue
                meant = {hunk for each in used for hunk in each.uses_left_undefined(document, file.lines, hunks)}
                hunks = [hunk for hunk in hunks if hunk in meant]
            places += [(document, hunk) for hunk in hunks]
        return sorted(places, key=lambda place: remoteness(place[0], place[1], self._current, self._line))

    def broken_uses(self, used: Sequence[_Use], places: Sequence[_Place]) -> Iterator[_Place]:
        """If the user has renamed a definition, the places that can only have meant that one."""
        if not (use := next((each for each in used if each.renames_a_definition), None)):
            return
        old, new_names = use.rule.needle, names_defined_by(use.example.new) - names_defined_by(use.example.old)
        for document, hunk in places:
            outline = self._files[document].outline
            is_undefined = not outline.is_defined(old, hunk.line)
            if document is use.edit.document:
                is_broken = is_undefined and any(outline.is_defined(name, hunk.line) for name in new_names)
            else:
                # A short name in another file is too often some other thing's.
                is_use = IMPORT.match(hunk.old[0]) or (is_undefined and _COMPOUND_NAME.search(old))
                is_broken = bool(is_use) and not use.renames_a_local and not IMPORT.match(use.example.old)
            if is_broken and old in names_used_by(hunk.old[0]) and not outline.is_prose(hunk.line):
                yield document, hunk

    def evidence_for_rule(self, used: Sequence[_Use], exact: Sequence[_Place]) -> dict[str, float]:
        return {
            "is_whole": any(each.example.is_whole for each in used),
            "log_age": math.log1p(self._ages[used[0].edit]),
            "log_places": math.log1p(len(exact)),
            "has_skipped": self._has_skipped(used, exact),
        }

    def _has_skipped(self, used: Sequence[_Use], places: Sequence[_Place]) -> bool:
        """Whether the user has moved past one of the places since first making the change."""
        first = used[-1].edit
        start = min(each.hunk.line for each in used if each.edit.document is first.document)
        return any(
            self._ages_of_files.get(document, math.inf) <= self._ages[first]
            and (document is not first.document or hunk.line > start)
            and self._is_behind(document, hunk)
            for document, hunk in places
        )

    def _is_behind(self, document: Document, hunk: Hunk) -> bool:
        """Whether the place is above the cursor, or in a file that the user has edited and left."""
        return hunk.line < self._line if document is self._current else document in self._ages_of_files

    def evidence_for_place(self, used: Sequence[_Use], document: Document, hunk: Hunk) -> dict[str, float]:
        file, rule, example = self._files[document], used[0].rule, used[0].example
        old, new = "\n".join(hunk.old).strip(), "\n".join(hunk.new).strip()
        old_words, (removed, added) = set(WORD.findall(old)), _changed_words(hunk)
        example_change = Hunk(0, (example.old,), (example.new,))
        growth, around = len(example.new.strip()) - len(example.old.strip()), _surroundings(file.lines, hunk)
        is_defined = functools.partial(file.outline.is_defined, number=hunk.line)
        deletes_a_use = isinstance(rule, UseRule)
        is_here, redefined = document is self._current, _defined_in(hunk.new) - _defined_in(hunk.old)
        # A rename that began at a use has to go back for the definition.
        renames_a_definition = rule.kind is Kind.RENAME and rule.needle in names_defined_by(hunk.old[0])
        return {
            "is_analogy": _is_analogy(rule, hunk),
            "is_in_another_file": not is_here,
            "log_edited_files_if_in_another": 0 if is_here else math.log(len(self._ages_of_files)),
            "is_behind": self._is_behind(document, hunk) and not renames_a_definition,
            "is_import": bool(IMPORT.match(old)),
            "was_just_written": any(each.strip() in self._written for each in hunk.old if WORD.search(each)),
            "line_similarity": max(fuzz.ratio(each.example.old.strip(), old) for each in used) / 100,
            "surroundings_similarity": max(fuzz.ratio(each.surroundings, around) for each in used) / 100,
            "has_the_same_indent": indent_of(hunk.old[0]) == indent_of(example.old),
            "changes_the_same_words": (removed, added) == _changed_words(example_change),
            "grows_differently": len(hunk.new) == 1 and len(new) - len(old) != growth,
            "unbalances_brackets": _opened_brackets(hunk) != _opened_brackets(example_change),
            "result_is_in_the_file": new not in old and new in file.text,
            "adds_a_word": bool(added),
            "log_times_added": math.log1p(min((self._times_added[each] for each in added), default=0)),
            "defines_a_name_again": any(map(is_defined, redefined & added)),
            "keeps_a_removed_word": any(
                self._times_removed[each] > self._times_added[each] for each in old_words - removed
            ),
            "log_uses_of_removed_word": math.log(min((file.words[each] for each in removed), default=1)),
            "log_length_of_removed_word": math.log1p(max(map(len, removed), default=0)) if hunk.new else 0,
            "log_deleted_lines": 0 if hunk.new else math.log(len(hunk.old)),
            "deletes_in_another_file": not hunk.new and not is_here,
            "deletes_an_undefined_name": rule.kind is Kind.DELETED_LINES and bool(removed & self._undefined),
            "deletes_a_bare_use": deletes_a_use and len(old_words) <= _MOST_WORDS_OF_A_BARE_USE,
            "deletes_a_mention": deletes_a_use and rule.needle not in names_used_by(hunk.old[0]),
        }


@functools.lru_cache(maxsize=1024)
def _changed_words(hunk: Hunk) -> tuple[set[str], set[str]]:
    """The words that the change removes, and those that it adds."""
    old, new = (set(WORD.findall("\n".join(side))) for side in (hunk.old, hunk.new))
    return old - new, new - old


def _defined_in(lines: Sequence[str]) -> set[str]:
    return {name for line in lines[:_MOST_SEARCHED_LINES] for name in names_defined_by(line)}


def _opened_brackets(hunk: Hunk) -> list[int]:
    """For each kind of bracket, how many more the change leaves open."""
    old, new = "".join(hunk.old), "".join(hunk.new)
    return [
        new.count(left) - new.count(right) - old.count(left) + old.count(right) for left, right in ("()", "[]", "{}")
    ]


def _is_close_copy(repeat: Repeat) -> bool:
    is_exact = repeat.evidence["is_whole"] and not repeat.evidence["is_analogy"] and repeat.kind is not Kind.OTHER_CASE
    return bool(is_exact) and repeat.evidence["line_similarity"] > 0.8


def _is_analogy(rule: Rule, hunk: Hunk) -> bool:
    return isinstance(rule, BlockRule) and list(map(str.strip, hunk.old)) != list(map(str.strip, rule.old))


def _surroundings(lines: Sequence[str], hunk: Hunk) -> str:
    return "\n".join(map(str.strip, lines[max(0, hunk.line - 2) : hunk.line + len(hunk.old) + 2]))[:1000]


class _File:
    def __init__(self, text: str) -> None:
        self.text, self.lines, self.words = text, text.split("\n"), collections.Counter(WORD.findall(text))
        self._ends = list(itertools.accumulate(len(line) + 1 for line in self.lines))
        self._stripped = [line.strip() for line in self.lines]
        self.outline = Outline(self.lines)
        self._changes = weakref.WeakKeyDictionary[Rule, list[Hunk]]()

    def changes_by(self, rule: Rule) -> list[Hunk]:
        if (changes := self._changes.get(rule)) is None:
            search = self._lines_like if isinstance(rule, BlockRule) and rule.new else self._lines_with
            numbers = itertools.islice(search(rule.needle), _MOST_SEARCHED_LINES)
            changes = self._changes[rule] = [hunk for each in numbers if (hunk := rule.change_at(self.lines, each))]
        return changes

    def _lines_like(self, needle: str) -> Iterator[int]:
        found = process.extract(
            needle, self._stripped, scorer=fuzz.ratio, score_cutoff=LEAST_LIKENESS, limit=_MOST_SIMILAR_LINES
        )
        return iter(sorted(number for _, _, number in found))

    def _lines_with(self, needle: str) -> Iterator[int]:
        offset = 0
        while (offset := self.text.find(needle, offset)) >= 0:
            yield (number := bisect.bisect_right(self._ends, offset))
            offset = self._ends[number]


# Between two searches, most files stay as they were.
_indexed = functools.lru_cache(maxsize=32)(_File)
