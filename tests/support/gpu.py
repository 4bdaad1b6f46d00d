import pytest
import torch

from llms.backends.pytorch import graphs

GPU = next((name for name in ("cuda", "mps", "xpu") if torch.get_device_module(name).is_available()), None)
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
needs_cuda = pytest.mark.skipif(GPU != "cuda", reason="needs CUDA")
DEVICES = ["cpu", pytest.param(GPU, marks=needs_gpu, id="gpu")]


class RunningAgain:
    """Stands in for CUDA's recorder. As a graph does, a replay sees only the tensors that the recording saw."""

    def record(self, forward):
        output = forward()

        def replay():
            again = forward()
            output.logits.copy_(again.logits)
            output.hidden.copy_(again.hidden)

        return graphs.Recording(replay, output)


def replaying_on_a_cpu(monkeypatch, recorder=RunningAgain):
    monkeypatch.setattr(graphs, "can_record", lambda _: True)
    monkeypatch.setattr(graphs, "Recorder", recorder)
