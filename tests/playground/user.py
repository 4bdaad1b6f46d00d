"""What a person does on the page, and sees there."""

import pytest

from tests.playground.browsers import PATIENCE_MS, expect

SCREENS = {
    "desktop": {"viewport": {"width": 1200, "height": 700}},
    "phone": {"viewport": {"width": 375, "height": 700}, "is_mobile": True, "has_touch": True},
}
on_a_desktop = pytest.mark.parametrize("screen", ["desktop"])
READ_CODE = "() => [...document.querySelectorAll('#code > div')].map((line) => line.textContent).join('\\n')"
# Within the window, and not scrolled away or covered: the element itself is found at its top and at its bottom.
_IS_IN_SIGHT = """(element) => {
  const boxes = [...element.getClientRects()].filter((box) => box.width > 0);
  return boxes.length > 0 && [[boxes[0], boxes[0].top + 3], [boxes.at(-1), boxes.at(-1).bottom - 3]].every(
    ([box, y]) => element.contains(document.elementFromPoint(box.left + box.width / 2, y)));
}"""


class User:
    def __init__(self, browser, screen, url, context=None):
        self.has_touch = screen == "phone"
        context = context or browser.new_context(**SCREENS[screen], permissions=["clipboard-read", "clipboard-write"])
        context.set_default_timeout(PATIENCE_MS)
        self.page, self.url = context.new_page(), url
        self.keyboard = self.page.keyboard
        self.code, self.ghost = self.field("Code"), self.page.locator(".ghost")
        self.notice = self.page.get_by_role("alert")
        self.model = self.field("Model").locator("option:checked")
        self._errors, self._fetched = [], []
        self.page.on("pageerror", lambda error: self._errors.append(error))
        self.page.on("request", lambda request: self._fetched.append(request.url))
        self.page.goto(url)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.page.context.close()
        assert not self._errors
        assert all(each.startswith(self.url) for each in self._fetched)

    def field(self, label):
        return self.page.get_by_label(label, exact=True)

    def button(self, name):
        return self.page.get_by_role("button", name=name).filter(visible=True)

    def touch(self, target):
        (target.tap if self.has_touch else target.click)()

    def push(self, name):
        self.touch(self.button(name))

    def show(self, view):
        self.touch(self.page.get_by_role("tab", name=view))

    def open_panel(self, name):
        if self.button(name).get_attribute("aria-expanded") == "false":
            self.push(name)

    def set_options(self, **texts):
        self.open_panel("Options")
        for name, text in texts.items():
            if not self.field(name).is_visible():
                self.touch(self.page.get_by_text("More options"))
            self.field(name).fill(text)
        self.push("Options")

    def write(self, text):
        """Replaces the code, and leaves the caret at its end."""
        self.code.focus()
        self.keyboard.press("ControlOrMeta+a")
        self.keyboard.insert_text(text)

    @property
    def text(self):
        return self.page.evaluate(READ_CODE)

    @property
    def clipboard(self):
        return self.page.evaluate("navigator.clipboard.readText()")

    def sees(self, target):
        return target.evaluate(_IS_IN_SIGHT)

    def wait_until_idle(self):
        expect(self.button("Stop")).to_be_disabled()

    def wait_for_suggestion(self, text):
        expect(self.ghost).to_have_attribute("data-text", text)
        self.wait_until_idle()

    def complete(self, prompt):
        self.show("Probabilities")
        self.field("Prompt").fill(prompt)
        self.push("Complete")
        expect(self.page.locator(".token").first).to_be_attached()
        self.wait_until_idle()

    def send(self, message):
        self.field("Message").fill(message)
        self.push("Send")
