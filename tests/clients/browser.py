"""Uses the playground in Chromium, as a person would, and saves screenshots."""

import json
import re
import subprocess
import sys

from playwright.sync_api import expect, sync_playwright

chromium, url, guarded_url, key, folder = sys.argv[1:]
expect.set_options(timeout=30_000)


def type_and_accept(page):
    source, ghost = page.get_by_label("Code", exact=True), page.locator("#ghost")
    source.press_sequentially("if n")
    expect(ghost).not_to_be_empty()
    expect(page.locator("#cached")).to_contain_text("tokens")
    expect(page.locator("#stop")).to_be_disabled()
    page.screenshot(path=f"{folder}/editor.png")
    typed, suggestion = source.input_value(), ghost.text_content()
    source.press("Tab")
    expect(source).to_have_value(typed + suggestion)

    source.press_sequentially("\nx = ")
    expect(ghost).not_to_be_empty()
    source.press("Escape")
    expect(ghost).to_be_empty()
    source.press("Tab")
    expect(source).not_to_be_focused()


def hover_and_copy(page):
    page.get_by_role("tab", name="Editor").press("ArrowRight")
    page.get_by_label("Prompt", exact=True).fill("# Don't $guess\ndef is_prime(n):")
    page.get_by_role("button", name="Complete").click()
    page.locator(".token").nth(12).hover()
    expect(page.get_by_role("tooltip").locator("div")).to_have_count(5)
    expect(page.get_by_role("tooltip")).to_contain_text(re.compile(r"\d%"))
    expect(page.locator("#stop")).to_be_disabled()
    page.screenshot(path=f"{folder}/tokens.png")

    page.get_by_role("button", name="Copy as curl").click()
    reply = json.loads(subprocess.check_output(["sh", "-c", page.evaluate("navigator.clipboard.readText()") + " -s"]))
    assert (
        page.locator("#coloured").text_content()
        == page.get_by_label("Prompt", exact=True).input_value() + reply["choices"][0]["text"]
    )


def chat_and_stop(page):
    page.get_by_role("tab", name="Chat").click()
    page.get_by_label("Message", exact=True).fill("Write a Python function that reverses a string.")
    page.get_by_label("max_tokens").fill("80")
    page.get_by_label("Message", exact=True).press("Enter")
    expect(page.locator(".assistant")).not_to_be_empty()
    expect(page.locator("#stop")).to_be_disabled()
    page.screenshot(path=f"{folder}/chat.png")

    page.get_by_text("More options").click()
    expect(page.get_by_label("response_format")).to_have_count(0)
    page.get_by_label("max_tokens").fill("4000")
    page.get_by_label("ban_eos_token").select_option("true")
    page.get_by_label("Message", exact=True).fill("Go on.")
    page.get_by_label("Message", exact=True).press("Enter")
    reply = page.locator(".assistant").nth(1)
    expect(reply).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    stopped = reply.text_content()
    page.wait_for_timeout(500)
    assert reply.text_content() == stopped


def markup_stays_text(page):
    """This server needs a key, has markers, and every reply of its is a script."""
    expect(page.get_by_role("alert")).to_contain_text("key")
    page.get_by_label("API key").fill(key)
    page.get_by_label("API key").press("Enter")
    expect(page.locator("#model")).to_contain_text("starcoder")
    expect(page.locator("#no-infill")).to_be_hidden()
    page.get_by_label("Code", exact=True).press_sequentially("x")
    expect(page.locator("#ghost")).to_contain_text("<script>")
    page.get_by_role("tab", name="Probabilities").click()
    page.get_by_role("button", name="Complete").click()
    expect(page.locator("#coloured")).to_contain_text("<script>")
    page.get_by_role("tab", name="Chat").click()
    page.get_by_label("Message", exact=True).fill("<img src=x>")
    page.get_by_label("Message", exact=True).press("Enter")
    expect(page.locator(".assistant")).to_contain_text("<script>document.title='ran'</script>")
    assert (page.title(), page.locator("main script, main img").count()) == ("tabstop", 0)


with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])
    context = browser.new_context(
        viewport={"width": 1100, "height": 520}, permissions=["clipboard-read", "clipboard-write"]
    )
    page, fetched, errors = context.new_page(), [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(url)
    expect(page.locator("#model")).to_contain_text("tokens")
    expect(page.locator("#no-infill")).to_be_visible()
    type_and_accept(page)
    page.emulate_media(color_scheme="dark")
    hover_and_copy(page)
    page.emulate_media(color_scheme="light")
    chat_and_stop(page)
    page.goto(guarded_url)
    markup_stays_text(page)
    assert not errors, errors
    assert all(each.startswith((url, guarded_url)) for each in fetched), fetched
