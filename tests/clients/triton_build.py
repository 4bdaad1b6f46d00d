"""Compiles the attention kernels for NVIDIA GPUs without one, and prints the most shared memory that each needs."""

import json
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from llms.backends.base import Span
from llms.backends.pytorch.attention import AttentionShape, Pages
from llms.backends.pytorch.in_place import InPlaceBatch, Kernel

# compute capability, heads, key heads, a head's size, number type
CASES = [(90, 28, 4, 128, torch.bfloat16), (80, 8, 1, 256, torch.float16), (86, 6, 2, 10, torch.float32)]

run, needs = triton.JITFunction.run, {}


def compile_only(self, *arguments, warmup, **keywords):
    built = run(self, *arguments, warmup=True, **keywords)
    assert built.asm["cubin"]
    needs[capability] = max(needs.get(capability, 0), built.metadata.shared)


triton.JITFunction.run = compile_only
for capability, heads, key_heads, size, dtype in CASES:
    driver = mock.Mock(get_current_device=lambda number=capability: number, get_current_stream=lambda _: 0)
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)
    pages, queries = Pages(1), torch.zeros(1, heads, size, dtype=dtype)
    kernel = Kernel.load([AttentionShape(heads, key_heads, size, None, dtype, queries.device)])
    for spare_tiles in (0, kernel.enough_programs):  # with keys split, and not
        batch = InPlaceBatch.of(pages, kernel, [Span(0, [0], 0, [0])], spare_tiles)
        batch.attend(queries, pages.layer(0, queries[:, :key_heads]), 0.1, None)
print(json.dumps(needs))
