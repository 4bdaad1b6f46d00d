"""Guesses a file's blocks and where its names are defined, from indents and keywords that most languages share."""

import functools
import re
from collections.abc import Iterator, Sequence

LONGEST_LINE = 240
WORD = re.compile(r"\w+")
IMPORT = re.compile(r"\s*(?:from \S+ import|import|(?:pub )?use|#include) ")
_FUNCTION = re.compile(r"\b(?:def|fn|func|function)\b[^(]*\(|^\s*(?:public|private|protected|static|void) [^=]*\(")
# Functions, types and attributes can be used from outside the block that defines them.
_MEMBER = re.compile(
    r"\b(?:def|class|fn|func|function|type|struct|enum|trait|interface) (?:\([^)]*\) )?(\w+)"
    r"|^\s*(?:self|this|cls)\.(\w+)(?:: [^=]+)? = "
    r"|^\s*(?:public|private|protected|static|void) [^=(]*?(\w+)(?:\(| =|;)"
)
_VARIABLES = re.compile(
    r"\b(?:let mut|let|var|const|for|as) \(?(\w+(?:, \w+)*)"
    r"|^\s*(?:[\w<>\[\]]+ \*?)?(\w+(?:, \w+)*)(?: :?= |: \S)"
)
_PARAMETER = re.compile(r"(?:[(,]|^)\s*[*&]*(\w+)|(?<=[\w>\]] )(\w+)[,)]")
# Strings and comments. After an operand, `//` may be Python's division.
_PROSE = re.compile(r"""("[^"]*"|'[^']*'|`[^`]*`)|(?:(?<!\S)# |(?:^|[;,{}])\s*//).*""")
# Follows no `.`, `->` or `::`. Two dots make a range, and three a spread.
NOT_AN_ATTRIBUTE = r"(?<![^.]\.)(?<!^\.)(?<!->)(?<!::)"
_LONG_PROSE = re.compile(r"""("{3}|'{3}).*?\1|^[ \t]*/\*.*?\*/""", re.DOTALL | re.MULTILINE)
_COMMENT = re.compile(
    r"""^\s*(?://|/\*|#|--|;|%|<!--|(?:\*+/?|!|(?i:rem))(?!\S)|"(?!.*")|'(?!.*'))"""  # a line of its own
    r"|\s(?://|#|--)\s"  # after code
)


def indent_of(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def names_defined_by(line: str) -> set[str]:
    return set.union(*_definitions(line, ""))


def names_used_by(line: str) -> set[str]:
    """The line's words, without those of its comment and its plain strings."""
    return set(WORD.findall(_without_prose(line)))


def uses_variable(line: str, name: str) -> bool:
    """Whether the line's code has the name by itself, and not just as an attribute, a key or a keyword argument."""
    code = re.sub(rf"(?:^|[(,{{])\s*{name}(?::(?![:=])|=(?![=>]))", " ", _without_prose(line))
    return bool(re.search(rf"{NOT_AN_ATTRIBUTE}\b{name}\b", code))


def may_have_a_comment(line: str) -> bool:
    """The language is unknown, so an operator that is another language's comment marker counts too."""
    return bool(_COMMENT.search(line))


def _without_prose(line: str) -> str:
    # A string with a brace or a dollar sign may hold code.
    return _PROSE.sub(lambda found: found[0] if re.search("[{$]", found[1] or "") else " ", line)


@functools.lru_cache(maxsize=4096)
def _definitions(line: str, heading: str) -> tuple[set[str], set[str]]:
    """The names that a line defines for the whole file, and for its function. `heading` opens the line's block."""
    if len(line) > LONGEST_LINE:
        return set(), set()
    if found := IMPORT.match(line):
        return set(WORD.findall(line, found.end())), set()
    if IMPORT.match(heading):
        return set(WORD.findall(line)), set()
    members, variables = (
        {name for each in pattern.finditer(line) for name in WORD.findall(each[each.lastindex or 0])}
        for pattern in (_MEMBER, _VARIABLES)
    )
    if found := _FUNCTION.search(line):
        variables.update(map("".join, _PARAMETER.findall(line[found.end() :])))
    elif heading.endswith("(") and _FUNCTION.search(heading) and line.endswith(","):
        variables.update(map("".join, _PARAMETER.findall(line)))
    return members, variables


def statement_end(lines: Sequence[str], start: int) -> int:
    """The line after the statement that starts there, with its body and its closing bracket."""
    depth, end = len(indent_of(lines[start])), start + 1
    for number in range(start + 1, len(lines)):
        if line := lines[number].strip():
            own = len(indent_of(lines[number]))
            if own < depth or (own == depth and line[0] not in ")]}"):
                break
            end = number + 1
    return end


class Outline:
    def __init__(self, lines: Sequence[str]) -> None:
        self._lines = lines
        self._scopes: dict[str, set[int | None]] = {}

    def is_defined(self, name: str, number: int) -> bool:
        """Whether the file has a definition of the name that the line can see."""
        if name not in self._scopes:
            self._scopes[name] = set(self._scopes_of(name))
        return not self._scopes[name].isdisjoint([None, *self._functions_around(number)])

    def is_local(self, name: str, number: int) -> bool:
        """Whether the line defines the name for its function alone."""
        return name in _definitions(self._lines[number], "")[1] and any(True for _ in self._functions_around(number))

    def is_global_variable(self, name: str, number: int) -> bool:
        """Whether the line imports the name, or assigns it outside any block."""
        line = self._lines[number]
        return bool(IMPORT.match(line)) or (not indent_of(line) and name in _definitions(line, "")[1])

    def is_prose(self, number: int) -> bool:
        """Whether the line lies in a docstring or a block comment, and holds no placeholder or doctest."""
        return not WORD.search(self._code[number]) and not re.search(r"[{$]|>>>", self._lines[number])

    @functools.cached_property
    def _code(self) -> list[str]:
        return _LONG_PROSE.sub(lambda found: "\n" * found[0].count("\n"), "\n".join(self._lines)).split("\n")

    def function_at(self, number: int) -> range:
        """The lines of the innermost function that holds the line. There must be one."""
        start, end = next(self._functions_around(number)), number + 1
        while end < len(self._lines) and self._headings[end] >= start:
            end += 1
        return range(start, end)

    def _functions_around(self, number: int) -> Iterator[int]:
        """The first lines of the functions that hold the line, from the innermost."""
        while number >= 0:
            if _FUNCTION.search(self._lines[number][:LONGEST_LINE]):
                yield number
            number = self._headings[number]

    def _scopes_of(self, name: str) -> Iterator[int | None]:
        for number, line in enumerate(self._lines):
            if name in line:
                heading = self._headings[number]
                members, variables = _definitions(line, self._lines[heading][:LONGEST_LINE] if heading >= 0 else "")
                if name in members:
                    yield None
                elif name in variables:
                    yield next(self._functions_around(number), None)

    @functools.cached_property
    def _headings(self) -> list[int]:
        """For each line, the one that opens its block, or -1."""
        headings, blocks = [], [(-1, -1)]
        for number, line in enumerate(self._lines):
            text = line.lstrip()
            # A signature's last line, or a brace below it, still belongs to the function.
            opens = text and text[0] not in "){"
            while opens and blocks[-1][0] >= len(line) - len(text):
                blocks.pop()
            headings.append(blocks[-1][1])
            if opens:
                blocks.append((len(line) - len(text), number))
        return headings
