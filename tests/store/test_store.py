import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import bentoml
import huggingface_hub
import pytest
import safetensors.torch
import torch

from configs.errors import ModelError
from llms import GPT2, LLM
from llms.backends import resources
from llms.store import bento, importing, weights
from tests.support import PROJECT, checkpoints
from tests.support.hub import FakeHub


@pytest.fixture
def folder(tiny, tmp_path):
    return Path(shutil.copytree(tiny("gpt2"), tmp_path / tmp_path.name))


@pytest.fixture
def hub(monkeypatch):
    with FakeHub() as fake:
        monkeypatch.setattr(huggingface_hub, "model_info", huggingface_hub.HfApi(fake.url).model_info)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", fake.download)
        yield fake


def reply(name, **settings):
    with LLM.from_pretrained(name, **settings) as llm:
        return llm.score("def area", "(width, height)")


def stored(folder):
    return [model for model in bentoml.models.list() if model.info.labels.get("source") == str(folder)]


def to_pickles(folder, shards=1, **options):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    tensors |= {"lm_head.weight": tensors["transformer.wte.weight"], "transformer.h.0.attn.bias": torch.ones(4, 4)}
    (folder / "model.safetensors").unlink()
    files = ["pytorch_model.bin"] if shards == 1 else [f"pytorch_model-{index}.bin" for index in range(shards)]
    weight_map = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        torch.save({name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file, **options)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))


def to_safetensor_shards(folder):
    model = checkpoints.reference(folder)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="40KB")


@pytest.mark.parametrize(
    "convert",
    [
        to_pickles,
        lambda folder: to_pickles(folder, shards=3),
        lambda folder: to_pickles(folder, _use_new_zipfile_serialization=False),
        to_safetensor_shards,
    ],
    ids=["bin", "sharded bin", "old bin", "sharded safetensors"],
)
def test_every_weight_format_gives_the_same_model_and_transformers_reads_it(tiny, folder, convert, monkeypatch):
    monkeypatch.setattr(weights, "_SHARD_BYTES", 50_000)
    convert(folder)
    assert reply(folder) == reply(tiny("gpt2"))
    (model,) = stored(folder)
    assert not list(Path(model.path).glob("*.bin"))
    expected = checkpoints.reference(tiny("gpt2")).state_dict()
    torch.testing.assert_close(checkpoints.reference(model.path).state_dict(), expected, atol=0, rtol=0)


def test_labels_and_number_type_are_kept_and_the_tag_opens_the_model(folder):
    checkpoints.reference(folder).bfloat16().save_pretrained(folder)
    model = GPT2(folder).import_model()
    assert {"family": "gpt2", "source": str(folder), "tabstop_format": "1"}.items() <= model.info.labels.items()
    assert (
        safetensors.torch.load_file(model.path_of("model.safetensors"))["transformer.wte.weight"].dtype
        == torch.bfloat16
    )
    expected = reply(folder)
    shutil.rmtree(folder)
    assert reply(str(model.tag)) == reply(model.tag.name) == expected


def test_a_folder_is_imported_again_only_when_the_model_changed(folder):
    first = reply(folder)
    (folder / "train.log").write_text("done")
    assert (reply(folder), len(stored(folder))) == (first, 1)
    checkpoints.build("gpt2", folder, n_inner=33)
    assert reply(folder) != first
    assert len(stored(folder)) == 2


def test_a_missing_tokenizer_can_come_from_elsewhere(tiny, folder):
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ModelError, match="--tokenizer"):
        reply(folder)
    assert reply(folder, tokenizer=str(tiny("gpt2"))) == reply(tiny("gpt2"))


def test_vocabulary_and_merges_are_enough(tiny, folder):
    checkpoints.v.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    assert reply(folder) == reply(tiny("gpt2"))


def test_the_hub_gives_one_weight_format_and_a_stored_model_needs_no_network(tiny, folder, hub):
    for name in ("pytorch_model.bin", "optimizer.pt", "flax_model.msgpack"):
        (folder / name).write_text("unwanted")
    hub.models["acme/Tiny"] = folder
    assert reply("acme/Tiny") == reply(tiny("gpt2"))
    assert {name for name in hub.fetched if not name.endswith(".json")} == {"model.safetensors"}

    hub.commit = "b" * 40
    assert GPT2("acme/Tiny").import_model().tag == bentoml.Tag("acme--tiny", "a" * 12)
    assert GPT2("acme/Tiny").import_model(refresh=True).tag.version == "b" * 12
    hub.models.clear()
    assert reply("acme/Tiny") == reply("acme/Tiny", revision="a" * 40) == reply(tiny("gpt2"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("acme/gated", "is gated: accept its terms"),
        ("acme/misspelt", "no model acme/misspelt; check the spelling"),
        ("acme/down", "status 502; try again later"),
        ("./nowhere", "no folder ./nowhere"),
        ("not a name", "is not a folder, a stored model"),
        ("absent:v1", "The store has no model"),
    ],
)
def test_a_name_that_leads_nowhere_gets_one_sentence(hub, name, message):
    hub.failures = {"acme/gated": (403, "GatedRepo"), "acme/down": (502, "")}
    with pytest.raises(ModelError, match=message):
        LLM.from_pretrained(name)


def test_only_the_unnamed_default_falls_back(folder, hub, monkeypatch, caplog):
    monkeypatch.setattr("llms.base.FALLBACK_MODEL", str(folder))
    assert LLM.for_model().model_id == str(folder)
    assert "Qwen/Qwen2.5-Coder-0.5B" in caplog.text
    with pytest.raises(ModelError, match="Qwen"):
        LLM.for_model("qwen-coder")


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def plant_code(folder):
    (folder / "model.safetensors").unlink()
    torch.save({"weight": Payload(folder / "ran")}, folder / "pytorch_model.bin")


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: cut_short(folder / "model.safetensors"), "model.safetensors cannot be read"),
        (lambda folder: (to_pickles(folder), cut_short(folder / "pytorch_model.bin")), "pytorch_model.bin"),
        (
            lambda folder: (to_pickles(folder, 2), (folder / "pytorch_model-1.bin").unlink()),
            "lacks pytorch_model-1.bin",
        ),
        (lambda folder: cut_short(folder / "config.json"), "config.json is not valid JSON"),
        (lambda folder: (folder / "tokenizer.json").write_text("{}"), "tokenizer.json cannot be read"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no weights"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: checkpoints.edit_config(folder, n_layer=3), "has no tensor transformer.h.2"),
        (
            lambda folder: checkpoints.edit_config(folder, n_inner=71),
            r"has shape \[70, 45\], but its config needs \[71, 45\]",
        ),
        (lambda folder: checkpoints.edit_config(folder, n_head="three"), "makes no sense"),
        (plant_code, "runs no code from a pickle"),
    ],
)
def test_a_damaged_model_gets_one_sentence(folder, spoil, message):
    spoil(folder)
    with pytest.raises(ModelError, match=message) as caught:
        LLM.from_pretrained(folder)
    assert "\n" not in str(caught.value)
    assert not (folder / "ran").exists()


def test_a_model_too_big_for_memory_is_refused_before_it_is_packed(tiny, monkeypatch):
    monkeypatch.setattr(resources, "available_memory", lambda: 1000)
    with pytest.raises(ModelError, match="memory is free; try --precision int8"):
        LLM.from_pretrained(tiny("gpt2"))


def test_the_context_is_lowered_to_what_the_cache_holds(tiny):
    with LLM.from_pretrained(tiny("gpt2"), cache_mb=0.1) as llm:
        assert llm.backend.context_length == 64
        assert llm.backend.cache.nbytes <= 0.1 * 2**20


def test_a_full_disk_leaves_nothing_behind(folder, monkeypatch):
    def fill(source, target):
        (target / "model.safetensors").write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(ModelError, match="No space left"):  # noqa: PT012
        patch.setattr(importing, "copy_weights", fill)
        LLM.from_pretrained(folder)
    assert not stored(folder)
    assert not list(bento._root().glob("tabstop-import/*"))


@pytest.mark.parametrize("step", ["importing.copy_weights", "bento._publish", "bento.Path.rename"])
def test_a_killed_import_leaves_no_model_and_can_be_repeated(folder, step):
    script = (
        "import os, sys, llms; from llms.store import bento, importing;"
        f"{step} = lambda *_: os.kill(os.getpid(), 9); llms.GPT2(sys.argv[1]).import_model()"
    )
    assert subprocess.run([sys.executable, "-c", script, folder], cwd=PROJECT).returncode == -signal.SIGKILL
    assert not stored(folder)
    assert reply(folder)


def test_imports_at_once_store_one_whole_model(folder):
    command = [sys.executable, "-m", "llms.cli", "import", folder]
    racers = [subprocess.Popen(command, cwd=PROJECT, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    tags = {racer.communicate()[0].strip() for racer in racers}
    assert tags == {str(model.tag) for model in stored(folder)}
    assert reply(tags.pop())


def test_a_stored_model_that_was_damaged_is_noticed_and_replaced(folder):
    model, expected = GPT2(folder).import_model(), reply(folder)
    cut_short(Path(model.path_of("model.safetensors")))
    with pytest.raises(ModelError, match=r"model\.safetensors has changed"):
        reply(str(model.tag))
    assert reply(folder) == expected


def test_a_tokenizer_that_cannot_be_converted_says_why(folder):
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text("{}")
    (folder / "merges.txt").write_text("a b")
    with pytest.raises(ModelError, match=r"cannot be converted \(.*out of vocabulary.*--tokenizer"):
        LLM.from_pretrained(folder)
