import pytest
import torch

GPU = next((name for name in ("cuda", "mps", "xpu") if torch.get_device_module(name).is_available()), None)
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
needs_cuda = pytest.mark.skipif(GPU != "cuda", reason="needs CUDA")
DEVICES = ["cpu", pytest.param(GPU, marks=needs_gpu, id="gpu")]
