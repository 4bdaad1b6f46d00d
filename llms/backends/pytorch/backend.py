"""What the torch backends share: a model on its device."""

import abc
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.attention import SDPBackend, sdpa_kernel

from configs.settings import Settings
from llms.backends import resources
from llms.backends.base import Backend, Output, Span
from llms.backends.native.arrays import HOST
from llms.backends.pytorch.arrays import DeviceArrays, upload
from llms.backends.pytorch.devices import out_of_memory
from llms.backends.pytorch.hooks import use_threads
from llms.backends.pytorch.linear import use_native_linears
from llms.backends.sampling.arrays import Array, Arrays

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "context_length")
# For a model, such as Mamba, that has no limit of its own.
_DEFAULT_CONTEXT = 8192
# All but cuDNN's, which makes a slow plan for each new shape. Here nearly every step has one.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attention_kernels(device: str) -> contextlib.AbstractContextManager[object]:
    return sdpa_kernel(_ATTENTION_KERNELS) if device == "cuda" else contextlib.nullcontext()


class DeviceModel:
    """A model on its device, ready to run. Several backends may share one, each with its own KV cache."""

    def __init__(
        self, model: Any, device: str, precision: str, settings: Settings, on_close: Callable[[], None] = lambda: None
    ) -> None:
        self.model, self.device, self.precision, self._on_close = model, device, precision, on_close
        self.threads = self.torch_threads = settings.threads or resources.default_threads()
        self._runtime, self._users = None, 1
        self.lock = threading.RLock()
        """Held while the model runs. One backend may be loading while another's engine runs a step."""
        # Native layers would lose a split model's all-reduce, and hold all of an offloaded one's weights.
        if device == "cpu" and not settings.spread_by:
            self._runtime, mostly_native = use_native_linears(model, precision, self.threads)
            self.torch_threads = 1 if mostly_native else self.threads
        embeddings = model.get_input_embeddings().weight
        # accelerate takes an offloaded layer's inputs from the host.
        self._input_device = torch.device("cpu") if embeddings.is_meta else embeddings.device
        self._is_in_one_place = len({parameter.device for parameter in model.parameters()}) == 1
        self.last_hidden = torch.empty(0)
        self._hook = model.get_output_embeddings().register_forward_pre_hook(self._keep_hidden)

    def _keep_hidden(self, _: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        self.last_hidden = inputs[0]

    def ids(self, values: Sequence[int]) -> torch.Tensor:
        return upload(np.array([values], np.int64), self._input_device)

    def rows(self, places: Sequence[int]) -> torch.Tensor | list[int]:
        """An index into the last hidden states. accelerate would move a tensor to the first device, not the last."""
        return self.ids(places)[0] if self._is_in_one_place else list(places)

    def add_user(self) -> bool:
        """False if it has been closed. Otherwise it stays open until one more call of `close`."""
        with self.lock:
            self._users += self._users > 0
            return self._users > 0

    def close(self) -> None:
        with self.lock:
            self._users -= 1
            if self._users == 0:
                self._hook.remove()  # or a cycle keeps the weights until the next collection
                self._on_close()
                if self._runtime:
                    self._runtime.pool.close()
        if self.device != "cpu":
            torch.get_device_module(self.device).empty_cache()


class TorchBackend(Backend):
    name = "torch"

    def __init__(self, device_model: DeviceModel) -> None:
        super().__init__()
        self._device_model, self.model = device_model, device_model.model
        self.device, self.precision = device_model.device, device_model.precision
        self.threads = device_model.threads
        self.embedding_width = self.model.get_input_embeddings().weight.shape[1]
        self.is_asynchronous = self.device != "cpu"
        self.step_tokens = 192 if self.device == "cpu" else 2048

    def _own_context(self, settings: Settings) -> int:
        config = self.model.config.get_text_config(decoder=True)
        own = next((size for key in _CONTEXT_KEYS if (size := getattr(config, key, None) or 0) > 0), None)
        return int(own or settings.context_length or _DEFAULT_CONTEXT)

    @abc.abstractmethod
    def _forward(self, spans: Sequence[Span]) -> Output: ...

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span]) -> Output:
        use_threads(self._device_model.torch_threads)
        with self._device_model.lock, attention_kernels(self.device):
            output = self._forward(spans)
        wanted = (output.logits, output.hidden) if any(span.wants_hidden for span in spans) else (output.logits,)
        return Output(*(rows.float() if self.is_asynchronous else rows.float().numpy() for rows in wanted))

    def arrays_for(self, logits: Array) -> Arrays:
        return DeviceArrays(logits.device) if self.is_asynchronous else HOST

    def launch(self, spans: Sequence[Span]) -> None:
        try:
            super().launch(spans)
        except (torch.OutOfMemoryError, MemoryError):
            raise out_of_memory(self.device) from None

    def close(self) -> None:
        self._device_model.close()


@contextlib.contextmanager
def replacing_embeddings(model: Any, runs: Sequence[tuple[int, NDArray[np.float32]]]) -> Iterator[None]:
    """Puts each run of embeddings at its place. The model is still given ids, so other tokens go their usual way."""

    def replace(_: Any, __: Any, embedded: torch.Tensor) -> None:
        for first, embeddings in runs:
            embedded[0, first : first + len(embeddings)] = upload(embeddings, embedded.device, embedded.dtype)

    with model.get_input_embeddings().register_forward_hook(replace) if runs else contextlib.nullcontext():
        yield


def wanted_rows(spans: Sequence[Span]) -> list[int]:
    """Their places among all the step's tokens."""
    ends = itertools.accumulate(len(span.tokens) for span in spans)
    return [row for span, end in zip(spans, ends, strict=True) for row in range(end - span.wanted, end)]
