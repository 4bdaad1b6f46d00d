"""Prometheus metrics. Labels come from fixed sets, never from a request.

They are plain numbers in this process: under BentoML, the client's own classes would keep them in files that
every server on the machine shares.
"""

import bisect
import collections
import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator

import bentoml
import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from llms.engine.task import Usage
from llms.serving.registry import Slot

_BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class _Histogram:
    def __init__(self) -> None:
        self._counts, self.sum = [0] * (len(_BOUNDS) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect.bisect_left(_BOUNDS, seconds)] += 1
        self.sum += seconds

    @property
    def buckets(self) -> list[tuple[str, int]]:
        return list(zip([*map(str, _BOUNDS), "+Inf"], itertools.accumulate(self._counts), strict=True))

    def family(self, name: str, summary: str) -> Metric:
        return HistogramMetricFamily(name, summary, buckets=self.buckets, sum_value=self.sum)


class Metrics(Collector):
    """Metrics whose names start with `tabstop_model_` are for each model, and the others for the whole server."""

    def __init__(self, open_requests: Callable[[], int], slots: Callable[[], Collection[Slot]]) -> None:
        self._open_requests, self._slots = open_requests, slots
        self._model_requests = collections.Counter[tuple[str, ...]]()
        self._model_tokens = collections.Counter[tuple[str, ...]]()
        self._model_drafts = collections.Counter[tuple[str, ...]]()
        self._model_waits = collections.defaultdict[str, _Histogram](_Histogram)
        self._requests = collections.Counter[tuple[str, ...]]()
        self._refusals = collections.Counter[tuple[str, ...]]()
        self._tokens = collections.Counter[tuple[str, ...]]({("prompt",): 0, ("cached",): 0, ("completion",): 0})
        self._in_progress = collections.Counter({"/v1/completions": 0})
        self._waits, self._paces = _Histogram(), _Histogram()

    def record(self, model: str, route: str, outcome: str, usage: Usage) -> None:
        self._model_requests[model, outcome] += 1
        self._requests[route, outcome] += 1
        for kind in ("prompt", "cached", "completion"):
            self._tokens[kind,] += getattr(usage, f"{kind}_tokens")
            self._model_tokens[model, kind] += getattr(usage, f"{kind}_tokens")
        self._model_drafts.update({(model, *kind): count for kind, count in usage.draft_tokens.items()})
        if usage.completion_tokens:
            self._waits.observe(usage.wait)
            self._model_waits[model].observe(usage.wait)
        if usage.tokens_per_second:
            self._paces.observe(1 / usage.tokens_per_second)

    def drafts_of(self, model: str) -> dict[str, dict[str, int]]:
        """For each source that has drafted for the model, how many tokens were accepted and rejected."""
        counts = dict(self._model_drafts)  # the event loop may add to it meanwhile
        sources = sorted({source for name, source, _ in counts if name == model})
        return {
            source: {outcome: counts.get((model, source, outcome), 0) for outcome in ("accepted", "rejected")}
            for source in sources
        }

    @contextlib.contextmanager
    def in_progress(self, route: str) -> Iterator[None]:
        self._in_progress[route] += 1
        try:
            yield
        finally:
            self._in_progress[route] -= 1

    def record_refusal(self, status: int) -> None:
        self._refusals[str(status),] += 1

    def collect(self) -> Iterator[Metric]:
        slots = self._slots()
        loads = {(each.model.name,): each.loads for each in slots}
        counters = (
            (
                "requests",
                "Requests that reached the model: done, cancelled or failed.",
                ["route", "outcome"],
                self._requests,
            ),
            ("refusals", "Requests that were answered with an error status.", ["status"], self._refusals),
            ("tokens", "Prompt tokens, those of them that were cached, and completion tokens.", ["kind"], self._tokens),
            ("model_requests", "As tabstop_requests.", ["model", "outcome"], self._model_requests),
            ("model_tokens", "As tabstop_tokens.", ["model", "kind"], self._model_tokens),
            (
                "model_draft_tokens",
                "Drafted tokens, from text or a draft model: accepted or rejected.",
                ["model", "source", "outcome"],
                self._model_drafts,
            ),
            ("model_loads", "How often the model has been loaded.", ["model"], loads),
        )
        for name, summary, labels, counts in counters:
            family = CounterMetricFamily(f"tabstop_{name}", summary, labels=labels)
            for values, count in counts.items():
                family.add_metric(values, count)
            yield family
        yield self._waits.family("tabstop_time_to_first_token_seconds", "From a request's arrival to its first token.")
        yield self._paces.family("tabstop_time_per_token_seconds", "A request's mean time for each later token.")
        waits = HistogramMetricFamily("tabstop_model_time_to_first_token_seconds", "For each model.", labels=["model"])
        for name, histogram in self._model_waits.items():
            waits.add_metric([name], histogram.buckets, histogram.sum)
        yield waits
        yield from self._gauges(slots)
        yield self._bentoml_gauge()

    def _gauges(self, slots: Collection[Slot]) -> Iterator[Metric]:
        yield GaugeMetricFamily("tabstop_queue_length", "Open requests, running or waiting.", self._open_requests())
        for name, summary, part in (
            ("waiting_sequences", "Sequences that wait for room in the batch or the cache.", "waiting_sequences"),
            ("cache_pages", "The cache's pages.", "pages"),
            ("cache_pages_in_use", "The pages that running sequences hold.", "pages_in_use"),
        ):
            total = sum(getattr(each.model.llm.engine_occupancy, part) for each in slots)
            yield GaugeMetricFamily(f"tabstop_{name}", summary, total)
        loaded = GaugeMetricFamily("tabstop_model_loaded", "1 while the model is in memory.", labels=["model"])
        for slot in slots:
            loaded.add_metric([slot.model.name], slot.is_loaded)
        yield loaded

    def _bentoml_gauge(self) -> Metric:
        """BentoCloud scales on this, so it has the name and the labels that BentoML's own middleware gives it."""
        labels = ["endpoint", "service_name", "service_version", "runner_name"]
        family = GaugeMetricFamily("bentoml_service_request_in_progress", "Open requests.", labels=labels)
        context = bentoml.server_context
        names = [context.bento_name or "", context.bento_version or "", context.service_name or ""]
        for route, count in self._in_progress.items():
            family.add_metric([route, *names], count)
        return family

    def render(self) -> bytes:
        return prometheus_client.generate_latest(self)
