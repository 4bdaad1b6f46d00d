"""Next edits from keystrokes, with a model whose opinion the test chooses."""

import asyncio
import random

import pytest
from lsprotocol import types

from llms.lsp.document import Document
from llms.lsp.next_edits.history import History, Hunk, hunks_between
from llms.lsp.next_edits.inline_edits import smallest_edit
from llms.lsp.next_edits.predictor import Predictor
from llms.lsp.next_edits.rules import BlockRule, rules_of

TOTAL = """def total(items):
    count = 0
    for item in items:
        count += item.size
    print(count)
    return count
"""


class Session:
    """Stands for both the editor and the server. Its model favours the second text of each pair by `approval`."""

    def __init__(self, *texts, approval=20):
        self.approval, self.scored, self.line = approval, [], 0
        self.documents = [Document(None, text, "utf-16", f"{number}.py") for number, text in enumerate(texts)]
        self.predictor, self.current = Predictor(self, self), self.documents[0]
        for document in self.documents:
            self.predictor.open(document)

    async def names(self):
        return ["coder"]

    async def logprob(self, prompt, continuation):
        self.scored.append(continuation)
        return -50 if len(self.scored) % 2 else self.approval - 50

    async def may_send(self, document, is_edited):
        return True

    def type(self, old, new):
        """Deletes the first `old`, a key at a time, and types `new` in its place."""
        before, _, after = self.current.text.partition(old)
        for middle in [old[:size] for size in reversed(range(len(old)))] + [new[: n + 1] for n in range(len(new))]:
            self.current.text = before + middle + after
            self.predictor.note_change(self.current)
        self.line = before.count("\n")

    def offer(self):
        return asyncio.run(self.predictor.predict(self.current, self.line, 0))

    def accept_all(self):
        while offer := self.offer():
            span, text = smallest_edit(offer.document, offer.hunk)
            self.current, self.line = offer.document, span.start.line
            self.current.apply(types.TextDocumentContentChangePartial(span, text))
            self.predictor.note_change(self.current)
        return [document.text for document in self.documents]


def test_keystrokes_in_one_place_join_into_one_edit_and_an_undo_removes_it():
    history, document = History(), Document(None, "a = 1\nb = 2\nc = 3\n", "utf-16")
    history.open(document)

    def edits_after(*texts):
        for document.text in texts:
            history.note_change(document)
        return [(hunk.old, hunk.new) for edit in history.edits for hunk in edit.hunks]

    first = (("a = 1",), ("a = 42", "z"))
    typed = ("a = \nb = 2\nc = 3\n", "a = 4\nb = 2\nc = 3\n", "a = 42\nb = 2\nc = 3\n", "a = 42\n\nb = 2\nc = 3\n")
    assert edits_after(*typed, "a = 42\nz\nb = 2\nc = 3\n") == [first]
    assert edits_after("a = 42\nz\nb = 2\nc = 30\n") == [first, (("c = 3",), ("c = 30",))]
    assert edits_after("a = 42\nz\nb = 2\nc = 3\n") == [first]


CALLS = "".join(f"def test_{name}():\n    reply = fetch({name}, cache[0])\n    check(reply)\n\n" for name in "abc")
REPEATS = {
    "a rename": (TOTAL, "count", "amount", TOTAL.replace("count", "amount")),
    "CRLF and emoji": (
        (odd := TOTAL.replace("\n", "\r\n").replace("print(", "print('😀', ")),
        *("count", "amount", odd.replace("count", "amount")),
    ),
    "a new argument": (CALLS, "0])", "0], retries=3)", CALLS.replace("0])", "0], retries=3)")),
    "text around other text": (
        "first: Optional[int] = None\nsecond: Optional[list[str]] = None\n",
        *("Optional[int]", "int | None", "first: int | None = None\nsecond: list[str] | None = None\n"),
    ),
    "a deleted line": (CALLS, "    check(reply)\n", "", CALLS.replace("    check(reply)\n", "")),
    "a backslash": (CALLS, "check(", 'check("\\1\\g", ', CALLS.replace("check(", 'check("\\1\\g", ')),
}


@pytest.mark.parametrize(("text", "old", "new", "expected"), REPEATS.values(), ids=REPEATS)
def test_an_edit_is_carried_through_the_file(text, old, new, expected):
    session = Session(text)
    session.type(old, new)
    assert session.accept_all() == [expected]


@pytest.mark.parametrize(
    ("text", "old", "new", "places"),
    [
        (TOTAL, " count", " self.count", ("{} = 0", "{} += item")),
        (CALLS, "check(reply)", "check(reply)\n    reply.close()", ("{}\n\ndef test_b", "{}\n\ndef test_c")),
    ],
    ids=["a name that grows", "an inserted line"],
)
def test_a_weaker_pattern_is_offered_after_its_second_example(text, old, new, places):
    session = Session(text, approval=0)
    for place in places:
        assert session.offer() is None
        session.current.text = session.current.text.replace(place.format(old), place.format(new))
        session.predictor.note_change(session.current)
    session.approval = 20
    assert session.offer().hunk.new[-1].strip() in ("reply.close()", "return self.count", "print(self.count)")


def test_a_rename_goes_back_for_the_definition_and_on_to_the_other_files():
    other = "for item in rest:\n    count += item.size\n"
    session = Session(TOTAL, other)
    session.type("count +=", "amount +=")
    assert session.accept_all() == [each.replace("count", "amount") for each in (TOTAL, other)]


FAR = "\n" * 5
RENAMES = {
    "a variable": (
        "def total(items):\n    @ = 0" + FAR + "    log.info('%d bytes were read in all', @)" + FAR + "    return @\n"
        "\ndef other(text):\n    return text.count('x')\n",
    ),
    "a parameter": ("def repeat(text, @):" + FAR + "    text.count = @" + FAR + "    return [text] * max(@, 1)\n",),
    "a function, in two files": (
        "print('The total is', @(sys.argv))" + FAR + "def @(items):\n    pass\n",
        "from sums import LIMIT, @" + FAR + "assert all(@(row) < LIMIT for row in table)\n",
    ),
    "a field": ("class Basket:\n    @: int = 0" + FAR + "    def is_empty(self):\n        return not self.@\n",),
    "Go": ("func Sum() int {\n\t@ := 0" + FAR + "\tlog.Printf(format, time.Now(), @)\n}\n",),
    "Rust": ("fn sum() {\n    let mut @ = 0;" + FAR + "    Ok(Summary::new(&self.path, @))\n}\n",),
    "Java": ("public int sum() {\n  int @ = 0;" + FAR + "  return Math.max(this.floor, @);\n}\n",),
}


@pytest.mark.parametrize("texts", RENAMES.values(), ids=RENAMES)
def test_a_renamed_definition_is_followed_by_its_own_uses_however_unlike_their_lines(texts):
    session = Session(*(text.replace("@", "count") for text in texts), approval=0)
    session.type(*(("def count", "def amount") if "def @" in texts[0] else ("count", "amount")))
    assert session.accept_all() == [text.replace("@", "amount") for text in texts]


def test_a_renamed_definition_leaves_the_same_word_in_prose_alone():
    lines = (
        "def total(items):\n    @ = 0",
        "    log('no count was given')  # a count of zero",
        '    return f"{@} in all"\n',
    )
    session = Session(FAR.join(lines).replace("@", "count"), approval=0)
    session.type("count", "amount")
    assert session.accept_all() == [FAR.join(lines).replace("@", "amount")]


@pytest.mark.parametrize(("opening", "closing"), [('"""', '"""'), ("'''", "'''"), ("/*", "*/")])
def test_a_renamed_definition_leaves_docstrings_and_block_comments_alone(opening, closing):
    text = f"def @(text):{FAR}    {opening}\n    Use percent signs to quote a string.\n    {closing}{FAR}print(@(1))\n"
    session = Session(text.replace("@", "quote"), approval=0)
    session.type("quote", "escaped")
    assert session.accept_all() == [text.replace("@", "escaped")]


def test_a_statement_goes_once_the_definition_that_it_uses_is_deleted():
    kept = "import json\n{}\ndef load(path):\n{}    return json.load(path)\n"
    session = Session(kept.format("from checks import verify\n", "    verify(path)\n"))
    session.current.text = session.current.text.replace("from checks import verify\n", "")
    session.predictor.note_change(session.current)
    assert session.accept_all() == [kept.format("", "")]


NAMESAKES = (
    *("this.type(body);", "this?.type(body);", "self->type(body);", "Body::type(body);", ".type(body);"),
    *("send(type=body);", "send({type: body});", "send('type');", "send(); // type"),
)


@pytest.mark.parametrize("namesake", NAMESAKES)
@pytest.mark.parametrize("is_local", [True, False])
def test_a_deleted_variable_takes_its_uses_along_and_leaves_its_namesakes(namesake, is_local):
    definition, heading = "var type = guess();\n", "function reply(body) {\n"
    top = f"{heading}  {definition}" if is_local else definition + heading
    text = f"{top}  start();\n  {namesake}\n  wait();\n  log(...type);\n}}\n"
    session = Session(text)
    session.type(f"  {definition}" if is_local else definition, "")
    assert session.accept_all() == [f"{heading}  start();\n  {namesake}\n  wait();\n}}\n"]


def test_a_deleted_local_is_not_looked_for_outside_its_function():
    other = "def show(body):\n    start()\n    type(body)\n"
    text = "import os\n\ndef reply():\n    type = guess()\n    start()\n    log(type)\n\n" + other
    session = Session(text, other)
    session.type("    type = guess()\n", "")
    session.current.text = "#\n" * 9 + session.current.text
    session.predictor.note_change(session.current)
    assert session.accept_all() == ["#\n" * 9 + "import os\n\ndef reply():\n    start()\n\n" + other, other]


@pytest.mark.parametrize("marker", ["//", "///", "//!", "#", "#:", "--", ";;", "%", " *", "!", '"', "'", "REM"])
def test_a_rewrapped_comment_puts_no_marker_inside_another(marker):
    old = (f"{marker} Closes the file and then returns its size.",)
    new = (f"{marker} Closes the file and then", f"{marker} returns its size.")
    others = [f"{marker} returns nothing.", f"{marker} It then returns early."]
    changes = [rule.change_at(others, number) for rule, _ in rules_of(Hunk(0, old, new), old) for number in (0, 1)]
    assert [line for each in changes if each for line in each.new if line.count(marker.strip()) > 1] == []


def test_a_change_is_learnt_from_lines_that_were_rewrapped():
    hunk = Hunk(0, ("reply = fetch(url, timeout)",), ("reply = fetch(", "    url,", "    deadline,", ")"))
    changes = [rule.change_at(["wait(timeout)"], 0) for rule, _ in rules_of(hunk, hunk.old)]
    assert Hunk(0, ("wait(timeout)",), ("wait(deadline)",)) in changes


def test_one_statement_of_a_deleted_block_is_deleted_elsewhere():
    hunk = Hunk(0, ("start()", "if verbose:", "    report()"), ())
    changes = [rule.change_at(["  if verbose:", "      report()"], 0) for rule, _ in rules_of(hunk, hunk.old)]
    assert Hunk(0, ("  if verbose:", "      report()"), ()) in changes


ANALOGIES = {
    "a name that moves": (
        ["with Client(app=echo) as client:"],
        ["transport = Transport(app=echo)", "with Client(transport) as client:"],
        ["    with Client(app=crash) as client:"],
        ["    transport = Transport(app=crash)", "    with Client(transport) as client:"],
    ),
    "a line with another name": (
        ["def test_get():"],
        ["def test_get() -> None:"],
        ["def test_put():"],
        ["def test_put() -> None:"],
    ),
    "a line with no name": (["):"], [") -> None:"], ["    ):"], ["    ) -> None:"]),
    "a line with part of the change": (
        ["app.get('/users', function(req, res, next){"],
        ["app.get('/users', function (req, res) {"],
        ["app.get('/posts', function (req, res, next){"],
        ["app.get('/posts', function (req, res) {"],
    ),
    "a line that differs just there": (
        ["wait(job, seconds=1)"],
        ["wait(job, seconds=2)"],
        ["wait(job, seconds=3)"],
        None,
    ),
    "a line that is changed already": (["import json"], ["import json  # noqa"], ["import math  # noqa"], None),
}


@pytest.mark.parametrize(("old", "new", "other", "expected"), ANALOGIES.values(), ids=ANALOGIES)
def test_a_change_of_lines_carries_over_to_similar_lines(old, new, other, expected):
    (rule,) = [rule for rule, _ in rules_of(Hunk(0, tuple(old), tuple(new)), old) if isinstance(rule, BlockRule)]
    hunk = rule.change_at(other, 0)
    assert (hunk and list(hunk.new)) == expected


@pytest.mark.parametrize("use", ["print(count)", 'print("total", count)', "return count"])
def test_the_use_of_a_renamed_variable_is_renamed_and_never_deleted(use):
    text = f"def total(items):\n    count = 0\n    {use}\n"
    session = Session(text)
    session.type("count", "amount")
    assert session.accept_all() == [text.replace("count", "amount")]


def test_the_nearest_place_is_offered_before_a_likelier_one():
    session = Session(TOTAL + "\n" + TOTAL)
    session.type("count", "amount")
    assert session.offer().hunk.line == 3


def test_the_model_does_not_read_the_old_name_below_a_rename():
    session = Session(TOTAL)
    session.type("count", "amount")
    session.offer()
    assert session.scored == ["\n        count += item.size\n", "\n        amount += item.size\n"]


def test_nothing_is_offered_that_the_model_finds_unlikely():
    session = Session(TOTAL, approval=-20)
    session.type("count", "amount")
    assert session.offer() is None
    assert "amount += item.size" in session.scored[1]


def test_the_model_is_not_asked_where_nothing_repeats():
    session = Session(TOTAL)
    session.type("print", "log")
    assert (session.offer(), session.scored) == (None, [])


def test_an_offer_stays_until_the_user_edits_elsewhere():
    session = Session(CALLS)
    session.type("check", "verify")
    assert [session.offer().hunk.line, session.offer().hunk.line] == [6, 6]
    session.type("def", "@slow\ndef")
    assert session.offer().hunk.line == 11


def test_the_smallest_edit_gives_the_same_text_as_the_hunk():
    chance = random.Random(0)
    for _ in range(500):
        old, new = (chance.choices(["", "a b", "a 😀b", "  ab", "c"], k=chance.randint(1, 4)) for _ in range(2))
        document = Document(None, chance.choice(["\n", "\r\n"]).join(old), chance.choice(["utf-8", "utf-16"]))
        for hunk in hunks_between(old, new)[:1]:
            document.apply(types.TextDocumentContentChangePartial(*smallest_edit(document, hunk)))
            expected = [*old[: hunk.line], *hunk.new, *old[hunk.line + len(hunk.old) :]]
            assert document.text.replace("\r\n", "\n") == "\n".join(expected)
