import json

import pytest

from tests.playground.browsers import expect
from tests.playground.user import on_a_desktop

pytestmark = pytest.mark.full

REPLY = "First one thing, and then quite another."


@pytest.fixture
def user(user):
    user.show("Chat")
    user.field("Model").select_option(label="coder")
    return user


@pytest.fixture
def answers(user):
    return user.page.locator(".answer")


@pytest.fixture
def marks(user):
    return user.page.locator(".mark")


def test_a_reply_goes_on_while_the_editor_is_used(user, script, answers, marks):
    script.say(REPLY, hold_after=20)
    user.send("Tell me.")
    expect(answers).to_contain_text("First")
    user.show("Editor")
    user.touch(user.code)
    user.keyboard.type("x")
    user.keyboard.press("Escape")
    script.release()
    user.show("Chat")
    expect(answers).to_have_text(REPLY)
    expect(marks).to_be_empty()


def test_a_second_question_waits_for_the_first_reply(user, script, answers, marks):
    script.say(REPLY, hold_after=20)
    user.send("One?")
    user.send("Two?")
    expect(marks.last).to_contain_text("Waits")
    with user.page.expect_request(lambda request: "Two?" in (request.post_data or "")) as second:
        script.release()
    expect(answers).to_have_text([REPLY, REPLY])
    assert [message["content"] for message in second.value.post_data_json["messages"]] == ["One?", REPLY, "Two?"]


def test_a_stop_before_the_first_token_keeps_the_question_and_is_marked(user, script, answers, marks):
    script.say(REPLY, hold_after=0)
    user.send("One?")
    assert user.sees(user.button("Stop"))
    user.push("Stop")
    expect(marks).to_have_text("Stopped.")
    expect(user.page.locator(".question")).to_have_text("One?")
    script.release()
    user.push("Try again")
    expect(answers).to_have_text(REPLY)


def test_a_reply_that_max_tokens_or_a_reload_cuts_is_marked(user, script, answers, marks):
    script.say(REPLY)
    user.set_options(max_tokens="5")
    user.send("One?")
    expect(marks).to_contain_text("Cut off at max_tokens")

    user.set_options(max_tokens="")
    script.say(REPLY, hold_after=20)
    user.send("Two?")
    expect(answers.last).to_contain_text("First")
    user.page.reload()
    expect(marks).to_contain_text(["Cut off", "Interrupted"])
    expect(answers.last).to_contain_text("First")


def test_the_log_follows_a_reply_until_it_is_scrolled_up(user, script, answers):
    log = user.field("Conversation")
    script.say("a\n" * 50 + "middle\n" + "b\n" * 50 + "end", hold_after=130)
    user.send("Go on.")
    expect(answers).to_contain_text("middle")
    assert log.evaluate("(log) => log.scrollTop") > 300
    log.evaluate("(log) => log.scrollTo(0, 40)")
    script.release()
    expect(answers).to_contain_text("end")
    assert log.evaluate("(log) => log.scrollTop") == 40


def test_a_fence_becomes_a_code_block(user, script, answers):
    code = 'def greet():\n    return "<b>hi</b>"'
    script.say(f"Use `greet`:\n\n```python\n{code}\n```\n\nDone.")
    user.send("How?")
    expect(answers.locator("p")).to_have_text(["Use `greet`:", "Done."])
    assert answers.locator("pre").text_content() == code
    expect(answers.locator(".keyword")).to_have_text(["def", "return"])
    user.touch(answers.get_by_role("button", name="Copy"))
    assert user.clipboard == code


def test_thinking_is_folded_away(user, script, answers):
    script.say("<think>\nLet me see.\n</think>\n\nFour.")
    user.send("Two and two?")
    expect(answers).to_have_text("Four.")
    expect(user.page.get_by_text("Let me see.")).to_be_hidden()
    user.touch(user.page.get_by_text("Thinking"))
    expect(user.page.get_by_text("Let me see.")).to_be_visible()


def test_a_model_may_think_before_a_reply_that_follows_a_schema(user, script, answers):
    reply = '{"language": "C", "compiled": true}'
    script.say(f"<think>\nLet me see.\n</think>\n\n{reply}")
    user.field("Follow a JSON schema").check()
    user.send("Describe C.")
    expect(answers.locator("pre")).to_have_text(reply)
    expect(user.page.locator(".thinking p")).to_have_text("Let me see.")


def test_a_reply_follows_a_schema_and_a_wrong_schema_is_named(user, script, answers):
    script.say("Prose, which only the schema keeps the model from writing.")
    problem = user.page.locator("#schema-problem")
    user.field("Follow a JSON schema").check()
    user.field("Schema").fill("{oops")
    user.send("Which?")
    expect(problem).to_contain_text("not JSON")
    expect(user.field("Message")).to_have_value("Which?")

    user.field("Schema").fill('{"type": "colour"}')
    user.push("Send")
    expect(problem).to_contain_text("colour")
    expect(user.page.locator(".mark")).to_have_text("Failed. The schema was refused.")
    expect(user.notice).to_be_hidden()
    expect(problem).not_to_contain_text("response_format")

    schema = {"properties": {"shade": {"enum": ["red", "blue"]}}, "required": ["shade"], "additionalProperties": False}
    user.field("Schema").fill(json.dumps({"type": "object", **schema}))
    user.push("Try again")
    user.wait_until_idle()
    assert json.loads(answers.locator("pre").text_content()) in ({"shade": "red"}, {"shade": "blue"})
    expect(problem).to_be_empty()


def test_a_message_that_is_too_long_gets_advice_and_does_not_spoil_the_next(user, script, answers, marks):
    script.say(REPLY)
    user.send("日本語 " * 2000)
    expect(marks).to_contain_text("Send a shorter message, or start a new chat.")
    user.send("Short?")
    expect(answers.last).to_have_text(REPLY)


def test_trying_again_keeps_the_old_reply_until_a_new_one_begins(user, script, answers, marks):
    script.say(REPLY)
    user.set_options(max_tokens="5")
    user.send("One?")
    expect(marks).to_contain_text("Cut off")
    old = answers.text_content()
    for wrong in ("5-", "4"):  # the page refuses the first, and the server the second
        user.set_options(max_tokens=wrong, min_tokens="9")
        user.push("Try again")
        expect(marks).to_contain_text("Correct max_tokens" if wrong == "5-" else "min_tokens may not")
        expect(marks).to_contain_text("Cut off")
        expect(answers).to_have_text(old)

    user.set_options(max_tokens="", min_tokens="")
    with user.page.expect_request("**/chat/completions") as again:
        user.push("Try again")
    expect(answers).to_have_text(REPLY)
    assert again.value.post_data_json["messages"] == [{"role": "user", "content": "One?"}]


@on_a_desktop
def test_code_is_never_changed_and_the_raw_reply_can_be_seen(user, script, answers):
    code = "x**2 + y**2\nf(**a, **b)\nz = a **b** c\necho `date`\n    ~~~~^^^\n# a comment"
    fenced = 'def f():\n    """\n    ```\n    """'
    table = "| Operator | Means |\n| --- | :-: |\n| `a | b` | a || b |"
    script.say(reply := f"{code}\n## Operators\n{table}\n```python\n{fenced}\n```")
    user.send("How?")
    expect(answers.locator("pre")).to_be_visible()
    user.wait_until_idle()
    *blocks, heading = answers.locator("p, h2").all_text_contents()
    assert ("\n".join(blocks), heading, answers.locator("pre").text_content()) == (code, "## Operators", fenced)
    expect(answers.locator("strong")).to_have_text(["**b**"])
    expect(answers.get_by_role("heading").last).to_contain_text("Operators")
    expect(answers.get_by_role("table").locator("th, td")).to_have_text(["Operator", "Means", "`a | b`", "a || b"])
    user.push("Raw")
    assert answers.locator("pre").text_content() == reply


@on_a_desktop
def test_a_new_chat_can_be_undone_after_a_reload_and_another_message(user, script, answers, marks):
    questions = user.page.locator(".question")
    script.say(REPLY, hold_after=20)
    user.send("One?")
    expect(answers).to_contain_text("First")
    user.push("New chat")
    user.push("New chat")
    expect(questions).to_have_count(0)
    script.release()
    user.page.reload()
    user.send("Two?")
    expect(answers).to_have_text(REPLY)
    user.push("Previous chat")
    expect(questions).to_have_text(["One?"])
    expect(answers).to_contain_text("First")
    expect(marks).to_have_text("Stopped.")
    user.push("Previous chat")
    expect(questions).to_have_text(["Two?"])


def messages_sent_by(user, action):
    with user.page.expect_request("**/chat/completions") as sent:
        action()
    return [message["content"] for message in sent.value.post_data_json["messages"]]


@on_a_desktop
def test_a_message_that_was_stopped_before_its_reply_is_left_out_and_says_so(user, script, marks):
    script.say(REPLY, hold_after=0)
    user.send("One?")
    user.push("Stop")
    expect(marks).to_have_text("Stopped.")
    script.release()
    assert messages_sent_by(user, lambda: user.send("Two?")) == ["Two?"]
    expect(user.page.locator(".turn").first.get_by_text("the model is not shown it")).to_be_visible()


@on_a_desktop
def test_each_of_two_queued_messages_that_failed_can_be_tried_again(user, script, answers, marks):
    script.say(REPLY, hold_after=20)
    for message in ("One?", "Two?", "Three?"):
        user.send(message)
    user.set_options(max_tokens="5-")
    script.release()
    expect(marks).to_contain_text(["", "Failed", "Failed"])
    user.set_options(max_tokens="")
    assert messages_sent_by(user, user.button("Try again").first.click) == ["One?", REPLY, "Two?"]
    expect(answers).to_have_text([REPLY, REPLY, ""])
    assert messages_sent_by(user, user.button("Try again").click) == ["One?", REPLY, "Two?", REPLY, "Three?"]
