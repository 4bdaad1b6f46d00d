"""Every view in both themes. Screenshots go to the folder that $SCREENSHOTS names."""

import os
from pathlib import Path

import pytest

from tests.playground.browsers import expect
from tests.support import extras, projects

pytestmark = pytest.mark.full


def check_looks(user, name):
    for theme in ("light", "dark"):
        user.page.emulate_media(color_scheme=theme)
        if folder := os.environ.get("SCREENSHOTS"):
            user.page.screenshot(path=Path(folder, f"{name}-{theme}.png"), caret="initial")
        violations = user.page.evaluate("async () => (await axe.run()).violations")
        assert not [(each["id"], [node["html"] for node in each["nodes"]]) for each in violations], (name, theme)
    assert user.page.evaluate("document.documentElement.scrollWidth") == user.page.viewport_size["width"]


def test_axe_finds_nothing_in_any_view_or_theme(user, script, screen):
    """Its rules include a contrast of 4.5 to 1."""
    user.page.evaluate(extras.path("node/node_modules/axe-core/axe.min.js").read_text())

    script.say(reply := "area = area_of_ring(1, radius)\n    return round(area, 2)")
    user.write(projects.IMPORT + 'def paint(radius, unit="cm"):\n    # The hole has a radius of 1.\n    ')
    user.wait_for_suggestion(reply)
    check_looks(user, f"{screen}-editor")
    user.open_panel("Context")
    expect(user.page.locator("#passages")).to_contain_text("shapes.py")
    check_looks(user, f"{screen}-context")
    user.open_panel("Options")
    user.touch(user.page.get_by_text("More options"))
    user.field("max_tokens").fill("5-")
    expect(user.notice).to_be_visible()
    check_looks(user, f"{screen}-options")
    user.push("Options")

    user.show("Probabilities")
    check_looks(user, f"{screen}-empty")
    script.say("\n    return n > 1  # 素数\n")
    user.complete("def is_prime(n):")
    user.touch(user.page.locator(".token").nth(1))
    check_looks(user, f"{screen}-probabilities")

    script.say("<think>\nA slice.\n</think>\n\nUse a **slice** of `text`:\n\n```python\ntext[::-1]  # a copy\n```")
    user.show("Chat")
    user.send("How do I reverse a string?")
    user.wait_until_idle()
    user.touch(user.page.get_by_text("Thinking"))
    check_looks(user, f"{screen}-chat")

    script.say('{"language": "Rust", "compiled": true}')
    user.field("Follow a JSON schema").check()
    user.send("Describe Rust.")
    user.wait_until_idle()
    check_looks(user, f"{screen}-schema")
