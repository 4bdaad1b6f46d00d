"""VS Code, as code-server in Chromium, driven as a user would."""

import contextlib
import json
import re
import subprocess

import httpx
import psutil

from tests.playground.browsers import PATIENCE_MS, expect
from tests.support import extras, servers
from tests.support.projects import write_files
from tests.support.waiting import wait_until

DECORATION = '[class*="TextEditorDecorationType"]'
SETTINGS = {
    "chat.disableAIFeatures": True,
    "editor.quickSuggestions": {"other": "off"},  # a menu that opened by itself would race with Tab
    "extensions.autoCheckUpdates": False,
    "extensions.ignoreRecommendations": True,
    "files.autoSave": "off",
    "json.schemaDownload.enable": False,
    "remote.autoForwardPorts": False,
    "telemetry.telemetryLevel": "off",
    "workbench.editor.enablePreview": False,
    "workbench.secondarySideBar.defaultVisibility": "hidden",
    "workbench.startupEditor": "none",
}


@contextlib.contextmanager
def code_server(home, packages, env, settings, machine_settings):
    """Gives its address. `packages` are the .vsix files to install.

    Its window is a remote one, which takes settings of the scope `machine` from a file of their own.
    """
    own, machine = json.dumps(SETTINGS | settings), json.dumps(machine_settings)
    write_files(home / "data", {"User/settings.json": own, "Machine/settings.json": machine})
    command = [extras.path("code-server/bin/node"), extras.path("code-server/share/code-server/out/node/entry.js")]
    command += ["--user-data-dir", home / "data", "--extensions-dir", home / "extensions"]
    env = {name: str(value) for name, value in env.items()} | {"HOME": str(home), "EXTENSIONS_GALLERY": "{}"}
    extras.run(*command, *(f"--install-extension={each}" for each in packages), env=env)
    address = f"127.0.0.1:{servers.free_port()}"
    command += ["--auth=none", f"--bind-addr={address}", "--reconnection-grace-time=5"]
    command += [f"--disable-{each}" for each in ("telemetry", "update-check", "workspace-trust", "proxy")]
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: _answers(f"http://{address}/healthz"))
            yield f"http://{address}"
        finally:
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()


def _answers(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success
    return False


class Workbench:
    def __init__(self, browser, url, folder, **options):
        self.folder, self._file = folder, None
        self.page = page = browser.new_page(**{"viewport": {"width": 1100, "height": 700}, **options})
        page.set_default_timeout(PATIENCE_MS)
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda route: route.abort())
        page.goto(f"{url}/?folder={folder}")
        self.status = page.locator('[id="tabstop.tabstop.status"]')
        self.ghost_text = page.locator(".ghost-text-decoration, .ghost-text-decoration-preview, .ghost-text")
        self.menu = page.locator(".suggest-widget.visible")
        self._picker = page.locator(".quick-input-widget")

    def open(self, name, text):
        """Writes the file, and opens it."""
        self._file = self.folder / name
        self._file.write_bytes(text.encode())
        self.press("Control+p")
        self._picker.locator("input").fill(str(self._file))
        self.pick(name)
        expect(self.page.locator(".tab.active")).to_contain_text(name)
        if self._file.suffix != ".ipynb":
            expect(self.page.locator(f'.monaco-editor.focused[data-uri$="{name}"]')).to_be_visible()

    def type(self, text):
        # A new editor loads its support for ghost text only once the page is idle, and misses what is typed before.
        self.page.evaluate("new Promise(done => requestIdleCallback(() => requestIdleCallback(done)))")
        self.page.keyboard.type(text, delay=30)

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def run(self, command):
        self.press("F1")
        self._picker.locator("input").fill(f">{command}")
        self.pick(command)

    def pick(self, label):
        self._picker.locator(".monaco-list-row", has_text=label).first.click()

    def answer(self, prompt, text):
        expect(self._picker).to_contain_text(prompt)
        self._picker.locator("input").fill(text)
        self.press("Enter")

    def wait_for_status(self, pattern):
        """The pattern is of the reason that the status bar item gives."""
        label = self.status.locator("a")
        expect(label).to_have_attribute("aria-label", re.compile(pattern), timeout=4 * PATIENCE_MS)

    def wait_for_ghost_text(self, text):
        def shown():
            return "".join(self.ghost_text.all_inner_texts()).replace("\xa0", " ")

        wait_until(lambda: text in shown(), lambda: f"{text!r} is not in {shown()!r}", 60)

    @property
    def drawn(self):
        """The texts that decorations add to the lines, which are in no element."""
        return self.page.evaluate(
            """decoration => [...document.querySelectorAll(`.view-line ${decoration}`)]
                .flatMap(each => ['::before', '::after'].map(side => getComputedStyle(each, side).content))
                .filter(content => content != 'none').map(content => JSON.parse(content).trim())""",
            DECORATION,
        )

    def wait_for_drawn(self, *texts):
        wait_until(lambda: sorted(self.drawn) == sorted(texts), lambda: f"{self.drawn} is drawn, not {texts}", 60)

    def save(self):
        """The page cannot tell ghost text from accepted text, and the file can."""
        before = self._file.stat().st_mtime_ns
        self.press("Control+s")
        wait_until(lambda: self._file.stat().st_mtime_ns != before, lambda: "it was never saved", 60)
        expect(self.page.locator(".tab.active.dirty")).to_have_count(0)
        return self._file.read_bytes().decode()

    def close_all(self):
        self.press("Escape")
        self.run("File: Save All Files")
        expect(self.page.locator(".tab.dirty")).to_have_count(0)
        self.run("View: Close All Editors")
        expect(self.page.locator(".tab")).to_have_count(0)
