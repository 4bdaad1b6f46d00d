"""From a place in a document to a suggestion. Only the latest request is worked on."""

import asyncio
from collections.abc import Mapping
from typing import Any

import attrs

from configs.errors import TabstopError
from llms.editor.repository import holds_a_key, is_secret_name
from llms.lsp.connection import Connection
from llms.lsp.document import Document
from llms.lsp.notices import Notices
from llms.lsp.workspace import Workspace

# More than fits in a server's `editor_context` by default.
_PREFIX_CHARACTERS, _SUFFIX_CHARACTERS = 65_536, 32_768
_LINE_TIME_LIMIT_MS = 1000


class Suggester:
    def __init__(
        self, connection: Connection, workspace: Workspace, notices: Notices, options: Mapping[str, Any]
    ) -> None:
        self._connection, self._workspace, self._notices, self._options = connection, workspace, notices, options
        self._request: tuple[Document, asyncio.Task[Any] | None] | None = None
        self._preparation: asyncio.Task[None] | None = None

    def prepare(self, document: Document | None = None) -> None:
        """In the background: finds the server, and has it cache the document."""
        self._stop_preparing()
        self._preparation = asyncio.create_task(self._prepare(document))

    def cancel_request_in(self, document: Document) -> None:
        if self._request and self._request[0] is document:
            self._cancel_request()

    async def suggest(self, document: Document, offset: int, patience: float | None = None) -> str:
        """Empty if there is none. `patience` is the most seconds to wait for a server that is starting."""
        self._cancel_request()
        self._request = document, asyncio.current_task()
        if _holds_secrets(document):
            self._notices.warn_once(f"{self._workspace.name_of(document)} may hold secrets, so it gets no suggestions.")
            return ""
        self._stop_preparing()  # what it has done stays cached
        try:
            await asyncio.wait_for(self._connection.address(), patience)
            text = await self._connection.infill(await self._body(document, offset))
        except TimeoutError:
            return ""
        except TabstopError as error:
            self._notices.report_error(str(error))
            return ""
        return text if text.strip() else ""

    async def _prepare(self, document: Document | None) -> None:
        try:
            await self._connection.address()
            if document and document.text and not _holds_secrets(document):
                await self._workspace.wait_until_read(document)
                await self._connection.infill(await self._body(document, len(document.text)) | {"max_tokens": 0})
        except TabstopError as error:
            self._notices.report_error(str(error))

    async def _body(self, document: Document, offset: int) -> dict[str, Any]:
        prefix, suffix = document.text[:offset], document.text[offset:]
        passages = await self._workspace.passages(document, prefix.replace("\r\n", "\n"), suffix.replace("\r\n", "\n"))
        return {
            "input_prefix": prefix[-_PREFIX_CHARACTERS:],
            "input_suffix": suffix[:_SUFFIX_CHARACTERS],
            "path": self._workspace.name_of(document),
            "passages": [attrs.asdict(passage) for passage in passages],
            "t_max_predict_ms": _LINE_TIME_LIMIT_MS,
            "response_fields": ["content"],
            **self._options,
        }

    def _cancel_request(self) -> None:
        if self._request and (task := self._request[1]):
            task.cancel()
        self._request = None

    def _stop_preparing(self) -> None:
        if self._preparation:
            self._preparation.cancel()


def _holds_secrets(document: Document) -> bool:
    return is_secret_name(document.uri) or is_secret_name(str(document.path or "")) or holds_a_key(document.text)
