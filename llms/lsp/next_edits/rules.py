"""Generalises an edit into rules that can make the same change elsewhere."""

import difflib
import enum
import functools
import itertools
import re
from collections.abc import Iterator, Sequence

import attrs
from rapidfuzz import fuzz, process

from llms.lsp.next_edits.history import Hunk, hunks_between
from llms.lsp.next_edits.outline import (
    LONGEST_LINE,
    WORD,
    indent_of,
    may_have_a_comment,
    names_defined_by,
    statement_end,
)

_MOST_BLOCK_LINES, _MOST_DELETED_LINES, _MOST_PAIRED_LINES, _MOST_SPLIT_LINES = 12, 60, 20, 200
_MOST_WILDCARDS = 3
# Percentages: for a line, or rewrapped lines, to be the edited form of others, and for a change to carry over.
_LEAST_SIMILARITY, _LEAST_UNWRAPPED_SIMILARITY, LEAST_LIKENESS = 50, 70, 60

_TOKEN = re.compile(r"\w+|[^\S\n]+|.|\n")
_NAME = re.compile(r"[^\W\d]\w*")
_WORD_OF_A_NAME = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_WRAP = re.compile(r"(?<=[(\[{])\n|,?\n(?=[)\]}])")
_OPENING, _CLOSING = ("(", "[", "{"), (")", "]", "}")
_PLAIN = r"[^()\[\]{}]"
# Any text whose brackets are balanced, two deep.
_WILDCARD = rf"((?:{_PLAIN}|[(\[{{](?:{_PLAIN}|[(\[{{]{_PLAIN}*+[)\]}}])*+[)\]}}])+?)"


class Kind(enum.Enum):
    RENAME = enum.auto()
    """One name becomes another."""
    OTHER_CASE = enum.auto()
    """A renamed name's twin in another case style is renamed too."""
    SUBSTITUTION = enum.auto()
    """A run of tokens becomes another."""
    TEMPLATE = enum.auto()
    """Text changes around other text, as when a call gains an argument."""
    REPLACED_LINES = enum.auto()
    DELETED_LINES = enum.auto()
    INSERTED_LINES = enum.auto()
    DELETED_USE = enum.auto()
    """A statement is deleted that uses a name whose definition was deleted."""


@attrs.frozen
class LineRule:
    """A change within a line."""

    kind: Kind
    needle: str
    """Text that any line has which the rule changes, for a quick search."""
    pattern: str
    replacement: str
    """A template for `re.sub`."""
    result: str
    """A pattern for text that has been changed already, and may still match `pattern`."""

    def change_at(self, lines: Sequence[str], number: int) -> Hunk | None:
        new = self.applied_to(old := lines[number])
        return Hunk(number, (old,), (new,)) if new != old else None

    def applied_to(self, line: str) -> str:
        if self.needle not in line or len(line) > LONGEST_LINE:
            return line
        done = [each.span() for each in re.finditer(self.result, line)]

        def replace(found: re.Match[str]) -> str:
            is_done = any(start <= found.start() and found.end() <= end for start, end in done)
            return found[0] if is_done else found.expand(self.replacement)

        return re.sub(self.pattern, replace, line)


@attrs.frozen
class BlockRule:
    """A change of whole lines, which carries over to lines like them. It keeps them without their shared indent."""

    kind: Kind
    old: tuple[str, ...]
    new: tuple[str, ...]

    @property
    def needle(self) -> str:
        return self.old[0].strip()

    def change_at(self, lines: Sequence[str], number: int) -> Hunk | None:
        indent = indent_of(lines[number]).removesuffix(indent_of(self.old[0]))
        end = number + len(self.old)
        found = tuple(lines[number:end])
        if len(found) < len(self.old) or max(map(len, found)) > LONGEST_LINE:
            return None
        old, new = (tuple(line and indent + line for line in side) for side in (self.old, self.new))
        if found != old:
            if not new or (merged := _by_analogy(*map("\n".join, (old, new, found)))) is None:
                return None
            new = tuple(merged.split("\n"))
        is_done = len(new) > len(old) and new in (
            tuple(lines[number : number + len(new)]),
            tuple(lines[max(0, end - len(new)) : end]),
        )
        return None if is_done else Hunk(number, found, new)


def _by_analogy(before: str, after: str, other: str) -> str | None:
    """What is to `other` as `after` is to `before`. None if `other` is unlike it, or differs just where it changed."""
    if fuzz.ratio(before, other) < max(LEAST_LIKENESS, fuzz.ratio(after, other)):
        return None
    old, new, tokens = (_TOKEN.findall(f"\0{text}\0") for text in (before, after, other))
    # Where the other text has a name of its own, the new text has that name too.
    swaps = [(*each.old, *each.new) for each in hunks_between(old, tokens) if len(each.old) == len(each.new) == 1]
    names = {mine: theirs for mine, theirs in swaps if mine.isidentifier() and mine in new and mine not in tokens}
    old, new = ([names.get(token, token) for token in side] for side in (old, new))
    differences = hunks_between(old, tokens)
    for change in reversed(hunks_between(old, new)):
        if change in differences:  # the other text has this part of the change already
            continue
        start, end = change.line, change.line + len(change.old)
        if any(start < each.line + len(each.old) and each.line < end for each in differences):
            return None
        start += sum(len(each.new) - len(each.old) for each in differences if each.line + len(each.old) <= start)
        tokens[start : start + len(change.old)] = change.new
    merged = "".join(tokens).strip("\0")
    return merged if merged != other else None


@attrs.frozen
class UseRule:
    """Deletes the statements that use a name."""

    needle: str
    kind = Kind.DELETED_USE

    def change_at(self, lines: Sequence[str], number: int) -> Hunk | None:
        old = tuple(lines[number : statement_end(lines, number)])
        is_use = self.needle in WORD.findall(old[0]) and old[0].lstrip()[0] not in ")]}"
        return (
            Hunk(number, old, ())
            if is_use and len(old) <= _MOST_BLOCK_LINES and max(map(len, old)) <= LONGEST_LINE
            else None
        )


Rule = LineRule | BlockRule | UseRule


@attrs.frozen
class Example:
    """Lines that the user changed, from which a rule was made."""

    old: str
    new: str
    is_whole: bool
    """Whether the rule accounts for all that changed in them."""
    companions: tuple[LineRule, ...] = ()
    """The rules that account for the rest, if some do."""


def rules_of(hunk: Hunk, lines: Sequence[str]) -> Iterator[tuple[Rule, Example]]:
    """`lines` are those of the file before the change."""
    for old, new in _paired_lines(hunk):
        parts, wholes = _line_rules(old, new)
        together = tuple(dict.fromkeys(ways[0] for ways in parts if ways))
        adds_up = functools.reduce(lambda line, rule: rule.applied_to(line), together, old) == new
        for rule in dict.fromkeys(itertools.chain(*parts, wholes)):
            is_whole = rule.kind is Kind.OTHER_CASE or rule.applied_to(old) == new
            has_companions = adds_up and not is_whole and rule in together
            companions = tuple(each for each in together if each != rule) if has_companions else ()
            yield rule, Example(old, new, is_whole, companions)
    for kind, old_lines, new_lines in _blocks(hunk, lines):
        both = (*old_lines, *new_lines)
        indent = min((indent_of(line) for line in both if line), key=len, default="")
        most = _MOST_BLOCK_LINES if new_lines else _MOST_DELETED_LINES
        is_small = max(len(old_lines), len(new_lines)) <= most and max(map(len, both)) <= LONGEST_LINE
        if is_small and old_lines[0].strip() and all(line.startswith(indent) for line in both if line):
            sides = (tuple(line.removeprefix(indent) for line in side) for side in (old_lines, new_lines))
            yield BlockRule(kind, *sides), Example("\n".join(old_lines), "\n".join(new_lines), True)
    kept = set(WORD.findall("\n".join(hunk.new)))
    for first, *_ in _statements(hunk.old):
        for name in sorted(names_defined_by(first) - kept):
            if not _is_renamed(name, first, hunk.new):
                yield UseRule(name), Example(first, "", not hunk.new)


def _is_renamed(name: str, definition: str, new_lines: Sequence[str]) -> bool:
    """Whether one of the new lines is the definition under another name. Its uses are then to be kept."""
    pattern = r"\w+".join(map(re.escape, re.split(rf"\b{name}\b", definition.strip())))
    return any(re.fullmatch(pattern, line.strip()) for line in new_lines)


def _statements(lines: Sequence[str]) -> Iterator[tuple[str, ...]]:
    start = 0
    while start < min(len(lines), _MOST_SPLIT_LINES):
        end = statement_end(lines, start) if lines[start].strip() else start + 1
        if WORD.search(lines[start]):
            yield tuple(lines[start:end])
        start = end


def _blocks(hunk: Hunk, lines: Sequence[str]) -> Iterator[tuple[Kind, tuple[str, ...], tuple[str, ...]]]:
    """Each deleted statement also counts by itself. Inserted lines are tied to the line above, and to the one below."""
    new = [line.strip() for line in hunk.new[:_MOST_DELETED_LINES]]
    for statement in _statements(hunk.old):
        first = statement[0].strip()
        if statement != hunk.old and not process.extractOne(first, new, scorer=fuzz.ratio, score_cutoff=LEAST_LIKENESS):
            yield Kind.DELETED_LINES, statement, ()
    if hunk.old:
        yield Kind.REPLACED_LINES if hunk.new else Kind.DELETED_LINES, hunk.old, hunk.new
    elif any(map(str.strip, hunk.new)):
        for above in lines[max(0, hunk.line - 1) : hunk.line]:
            yield Kind.INSERTED_LINES, (above,), (above, *hunk.new)
        for below in lines[hunk.line : hunk.line + 1]:
            yield Kind.INSERTED_LINES, (below,), (*hunk.new, below)


def _paired_lines(hunk: Hunk) -> Iterator[tuple[str, str]]:
    """Each old line with the new line that it seems to have become, and rewrapped lines as one."""
    if max(len(hunk.old), len(hunk.new)) > _MOST_PAIRED_LINES:
        return
    # A comment ends with its line, so joining would put the next marker, or code, inside it.
    wrapped = [line for side in (hunk.old, hunk.new) if len(side) > 1 for line in side]
    can_be_joined = not any(map(may_have_a_comment, wrapped))
    if len(hunk.old) != len(hunk.new) and hunk.old and hunk.new and can_be_joined:
        old, new = _unwrapped(hunk.old), _unwrapped(hunk.new)
        if (
            old != new
            and fuzz.ratio(old, new) >= _LEAST_UNWRAPPED_SIMILARITY
            and max(len(old), len(new)) <= LONGEST_LINE
        ):
            yield old, new
    for index, old in enumerate(hunk.old if hunk.new else ()):
        if len(hunk.old) == len(hunk.new):
            new = hunk.new[index]
        else:
            new = max(hunk.new, key=lambda line: fuzz.ratio(old.strip(), line.strip()))
        is_alike = fuzz.ratio(old.strip(), new.strip()) >= _LEAST_SIMILARITY or len(hunk.old) == len(hunk.new) == 1
        if is_alike and old.strip() != new.strip() and max(len(old), len(new)) <= LONGEST_LINE:
            yield old, indent_of(old) + new.lstrip()


def _unwrapped(lines: Sequence[str]) -> str:
    """The lines as one, as they stood before a formatter wrapped them."""
    return _WRAP.sub("", "\n".join(map(str.strip, lines))).replace("\n", " ").strip()


def _line_rules(old_line: str, new_line: str) -> tuple[list[list[LineRule]], list[LineRule]]:
    """The ways to make each separate change in the line, and the ways to make all of them at once."""
    old, new = _TOKEN.findall(old_line.strip()), _TOKEN.findall(new_line.strip())
    steps = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    changes = [(start, end, "".join(new[first:last])) for tag, start, end, first, last in steps if tag != "equal"]
    wholes = list[LineRule]()
    if len(changes) > 1:
        start, end = changes[0][0], changes[-1][1]
        wholes += _substitutions(old, start, end, "".join(new[start : len(new) - len(old) + end]))
    if template := _template(old, changes):
        wholes.append(template)
    return [list(_substitutions(old, *change)) for change in changes], wholes


def _substitutions(tokens: Sequence[str], start: int, end: int, text: str) -> Iterator[LineRule]:
    """The run of tokens from `start` to `end` becomes `text`. A run with no name is widened to the nearest names."""
    run = "".join(tokens[start:end])
    if _NAME.fullmatch(run) and _NAME.fullmatch(text):
        yield _substitution(Kind.RENAME, run, text)
        yield from _other_cases(run, text)
    elif _NAME.search(run) or (run.isdigit() and len(run) > 1):
        yield _substitution(Kind.SUBSTITUTION, run, text)
    else:
        names = [index for index, token in enumerate(tokens) if _NAME.fullmatch(token)]
        for index in [each for each in names if each < start][-1:]:
            # The next token too, or `f(a` would match in `f(a.b`.
            left, right = "".join(tokens[index:start]), "" if run else "".join(tokens[end : end + 1])
            yield _substitution(Kind.SUBSTITUTION, left + run + right, left + text + right)
        for index in [each for each in names if each >= end][:1]:
            right = "".join(tokens[end : index + 1])
            yield _substitution(Kind.SUBSTITUTION, run + right, text + right)


def _substitution(kind: Kind, old: str, new: str) -> LineRule:
    return LineRule(kind, old, _whole_words(old), _literal(new), _whole_words(new) if old in new else "(?!)")


def _other_cases(old_name: str, new_name: str) -> Iterator[LineRule]:
    """After `user_id` becomes `account_id`, so may `userId`, `UserId` and `USER_ID`."""
    old, new = ([word.lower() for word in _WORD_OF_A_NAME.findall(name)] for name in (old_name, new_name))
    if not (old and new) or old == new or not (old_name + new_name).isascii():
        return

    def styles(words: list[str]) -> tuple[str, ...]:
        snake, pascal = "_".join(words), "".join(map(str.capitalize, words))
        return snake, snake.upper(), pascal, words[0] + pascal[len(words[0]) :]

    is_camel = "_" not in new_name and not new_name.isupper()
    spellings = list(zip(styles(old), styles(new), strict=True))
    # A name of one word is the same in snake case and in camel case, so the new name's own style wins.
    for before, after in dict(spellings if is_camel else spellings[::-1]).items():
        if before != old_name:
            yield _substitution(Kind.OTHER_CASE, before, after)


def _template(tokens: Sequence[str], changes: Sequence[tuple[int, int, str]]) -> LineRule | None:
    """A rule in which the unchanged text between the changes may be anything, from the enclosing call's name on."""
    start, end = changes[0][0], changes[-1][1]
    if not _NAME.search("".join(tokens[start : changes[0][1]])):
        opening = _enclosing_bracket(tokens, start)
        if opening and _NAME.fullmatch(tokens[opening - 1]):
            changes = [(opening - 1, opening + 1, "".join(tokens[opening - 1 : opening + 1])), *changes]
    if not (names := _NAME.findall("".join(token for first, last, _ in changes for token in tokens[first:last]))):
        return None
    old, new, replacement, wildcards, done = "", "", "", 0, changes[0][0]
    for first, last, text in changes:
        gap = "".join(tokens[done:first])
        if inner := re.fullmatch(rf"([\s(\[{{,.]*){_WILDCARD}([\s)\]}},]*)", gap) if _NAME.search(gap) else None:
            wildcards += 1
            pattern, kept = (
                re.escape(inner[1]) + _WILDCARD + re.escape(inner[3]),
                f"{inner[1]}\\g<{wildcards}>{inner[3]}",
            )
        else:
            pattern, kept = re.escape(gap), _literal(gap)
        old, new = old + pattern + re.escape("".join(tokens[first:last])), new + pattern + re.escape(text)
        replacement, done = replacement + kept + _literal(text), last
    if not 0 < wildcards <= _MOST_WILDCARDS or old.startswith(_WILDCARD):
        return None
    ending = f"(?={re.escape(tokens[end])})" if end < len(tokens) else "$"
    beginning = r"(?<!\w)" if re.match(r"\w", old) else ""
    ending = ending if old.endswith(_WILDCARD) else r"(?!\w)" if re.search(r"\w$", old) else ""
    result = new + ending if len(new) > len(old) else "(?!)"
    return LineRule(Kind.TEMPLATE, max(names, key=len), beginning + old + ending, replacement, result)


def _enclosing_bracket(tokens: Sequence[str], position: int) -> int | None:
    depth = 0
    for index in reversed(range(position)):
        depth += (tokens[index] in _CLOSING) - (tokens[index] in _OPENING)
        if depth < 0:
            return index
    return None


def _whole_words(text: str) -> str:
    return (r"\b" if re.match(r"\w", text) else "") + re.escape(text) + (r"\b" if re.search(r"\w$", text) else "")


def _literal(text: str) -> str:
    return text.replace("\\", "\\\\")
