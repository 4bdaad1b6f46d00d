"""Builds a settled request's prompt: trims its text to fit, lays it out, and heals its last token."""

import functools
from collections.abc import Hashable, Iterator, Sequence

import attrs

from configs.errors import InvalidValueError
from configs.generation import GenerationOptions
from configs.request import Editor, Owner, Priority, Request
from llms.editor import fitting, languages
from llms.editor.cursor import Cursor
from llms.editor.endings import editor_filters
from llms.editor.endings.doubt import WholeWords
from llms.editor.fitting import Excerpt
from llms.engine.task import Task
from llms.prompts import healing, limits
from llms.prompts.layout import Layout, Prompt
from llms.prompts.passages import PassageSearch
from llms.text.filters import StopStrings, TextFilter

# How far back the idle prefill looks, for a typist who deletes.
_DELETED_TOKENS = 8


class PromptBuilder:
    def __init__(
        self, layout: Layout, editor_context: int, context_length: int, search: PassageSearch, is_hybrid: bool
    ) -> None:
        self.layout, self.editor_context, self.context_length = layout, editor_context, context_length
        self._search, self._fitter, self._is_hybrid = search, fitting.Fitter(layout.tokenizer), is_hybrid

    def build(self, request: Request) -> Prompt:
        """A prompt that fits the context."""
        if request.editor and not request.options.raw:
            prompt = self._for_editor(request, request.editor)
        else:
            prompt = self._truncated(request) if request.options.truncation_length else self._whole(request)
            if request.options.min_confidence:
                cursor = self._cursor(request)
                prompt = attrs.evolve(prompt, endings=lambda: [WholeWords(cursor)])
        limits.require_fit(prompt, self.context_length)
        # A prompt that is longer than an editor's is not being typed, and if it is cancelled it must not run on.
        may_be_typed = len(prompt.ids) <= self.editor_context and not request.is_chat and request.inputs_embeds is None
        if self._is_hybrid and may_be_typed:
            return attrs.evolve(prompt, next_prompts=functools.partial(self._with_shortened, request, prompt))
        return prompt

    def _with_shortened(self, request: Request, prompt: Prompt) -> Iterator[Task | None]:
        """The KV cache serves any start of a prompt, but deleting back in a hybrid's needs a snapshot there."""
        kept, deleted = prompt.ids[:-_DELETED_TOKENS], prompt.ids[-_DELETED_TOKENS:]
        if kept and self.layout.tokenizer.special_ids.isdisjoint(deleted):
            yield _idle_prefill(request, kept)
        yield from prompt.next_prompts() if prompt.next_prompts else ()

    def _cursor(self, request: Request) -> Cursor:
        if request.is_chat or request.inputs_embeds is not None:
            return Cursor.between("", "", "reply.txt")
        text = request.prompt if isinstance(request.prompt, str) else self.layout.tokenizer.decode(request.prompt)
        return Cursor.between(text, request.suffix or "", request.editor.path if request.editor else request.path)

    def _for_editor(self, request: Request, editor: Editor) -> Prompt:
        cursor = self._cursor(request)
        prompt = self._as_laid_out(request, editor) or self._fitted(request, editor)
        # A model that has seen many files under their paths tends to start another.
        paths = {each.path for each in prompt.passages} | ({editor.path} if prompt.passages and editor.path else set())
        headers = sorted(f"\n\n{languages.comment_for(path).format(path)}\n" for path in paths)
        stops = (*self.layout.repository_format.stops, *headers)

        def endings() -> list[TextFilter]:
            return [
                *([StopStrings(stops)] if stops else []),
                *editor_filters(editor, cursor, may_doubt=request.options.min_confidence > 0),
            ]

        return attrs.evolve(prompt, endings=endings)

    def _as_laid_out(self, request: Request, editor: Editor) -> Prompt | None:
        """The client's own prompt, unless it leaves no room for a reply."""
        if not editor.laid_out:
            return None
        try:
            limits.refuse_huge_text(editor.laid_out, self.layout.tokenizer, self.context_length)
        except InvalidValueError:
            return None
        sent = Request(editor.laid_out, request.options)
        prompt = self.layout.arrange(sent)
        room = (
            limits.prompt_room(sent.options, self.context_length)
            if sent.options.truncation_length
            else self.context_length
        )
        return healing.heal(prompt, sent, self.layout, by_default=True) if len(prompt.ids) <= room else None

    def _fitted(self, request: Request, editor: Editor) -> Prompt:
        options = request.options
        # The share for the reply is fixed, so that a warm-up and the requests after it are trimmed alike.
        budget = min(self.editor_context, self.context_length * 3 // 4)
        if options.truncation_length:
            budget = min(budget, limits.prompt_room(options, self.context_length))

        def build(showing: Editor) -> Prompt:
            return self._anchored(request, self._fit(request, showing, budget))

        freshest, chosen = self._search.choose(request, editor, budget, self._shown_suffix(request), build)

        def next_prompts() -> Iterator[Task | None]:
            yield from self._next_prompts(request, chosen.editor, budget)
            yield from self._after_deleting(request, chosen.editor, budget, list(chosen.prompt.ids))
            if chosen is not freshest:
                yield _idle_prefill(request, freshest.prompt.ids)
                yield from self._next_prompts(request, freshest.editor, budget)

        return attrs.evolve(chosen.prompt, next_prompts=next_prompts)

    def _fit(self, request: Request, editor: Editor, budget: int, ahead: int = 0) -> Excerpt:
        return self._fitter.fit(str(request.prompt), self._shown_suffix(request), editor, budget, ahead)

    def _shown_suffix(self, request: Request) -> str:
        return request.suffix if request.suffix and self.layout.shows_suffix(request) else ""

    def _next_prompts(self, request: Request, editor: Editor, budget: int) -> Iterator[Task | None]:
        """Yields the prompts that more typing will lead to, once a cut or the anchor has moved, or else None."""
        seen: set[Hashable] = set()
        for ahead in (0, *fitting.turning_points(str(request.prompt))):
            excerpt = self._fit(request, editor, budget, ahead)
            # Further ahead, the anchor depends on lines that are still to be typed.
            knows_anchor = ahead <= fitting.ANCHOR_LAG
            cut = len(excerpt.prefix)
            whole = cut, len(excerpt.suffix), fitting.anchor(excerpt.prefix, ahead)
            is_new = bool(seen) and (whole if knows_anchor else cut) not in seen
            seen |= {cut, whole}
            if not is_new:
                yield None
                continue
            ids = list(self._anchored(request, excerpt, ahead).ids)
            ids = ids if knows_anchor else self._before_suffix(ids)
            yield _idle_prefill(request, ids) if 0 < len(ids) < self.context_length else None

    def _after_deleting(self, request: Request, editor: Editor, budget: int, ids: list[int]) -> Iterator[Task | None]:
        """Yields the prompts that deleting will lead to, once a cut or the anchor has moved back, or else None."""
        for above in fitting.at_line_ends_above(str(request.prompt)):
            shorter = attrs.evolve(request, prompt=above)
            ids_above = list(self._anchored(shorter, self._fit(shorter, editor, budget)).ids)
            start = ids_above[:-_DELETED_TOKENS]  # its last tokens may have joined with the line break
            has_moved = ids[: len(start)] != start
            yield _idle_prefill(request, ids_above) if has_moved and len(ids_above) < self.context_length else None

    def _before_suffix(self, ids: list[int]) -> list[int]:
        """The ids up to the suffix's marker, or all of them if no suffix follows the prefix."""
        markers = self.layout.markers
        if markers and not markers.suffix_first and (hole := self.layout.marker(markers.suffix)) in ids:
            return ids[: ids.index(hole)]
        return ids

    def _anchored(self, request: Request, excerpt: Excerpt, ahead: int = 0) -> Prompt:
        # A suffix that comes first stays cached by itself.
        is_suffix_first = self.layout.markers and self.layout.markers.suffix_first
        needs_anchor = request.options.anchor and excerpt.suffix and not is_suffix_first
        anchor = fitting.anchor(excerpt.prefix, ahead) if needs_anchor else None
        prompt = self._arranged(request, excerpt, anchor, heals_by_default=True)
        return attrs.evolve(prompt, passages=excerpt.editor.passages if excerpt.editor else ())

    def _whole(self, request: Request) -> Prompt:
        for text in (request.prompt, self.layout.shows_suffix(request) and request.suffix, request.continuation):
            if isinstance(text, str):
                limits.refuse_huge_text(text, self.layout.tokenizer, self.context_length)
        return self._arranged(request)

    def _truncated(self, request: Request) -> Prompt:
        """The prompt's end, as far as `truncation_length` has room for it."""
        options, tokenizer, context = request.options, self.layout.tokenizer, self.context_length
        prefix, suffix, shows_suffix = request.prompt, request.suffix or "", self.layout.shows_suffix(request)
        near = None
        if isinstance(prefix, str):
            near_prefix = limits.worth_tokenising(lambda count: prefix[-count:], tokenizer, context)
            near_suffix = limits.worth_tokenising(lambda count: suffix[:count], tokenizer, context)
            is_cut = near_prefix != prefix or (shows_suffix and near_suffix != suffix)
            near = Excerpt(near_prefix, near_suffix, request.editor, is_cut)
        prompt, room = self._arranged(request, near), limits.prompt_room(options, context)
        if shows_suffix and len(prompt.ids) > room:
            # Keeping only the end would lose a marker.
            fitted = self._fit(request, Editor(path=request.path), room)
            return attrs.evolve(self._arranged(request, fitted), truncated=True)
        return limits.truncate(prompt, options, context, len(tokenizer.start_ids))

    def _arranged(
        self,
        request: Request,
        excerpt: Excerpt | None = None,
        anchor: int | None = None,
        heals_by_default: bool = False,
    ) -> Prompt:
        """Lays out the excerpt, or else the request's whole text. The layout is given a request for just that."""
        if isinstance(request.prompt, str):
            excerpt = excerpt or Excerpt(request.prompt, request.suffix or "", request.editor, truncated=False)
            if anchor is None and healing.applies(request.options, heals_by_default):
                # The last word starts the middle, or else the prompt would end in a marker and leave nothing to heal.
                anchor = len(excerpt.prefix) - len(healing.last_word(excerpt.prefix))
            suffix = request.suffix and excerpt.suffix
            request = attrs.evolve(request, prompt=excerpt.prefix, suffix=suffix, editor=excerpt.editor, anchor=anchor)
        prompt = healing.heal(self.layout.arrange(request), request, self.layout, heals_by_default)
        return attrs.evolve(prompt, truncated=True) if excerpt and excerpt.truncated else prompt


def _idle_prefill(request: Request, ids: Sequence[int]) -> Task:
    return Task(
        prompt=ids,
        options=GenerationOptions(max_tokens=0),
        max_tokens=0,
        seed=0,
        salt=request.options.cache_salt,
        priority=Priority.IDLE,
        owner=Owner(request.owner.client),
    )
