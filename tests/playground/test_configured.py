"""A server with defaults of its own, from a variable and from a model's table."""

import pytest

from tests.playground.browsers import expect
from tests.playground.user import User
from tests.support import servers

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def configured_server(folder):
    config = folder / "configured.toml"
    # These lines join the last table, which is the talker's.
    config.write_text((folder / "models.toml").read_text() + "temperature = 0.7\ntop_p = 0.5\nmax_new_tokens = 99\n")
    env = {"PLAYGROUND_SCRIPT": str(folder / "script.json"), "TABSTOP_MIN_CONFIDENCE": "0.4"}
    with servers.tabstop("--config", config, env=env) as server:
        yield server


@pytest.fixture
def user(chromium, configured_server, script):
    with User(chromium, "desktop", configured_server.url) as user:
        expect(user.page.locator("#editor-status")).to_have_text("No suggestion here")
        yield user


def test_the_servers_min_confidence_cuts_neither_probabilities_nor_chat(user, script):
    script.say(reply := "Most unlikely words.")
    user.complete("x = ")
    expect(user.field("Completion")).to_contain_text(reply)
    user.show("Chat")
    user.send("Hi.")
    expect(user.page.locator(".answer")).to_have_text(reply)


def test_a_models_own_defaults_are_shown_and_come_before_the_views(user):
    user.show("Chat")
    for model, shown, sent in [
        ("talker", {"temperature": "0.7", "top_p": "0.5", "max_tokens": "99"}, {}),
        ("coder", {"temperature": "0.4", "top_p": "1", "max_tokens": "1024"}, {"temperature": 0.4, "max_tokens": 1024}),
    ]:
        user.field("Model").select_option(label=model)
        for name, default in shown.items():
            expect(user.field(name)).to_have_attribute("placeholder", default)
        with user.page.expect_request("**/chat/completions") as request:
            user.send("Hi.")
        assert {name: value for name, value in request.value.post_data_json.items() if name in shown} == sent
        user.wait_until_idle()
