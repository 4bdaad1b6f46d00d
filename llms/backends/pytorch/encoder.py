"""Runs a model that reads a whole text at once, and makes one vector of it: an embedding, or a score."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from configs.errors import ModelError
from configs.pooling import Pooling
from configs.settings import Settings
from llms.backends import resources
from llms.backends.base import Backend, Output, Span
from llms.backends.decoder import NotNativeError
from llms.backends.native.arrays import HOST
from llms.backends.pytorch import devices, loading
from llms.backends.pytorch.backend import attention_kernels
from llms.backends.pytorch.hooks import use_threads
from llms.backends.sampling.arrays import Array, Arrays
from llms.backends.stored import StoredModel
from llms.text.tokenizer import Tokenizer

# Each takes one text's hidden states, as [token][feature].
_POOL: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
    "max": lambda states: states.amax(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    # Token n weighs n, so it is in n of the sums that run to the end.
    "weightedmean": lambda states: states.flip(0).cumsum(0).sum(0) / sum(range(len(states) + 1)),
}
# For a model that states no limit.
_DEFAULT_CONTEXT = 512


class EncoderBackend(Backend):
    """The engine hands a text over in parts, like any prompt. It runs with the last, beside others of its length."""

    name = "torch"
    is_stateless = True

    def __init__(self, stored: StoredModel, pooling: Pooling, tokenizer: Tokenizer, settings: Settings) -> None:
        super().__init__()
        if settings.backend == "native":
            raise NotNativeError("encoders")
        if settings.spread_by:
            raise ModelError(f"An encoder runs whole on one device, without {settings.spread_by}.")
        self.device = devices.choose_device(settings.device)
        on_cpu = self.device == "cpu"
        # With whole texts to multiply, a CPU gains no speed from narrower weights.
        self.precision = "float32" if on_cpu else devices.choose_precision(self.device, settings.precision)
        self.threads = settings.threads or resources.default_threads()
        # On a CPU, a step's activations then stay in the cache.
        self.step_tokens, self.max_sequences = (1024, 64) if on_cpu else (16384, 256)
        self._spare_tokens = 16 if on_cpu else 1024
        """A batch may have this much padding, which costs about as much as one more call of the model."""
        placement, kind = {"device_map": self.device}, _auto_class(stored, pooling)
        self._model = loading.load_model(stored, self.device, self.precision, settings, placement, kind)
        config, self._modes = self._model.config, pooling.modes
        marks_document = pooling.purpose == "rerank" and getattr(config, "type_vocab_size", 0) > 1
        self._separator = next(reversed(tokenizer.pair_wrapping[1]), None) if marks_document else None
        """The tokens after this one are the document's, and have the second token type."""
        self._padding = getattr(config, "pad_token_id", None) or 0
        own = _positions(self._model) or pooling.max_tokens or _DEFAULT_CONTEXT
        self.context_length = min(own, settings.context_length or own)
        self._texts: dict[int, list[int]] = {}
        if on_cpu:
            self._give_way_between_layers()

    def _give_way_between_layers(self) -> None:
        """A text cannot be run in parts, so a keystroke would otherwise wait for all of a long one."""
        backend: Any = weakref.proxy(self)  # or a cycle keeps the weights until the next collection
        for layers in (each for each in self._model.modules() if isinstance(each, torch.nn.ModuleList)):
            for layer in layers:
                layer.register_forward_pre_hook(lambda *_: backend.give_way())

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span]) -> Output:
        use_threads(self.threads)
        for span in spans:
            self._texts.setdefault(span.sequence, [])[span.position :] = span.tokens
        texts = [self._texts[span.sequence] for span in spans if span.wanted]
        vectors: dict[int, torch.Tensor] = {}
        for batch in _batches([len(text) for text in texts], self._spare_tokens):
            try:
                vectors.update(zip(batch, self._run([texts[place] for place in batch]), strict=True))
            except (torch.OutOfMemoryError, MemoryError):
                raise devices.out_of_memory(self.device) from None
        rows = torch.stack([vectors[place] for place in range(len(texts))]) if texts else torch.zeros(0, 1)
        # There is nothing to sample. But given a row's sum as its one logit, the sampler checks that it is finite.
        return Output(rows.sum(1, keepdim=True).cpu().numpy(), rows.cpu().numpy())

    def _run(self, texts: list[list[int]]) -> list[torch.Tensor]:
        lengths = np.array([len(text) for text in texts])
        is_text = np.arange(lengths.max()) < lengths[:, None]
        ids = np.full(is_text.shape, self._padding)
        ids[is_text] = np.concatenate(texts)
        inputs = {"input_ids": ids, "attention_mask": is_text}
        if self._separator is not None:
            inputs["token_type_ids"] = np.arange(lengths.max()) > (ids == self._separator).argmax(1)[:, None]
        with attention_kernels(self.device):
            output = self._model(**{name: torch.tensor(each).long().to(self.device) for name, each in inputs.items()})
        if not self._modes:
            return list(output.logits.float())
        states = (padded[:length] for padded, length in zip(output.last_hidden_state.float(), lengths, strict=True))
        return [torch.cat([_POOL[mode](each) for mode in self._modes]) for each in states]

    def arrays_for(self, logits: Array) -> Arrays:
        return HOST

    def release(self, sequence: int) -> None:
        super().release(sequence)
        self._texts.pop(sequence, None)


def _batches(lengths: Sequence[int], spare_tokens: int) -> Iterator[list[int]]:
    """Groups the texts' places, longest first, so that no group needs more padding than `spare_tokens`."""
    batch: list[int] = []
    for place in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if sum(lengths[batch[0]] - lengths[each] for each in (*batch, place) if batch) > spare_tokens:
            yield batch
            batch = []
        batch.append(place)
    if batch:
        yield batch


def _auto_class(stored: StoredModel, pooling: Pooling) -> Any:
    if pooling.purpose == "rerank":
        return transformers.AutoModelForSequenceClassification
    is_t5 = stored.config["model_type"] in ("t5", "mt5", "umt5")  # these are stored without their decoder
    return transformers.AutoModelForTextEncoding if is_t5 else transformers.AutoModel


def _positions(model: Any) -> int | None:
    """RoBERTa and its kin number a text's positions from just after their padding token's id."""
    count = getattr(model.config, "max_position_embeddings", None)
    padding = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None)
    return count - padding - 1 if count and padding is not None else count
