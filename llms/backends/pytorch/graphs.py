"""Replays small steps as CUDA graphs. Launching a step's thousand kernels takes far longer than running them."""

import logging
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from llms.backends.base import Output, Span
from llms.backends.pytorch.attention import PAGE_SIZE, Batch, Group, Pages
from llms.backends.pytorch.backend import DeviceModel, wanted_rows

logger = logging.getLogger("tabstop")

MOST_TOKENS = 128
_FEWEST_PAGES = 16
# Each token reads its own copy of its context. Past this much copying, an ordinary step is quicker.
_MOST_BYTES = 2 * 2**30


def _can_record(model: Any) -> bool:
    """A graph needs one CUDA device, and a `forward` that never waits for a value from it."""
    devices = {parameter.device for parameter in model.parameters()}
    return (
        [device.type for device in devices] == ["cuda"]
        and getattr(model, "_can_compile_fullgraph", False)
        and not getattr(model, "is_quantized", False)
        and not any("expert" in name for name, _ in model.named_parameters())
    )


class _TokenBatch(Batch):
    """Treats each token as a sequence of its own, so that any mix of requests has the same shapes."""

    def __init__(self, pages: Pages, positions: torch.Tensor, tables: torch.Tensor) -> None:
        super().__init__(pages, ())
        rows = torch.arange(len(positions), device=positions.device)[:, None]
        group = Group.of(rows, positions[:, None], tables, tables.shape[1] * PAGE_SIZE)
        self._by_device[positions.device] = group.slots.gather(1, positions[:, None])[:, 0], [group]


@attrs.frozen
class _Recording:
    graph: Any
    inputs: torch.Tensor
    """[token][id, position, *pages]"""
    logits: torch.Tensor
    hidden: torch.Tensor


class Graphs:
    """One recording for each count of tokens and of pages, rounded up to powers of two, and made on first use."""

    def __init__(self, device_model: DeviceModel, pages: Pages) -> None:
        self._device_model, self._pages = device_model, pages
        self._page_bytes = sum(layer.nbytes for layer in pages.layers) // pages.count
        self._recordings: dict[tuple[int, ...], _Recording] = {}
        self._memory = torch.cuda.graph_pool_handle()

    def replay(self, spans: Sequence[Span]) -> Output | None:
        """None for a step that is too big."""
        count = _rounded_up(sum(len(span.tokens) for span in spans))
        longest = max(span.position + len(span.tokens) for span in spans)
        width = max(_FEWEST_PAGES, _rounded_up(-(-longest // PAGE_SIZE)))
        if count > MOST_TOKENS or count * width * self._page_bytes > _MOST_BYTES:
            return None
        inputs = _inputs(spans, count, width)
        if inputs.shape not in self._recordings:
            self._recordings[inputs.shape] = self._record(inputs.to(self._pages.layers[0].device))
        recording = self._recordings[inputs.shape]
        recording.inputs.copy_(inputs)
        recording.graph.replay()
        wanted = torch.tensor(wanted_rows(spans), dtype=torch.long, device=recording.logits.device)
        return Output(recording.logits[wanted], recording.hidden[wanted])

    def _record(self, inputs: torch.Tensor) -> _Recording:
        self._forward(inputs)  # libraries set themselves up on a first call, which cannot be recorded
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._memory, capture_error_mode="thread_local"):
            logits = self._forward(inputs)
        return _Recording(graph, inputs, logits, self._device_model.last_hidden[0])

    def _forward(self, inputs: torch.Tensor) -> torch.Tensor:
        ids, positions, tables = inputs[:, 0], inputs[:, 1], inputs[:, 2:]
        batch = _TokenBatch(self._pages, positions, tables)
        with self._device_model.attention_kernels():
            output = self._device_model.model(ids[None], position_ids=positions[None], use_cache=False, batch=batch)
        logits: torch.Tensor = output.logits[0]
        return logits


def try_graphs(device_model: DeviceModel, pages: Pages) -> Graphs | None:
    """None if the model cannot be recorded. The trial overwrites the first page."""
    if not _can_record(device_model.model):
        return None
    graphs = Graphs(device_model, pages)
    try:
        graphs.replay([Span(0, [0], 0, [0])])
    except RuntimeError as error:
        logger.warning("This model runs without CUDA graphs: %s", str(error).partition("\n")[0])
        return None
    return graphs


def _inputs(spans: Sequence[Span], count: int, width: int) -> torch.Tensor:
    rows = [
        [token, span.position + offset, *span.pages[:width], *[0] * (width - len(span.pages))]
        for span in spans
        for offset, token in enumerate(span.tokens)
    ]
    # Spare rows repeat the last, and so write the same keys to the same slot.
    return torch.tensor(rows + rows[-1:] * (count - len(rows)))


def _rounded_up(number: int) -> int:
    return 1 << (number - 1).bit_length()
