"""Reads a layer's mixture of experts, in any of the layouts that checkpoints have."""

from configs.errors import ModelError
from llms.backends.decoder import MLP, Linear
from llms.store.checkpoint import Checkpoint

_QWEN_NAMES = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
_MIXTRAL_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}


def read_experts(checkpoint: Checkpoint, block: str, count: int) -> tuple[Linear, list[MLP]]:
    """The router, and the experts."""
    is_mixtrals = checkpoint.find_stored(f"{block}.block_sparse_moe.gate.weight") is not None
    mixture, names = (f"{block}.block_sparse_moe", _MIXTRAL_NAMES) if is_mixtrals else (f"{block}.mlp", _QWEN_NAMES)
    router = checkpoint.linear(f"{mixture}.gate", bias=False)
    if (stacked := checkpoint.find(f"{mixture}.experts.gate_up_proj")) is None:
        return router, [
            MLP(
                **{part: checkpoint.linear(f"{mixture}.experts.{n}.{name}", bias=False) for part, name in names.items()}
            )
            for n in range(count)
        ]
    # As transformers holds them in memory, which a training script may have saved.
    downs = checkpoint.tensor(f"{mixture}.experts.down_proj")
    if len(stacked) != len(downs):
        raise ModelError(f"The model is damaged: the tensors of {mixture} hold different numbers of experts.")
    parts = zip(*stacked.chunk(2, dim=1), downs, strict=True)
    return router, [MLP(gate=Linear(gate), up=Linear(up), down=Linear(down)) for gate, up, down in parts]
