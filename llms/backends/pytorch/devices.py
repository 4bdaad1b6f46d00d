"""Which device runs the model, in which number type, and how much room it has."""

from __future__ import annotations

import importlib.metadata
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from configs.errors import GenerationError, ModelError
from llms.backends import resources

if TYPE_CHECKING:
    import torch

logger = logging.getLogger("tabstop")

_NVIDIA_DRIVER = (Path("/proc/driver/nvidia/version"), Path("/dev/nvidiactl"))
# torch also calls AMD's GPUs `cuda`, and reaches any GPU in WSL2 through the second of these.
_OTHER_DRIVERS = (Path("/dev/kfd"), Path("/dev/dxg"))


def choose_device(asked: str) -> str:
    """Imports torch, which takes seconds, only if there may be a GPU."""
    if asked == "auto":
        has_nvidia, version = any(path.exists() for path in _NVIDIA_DRIVER), importlib.metadata.version("torch")
        if (has_nvidia or any(path.exists() for path in _OTHER_DRIVERS)) and not version.endswith("+cpu"):
            import torch

            if torch.cuda.is_available():
                return "cuda"
        if has_nvidia:
            logger.warning("This machine has an NVIDIA driver, but torch %s cannot use a GPU; using the CPU.", version)
    if asked in ("auto", "cpu"):
        return "cpu"
    import torch

    if asked == "npu":
        try:
            import torch_npu  # noqa: F401  # it adds `torch.npu`
        except ImportError:
            raise ModelError("The device npu needs Huawei's package: pip install torch-npu.") from None
    if not torch.get_device_module(asked).is_available():
        raise ModelError(f"torch {torch.__version__} finds no {asked} device here; try --device cpu.")
    return asked


def choose_precision(device: str, asked: str | None, native_linears: bool = True) -> str:
    if not native_linears and asked in ("int8", "int4"):
        raise ModelError(f"{asked} needs the native kernels, which tensor_parallel and offload do not use.")
    if not native_linears and device == "cpu":
        # torch's own layers would round their sums to float16 too, which is coarser than a CPU's default.
        return asked or "float32"
    if device == "cpu":
        if asked == "bfloat16":
            raise ModelError(
                "A CPU runs float32, float16, int8 and int4, not bfloat16; float16 keeps as much as it does."
            )
        return asked or "float16"
    if asked in ("int8", "int4"):
        raise ModelError(f"{asked} runs only on a CPU; on {device}, use bfloat16 or a quantised checkpoint.")
    has_bfloat16 = _has_bfloat16(device)
    if asked == "bfloat16" and not has_bfloat16:
        raise ModelError(f"This {device} device has no bfloat16; use float16 or float32.")
    # T5 and Qwen overflow in float16.
    return asked or ("bfloat16" if has_bfloat16 else "float16")


def _has_bfloat16(device: str) -> bool:
    import torch

    if device == "mps":
        return bool(torch.backends.mps.is_macos_or_newer(14, 0))
    if device == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.get_device_module(device).is_bf16_supported())


def free_memory(device: torch.device) -> int:
    import torch

    if device.type == "cpu":
        return resources.available_memory()
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    module = torch.get_device_module(device)
    module.empty_cache()
    return int(module.mem_get_info(device)[0])


def out_of_memory(device: str) -> GenerationError:
    return GenerationError(f"The {device} ran out of memory; shorten the request, or lower cache_mb.")
