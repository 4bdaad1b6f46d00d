"""What the language server tells the user."""

import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Callable

from lsprotocol import types
from pygls.exceptions import JsonRpcException
from pygls.lsp.server import LanguageServer

_REPEAT_AFTER_SECONDS = 300


class Notices:
    def __init__(self, server: LanguageServer) -> None:
        self._server = server
        self._shown_at: dict[str, float] = {}

    def inform(self, message: str) -> None:
        self._server.window_show_message(types.ShowMessageParams(types.MessageType.Info, message))

    def warn_once(self, message: str) -> None:
        if message not in self._shown_at:
            self._shown_at[message] = time.monotonic()
            self._server.window_show_message(types.ShowMessageParams(types.MessageType.Warning, message))

    def report_error(self, message: str) -> None:
        """Not at every keystroke."""
        now = time.monotonic()
        if message not in self._shown_at or now - self._shown_at[message] > _REPEAT_AFTER_SECONDS:
            self._shown_at[message] = now
            self._server.window_show_message(types.ShowMessageParams(types.MessageType.Error, message))

    @contextlib.asynccontextmanager
    async def progress(self, title: str) -> AsyncIterator[Callable[[str], None]]:
        """Gives the function that reports a step. Several editors hide progress, so the title is a message too."""
        self.inform(f"{title}.")
        if not (token := await self._create_token()):
            yield lambda _: None
            return
        progress = self._server.work_done_progress
        progress.begin(token, types.WorkDoneProgressBegin(title))
        try:
            yield lambda step: progress.report(token, types.WorkDoneProgressReport(message=step))
        finally:
            progress.end(token, types.WorkDoneProgressEnd())

    async def _create_token(self) -> str | None:
        window = self._server.client_capabilities.window
        if window and window.work_done_progress:
            with contextlib.suppress(JsonRpcException):  # the editor may decline
                await self._server.work_done_progress.create_async(token := secrets.token_hex())
                return token
        return None
