"""Two tabs of one browser, which share its storage."""

import pytest

from tests.playground.browsers import expect
from tests.playground.user import User, on_a_desktop

pytestmark = [pytest.mark.full, on_a_desktop]

REPLY = "First one thing, and then quite another."


@pytest.fixture
def other_tab(chromium, screen, user):
    with User(chromium, screen, user.url, user.page.context) as other_tab:
        expect(other_tab.page.locator("#editor-status")).to_have_text("No suggestion here")
        yield other_tab


def test_a_second_tab_leaves_the_code_caret_path_undo_and_options_of_the_first(user, other_tab):
    user.write("kept = 1")
    user.keyboard.type(" + 2")
    user.keyboard.press("Home")
    user.set_options(top_p="0.5")
    other_tab.write("other")
    other_tab.field("File path").fill("other.go")
    other_tab.set_options(top_k="7")

    user.code.focus()
    user.keyboard.type("#")
    assert user.text == "#kept = 1 + 2"
    for _ in range(2):
        user.keyboard.press("Control+z")
    assert user.text == "kept = 1 + "
    for tab, kept in ((user, ("kept = 1 + ", "example.py", "0.5", "")), (other_tab, ("other", "other.go", "", "7"))):
        tab.page.reload()
        tab.open_panel("Options")
        fields = [tab.field(name).input_value() for name in ("File path", "top_p", "top_k")]
        assert (tab.text, *fields) == kept


def test_a_new_tab_starts_from_the_last_edit_though_another_tab_was_clicked(chromium, screen, user, other_tab):
    user.write("kept = 1")
    other_tab.touch(other_tab.code.locator("div").first)
    expect(User(chromium, screen, user.url, user.page.context).code).to_have_text("kept = 1")


def test_each_tab_has_its_own_chat(user, other_tab, script):
    script.say(REPLY)
    for tab, question in ((user, "One?"), (other_tab, "Two?")):
        tab.show("Chat")
        tab.send(question)
        expect(tab.page.locator(".question, .answer")).to_have_text([question, REPLY])
    other_tab.push("New chat")
    user.page.reload()
    expect(user.page.locator(".question, .answer")).to_have_text(["One?", REPLY])
