"""Runs every live sequence in one `forward`, with the KV cache in the engine's pages."""

import collections
import inspect
import logging
from collections.abc import Callable, Sequence
from typing import Any, Self

import attrs
import torch

from configs.settings import Settings
from llms.backends.base import Output, Span, given_embeddings
from llms.backends.pytorch import attention, devices, graphs
from llms.backends.pytorch.attention import AttentionShape, Batch, GatheringBatch, NotPageableError, Pages, positions_of
from llms.backends.pytorch.backend import (
    DeviceModel,
    TorchBackend,
    attention_kernels,
    replacing_embeddings,
    wanted_rows,
)
from llms.backends.pytorch.in_place import InPlaceBatch, try_kernel
from llms.backends.pytorch.indexes import PAGE_SIZE
from llms.backends.pytorch.stateful import StatefulBackend

logger = logging.getLogger("tabstop")

# The rest of a GPU's free memory is for activations.
_GPU_CACHE_SHARE = 0.7

# Takes this process's number, and gives the least of those of all the processes that share the model.
Agree = Callable[[int], int]


def _alone(own: int) -> int:
    return own


# For each token of the vocabulary: a row of logits as it is made, widened and summed; and one that is sorted and drawn.
_BYTES_TO_SCORE, _BYTES_TO_SAMPLE = 12, 64
# Up to here a GPU's step is bound by reading the weights.
_CHEAP_TOKENS = 128


@attrs.frozen
class BatchSize:
    """How large a step may be on a GPU. Logits and their sampling take most of its memory, so they set the bounds."""

    step_tokens: int
    sequences: int

    @classmethod
    def fitting(cls, spare_bytes: int, vocabulary_size: int) -> Self:
        """Each gets half of what the weights and the cache leave.

        The upper bounds are the host's: a keystroke waits for the step under way, and Python handles each sequence.
        """
        rows = spare_bytes // 2 // vocabulary_size
        return cls(_power_of_two(rows // _BYTES_TO_SCORE, 256, 4096), _power_of_two(rows // _BYTES_TO_SAMPLE, 16, 256))

    @property
    def graph_tokens(self) -> int:
        """Enough for every sequence to decode."""
        return max(_CHEAP_TOKENS, self.sequences)


def _power_of_two(most: int, lowest: int, highest: int) -> int:
    return 1 << (max(lowest, min(most, highest)).bit_length() - 1)


def paged_if_possible(device_model: DeviceModel, settings: Settings, least: Agree = _alone) -> TorchBackend:
    try:
        with device_model.lock:
            return PagedBackend(device_model, settings, least)
    except NotPageableError:
        return StatefulBackend(device_model, settings)
    except BaseException:
        device_model.close()
        raise


class PagedBackend(TorchBackend):
    page_size = PAGE_SIZE

    @torch.inference_mode()
    def __init__(self, device_model: DeviceModel, settings: Settings, least: Agree = _alone) -> None:
        super().__init__(device_model)
        self._least = least
        self.graphs: graphs.Graphs | None = None
        # A trial run shows each layer's heads, number type and device.
        self.pages = Pages(2)
        shapes = self._try_out()
        with attention_kernels(device_model.device):
            kernel = try_kernel(set(shapes)) if settings.attention_kernel else None
        self.kernel = kernel if least(kernel is not None) else None
        """It reads pages in place. Without it, attention copies them."""
        size = self._allocate_cache(settings)
        self.cheap_tokens = 8 if self.device == "cpu" else _CHEAP_TOKENS
        if self.device != "cpu":
            self.step_tokens, self.max_sequences = size.step_tokens, size.sequences
        if kernel and settings.cuda_graphs and settings.tensor_parallel == 1 and graphs.can_record(self.model):
            self.graphs = graphs.try_graphs(
                lambda: graphs.Graphs(device_model, self.pages, kernel, size.graph_tokens, self.context_length),
                self._run_eagerly,
                self._trial_ids,
                _tolerance(self.model),
            )
            self.graph_tokens = size.graph_tokens if self.graphs else 0

    def _allocate_cache(self, settings: Settings) -> BatchSize:
        """Returns the size of a step that fits beside it."""
        page_bytes = collections.Counter[torch.device]()
        for layer in self.pages.layers:
            page_bytes[layer.device] += layer.nbytes // self.pages.count
        # The fullest device sets the limit for all.
        free = {device: self._free_for_cache(device, settings) for device in page_bytes}
        room = self._least(min(free[device] // size for device, size in page_bytes.items()))
        spare = page_bytes.total() * room // (settings.tensor_parallel if self.device == "cpu" else 1)
        default = None if self.device == "cpu" else int(spare * _GPU_CACHE_SHARE)
        self.size_cache(settings, self._own_context(settings), page_bytes.total(), spare, default)
        trial, self.pages = self.pages, Pages(self.page_count + 1)  # the last is for a graph's padding
        for index, layer in enumerate(trial.layers):
            self.pages.layer(index, layer[0])
        return BatchSize.fitting((room - self.page_count) * max(page_bytes.values()), self._vocabulary_size)

    def _free_for_cache(self, device: torch.device, settings: Settings) -> int:
        """An offloaded tensor needs room on the device while it is in use."""
        parameters = list(self.model.parameters())
        free = devices.free_memory(device)
        if settings.offload and settings.memory_mb and device.type != "cpu":
            resident = sum(each.nbytes for each in parameters if each.device == device)
            free = min(free, int(settings.memory_mb * 2**20) - resident)
        return max(0, free - max((each.nbytes for each in parameters if each.is_meta), default=0))

    @property
    def _vocabulary_size(self) -> int:
        return len(self.model.get_input_embeddings().weight)

    @property
    def _trial_ids(self) -> list[int]:
        """Ordinary tokens. The first ids are often special ones, on which 16 bits round very differently."""
        first = min(300, self._vocabulary_size // 2)
        return list(range(first, first + 5))

    def _try_out(self) -> list[AttentionShape]:
        """Switches the model to paged attention, if that gives what its own attention gives."""
        if not _may_be_paged(self.model, self.model.config.get_text_config()):
            raise NotPageableError
        ids, original = self._trial_ids, self.model.config._attn_implementation
        if original == attention.NAME:  # it has passed for another backend
            spans = [Span(0, ids, 0, [0])]
            self._run(spans, batch := GatheringBatch(self.pages, spans))
            return batch.shapes
        expected = self.model(self._device_model.ids(ids), use_cache=False).logits[0, -1].float()
        try:
            self.model.set_attn_implementation(attention.NAME)
            shapes = self._shapes_if_paging_gives(expected, ids)
        except Exception as error:  # a model may object to being paged in any way
            logger.info("The trial of paged attention raised %s: %s", type(error).__name__, str(error)[:200])
            shapes = []
        if not self._least(len(shapes)):
            logger.warning("This model failed the trial of paged attention, so it runs one sequence at a time.")
            self.model.set_attn_implementation(original)
            raise NotPageableError
        return shapes

    def _shapes_if_paging_gives(self, expected: torch.Tensor, ids: list[int]) -> list[AttentionShape]:
        config = self.model.config.get_text_config()
        first = [Span(0, ids[:3], 0, [0]), Span(1, ids[::-1], 0, [1])]
        self._run(first, GatheringBatch(self.pages, first))
        batch = GatheringBatch(self.pages, spans := [Span(1, [6], 5, [1]), Span(0, ids[3:], 3, [0])])
        error = (self._run(spans, batch).logits[-1].float() - expected).norm() / expected.norm()
        # A window that only the model's own mask would apply is too wide for a trial to show.
        ignores_window = _has_window(config) and not any(shape.window for shape in batch.shapes)
        is_wrong = ignores_window or len(batch.shapes) != config.num_hidden_layers or error > _tolerance(self.model)
        return [] if is_wrong else batch.shapes

    def _forward(self, spans: Sequence[Span]) -> Output:
        if self.graphs and (replayed := self.graphs.replay(spans)):
            return replayed
        return self._run_eagerly(spans)

    def _run_eagerly(self, spans: Sequence[Span]) -> Output:
        if self.kernel:
            return self._run(spans, InPlaceBatch.of(self.pages, self.kernel, spans))
        return self._run(spans, GatheringBatch(self.pages, spans))

    def _run(self, spans: Sequence[Span], batch: Batch) -> Output:
        wanted, device_model = wanted_rows(spans), self._device_model
        with replacing_embeddings(self.model, given_embeddings(spans)):
            logits = self.model(
                device_model.ids([token for span in spans for token in span.tokens]),
                position_ids=device_model.ids(positions_of(spans)),
                logits_to_keep=device_model.rows(wanted or [0]),
                use_cache=False,
                batch=batch,
            ).logits
        return Output(logits[0, : len(wanted)], device_model.last_hidden[0, : len(wanted)])

    @torch.inference_mode()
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
        # These scale RoPE by the longest position in a call, which here may be another request's.
        and "dynamic" not in rope
        and "longrope" not in rope
    )


def _has_window(config: Any) -> bool:
    layers = getattr(config, "layer_types", None)
    return "sliding_attention" in layers if layers else bool(getattr(config, "sliding_window", None))


def _tolerance(model: Any) -> float:
    return 1e-3 if model.dtype == torch.float32 else 0.1
