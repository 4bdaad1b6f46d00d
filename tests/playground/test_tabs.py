"""Two tabs of one browser, which share its storage."""

import pytest

from tests.playground.browsers import expect
from tests.playground.user import User

pytestmark = [pytest.mark.full, pytest.mark.parametrize("screen", ["desktop"])]

REPLY = "First one thing, and then quite another."


@pytest.fixture
def other_tab(chromium, screen, user):
    with User(chromium, screen, user.url, user.page.context) as other_tab:
        expect(other_tab.page.locator("#editor-status")).to_have_text("No suggestion here")
        yield other_tab


def test_a_click_in_another_tab_keeps_the_code_and_an_edit_there_adds_to_it(user, other_tab):
    user.write("kept = 1")
    other_tab.touch(other_tab.code.locator("div").first)
    user.page.reload()
    expect(user.code).to_have_text("kept = 1")
    other_tab.keyboard.press("End")
    other_tab.keyboard.type("2")
    expect(user.code).to_have_text("kept = 12")


def test_a_message_in_another_tab_keeps_the_turns_and_the_reply_that_is_running(user, other_tab, script):
    for tab in (user, other_tab):
        tab.show("Chat")
    script.say(REPLY, hold_after=20)
    user.send("One?")
    expect(user.page.locator(".answer")).to_contain_text("First")
    other_tab.send("Two?")
    expect(user.page.locator(".question")).to_have_text(["One?", "Two?"])
    script.release()
    for tab in (user, other_tab):
        expect(tab.page.locator(".answer")).to_have_text([REPLY, REPLY])
        expect(tab.page.locator("[aria-busy=true]")).to_have_count(0)
    user.page.reload()
    expect(user.page.locator(".question, .answer")).to_have_text(["One?", REPLY, "Two?", REPLY])
    expect(user.page.locator(".mark")).to_have_text(["", ""])

    other_tab.push("New chat")
    expect(user.page.locator(".turn")).to_have_count(0)
