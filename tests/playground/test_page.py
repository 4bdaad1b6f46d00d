"""What all views share: saved state, options and failures."""

import contextlib
import json
import shlex

import pytest

from tests.playground.browsers import expect
from tests.playground.user import SCREENS, User, on_a_desktop
from tests.support import servers

pytestmark = pytest.mark.full


def test_work_outlives_a_reload_and_a_visit_elsewhere_until_it_is_cleared(user, script):
    sample = user.text
    user.write(code := "kept = 1\n\n\talso")
    user.set_options(top_p="0.5")
    script.say("Hello.")
    user.show("Chat")
    user.send("Hi.")
    expect(user.page.locator(".answer")).to_have_text("Hello.")
    user.field("Message").fill("Half a thought")

    user.page.reload()
    user.page.goto(f"{user.url}/health")
    user.page.go_back()
    expect(user.field("Conversation").locator(".question, .answer")).to_have_text(["Hi.", "Hello."])
    expect(user.field("Message")).to_have_value("Half a thought")
    user.show("Editor")
    user.open_panel("Options")
    expect(user.field("top_p")).to_have_value("0.5")
    assert user.text == code

    user.page.on("dialog", lambda dialog: dialog.accept())
    with user.page.expect_event("load"):
        user.push("Clear saved data")
    expect(user.field("top_p")).to_have_value("")
    expect(user.field("Message")).to_have_value("")
    assert (user.text, user.page.locator(".turn").count()) == (sample, 0)


def test_a_wrong_option_is_named_beside_its_field_and_a_blank_one_shows_its_default(user, script):
    user.open_panel("Options")
    # The view's own, the server's variable, and the option's own.
    for name, default in {"max_tokens": "64", "top_k": "250", "top_p": "1"}.items():
        expect(user.field(name)).to_have_attribute("placeholder", default)
    for name, text, problem in [
        ("max_tokens", "5-", "“5-” is not a number."),
        ("temperature", "3", "It must be at most 2."),
        ("stop", "<=, return", 'Write ["<=","return"] for several stops, or "<=, return" for one.'),
        ("seed", str(2**53 + 1), "A browser would round this. Keep within ±9007199254740991."),
    ]:
        user.field(name).fill(text)
        expect(user.field(name)).to_have_accessible_description(problem)
        expect(user.notice).to_contain_text(f"Correct {name}")
        user.field(name).fill("")
    expect(user.notice).to_be_hidden()

    script.say("a + b <= c")
    user.set_options(stop='["<=", "return"]')
    user.wait_for_suggestion("a + b ")
    user.set_options(logit_bias='{"1": 500}')
    expect(user.page.locator("#option-logit_bias-problem")).to_contain_text("100")


def test_markup_from_the_model_stays_text(user, script):
    script.say(markup := "<img src=x onerror=alert(1)><script>alert(1)</script>")
    user.write("x = ")
    user.wait_for_suggestion(markup)
    user.keyboard.press("Tab")
    user.complete("x = ")
    user.show("Chat")
    user.send(markup)
    for shown in ("#code", "#completion", ".question", ".answer"):
        expect(user.page.locator(shown)).to_contain_text(markup)
    user.open_panel("Context")
    expect(user.field("The whole prompt")).to_contain_text(markup)
    expect(user.page.locator("body :is(script, img[src=x])")).to_have_count(0)


def enter_key(user, key):
    user.field("API key").fill(key)
    user.push("Connect")


def test_a_wrong_key_and_a_stopped_server_get_advice_that_goes_when_it_no_longer_holds(
    chromium, serve, script, monkeypatch
):
    port = servers.free_port()
    monkeypatch.setattr(servers, "free_port", lambda: port)
    script.say("1")
    with contextlib.ExitStack() as stack:
        with serve("--api-key", "open-sesame") as server:
            assert server.status("/playground/defaults.json") == 401
            users = [stack.enter_context(User(chromium, screen, server.url)) for screen in SCREENS]
            for user in users:
                expect(user.notice).to_have_text("This server needs an API key. Enter yours.")
                enter_key(user, "open-barley")
                expect(user.notice).to_have_text("The server refused that API key. Enter another.")
                enter_key(user, "open-sesame")
                user.wait_for_suggestion("1")
                expect(user.notice).to_be_hidden()
                expect(user.code).to_be_focused()
                assert "open-sesame" not in user.page.evaluate("JSON.stringify(localStorage)")

            script.say("First one thing, and then quite another.", hold_after=20)
            user.show("Chat")
            user.send("Tell me.")
            expect(user.page.locator(".answer")).to_contain_text("First")
            server.kill()
            expect(user.page.locator(".mark")).to_have_text("Failed. The server was not available.")
            user.show("Editor")
            script.say("1")

        for user in users:
            top = user.code.bounding_box()["y"]
            user.write("x = ")
            expect(user.notice).to_have_text("The server does not answer. Check that tabstop serve is running.")
            user.code.evaluate("""(code) => {
              window.heights = new Set();
              new ResizeObserver(() => heights.add(code.clientHeight)).observe(code);
            }""")
            for key in "abc":
                with user.page.expect_event("requestfailed", lambda request: "completions" in request.url):
                    user.keyboard.type(key)
            assert (user.code.bounding_box()["y"], user.page.evaluate("heights.size")) == (top, 1)

        with serve("--api-key", "open-sesame"):
            for user in users:
                expect(user.notice).to_be_hidden()
                user.wait_for_suggestion("1")


def test_a_refusal_that_only_requests_for_text_meet_stays_until_one_succeeds(user, script):
    """As behind a proxy that rewrites the host: a browser names its origin only when it posts."""

    def from_elsewhere(route):
        route.fulfill(response=route.fetch(headers=route.request.headers | {"origin": "http://proxy.invalid"}))

    user.page.route("**/v1/completions", from_elsewhere)
    user.write("x = ")
    expect(user.notice).to_contain_text("allowed_origins")
    user.show("Chat")
    assert user.notice.is_hidden()

    user.page.unroute_all()
    script.say("1")
    user.show("Editor")
    expect(user.notice).to_contain_text("allowed_origins")
    user.push("Suggest")
    user.wait_for_suggestion("1")
    expect(user.notice).to_be_hidden()


@on_a_desktop
def test_a_reply_that_the_server_cut_does_not_look_whole(user, script):
    def cut(route):
        route.fulfill(body=route.fetch().text().partition("quite")[0].rpartition("data: ")[0])

    script.say("First one thing, and then quite another.")
    user.page.route("**/v1/completions", cut)
    user.complete("x = ")
    expect(user.notice).to_be_hidden()
    expect(user.page.locator("#completion-mark")).to_have_text("Failed. The server was not available.")
    user.show("Editor")
    user.write("y = ")
    expect(user.notice).to_be_visible()
    assert user.ghost.count() == 0
    user.page.unroute_all(behavior="ignoreErrors")


@on_a_desktop
def test_the_notice_of_loading_goes_when_the_server_is_ready_and_the_focus_stays(user):
    loading = {"error": {"message": "The model is still loading."}}
    user.show("Probabilities")
    user.field("top_p").fill("0.")
    user.page.route("**/*", lambda route: route.fulfill(status=503, json=loading))
    user.push("Complete")
    expect(user.notice).to_have_text("The model is still loading.")
    user.field("top_p").press("End")
    user.page.unroute_all()
    expect(user.notice).to_be_hidden()
    user.keyboard.type("5")
    expect(user.field("top_p")).to_have_value("0.5")


@on_a_desktop
def test_copy_as_curl_gives_a_refused_request_and_a_stop_is_shown_as_it_is_sent(user):
    user.complete("first")
    user.field("stop").fill("'return'")
    expect(user.page.get_by_text("Sent as")).to_have_text("""Sent as ["'return'"]""")
    user.set_options(max_tokens="4", min_tokens="9")
    user.field("Prompt").fill("second")
    user.push("Complete")
    expect(user.notice).to_contain_text("min_tokens")
    user.push("Copy as curl")
    body = json.loads(shlex.split(user.clipboard)[-1])
    assert (body["prompt"], body["stop"], "seed" in body) == ("second", "'return'", False)


@on_a_desktop
def test_resetting_the_options_can_be_undone(user):
    user.field("top_p").fill("0.5")
    user.push("Reset")
    expect(user.field("top_p")).to_have_value("")
    user.push("Undo reset")
    expect(user.field("top_p")).to_have_value("0.5")


@pytest.mark.parametrize("screen", ["phone"])
@pytest.mark.parametrize(("width", "height"), [(375, 667), (667, 375), (844, 390)])
def test_a_phone_shows_the_caret_the_conversation_errors_and_the_key_form_beside_options(user, script, width, height):
    user.page.set_viewport_size({"width": width, "height": height})
    user.open_panel("Options")
    user.write("x = 1\n" * 40 + "y = ")
    expect(status := user.page.get_by_role("status")).to_have_text("No suggestion here")
    line, beside = user.code.locator("div").last.bounding_box(), status.bounding_box()
    assert user.sees(status)
    assert line["y"] + line["height"] <= beside["y"]
    assert user.sees(user.code.locator("div").last)

    script.say("Hello.")
    user.show("Chat")
    user.send("Hi.")
    expect(answer := user.page.locator(".answer")).to_have_text("Hello.")
    assert user.sees(answer)
    user.page.route("**/v1/**", lambda route: route.fulfill(status=401, json={}))
    user.send("Again.")
    expect(user.notice).to_contain_text("API key")
    expect(mark := user.page.locator(".mark").last).to_contain_text("Failed")
    for target in (user.notice, user.field("API key"), user.button("Connect"), user.field("Message"), mark):
        assert user.sees(target), target
