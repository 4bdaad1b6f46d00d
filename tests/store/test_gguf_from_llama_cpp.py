"""Files from llama.cpp's own converter and quantiser, and its real vocabularies. $TEST_LLAMA_CPP holds its clone."""

import inspect
import json
import os
import sys
from pathlib import Path

import pytest
import safetensors.torch
import sentencepiece
import torch

from llms import LLM
from llms.store.checkpoint import Checkpoint
from llms.store.gguf.header import read_header
from llms.store.gguf.tokenizer import write_tokenizer
from llms.text.tokenizer import Tokenizer
from tests.store import test_gguf_hybrids as hybrids
from tests.store import test_gguf_windowed as windowed
from tests.support import PROJECT, checkpoints, extras
from tests.support import vocabularies as v
from tests.support.checkpoints import IDS
from tests.support.engines import all_logits
from tests.support.servers import Server

pytestmark = pytest.mark.full

TEXT = f"{v.SAMPLE}don't parseHTTPReply(12345);\r\n\tcafe\u0301 \U0001f600  // a/b"
BETWEEN = "\n__ggml_vocab_test__\n"
HYBRIDS = ("qwen3.5", "qwen3.5-moe", "qwen3-next")
PRE_TOKENIZERS = {"qwen3-next": "qwen2", "gpt-oss": "gpt-4o", "mellum-sparse": "mellum2"}
# The converter takes Gemma 3's last layer of six to be global.
SIX_LAYERS = {"num_hidden_layers": 6, "layer_types": [*["sliding_attention"] * 5, "full_attention"]}
WIDE_GLOBAL_HEADS = {"global_head_dim": 128}
# The packaged llama.cpp gives Mellum 2 one base for both types of layer, whatever its file says.
ONE_BASE = {"sliding_attention": {"rope_type": "default", "rope_theta": 1e4}, "full_attention": checkpoints.YARN}
WINDOWED = windowed.MODELS | {
    "gemma3": windowed.MODELS["gemma3"] | SIX_LAYERS,
    "gemma4": windowed.GEMMA4 | WIDE_GLOBAL_HEADS | {"num_kv_shared_layers": 0},
    "gemma4-small": windowed.MODELS["gemma4-small"] | WIDE_GLOBAL_HEADS,
    "gemma4-moe": windowed.MODELS["gemma4-moe"] | WIDE_GLOBAL_HEADS,
    "mellum-sparse": {"moe_intermediate_size": 256, "rope_parameters": ONE_BASE},
}


@pytest.fixture(scope="module")
def clone():
    return Path(os.environ.get("TEST_LLAMA_CPP") or pytest.skip("needs a clone of llama.cpp in TEST_LLAMA_CPP"))


def as_published(name, folder):
    """With the parts of the published checkpoints that the converter looks for."""
    if name in HYBRIDS:
        return with_next_token_layer(hybrids.build(name, folder))
    tokenizer = v.sentencepiece() if "gemma" in name else v.byte_level()
    sizes = windowed.SIZES | WINDOWED[name] | {"vocab_size": tokenizer.get_vocab_size()}
    source = checkpoints.build(name, folder / "source", tokenizer, noise=0.02, **sizes)
    if name == "gemma3":
        with (source / "tokenizer.model").open("wb") as file:
            lines = iter(inspect.getsource(json.decoder).splitlines())
            options = {"model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=lines, model_writer=file, vocab_size=sizes["vocab_size"], **options
            )
    if name == "gemma4":
        checkpoints.edit_config(source, architectures=["Gemma4UnifiedForConditionalGeneration"])
    return source


def with_next_token_layer(source):
    weights = safetensors.torch.load((source / "model.safetensors").read_bytes())
    last = {key.replace("model.layers.2.", "mtp.layers.0."): each.clone() for key, each in weights.items()}
    weights |= last | {"mtp.fc.weight": torch.zeros(256, 512)}
    weights |= {f"mtp.{key}.weight": torch.ones(256) for key in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    safetensors.torch.save_file(weights, source / "model.safetensors", {"format": "pt"})
    checkpoints.edit_config(source, mtp_num_hidden_layers=1, full_attention_interval=3)
    return source


def convert(clone, name, source, file, kind="f32", *flags):
    script, pre_tokenizer = PROJECT / "tests/clients/convert_to_gguf.py", PRE_TOKENIZERS.get(name, "qwen35")
    extras.run(sys.executable, script, clone, pre_tokenizer, source, "--outtype", kind, "--outfile", file, *flags)
    return file


def assert_runs_as(source, file):
    """Returns the ids of `TEXT`."""
    expected = checkpoints.reference(source)(torch.tensor([IDS])).logits[0]
    with LLM.from_pretrained(file, backend="native", precision="float32") as llm:
        torch.testing.assert_close(all_logits(llm.backend, IDS), expected, atol=1e-3, rtol=0)
        return llm.tokenizer.encode(TEXT)


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe", "gemma4-moe", "gemma4-small", "gpt-oss"])
def test_a_file_with_joined_tensors_gives_transformers_logits(clone, tmp_path, name):
    source, flags = as_published(name, tmp_path), ["--fuse-qkv", *["--fuse-gate-up-exps"] * name.endswith("moe")]
    assert_runs_as(source, convert(clone, name, source, tmp_path / "model.gguf", "f32", *flags))


@pytest.mark.parametrize("name", [*HYBRIDS, *WINDOWED])
def test_a_converted_file_gives_transformers_logits_and_llama_cpps_ids_and_top_tokens(clone, tmp_path, name):
    """The peer's llama.cpp is newer than conda-forge's llama-server, which cannot load all of these."""
    source, narrow = as_published(name, tmp_path), tmp_path / "narrow.gguf"
    ids = assert_runs_as(source, wide := convert(clone, name, source, tmp_path / "wide.gguf"))
    if name == "mellum-sparse":  # nor does its quantiser know Mellum 2
        convert(clone, name, source, narrow, "q8_0")
    else:
        extras.run(extras.program("llama-quantize"), wide, narrow, "MXFP4_MOE" if name == "gpt-oss" else "Q4_K_M", 1)
    for file, tolerance in ((wide, 0.02), (narrow, 0.15)):  # each rounds the activations in its own way
        with Server([sys.executable, "-m", "benchmarks.peer", file, "--threads", 1, "--typing"]) as peer:
            assert peer.post("/tokenize", {"content": TEXT})["tokens"] == ids
            assert hybrids.differences_from(peer, file).median() < tolerance


@pytest.mark.parametrize("name", ["qwen35", "gemma-4", "qwen2", "llama-bpe", "llama-spm", "starcoder"])
def test_a_real_vocabulary_gives_llama_cpps_ids(clone, tmp_path, name):
    data, texts, ids = ((clone / f"models/ggml-vocab-{name}.gguf{end}").read_bytes() for end in ("", ".inp", ".out"))
    write_tokenizer(read_header(lambda start, count: data[start : start + count]).metadata, tmp_path)
    tokenizer = Tokenizer(Checkpoint(tmp_path).tokenizer_spec, Checkpoint(tmp_path).tokenizer_config)
    found = [tokenizer.encode(text) for text in texts.decode().removesuffix(BETWEEN).split(BETWEEN)]
    assert found == [list(map(int, line.split())) for line in ids.decode().splitlines()]
