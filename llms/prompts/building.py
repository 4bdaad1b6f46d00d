"""From a request to its prompt, by way of the editor's steps where they apply."""

import functools

import attrs

from configs.errors import InvalidValueError
from configs.request import Editor, Request
from llms.editor import endings, fitting
from llms.prompts import healing, limits
from llms.prompts.layout import Layout
from llms.prompts.prompt import Prompt


@attrs.frozen
class PromptBuilder:
    layout: Layout
    editor_context: int
    context_length: int

    def build(self, request: Request) -> Prompt:
        """A prompt that fits the context."""
        options = request.options
        if request.editor and not options.raw:
            prompt = self._for_editor(request, request.editor)
        else:
            prompt = self._healed(request, self._plain(request), by_default=False)
        if options.truncation_length and not prompt.is_fitted:
            prompt = limits.truncate(prompt, options, self.context_length, len(self.layout.tokenizer.start_ids))
        limits.require_fit(prompt, self.context_length)
        return prompt

    def _for_editor(self, request: Request, editor: Editor) -> Prompt:
        options = request.options
        # The share for the reply is fixed, so that a warm-up and the requests after it are trimmed alike.
        budget = min(self.editor_context, self.context_length * 3 // 4)
        if options.truncation_length:
            budget = min(budget, limits.prompt_room(options, self.context_length))
        fitted = fitting.Fitter(self.layout.tokenizer).fit(request, editor, budget, self.layout.shows_suffix(request))
        prefix = str(fitted.prompt)
        anchor = fitting.anchor(prefix) if options.anchor and fitted.suffix else None
        prompt = attrs.evolve(
            self.layout.arrange(attrs.evolve(fitted, anchor=anchor)),
            is_fitted=True,
            truncated=fitted.editor is not None and fitted.editor.truncated,
            endings=functools.partial(endings.editor_filters, editor, prefix, (request.suffix or "")[: 8 * budget]),
        )
        return self._healed(fitted, prompt, by_default=True)

    def _plain(self, request: Request) -> Prompt:
        options, tokenizer = request.options, self.layout.tokenizer
        shows_suffix = self.layout.shows_suffix(request)
        if not options.truncation_length:
            for text in (request.prompt, request.suffix if shows_suffix else None, request.continuation):
                if isinstance(text, str):
                    limits.refuse_huge_text(text, tokenizer, self.context_length)
            return self.layout.arrange(request)
        if not isinstance(request.prompt, str):
            return self.layout.arrange(request)

        prefix, suffix, context = request.prompt, request.suffix, self.context_length
        near = attrs.evolve(
            request,
            prompt=limits.worth_tokenising(lambda count: prefix[-count:], tokenizer, context),
            suffix=suffix and limits.worth_tokenising(lambda count: suffix[:count], tokenizer, context),
        )
        prompt, room = self.layout.arrange(near), limits.prompt_room(options, self.context_length)
        if shows_suffix and len(prompt.ids) > room:
            # Keeping only the end would lose a marker.
            fitted = fitting.Fitter(tokenizer).fit(request, Editor(), room, with_suffix=True)
            return attrs.evolve(self.layout.arrange(fitted), is_fitted=True, truncated=True)
        is_cut = near.prompt != request.prompt or (shows_suffix and near.suffix != request.suffix)
        return attrs.evolve(prompt, truncated=prompt.truncated or is_cut)

    def _healed(self, request: Request, prompt: Prompt, by_default: bool) -> Prompt:
        options = request.options
        if options.token_healing and prompt.encoder_ids is not None:
            raise InvalidValueError("token_healing needs a model with no encoder.", "token_healing")
        possible = prompt.encoder_ids is None and options.max_tokens and not (options.echo or options.searches)
        if not possible or not (by_default if options.token_healing is None else options.token_healing):
            return prompt
        tokenizer = self.layout.tokenizer
        text = request.prompt if isinstance(request.prompt, str) else tokenizer.decode(request.prompt[-32:])
        return healing.heal(prompt, text, tokenizer, self.layout.document_start)
