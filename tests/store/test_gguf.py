"""GGUF files, folders and repositories."""

import functools
import inspect
import json
import re
import shutil
import subprocess
import types

import gguf
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from configs.errors import ModelError
from llms import LLM
from llms.store.checkpoint import Checkpoint
from llms.store.gguf import choice
from llms.store.gguf import tokenizer as gguf_tokenizer
from llms.store.gguf.header import read_header
from llms.text.tokenizer import Tokenizer
from tests.conftest import SMOLLM2
from tests.support import checkpoints, extras, models
from tests.support import vocabularies as v
from tests.support.checkpoints import IDS, reply
from tests.support.engines import all_logits
from tests.support.http import serving
from tests.support.to_gguf import write_gguf

TEXT = v.SAMPLE + "x = 12345 + 0.5  # grün 😀 中文\r\n\tdon't\n\n\n"


@pytest.mark.parametrize(
    ("name", "architecture", "fused"),
    [
        ("llama", "llama", False),
        ("llama-biased", "llama", False),
        ("llama-biased", "llama", True),
        ("qwen2", "qwen2", False),
        ("qwen2", "qwen2", True),
        ("qwen3-yarn", "qwen3", False),
        ("qwen3-moe", "qwen3moe", False),
        ("qwen3.5", "qwen35", False),
        ("qwen3.5", "qwen35", True),
        ("qwen3.5-moe", "qwen35moe", False),
        ("qwen3-next", "qwen3next", False),
        ("mixtral-unwindowed", "llama", False),
        ("gemma", "gemma", False),
        ("gemma3-usual-scale", "gemma3", False),
        ("gemma4", "gemma4", False),
        ("gemma4-small", "gemma4", False),
        ("gemma4-moe", "gemma4", False),
        ("gpt-oss", "gpt-oss", False),
        ("mellum-sparse", "mellum", False),
        ("gpt2", "gpt2", False),
        ("starcoder", "starcoder", False),
        ("starcoder2", "starcoder2", False),
    ],
)
def test_each_architecture_gives_its_originals_logits(tiny, tmp_path, name, architecture, fused):
    blob = write_gguf(tiny(name), tmp_path / f"sha256-{name}", architecture=architecture, fused=fused)
    expected = checkpoints.reference(tiny(name))(torch.tensor([IDS[:30]])).logits[0]
    with LLM.from_pretrained(blob, tokenizer=str(tiny(name)), precision="float32") as llm:
        assert llm.backend.name == "native"
        assert (all_logits(llm.backend, IDS[:30]) - expected).norm() / expected.norm() < 0.003


@pytest.mark.parametrize("kind", ["F32", "Q8_0"])
@pytest.mark.parametrize("name", ["gemma4-moe", "gpt-oss"])
def test_experts_that_transformers_holds_in_one_tensor_run_on_both_backends(tmp_path, name, kind):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "head_dim": 16, "intermediate_size": 96}
    folder = checkpoints.build(name, tmp_path / name, **sizes, moe_intermediate_size=96)
    file = write_gguf(folder, tmp_path / "model.gguf", kind)
    expected = checkpoints.reference(folder)(torch.tensor([IDS[:30]])).logits[0]
    for backend in ("native", "torch"):
        with LLM.from_pretrained(file, tokenizer=str(folder), backend=backend, precision="float32") as llm:
            assert checkpoints.relative_error(name, all_logits(llm.backend, IDS[:30]), expected) < 0.05


def test_a_gguf_file_that_cannot_be_read_gets_one_sentence(tiny, tmp_path):
    whole = write_gguf(tiny("gpt2"), tmp_path / "whole.gguf")
    (tmp_path / "short.gguf").write_bytes(whole.read_bytes()[:5000])
    (tmp_path / "text.gguf").write_text("not one")
    write_gguf(tiny("qwen2"), tmp_path / "other.gguf", architecture="internlm2")
    for name, message in {
        "whole": "has no tokenizer",
        "short": "cut short",
        "text": "not a GGUF file",
        "other": "not 'internlm2'",
    }.items():
        with pytest.raises(ModelError, match=message):
            LLM.from_pretrained(tmp_path / f"{name}.gguf", tokenizer=str(tiny("gpt2")) if name == "short" else None)


@pytest.mark.parametrize(("code", "name"), [(15, "Q8_K"), (31, "Q4_0_4_4"), (139, "IQ4_K"), (999, "number 999")])
def test_a_type_that_cannot_run_is_refused_by_name_before_the_file_is_fetched(tiny, tmp_path, hub, code, name):
    (folder := tmp_path / "repository").mkdir()
    file = write_gguf(tiny("qwen2"), folder / "model.gguf")
    gguf.GGUFReader(file, "r+").tensors[-1].field.parts[-2][0] = code
    hub.models["acme/odd"] = folder
    with pytest.raises(ModelError, match=f"type {name} cannot be read"):
        LLM.from_pretrained("acme/odd", tokenizer=str(tiny("qwen2")))
    assert not hub.fetched


def test_the_header_is_what_the_gguf_package_reads_and_any_cut_of_it_is_refused(tiny, tmp_path):
    path = write_gguf(tiny("qwen2"), tmp_path / "model.gguf")
    data, expected = path.read_bytes(), gguf.GGUFReader(path)
    header = read_header(lambda start, count: data[start : start + count])
    assert header.metadata == {key: field.contents() for key, field in expected.fields.items() if "GGUF." not in key}
    places = {tensor.name: (tensor.data.shape, tensor.data_offset) for tensor in expected.tensors}
    assert {name: (tensor.shape, tensor.start) for name, tensor in header.tensors.items()} == places

    @given(st.integers(0, expected.data_offset - 33))
    def check(length):
        with pytest.raises(ModelError, match="cut short"):
            read_header(lambda start, count: data[:length][start : start + count])

    check()


@pytest.fixture
def repository(tiny, tmp_path):
    """As quantisers publish them. Each quantisation is another model here, so that a wrong choice shows."""
    (folder := tmp_path / "Tiny-GGUF" / "Q8_0").mkdir(parents=True)
    write_gguf(tiny("qwen2"), folder.parent / "tiny.Q4_K_M.gguf")
    write_gguf(tiny("llama-biased"), folder.parent / "tiny-q4_k.gguf")
    write_gguf(tiny("gpt2"), folder / "tiny-Q8_0.gguf", split_max_tensors=11)
    write_gguf(tiny("gpt2"), folder.parent / "mmproj-tiny-F16.gguf")
    (folder.parent / "config.json").write_text('{"model_type": "llama"}')
    return folder.parent


@pytest.mark.parametrize("on_hub", [True, False])
@pytest.mark.full
def test_one_of_several_files_is_chosen_by_its_quantisation(tiny, repository, hub, on_hub):
    hub.models["acme/Tiny-GGUF"] = repository
    name, settings = (
        "acme/Tiny-GGUF" if on_hub else repository,
        {"tokenizer": str(tiny("gpt2")), "precision": "float32"},
    )
    for asked in ("", ":Q5_K_M"):
        with pytest.raises(ModelError, match=r"after a colon: Q8_0, Q4_K, Q4_K_M\.$"):
            reply(f"{name}{asked}", **settings)
    for asked, source in {"q4_k_m": "qwen2", "Q4_K": "llama-biased", "Q8_0": "gpt2", "tiny-Q8_0.gguf": "gpt2"}.items():
        assert reply(f"{name}:{asked}", **settings) == pytest.approx(reply(tiny(source), **settings), abs=0.02)
    assert len(hub.fetched) == (5 if on_hub else 0)
    hub.models.clear()
    shutil.rmtree(hub.cache, ignore_errors=True)
    assert reply(f"{name}:Q4_K_M", **settings)


def test_a_quantisation_may_be_named_with_its_makers_prefix():
    source = types.SimpleNamespace(name="acme", gguf_files=["m-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf"])
    assert choice.choose(source, "UD-Q4_K_XL") == choice.choose(source, "Q4_K_XL") == "m-UD-Q4_K_XL.gguf"
    source.gguf_files.append("m.MXFP4_MOE.gguf")
    assert choice.choose(source, "MXFP4_MOE") == "m.MXFP4_MOE.gguf"


def test_a_split_model_loads_from_its_folder_or_any_part_and_names_a_missing_one(tiny, repository):
    parts, settings = sorted((repository / "Q8_0").iterdir()), {"tokenizer": str(tiny("gpt2"))}
    assert reply(repository / "Q8_0", **settings) == reply(parts[0], **settings) == reply(parts[-1], **settings)
    parts[1].unlink()
    with pytest.raises(ModelError, match=r"lacks its part tiny-Q8_0-00002-of-00003\.gguf"):
        reply(parts[0], **settings)


def test_a_gguf_file_that_cannot_run_is_refused_from_its_header(tiny, tmp_path, hub):
    hub.models["acme/Other-GGUF"] = write_gguf(tiny("qwen2"), tmp_path / "other.gguf", architecture="internlm2").parent
    hub.failures["other.gguf"] = iter([(429, {"retry-after": "0"})])
    with pytest.raises(ModelError, match="not 'internlm2'"):
        reply("acme/Other-GGUF")
    assert not hub.fetched


def vocabulary_of(original, **metadata):
    spec = json.loads(original.to_str())
    tokens = sorted(vocabulary := original.get_vocab(), key=vocabulary.get)
    kinds = {token["content"]: 3 if token["special"] else 4 for token in spec["added_tokens"]}
    metadata |= {
        "tokens": [*tokens, "[PAD1]"],
        "token_type": [*(kinds.get(token, 1) for token in tokens), 5],
        "merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in spec["model"]["merges"]],
        "scores": [-index for index in range(len(tokens) + 1)],
    }
    return {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}


def rebuilt(original, folder, **metadata):
    gguf_tokenizer.write_tokenizer(vocabulary_of(original, **metadata), folder)
    return Tokenizer(Checkpoint(folder).tokenizer_spec, Checkpoint(folder).tokenizer_config)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "split"), [("starcoder2", "starcoder"), ("qwen2.5-coder", "qwen2"), ("deepseek-coder", "deepseek-coder")]
)
def test_a_rebuilt_tokenizer_gives_the_real_ones_ids(tmp_path, name, split):
    original = v.Tokenizer.from_file(str(v.outside_data(f"tokenizers/{name}/tokenizer.json")))
    tokenizer = rebuilt(original, tmp_path, model="gpt2", pre=split)
    assert (tokenizer.encode(TEXT), tokenizer.size) == (original.encode(TEXT).ids, original.get_vocab_size())


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "architecture"), [("starcoder2", "starcoder2"), ("qwen2.5-coder", "qwen2"), ("deepseek-coder", "llama")]
)
def test_a_file_that_does_not_name_its_split_gives_the_real_tokenizers_ids(tmp_path, name, architecture):
    original = v.Tokenizer.from_file(str(v.outside_data(f"tokenizers/{name}/tokenizer.json")))
    metadata = vocabulary_of(original, model="gpt2") | {"general.architecture": architecture}
    gguf_tokenizer.write_tokenizer(metadata, tmp_path)
    text = TEXT + inspect.getsource(json.decoder)
    assert v.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text).ids == original.encode(text).ids


def test_a_rebuilt_sentencepiece_tokenizer_gives_the_same_ids(tmp_path):
    tokenizer = rebuilt(v.sentencepiece(), tmp_path, model="llama", bos_token_id=1)
    assert tokenizer.start_ids + tokenizer.encode(TEXT) == v.sentencepiece().encode(TEXT).ids


def with_turns():
    tokenizer = v.sentencepiece()
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "\n\n"])
    return tokenizer


@pytest.mark.parametrize(
    ("ends", "other"), [(["<|return|>", "<|call|>"], "<|end|>"), (["<eos>", "<turn|>", "<|tool_response>"], "</s>")]
)
def test_a_token_that_ends_other_models_replies_may_not_end_this_ones(ends, other):
    assert gguf_tokenizer.end_tokens({"tokenizer.ggml.tokens": [*ends, other]}) == list(range(len(ends)))
    assert gguf_tokenizer.end_tokens({"tokenizer.ggml.tokens": ["a", other]}) == [1]


def test_a_rebuilt_tokenizer_of_gemma_4s_kind_gives_the_same_ids(tmp_path):
    original = v.sentencepiece()
    assert (
        rebuilt(original, tmp_path, model="gemma4").encode(TEXT) == original.encode(TEXT, add_special_tokens=False).ids
    )


def test_user_defined_tokens_stay_whole_and_a_turns_end_ends_the_reply(tmp_path):
    original = with_turns()
    tokenizer, start, end = (
        rebuilt(original, tmp_path, model="llama"),
        *map(original.token_to_id, ("<|im_start|>", "<|im_end|>")),
    )
    assert tokenizer.encode("<|im_start|>def<|im_end|>", markers=True) == [start, original.token_to_id("▁def"), end]
    assert set(gguf_tokenizer.end_tokens(vocabulary_of(original))) == {2, end} <= tokenizer.special_ids


@functools.cache
def qwens_vocabulary_for(text):
    """Leaves out the tokens that no split of `text` can give, but keeps those that look like markers."""
    whole = v.Tokenizer.from_file(str(v.outside_data("tokenizers/qwen2.5-coder/tokenizer.json")))
    spec = json.loads(whole.to_str())
    ((spelt, _),) = v.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)
    kept = [token for token in spec["model"]["vocab"] if len(token) == 1 or token in spelt or token[-1] in ">]"]
    merges = [(left, right) for left, right in spec["model"]["merges"] if left + right in spelt]
    tokenizer = v.Tokenizer(v.models.BPE({token: index for index, token in enumerate(kept)}, merges))
    tokenizer.add_tokens(list(whole.get_added_tokens_decoder().values()))
    return tokenizer


@pytest.mark.full
@pytest.mark.parametrize("split", [*gguf_tokenizer._SPLITS, "sentencepiece"])
def test_tokens_and_ends_are_those_of_llama_cpp(tmp_path, split):
    text = f"<|im_start|>{TEXT}cafe\u0301 parseHTTPReply();\n// a/b\n{inspect.getsource(json.decoder)}<|im_end|> x"
    if split == "sentencepiece":
        original, own = with_turns(), {"model": "llama"}
    else:
        original = qwens_vocabulary_for(text)
        end = original.token_to_id("<|endoftext|>")
        own = {"model": "gpt2", "pre": split, "bos_token_id": end, "eos_token_id": end}
    metadata, writer = vocabulary_of(original, **own), gguf.GGUFWriter(tmp_path / "vocabulary.gguf", "llama")
    for key, value in metadata.items():
        value = [float(score) for score in value] if key.endswith("scores") else value
        {str: writer.add_string, int: writer.add_uint32, list: writer.add_array}[type(value)](key, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    (tmp_path / "text").write_bytes(text.encode())
    command = [extras.program("llama-tokenize"), "-m", tmp_path / "vocabulary.gguf", "-f", tmp_path / "text"]
    theirs = subprocess.run([*command, "--ids", "--no-escape"], capture_output=True, text=True)
    if "unknown pre-tokenizer type" in theirs.stderr:
        pytest.skip(f"needs a llama.cpp that knows {split}")
    tokenizer = rebuilt(original, tmp_path, **own)
    assert tokenizer.start_ids + tokenizer.encode(text, markers=True) == json.loads(theirs.stdout)
    assert set(gguf_tokenizer.end_tokens(metadata)) == set(map(int, re.findall(r"EOG token += (\d+)", theirs.stderr)))


def logprobs_of_text(client):
    return client.complete(prompt=TEXT, echo=True, logprobs=0, max_tokens=0)["logprobs"]


@functools.cache
def smollm2s_own_logprobs():
    with LLM.from_pretrained(SMOLLM2) as original, serving(original) as client:
        return logprobs_of_text(client)


@pytest.mark.full
@pytest.mark.parametrize(("kind", "tolerance"), [("Q8_0", 0.05), ("Q4_K_M", 0.3)])
def test_smollm2_serves_from_gguf(kind, tolerance):
    expected = smollm2s_own_logprobs()
    with LLM.from_pretrained(models.gguf(SMOLLM2, kind)) as llm, serving(llm) as client:
        assert (llm.backend.name, llm.backend.precision) == ("native", kind)
        found = logprobs_of_text(client)
        assert "return" in client.complete(prompt="def add(a, b):\n")["text"]
    assert found["tokens"] == expected["tokens"]
    assert (
        torch.tensor(found["token_logprobs"][1:]) - torch.tensor(expected["token_logprobs"][1:])
    ).abs().mean() < tolerance
