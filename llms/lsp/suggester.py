"""From a place in a document to a suggestion. Only the latest request is worked on."""

import asyncio
import functools
import re
import secrets
from collections.abc import Mapping
from typing import Any

import attrs

from configs.errors import TabstopError
from llms.editor.repository import screening
from llms.lsp.connection import Connection, Guess
from llms.lsp.document import Document
from llms.lsp.notices import Notices
from llms.lsp.passages import Passages, Place, SteadyPassages
from llms.lsp.status import Status
from llms.lsp.workspace import Workspace

# More than fits in a server's `editor_context` by default.
_PREFIX_CHARACTERS, _SUFFIX_CHARACTERS = 65_536, 32_768
_LINE_TIME_LIMIT_MS = 1000
# The server's first reply is greedy and the others are sampled, so some come out alike.
_MOST_GUESSES, _SAMPLED_GUESSES = 3, 5
_UNFINISHED_NAME = re.compile(r"(?:\??\.|::|->)\w*\Z|\b\w+\Z")


@attrs.frozen
class Question:
    """What should follow `lead`, if that replaced the document's text from `start` to `end`?"""

    document: Document
    start: int
    end: int
    lead: str = ""
    is_explicit: bool = False
    """The user has asked, and so gets several guesses, however unsure."""


class Suggester:
    def __init__(
        self, connection: Connection, workspace: Workspace, notices: Notices, status: Status, options: Mapping[str, Any]
    ) -> None:
        self._connection, self._workspace, self._notices, self._status = connection, workspace, notices, status
        # With a salt of its own, nobody who shares the key can tell from the cache what was typed here.
        self._options = {**options, "cache_salt": secrets.token_hex(16)}
        self._passages = SteadyPassages()
        self._request: tuple[Document, asyncio.Task[Any] | None] | None = None
        self._preparation: asyncio.Task[None] | None = None

    def prepare(self, document: Document | None = None) -> None:
        """In the background: finds the server, and has it cache the document if that is one which the index takes."""
        self._stop_preparing()
        self._preparation = asyncio.create_task(self._prepare(document))

    def cancel_request_in(self, document: Document) -> None:
        if self._request and self._request[0] is document:
            self._cancel_request()

    def forget(self, document: Document) -> None:
        self.cancel_request_in(document)
        self._passages.forget(document)

    def start_over(self) -> None:
        """Drops what is under way and the passages that were kept, since some of them may now be turned off."""
        self._cancel_request()
        self._passages.forget_all()
        self.prepare(self._status.document)

    async def suggest(self, question: Question, patience: float | None = None) -> list[str]:
        """The best first. `patience` is the most seconds to wait for a server that is starting."""
        document = question.document
        self._cancel_request()
        self._request = document, asyncio.current_task()
        await self._workspace.controls.is_configured.wait()
        self._status.focus(document)
        prefix, suffix = document.split(question.start, question.end)  # as the check for secrets will see it
        if not await self._may_send(question):
            return []
        prefix += question.lead
        # A menu also offers the words of other open files, which may be secret ones.
        if question.lead and screening.holds_a_secret(prefix[prefix.rfind("\n") + 1 :] + suffix.partition("\n")[0]):
            return []
        body = self._body(document, prefix, suffix)
        try:
            self._stop_preparing()  # what it has done stays cached
            await asyncio.wait_for(self._connection.address(), patience)
            prefix, suffix = prefix.replace("\r\n", "\n"), suffix.replace("\r\n", "\n")
            found = await self._workspace.passages(document, prefix, suffix)
            place = self._passages.at_cursor(document, body["path"], prefix, suffix, found)
            several = {"n": _SAMPLED_GUESSES, "min_confidence": 0} if question.is_explicit else {}
            guesses = await self._infill(place, body | several)
        except TimeoutError:
            return []
        except TabstopError as error:
            self._notices.report_error(str(error))
            return []
        self._passages.improve(place, functools.partial(self._prefill_in_pauses, body))
        texts = list(dict.fromkeys(text for text in map(self._ending_on_a_whole_name, guesses) if text.strip()))
        self._status.note_answer(document, is_empty=not texts)
        return texts[:_MOST_GUESSES]

    async def _may_send(self, question: Question) -> bool:
        if reason := self._workspace.why_off(question.document):
            self._status.publish()
            if question.is_explicit:
                self._notices.inform(reason)
        elif (reason := await self._status.check(question.document)) and not self._notices.editor_shows_status:
            self._notices.warn_once(reason)
        return not reason

    def _ending_on_a_whole_name(self, guess: Guess) -> str:
        """The limit on tokens can fall anywhere, such as in a name or after its dot."""
        is_cut = guess.tokens >= self._options["max_tokens"]
        return _UNFINISHED_NAME.sub("", guess.text, count=1) if is_cut else guess.text

    async def _prepare(self, document: Document | None) -> None:
        await self._workspace.controls.is_configured.wait()
        if self._workspace.controls.why_all_off():
            return
        try:
            await self._connection.address()
            if document is None or self._workspace.why_off(document):
                return
            await self._workspace.wait_until_read(document)
            text, body = document.text, self._body(document, document.text, "")
            if text and await self._workspace.is_source(document, text):
                found = await self._workspace.passages(document, text.replace("\r\n", "\n"), "")
                await self._infill(self._passages.on_opening(document, body["path"], found), body | {"max_tokens": 0})
        except TabstopError as error:
            self._notices.report_error(str(error))

    async def _infill(self, place: Place, body: Mapping[str, Any]) -> list[Guess]:
        sent = place.cached
        guesses, shown = await self._connection.infill({**body, "keep_passages": place.was_shown}, sent)
        if place.cached is sent:  # better ones may have taken over meanwhile
            place.cached, place.was_shown = shown, True
        return guesses

    async def _prefill_in_pauses(self, body: Mapping[str, Any], passages: Passages) -> Passages | None:
        try:
            return (await self._connection.infill({**body, "max_tokens": 0, "idle": True}, passages))[1]
        except TabstopError:  # nobody waits for it, and the next keystroke tries again
            return None

    def _body(self, document: Document, prefix: str, suffix: str) -> dict[str, Any]:
        return {
            "input_prefix": prefix[-_PREFIX_CHARACTERS:],
            "input_suffix": suffix[:_SUFFIX_CHARACTERS],
            "path": self._workspace.name_of(document),
            "t_max_predict_ms": _LINE_TIME_LIMIT_MS,
            **self._options,
        }

    def _cancel_request(self) -> None:
        if self._request and (task := self._request[1]):
            task.cancel()
        self._request = None

    def _stop_preparing(self) -> None:
        if self._preparation:
            self._preparation.cancel()
