"""Hybrids in quantised GGUF files, against transformers and llama.cpp."""

import gguf
import pytest
import torch

from llms import LLM
from tests.support import checkpoints, extras
from tests.support.checkpoints import IDS
from tests.support.engines import all_logits
from tests.support.servers import Server
from tests.support.to_gguf import write_gguf

# Whole blocks of 256, each of which spans several heads. llama.cpp needs keys and values of one size.
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
    "num_attention_heads": 4,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "layer_types": checkpoints.HYBRID["layer_types"],
    "attention_bias": False,
}


def build(name, folder):
    sizes = {key: size for key, size in SIZES.items() if name != "qwen3.5" or not key.startswith(("moe", "shared"))}
    return checkpoints.build(name, folder / "source", noise=0.04, **sizes)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_value_heads_in_llama_cpps_order_stay_quantised(tmp_path, backend):
    source, kind = build("qwen3.5", tmp_path), gguf.GGMLQuantizationType.Q8_0
    file, reference = write_gguf(source, tmp_path / "model.gguf", kind.name), checkpoints.reference(source)
    for matrix in (each for each in reference.parameters() if each.ndim == 2):
        matrix[:] = torch.from_numpy(gguf.dequantize(gguf.quantize(matrix.numpy(), kind), kind))
    with LLM.from_pretrained(file, tokenizer=str(source), backend=backend) as llm:
        logits = all_logits(llm.backend, IDS[:40])
        assert backend == "torch" or llm.backend._decoder.layers[0].output.inputs is not None
    assert checkpoints.relative_error("qwen3.5", logits, reference(torch.tensor([IDS[:40]])).logits[0]) < 0.005


@pytest.mark.full
@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe", "qwen3-next"])
def test_llama_cpp_gives_the_same_top_tokens(tmp_path, name):
    wide = write_gguf(build(name, tmp_path), tmp_path / "wide.gguf", with_tokenizer=True)
    extras.run(extras.program("llama-quantize"), wide, narrow := tmp_path / "narrow.gguf", "Q4_K_M", 1)
    assert differences_from_llama_cpp(wide).max() < 0.02
    assert differences_from_llama_cpp(narrow).median() < 0.1  # each rounds the activations in its own way


def differences_from_llama_cpp(file):
    with Server([extras.program("llama-server"), "-m", file, "-t", 1, "-np", 1, "-c", 256]) as peer:
        return differences_from(peer, file)


def differences_from(peer, file):
    """After each of some prompts, the largest among the five best logprobs, by token and by rank."""
    lengths = range(1, len(IDS), 10)
    with LLM.from_pretrained(file) as llm:
        ours = all_logits(llm.backend, IDS).log_softmax(-1)[[length - 1 for length in lengths]]
    # The bias comes after the logprobs. It makes the reply a whole character, or they would be held back.
    body = {"n_predict": 1, "n_probs": 5, "cache_prompt": False, "logit_bias": [[70, 100]]}
    replies = [peer.post("/completion", body | {"prompt": IDS[:length]}) for length in lengths]
    tops = [reply["completion_probabilities"][0]["top_logprobs"] for reply in replies]
    ids, theirs = (torch.tensor([[each[key] for each in top] for top in tops]) for key in ("id", "logprob"))
    return torch.cat([ours.gather(1, ids) - theirs, ours.topk(5).values - theirs], 1).abs().amax(1)
