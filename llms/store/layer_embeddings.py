"""Reads per-layer embeddings, which give each layer of a small Gemma an embedding of the token of its own."""

from llms.backends.decoder import LayerEmbeddings, LayerInput
from llms.store.checkpoint import Checkpoint


def read_layer_embeddings(checkpoint: Checkpoint) -> LayerEmbeddings:
    return LayerEmbeddings(
        table=checkpoint.stored("model.embed_tokens_per_layer.weight"),
        projection=checkpoint.linear("model.per_layer_model_projection", bias=False),
        norm=checkpoint.norm("model.per_layer_projection_norm", bias=False),
    )


def read_layer_input(checkpoint: Checkpoint, block: str) -> LayerInput:
    return LayerInput(
        gate=checkpoint.linear(f"{block}.per_layer_input_gate", bias=False),
        down=checkpoint.linear(f"{block}.per_layer_projection", bias=False),
        norm=checkpoint.norm(f"{block}.post_per_layer_input_norm", bias=False),
    )
