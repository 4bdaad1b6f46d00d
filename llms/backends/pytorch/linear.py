"""Runs a torch model's linear layers on the native kernel, which on a CPU is several times as fast for a few rows."""

import functools
from typing import Any

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from llms.backends import resources
from llms.backends.decoder import Linear
from llms.backends.native.kernels import linear
from llms.backends.native.memory import Activations, Arena, padded
from llms.backends.native.packing import BYTES_PER_WEIGHT, pack
from llms.backends.native.pool import Pool
from llms.backends.native.stages import StageWriter


class NativeRuntime:
    """The threads and the buffers that a model's native layers share."""

    def __init__(self, threads: int, widest: int) -> None:
        self.arena = Arena()
        self.writer = StageWriter(self.arena, threads, linear.ROWS_PER_UNIT, widest)
        self.pool = Pool(threads, linear.scratch_bytes(padded(widest)))
        self.source = functools.cache(lambda width: Activations(self.arena, linear.ROWS_PER_UNIT, width))
        self.target = functools.cache(lambda width: self.arena.zeros((linear.ROWS_PER_UNIT, padded(width))))


class NativeLinear(torch.nn.Module):
    def __init__(self, original: Any, precision: str, runtime: NativeRuntime) -> None:
        super().__init__()
        self._mapped = Linear(original.weight.data, None if original.bias is None else original.bias.data)
        weight = original.weight.T if isinstance(original, Conv1D) else original.weight
        self.out_features, self.in_features = weight.shape
        self._pool, self._source = runtime.pool, runtime.source(self.in_features)
        target = runtime.target(self.out_features)
        runtime.writer.linear(pack(runtime.arena, [Linear(weight, original.bias)], precision), self._source, target)
        self._stages, self._target = runtime.writer.finish(), target[:, : self.out_features]

    # Some models read these themselves, so they are made in float32 on demand.
    @functools.cached_property
    def weight(self) -> torch.Tensor:
        return self._mapped.weight.float()

    @functools.cached_property
    def bias(self) -> torch.Tensor | None:
        return None if self._mapped.bias is None else self._mapped.bias.float()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.numpy().reshape(-1, self.in_features)
        out = np.empty((len(rows), self.out_features), np.float32)
        for first in range(0, len(rows), linear.ROWS_PER_UNIT):
            part = rows[first : first + linear.ROWS_PER_UNIT]
            self._source.write(part)
            self._pool.run(self._stages, len(part))
            out[first : first + len(part)] = self._target[: len(part)]
        return torch.from_numpy(out.reshape(*x.shape[:-1], self.out_features))


def use_native_linears(model: Any, precision: str, threads: int) -> tuple[NativeRuntime, bool]:
    """Replaces the plain linear layers, and turns all else to float32. Also says whether they are most of the work."""
    found = [
        (parent, name, child)
        for parent in model.modules()
        for name, child in parent.named_children()
        if type(child) in (torch.nn.Linear, Conv1D)
    ]
    packed = sum(child.weight.numel() for _, _, child in found)
    looked_up = sum(each.weight.numel() for each in model.modules() if isinstance(each, torch.nn.Embedding))
    stored = {id(each): each for each in (*model.parameters(), *model.buffers())}
    known = {id(each.weight) for each in model.modules() if type(each) in (torch.nn.Linear, Conv1D, torch.nn.Embedding)}
    rest = [each for key, each in stored.items() if key not in known]
    widened = looked_up + sum(each.numel() for each in rest if each.is_floating_point())
    resources.require_memory(int(packed * BYTES_PER_WEIGHT[precision]) + 4 * widened, precision)

    runtime = NativeRuntime(threads, max((max(child.weight.shape) for _, _, child in found), default=1))
    head = model.get_output_embeddings()
    try:
        for parent, name, child in found:
            # Nothing says whether this model's last hidden state has outliers, so its head stays in 16 bits.
            setattr(
                parent,
                name,
                NativeLinear(child, "float16" if child is head and precision == "int8" else precision, runtime),
            )
    except BaseException:
        runtime.pool.close()
        raise
    torch.nn.Module.float(model)  # transformers' own `float` refuses a quantised model
    return runtime, packed > sum(each.numel() for each in rest)
