import json
import math
import subprocess

import pytest

from tests.playground.browsers import expect
from tests.playground.user import on_a_desktop

pytestmark = pytest.mark.full


def logprobs_of(server, prompt):
    body = {"prompt": prompt, "max_tokens": 64, "temperature": 0, "logprobs": 5}
    return server.post("/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"]


def shown_probability(user):
    return float(user.page.locator("#token-probability").text_content().removesuffix("%")) / 100


def test_line_breaks_and_the_end_token_can_be_pointed_at(user, script):
    script.say("\n\nx")
    user.complete("# TODO: fix this")
    seen = []
    for token in user.page.locator(".token").all():
        assert token.bounding_box()["width"] > 5
        user.touch(token.locator(".break").first if token.locator(".break").count() else token)
        seen.append(user.page.locator("#token-text").text_content())
        expect(user.page.locator("#alternatives .chosen")).to_contain_text(seen[-1])
    assert "".join(seen) == "↵↵x<|endoftext|>"


def test_a_character_of_several_tokens_has_their_product(user, script, scripted_server):
    script.say("日本語")
    user.complete(prompt := "# 🗾 ")
    expect(user.page.locator(".token")).to_have_text(["日", "本", "語", ""])
    user.touch(user.page.locator(".token").nth(1))
    expect(user.page.locator("#alternatives li")).to_have_count(3)
    product = math.exp(sum(logprobs_of(scripted_server, prompt)[3:6]))
    assert shown_probability(user) == pytest.approx(product, rel=0.01)


def test_the_result_of_a_long_prompt_is_scrolled_to(user, script):
    script.say("done")
    user.complete("x = 1\n" * 100)
    assert user.sees(user.page.locator(".token").first)


def test_the_least_likely_token_is_jumped_to_and_then_the_next(user, script, scripted_server):
    script.say("a\nb\nc\nd\ne\nf\ng\nh\ni\nj\nk\nl\nm\nn\no\np\nq")
    user.complete("letters = ")
    for logprob in sorted(logprobs_of(scripted_server, "letters = "))[:2]:
        user.push("Least likely")
        assert shown_probability(user) == pytest.approx(math.exp(logprob), rel=0.01)
        assert user.sees(user.page.locator(".token.selected"))


def test_copy_as_curl_repeats_a_sampled_reply(user, script):
    script.say(None)
    user.show("Probabilities")
    user.set_options(temperature="1.5", min_tokens="30")
    user.complete(prompt := "# Don't $guess\ndef is_prime(n):")
    user.push("Copy as curl")
    reply = json.loads(subprocess.check_output(["sh", "-c", user.clipboard + " --silent"]))
    assert user.field("Completion").text_content() == prompt + reply["choices"][0]["text"]


@on_a_desktop
def test_a_result_outlives_a_reload_and_a_wrong_option(user, script):
    script.say("42")
    user.complete("x = ")
    user.page.reload()
    expect(user.field("Completion")).to_have_text("x = 42")
    user.set_options(max_tokens="5-")
    user.push("Complete")
    expect(user.notice).to_contain_text("Correct max_tokens")
    user.touch(user.page.locator(".token").first)
    expect(user.page.locator("#alternatives .chosen")).to_contain_text("4")

    user.set_options(max_tokens="")
    script.say("First one thing, and then quite another.", hold_after=20)
    user.push("Complete")
    expect(user.field("Completion")).to_contain_text("First")
    user.page.reload()
    expect(user.field("Completion")).to_contain_text("First")
    expect(user.page.locator("#completion-mark")).to_contain_text("Interrupted")
