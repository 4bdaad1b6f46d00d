"""What the torch backends share: a model on its device."""

import abc
import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from configs.errors import GenerationError
from configs.settings import Settings
from llms.backends import resources
from llms.backends.base import Backend, Output, Span
from llms.backends.pytorch.linear import use_native_linears

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "context_length")
# For a model, such as Mamba, that has no limit of its own.
_DEFAULT_CONTEXT = 8192
# All but cuDNN's, which makes a slow plan for each new shape. Here nearly every step has one.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class DeviceModel:
    """A model on its device, ready to run."""

    def __init__(self, model: Any, device: str, precision: str, settings: Settings) -> None:
        self.model, self.device, self.precision = model, device, precision
        self.threads = self.torch_threads = settings.threads or resources.default_threads()
        self._runtime = None
        if device == "cpu":
            self._runtime, mostly_native = use_native_linears(model, precision, self.threads)
            self.torch_threads = 1 if mostly_native else self.threads
        self.last_hidden = torch.empty(0)
        self._hook = model.get_output_embeddings().register_forward_pre_hook(self._keep_hidden)

    def _keep_hidden(self, _: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        self.last_hidden = inputs[0]

    def attention_kernels(self) -> contextlib.AbstractContextManager[object]:
        return sdpa_kernel(_ATTENTION_KERNELS) if self.device == "cuda" else contextlib.nullcontext()

    def ids(self, values: Sequence[int]) -> torch.Tensor:
        return torch.tensor([values], dtype=torch.long, device=self.model.get_input_embeddings().weight.device)

    def close(self) -> None:
        self._hook.remove()  # or a cycle keeps the weights until the next collection
        if self._runtime:
            self._runtime.pool.close()
        if self.device != "cpu":
            torch.get_device_module(self.device).empty_cache()


class TorchBackend(Backend):
    name = "torch"

    def __init__(self, device_model: DeviceModel) -> None:
        self._device_model, self.model = device_model, device_model.model
        self.device, self.precision = device_model.device, device_model.precision
        self.threads, self.torch_threads = device_model.threads, device_model.torch_threads
        self.step_tokens = 192 if self.device == "cpu" else 2048

    def _own_context(self, settings: Settings) -> int:
        config = self.model.config.get_text_config(decoder=True)
        own = next((size for key in _CONTEXT_KEYS if (size := getattr(config, key, None) or 0) > 0), None)
        return int(own or settings.context_length or _DEFAULT_CONTEXT)

    @abc.abstractmethod
    def _forward(self, spans: Sequence[Span]) -> Output: ...

    def step(self, spans: Sequence[Span]) -> Output:
        try:
            with self._device_model.attention_kernels():
                output = self._forward(spans)
            hidden = output.hidden if any(span.wants_hidden for span in spans) else None
            return Output(output.logits.float(), None if hidden is None else hidden.float())
        except (torch.OutOfMemoryError, MemoryError):
            raise GenerationError(
                f"The {self.device} ran out of memory; shorten the request, or lower cache_mb."
            ) from None

    def close(self) -> None:
        self._device_model.close()


def wanted_rows(spans: Sequence[Span]) -> list[int]:
    """Their places among all the step's tokens."""
    ends = itertools.accumulate(len(span.tokens) for span in spans)
    return [row for span, end in zip(spans, ends, strict=True) for row in range(end - span.wanted, end)]
