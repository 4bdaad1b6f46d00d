"""What is found for a cursor."""

import asyncio
import random
import re
from pathlib import Path

import pytest

from llms.cli.cases import cut_holes
from tests.support.projects import DEFINITION, IMPORT, SHAPES, write_files

REAL = Path(asyncio.__file__).parent


def line_of(hole):
    return int(hole.name.rpartition(":")[2])


def places(passages):
    """Those of an outline are known only by their text, so each counts as all that it may span."""
    for passage in passages:
        lines = enumerate((REAL / passage.path).read_text().split("\n")[passage.line - 1 :], passage.line)
        for shown in passage.text.splitlines():
            yield passage.path, next(number for number, line in lines if line.startswith(shown))


@pytest.mark.full
@pytest.mark.parametrize("path", ["{}", "", "/elsewhere/asyncio/{}", "lib\\asyncio\\{}", "untitled.py"])
@pytest.mark.parametrize("is_edited", [False, True])
def test_the_place_of_the_cursor_is_never_retrieved(read, path, is_edited):
    repository, chance, found = read(REAL), random.Random(0), 0
    for hole in cut_holes(REAL, 60, True, None, seed=len(path)):
        above, below = hole.prefix.split("\n"), hole.suffix.split("\n")
        if is_edited:  # and formatted since it was saved, and sent by a client that keeps only near lines
            above = [*above[-100:-1], *(f"added_{n} = {n}" for n in range(chance.randrange(12))), above[-1]]
            below = ["", *below[chance.randrange(1, 4) : 64]]
            above, below = ([line.replace("'", '"').replace(", ", ",") for line in side] for side in (above, below))
        passages = repository.passages("\n".join(above), "\n".join(below), path.format(hole.path))
        assert (hole.path, line_of(hole)) not in set(places(passages))
        found += bool(passages)
    assert found > 55


def test_a_line_that_another_file_has_in_a_like_place_is_found(read):
    repository, holes = read(REAL), cut_holes(REAL, 300, False, None, seed=1)
    texts = {path.name: path.read_text() for path in REAL.glob("*.py")}
    copied = [
        hole
        for hole in holes
        for two_lines in [re.search(r"\S.*\n.*\Z", hole.prefix + hole.expected)]
        if two_lines and any(two_lines[0] in text for name, text in texts.items() if name != hole.path)
    ]
    found = [
        hole
        for hole in copied
        if any(hole.expected in each.text for each in repository.passages(hole.prefix, hole.suffix, hole.path)[:8])
    ]
    assert len(found) >= 0.75 * len(copied) > 10


def test_what_is_found_stays_put_while_a_line_is_typed(read):
    repository, other = read(REAL), read(REAL)
    for hole in cut_holes(REAL, 20, False, None, seed=2):
        typed = other.passages(hole.prefix + hole.expected, ")" + hole.suffix, hole.path)
        assert repository.passages(hole.prefix, hole.suffix, hole.path) == typed


@pytest.mark.parametrize(
    ("other", "text", "path", "prefix"),
    [
        ("shapes.py", SHAPES, "main.py", IMPORT),
        ("shapes.py", SHAPES, "", IMPORT),
        ("lib/shapes.py", SHAPES, "main.py", "from lib import shapes\n"),
        ("ring.js", "export function areaOfRing(a, b) {\n}\n", "a.ts", "import {\n  areaOfRing,\n} from './ring';\n"),
        ("ring.go", "package a\n\nfunc (r *Ring) Area(unit Unit) int {\n}\n", "a.go", "\tsize := first.Area(cm)\n"),
        ("ring.rs", "pub struct Ring {\n    inner: f32,\n}\n", "main.rs", "use crate::ring::Ring;\n"),
        ("Ring.java", "public class Ring {\n  int inner;\n}\n", "A.java", "import shapes.Ring;\n"),
        ("ring.h", "int area_of_ring(int a, int b);\n", "a.c", '#include "ring.h"\n'),
    ],
)
def test_the_definition_of_a_name_is_found(read, tmp_path, other, text, path, prefix):
    filler = "".join(f"unrelated_{n}\n" for n in range(10)) * (not prefix.startswith("\t"))
    passages = read(write_files(tmp_path, {other: text})).passages(prefix + filler, "\n", path)
    defining = next(line for line in text.splitlines() if "ring" in line.lower())
    assert [each.path for each in passages if defining in each.text][:1] == [other]


def test_of_two_definitions_the_imported_one_is_given(read, tmp_path):
    files = {
        "circles.py": "def area_of_ring(width):\n    pass\n",
        "shapes.py": SHAPES,
        "zones.py": "area_of_ring = None\n",
    }
    filler = "unrelated\n" * 10
    (passage,) = read(write_files(tmp_path, files)).passages(IMPORT + filler, "\n", "main.py")
    assert (passage.path, passage.line, passage.text.splitlines()[0]) == ("shapes.py", 4, DEFINITION)
