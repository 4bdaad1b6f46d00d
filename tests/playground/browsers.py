"""Chromium through Playwright, and Firefox through WebDriver, since Playwright drives only its own build of that."""

import contextlib
import functools
import importlib
import subprocess
import sys

import httpx
import pytest

from tests.support import extras, servers
from tests.support.waiting import wait_until

# It only keeps a failure from hanging, so it allows for a machine that is busy.
PATIENCE_MS = 60_000


@functools.cache
def playwright():
    """Only Playwright is borrowed from the extras. Their other packages would change what tabstop does."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, str(extras.package("playwright").parent)])
        api = importlib.import_module("playwright.sync_api")
    api.expect.set_options(timeout=PATIENCE_MS)
    return api


def expect(locator):
    return playwright().expect(locator)


@contextlib.contextmanager
def chromium(build="chromium"):
    program = extras.program(build)
    with playwright().sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=["--disable-quic"])


class Firefox:
    # WebDriver's codes for keys.
    BACKSPACE, TAB, ENTER, SHIFT, CONTROL, RIGHT = "\ue003\ue004\ue007\ue008\ue009\ue014"

    def __init__(self, client, session):
        self._client, self._session = client, session

    def command(self, name, **body):
        response = self._client.post(f"/session/{self._session}/{name}", json=body)
        assert response.is_success, response.text
        return response.json()["value"]

    def evaluate(self, function):
        return self.command("execute/sync", script=f"return ({function})()", args=[])

    def press(self, *together):
        strokes = [{"type": "keyDown", "value": key} for key in together]
        strokes += [{"type": "keyUp", "value": key} for key in reversed(together)]
        self.command("actions", actions=[{"type": "key", "id": "keyboard", "actions": strokes}])

    def type(self, keys):
        for key in keys:
            self.press(key)


@contextlib.contextmanager
def firefox():
    port = servers.free_port()
    command = [extras.program("geckodriver"), "--port", str(port), "--binary", extras.program("firefox-esr", "firefox")]
    wanted = {"capabilities": {"alwaysMatch": {"moz:firefoxOptions": {"args": ["-headless"]}}}}
    with contextlib.ExitStack() as stack:
        driver = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        stack.callback(driver.terminate)
        client = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False))
        wait_until(lambda: _answers(client))
        session = client.post("/session", json=wanted).raise_for_status().json()["value"]["sessionId"]
        stack.callback(client.delete, f"/session/{session}")
        yield Firefox(client, session)


def _answers(client):
    with contextlib.suppress(httpx.ConnectError):
        return client.get("/status").is_success
    return False
