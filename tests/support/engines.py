"""A backend with no model, and ways to drive any backend by hand."""

import contextlib
import random

import attrs
import torch

from configs.generation import GenerationOptions
from configs.request import Owner, Priority, Request
from configs.settings import Settings
from llms.backends.base import Backend, Output, Span
from llms.backends.native.arrays import HOST
from llms.backends.pytorch.arrays import DeviceArrays
from llms.engine.loop import Engine
from llms.engine.stream import Stream
from llms.engine.task import join_events
from llms.prompts.layout import Layout
from llms.prompts.preparer import Preparer
from tests.support import vocabularies

END = 0


def random_logits(context):
    generator = torch.Generator().manual_seed(random.Random(str(context)).getrandbits(32))
    return torch.randn(vocabularies.plain().size, generator=generator) * 2


def reciting(ids, after=1):
    """A script that writes `ids` after a prompt of `after` tokens, and then the end token."""

    def script(context):
        logits, written = torch.zeros(vocabularies.plain().size), len(context) - after
        logits[ids[written] if 0 <= written < len(ids) else END] = 50
        return logits

    return script


class ScriptedBackend(Backend):
    """Stores tokens where a model would store keys, and reads its context back from there alone."""

    name, precision = "scripted", "float32"

    def __init__(
        self,
        script=random_logits,
        pages=64,
        page_size=4,
        step_tokens=16,
        is_asynchronous=False,
        on_device=False,
        states=0,
        window=0,
        spare_window_pages=0,
        cheap_tokens=None,
    ):
        super().__init__()
        self.is_asynchronous, self.on_device = is_asynchronous or on_device, on_device
        self.script, self.step_tokens, self.cheap_tokens = script, step_tokens, cheap_tokens or step_tokens
        self.page_count, self.page_size = pages, page_size
        self.context_length = pages * page_size or 256
        self.state_count, self.recurrent, self._drafts = states, {}, {}
        self.max_sequences = states // 2 or self.max_sequences
        self.window, self.window_pages, self.window_slots = window, {}, {}
        self.window_page_count = window and self.window_pages_in_step + spare_window_pages
        self.slots, self.states, self.steps = {}, {}, []
        self.before_step = lambda: None

    def forward(self, spans):
        self.before_step()
        self.steps.append(spans)
        assert sum(len(span.tokens) for span in spans) <= self.step_tokens
        contexts = [self._write(span) for span in spans]
        if self.state_count:
            self._recur(spans, contexts)
        wanted = [
            context[:length]
            for span, context in zip(spans, contexts, strict=True)
            for length in range(len(context) - span.wanted + 1, len(context) + 1)
        ]
        logits = torch.stack([self.script(context) for context in wanted]) if wanted else torch.empty(0, 0)
        logits = logits if self.on_device else logits.numpy()
        return Output(logits, logits[:, :8])

    def arrays_for(self, logits):
        return DeviceArrays(logits.device) if self.on_device else HOST

    def _write(self, span):
        if not self.page_count:
            state = self.states.setdefault(span.sequence, [])
            assert len(state) == span.position
            state += span.tokens
            return list(state)
        places = [
            (span.pages[at // self.page_size], at % self.page_size) for at in range(span.position + len(span.tokens))
        ]
        self.slots.update(zip(places[span.position :], span.tokens, strict=True))
        if self.window:
            self._slide(span, places)
        return [self.slots[place] for place in places]

    def _slide(self, span, places):
        """A window page holds, for each token, all the tokens up to it."""
        context = [self.slots[place] for place in places]
        for at in range(span.position, len(places)):
            self.window_slots[self.window_pages[places[at][0]], places[at][1]] = context[: at + 1]
        for at in range(max(0, span.position + 1 - self.window), len(places)):
            assert self.window_slots[self.window_pages[places[at][0]], places[at][1]] == context[: at + 1]

    def give_window_page(self, page, window_page):
        self.window_pages[page] = window_page

    def _recur(self, spans, contexts):
        """A state is all the tokens that it has seen. Each is written before the next span's is read."""
        self._drafts = {}
        for span, context in zip(spans, contexts, strict=True):
            assert not span.position or self.recurrent[span.source_state] == context[: span.position]
            for stop, state in span.target_states:
                assert not any(each.position and each.source_state == state for each in spans if each is not span)
                self.recurrent[state], self._drafts[state] = context[:stop], (context[:stop], context[stop:])

    def keep_drafted(self, state, count):
        seen, draft = self._drafts[state]
        self.recurrent[state] = seen + draft[:count]

    def copy_page(self, source, target):
        self.slots.update({(target, slot): self.slots.get((source, slot)) for slot in range(self.page_size)})
        for slot in range(self.page_size if self.window else 0):
            self.window_slots[self.window_pages[target], slot] = self.window_slots.get(
                (self.window_pages[source], slot)
            )

    def fork(self, parent, child):
        if not self.page_count:
            self.states[child] = list(self.states[parent])

    def release(self, sequence):
        super().release(sequence)
        self.states.pop(sequence, None)


class NoHooks:
    def apply_conventions(self, request):
        return request

    def postprocess(self, options):
        return None

    def logits_processors(self, options):
        return ()


class Driver:
    """Submits token ids to an engine, without an `LLM`."""

    def __init__(self, backend, tokenizer=None, draft=None):
        tokenizer = tokenizer or vocabularies.plain()
        self.backend, self.engine = backend, Engine(backend, tokenizer, draft=draft)
        length = backend.context_length
        self._preparer = Preparer(
            Layout(tokenizer, END),
            frozenset([END]),
            settings=Settings(),
            context_length=length,
            editor_context=length,
        )

    def stream(self, ids, processors=(), priority=None, key=None, prediction=(), next_prompts=(), **options):
        """`prediction` is ids, and `next_prompts` holds those of prompts to prefill afterwards."""
        options = GenerationOptions.resolve({}, options)
        request = Request(tuple(ids), options, logits_processors=tuple(processors), priority=priority, owner=Owner(key))
        task = self._preparer.prepare(request, NoHooks())
        idle = attrs.evolve(task, options=GenerationOptions(), max_tokens=0, priority=Priority.IDLE, echo_from=None)
        later = [attrs.evolve(idle, prompt=prompt, max_length=len(prompt) + 1) for prompt in next_prompts]
        return Stream(
            self.engine, attrs.evolve(task, prediction=prediction, next_prompts=later.__iter__ if later else None)
        )

    def run(self, ids, **options):
        return join_events(list(self.stream(ids, **options)))


@contextlib.contextmanager
def scripted(*arguments, draft=None, **settings):
    driver = Driver(ScriptedBackend(*arguments, **settings), draft=draft)
    try:
        yield driver
    finally:
        driver.engine.close()


class Costs:
    """The clock of an engine with a draft model. Only steps move it, each by a fixed part and a part for each row."""

    def __init__(self, engine, target=(1.0, 0.0), draft=(0.0, 0.0)):
        self.now, self.target, self.draft = 0.0, target, draft
        self.rows = {"target": [], "draft": []}
        self._charge("target", engine.backend)
        self._charge("draft", engine.draft_model.backend)
        engine.draft_model.clock = lambda: self.now

    def _charge(self, name, backend):
        def forward(spans):
            (fixed, per_row), rows = getattr(self, name), sum(len(span.tokens) for span in spans)
            self.now += fixed + per_row * rows
            self.rows[name].append(rows)
            return type(backend).forward(backend, spans)

        backend.forward = forward


def mostly(script, share):
    """A script that gives what `script` gives for that share of all contexts."""

    def agreeing(context):
        return script(context) if random.Random(f"agrees {context}").random() < share else random_logits([1, *context])

    return agreeing


def ids_of(choice):
    return [token.id for token in choice.tokens]


def all_logits(backend, ids, chunk=50, encoder_ids=None):
    """Bypasses the engine and overwrites its pages, so give it a model of its own."""
    pages, rows = list(range(min(backend.page_count, len(ids)))), []
    with torch.inference_mode():
        for start in range(0, len(ids), chunk):
            tokens = ids[start : start + chunk]
            span = Span(-1, tokens, start, pages, len(tokens), encoder_ids=encoder_ids)
            span.target_states = [(start + len(tokens), 0)]
            rows.append(torch.as_tensor(backend.forward([span]).logits).cpu().clone())
    backend.release(-1)
    return torch.cat(rows)
