"""Runs every live sequence in one `forward`, with keys and values in the engine's pages."""

import collections
import inspect
from collections.abc import Sequence
from typing import Any

import torch

from configs.settings import Settings
from llms.backends.base import Output, Span
from llms.backends.pytorch import attention, devices, graphs
from llms.backends.pytorch.attention import PAGE_SIZE, Batch, NotPageableError, Pages
from llms.backends.pytorch.backend import DeviceModel, TorchBackend, wanted_rows

# The rest of a GPU's free memory is for activations.
_GPU_CACHE_SHARE = 0.7


class PagedBackend(TorchBackend):
    page_size = PAGE_SIZE

    @torch.inference_mode()
    def __init__(self, device_model: DeviceModel, settings: Settings) -> None:
        super().__init__(device_model)
        self.cheap_tokens = 8 if self.device == "cpu" else graphs.MOST_TOKENS
        self.graphs: graphs.Graphs | None = None
        # A trial run shows each layer's heads, number type and device.
        self.pages = Pages(2)
        self._try_out()
        page_bytes = collections.Counter[torch.device]()
        for layer in self.pages.layers:
            page_bytes[layer.device] += layer.nbytes // self.pages.count
        # The fullest device sets the limit for all.
        spare = page_bytes.total() * min(devices.free_memory(device) // size for device, size in page_bytes.items())
        default = None if self.device == "cpu" else int(spare * _GPU_CACHE_SHARE)
        self.size_cache(settings, self._own_context(settings), page_bytes.total(), spare, default)
        trial, self.pages = self.pages, Pages(self.page_count)
        for index, layer in enumerate(trial.layers):
            self.pages.layer(index, layer[0])
        self.graphs = graphs.try_graphs(device_model, self.pages) if settings.cuda_graphs else None

    def _try_out(self) -> None:
        """Switches the model to paged attention, if that gives what its own attention gives."""
        config = self.model.config.get_text_config()
        if not _may_be_paged(self.model, config):
            raise NotPageableError
        ids, original = [1, 2, 3, 4, 5], self.model.config._attn_implementation
        expected = self.model(self._device_model.ids(ids), use_cache=False).logits[0, -1].float()
        try:
            self.model.set_attn_implementation(attention.NAME)
            self._forward([Span(0, ids[:3], 0, [0]), Span(1, ids[::-1], 0, [1])])
            batch = Batch(self.pages, spans := [Span(1, [6], 5, [1]), Span(0, ids[3:], 3, [0])])
            error = (self._run(spans, batch).logits[-1].float() - expected).norm() / expected.norm()
            # A window that only the model's own mask would apply is too wide for a trial to show.
            ignores_window = _has_window(config) and batch.windows == {None}
            if ignores_window or batch.calls != config.num_hidden_layers or error > _tolerance(self.model):
                raise NotPageableError
        except Exception as error:
            self.model.set_attn_implementation(original)
            raise NotPageableError from error

    def _forward(self, spans: Sequence[Span]) -> Output:
        return (self.graphs and self.graphs.replay(spans)) or self._run(spans, Batch(self.pages, spans))

    def _run(self, spans: Sequence[Span], batch: Batch) -> Output:
        wanted = wanted_rows(spans)
        logits = self.model(
            self._device_model.ids([token for span in spans for token in span.tokens]),
            position_ids=self._device_model.ids(batch.positions),
            logits_to_keep=torch.tensor(wanted or [0]),
            use_cache=False,
            batch=batch,
        ).logits
        return Output(logits[0, : len(wanted)], self._device_model.last_hidden[0, : len(wanted)])

    def copy_page(self, source: int, target: int) -> None:
        self.pages.copy(source, target)

    def close(self) -> None:
        self.graphs = None
        self.pages.layers.clear()
        super().close()


def _may_be_paged(model: Any, config: Any) -> bool:
    rope = str(getattr(config, "rope_parameters", ""))
    return (
        model.is_backend_compatible()
        and not model.config.is_encoder_decoder
        and {"position_ids", "logits_to_keep"} <= set(inspect.signature(model.forward).parameters)
        and set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
        # These turn by the longest position in a call, which here may be another request's.
        and "dynamic" not in rope
        and "longrope" not in rope
    )


def _has_window(config: Any) -> bool:
    layers = getattr(config, "layer_types", None)
    return "sliding_attention" in layers if layers else bool(getattr(config, "sliding_window", None))


def _tolerance(model: Any) -> float:
    return 1e-3 if model.dtype == torch.float32 else 0.1
