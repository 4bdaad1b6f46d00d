"""The choice among a server's models."""

import pytest

from tests.playground.browsers import expect
from tests.support.waiting import wait_until

pytestmark = pytest.mark.full


@pytest.fixture
def facts(user):
    return user.page.locator("#model-facts")


def test_the_chosen_model_gets_the_code_in_its_own_format(user, facts):
    prompt, warning = user.field("The whole prompt"), user.page.get_by_text("cannot fill in the middle")
    expect(facts).to_have_text("FIM: qwen · 4,096 tokens")
    expect(warning).to_be_hidden()
    user.write("before = \nafter = 2")
    for key in ("Control+Home", "End", "Control+Enter"):
        user.keyboard.press(key)
    user.open_panel("Context")
    expect(prompt).to_contain_text("<|fim_suffix|>\nafter = 2")

    user.field("Model").select_option(label="talker")
    expect(facts).to_have_text("No FIM · 2,048 tokens")
    expect(prompt).not_to_contain_text("after")
    expect(prompt).to_contain_text("before")
    user.push("Context")
    expect(warning).to_be_visible()


def test_chat_starts_with_the_model_for_chat_and_each_view_keeps_its_choice(user, script):
    script.say("Hello.")
    expect(user.field("Model").locator("option")).to_have_text(["coder", "talker"])
    expect(user.model).to_have_text("coder")
    user.show("Chat")
    expect(user.model).to_have_text("talker")
    user.send("Hi.")
    user.open_panel("Context")
    expect(user.field("The whole prompt")).to_have_text("talker user: Hi. assistant:")

    user.field("Model").select_option(label="coder")
    user.send("And you?")
    expect(user.field("The whole prompt")).to_contain_text("coder user: Hi.")
    user.show("Probabilities")
    user.field("Model").select_option(label="talker")
    user.page.reload()
    for view, model in {"Editor": "coder", "Probabilities": "talker", "Chat": "coder"}.items():
        user.show(view)
        expect(user.model).to_have_text(model)


def test_a_model_that_has_to_be_loaded_says_so_until_it_answers(user, script, scripted_server, facts):
    scripted_server.post("/api/generate", {"model": "team/talker", "keep_alive": 0})
    wait_until(lambda: not user.page.request.get(f"{user.url}/v1/models/team/talker").json()["loaded"])
    user.show("Chat")
    user.page.reload()
    expect(facts).to_have_text("No FIM · 2,048 tokens")
    script.say(reply := "Hello. " * 3, hold_after=0)
    user.send("Hi.")
    expect(facts).to_have_text("Loading the model…")
    script.say(reply, hold_after=14)
    expect(user.page.locator(".answer")).to_contain_text("Hello.")
    expect(facts).to_have_text("No FIM · 2,048 tokens")
