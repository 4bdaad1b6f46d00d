"""A checkpoint's own head for multi-token prediction, with random weights.

The reference is made of transformers' own layers, joined as in vLLM and fed as in llama.cpp.
"""

import copy
import json

import gguf
import pytest
import safetensors.torch
import torch

from configs.errors import InvalidValueError, ModelError
from llms import LLM
from tests.store.test_multimodal import save
from tests.support import checkpoints, to_gguf
from tests.support.checkpoints import IDS
from tests.support.engines import Costs

SETTINGS = {"precision": "float32", "cache_mb": 16, "threads": 1}


class Head(torch.nn.Module):
    def __init__(self, text_model, lm_head):
        super().__init__()
        attention = next(layer for layer in text_model.layers if hasattr(layer, "self_attn"))
        self.layers = torch.nn.ModuleList([copy.deepcopy(attention)])
        norms = (copy.deepcopy(text_model.norm) for _ in range(3))
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = norms
        self.fc = torch.nn.Linear(2 * (width := text_model.config.hidden_size), width, bias=False)
        torch.manual_seed(1)
        for parameter in self.requires_grad_(False).parameters():
            parameter.copy_(torch.randn_like(parameter) * 0.2)
        self.target = [text_model, lm_head]  # in a list, so that they are no part of this module's weights

    def logits_of_guesses(self, ids, guesses):
        """For the token after `ids`, and then for the one after each guess."""
        model, lm_head = self.target
        hidden = model(torch.tensor([ids[:-1]])).last_hidden_state
        hidden = torch.cat([torch.zeros_like(hidden[:, :1]), hidden], 1)
        for count in range(len(guesses) + 1):
            embeddings = model.embed_tokens(torch.tensor([ids + guesses[:count]]))
            joined = self.fc(torch.cat([self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(hidden)], -1))
            positions = torch.arange(length := joined.shape[1])[None]
            rope = model.rotary_emb(joined, positions if "Next" in type(model).__name__ else positions.expand(3, 1, -1))
            mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
            output = self.norm(self.layers[0](joined, position_embeddings=rope, attention_mask=mask))
            hidden = torch.cat([hidden, output[:, -1:]], 1)
            yield lm_head(output[0, -1])

    def weights(self):
        return {f"mtp.{name}": tensor.contiguous() for name, tensor in self.state_dict().items()}


def with_head(name, folder):
    model = checkpoints.reference(checkpoints.build(name, folder))
    head, file = Head(model.model, model.lm_head), folder / "model.safetensors"
    safetensors.torch.save_file(safetensors.torch.load(file.read_bytes()) | head.weights(), file, {"format": "pt"})
    checkpoints.edit_config(folder, mtp_num_hidden_layers=1)
    return head


def assert_drafts_as(head, llm):
    """Through the engine: over several pages, with a cached start, and with two choices that share their prompt."""
    engine, steps = llm._loaded.engine, []
    drafts = engine.draft_model
    drafts.control.is_worth_catching_up = drafts.control.is_worth_checking = lambda *_: True
    drafts.control.is_worth_guessing = lambda _, chances: bool(chances)
    drafts.control.rate = lambda _: 1.0
    backend, forward = drafts.backend, drafts.backend.forward

    def noting(spans):
        output, followers = forward(spans), {each.shadow.id: each for each in drafts._followers.values() if each.shadow}
        for span, row in zip([span for span in spans if span.wanted], output.logits, strict=True):
            follower = followers[span.sequence]
            steps.append((list(follower.sequence.tokens), list(follower.draft), torch.tensor(row)))
        return output

    backend.forward = noting
    llm.generate(IDS[:70], max_tokens=4, seed=1, ignore_eos=True)
    llm.generate([*IDS[:69], 5, 6], max_tokens=5, n=2, seed=2, ignore_eos=True)
    assert not drafts._has_failed
    assert {len(guesses) for _, guesses, _ in steps} >= {0, 1}
    for ids, guesses, found in steps:
        *_, expected = head.logits_of_guesses(ids, guesses)
        torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe", pytest.param("qwen3-next", marks=pytest.mark.full)])
def test_from_safetensors(tmp_path, name):
    head = with_head(name, tmp_path / name)
    with LLM.from_pretrained(tmp_path / name, **SETTINGS) as plain:
        assert plain._loaded.engine.draft_model is None
        expected = [each.tokens for each in plain.stream(IDS[:40], max_tokens=20, seed=1, logprobs=1)]
    with LLM.from_pretrained(tmp_path / name, draft_model="mtp", **SETTINGS) as llm:
        assert_drafts_as(head, llm)
        events = list(llm.stream(IDS[:40], max_tokens=20, seed=1, logprobs=1))
        assert [each.tokens for each in events] == expected


def test_from_a_checkpoint_that_also_sees(tmp_path):
    model = save("qwen3_5", tmp_path)
    head = Head(model.model.language_model, model.lm_head)
    safetensors.torch.save_file(head.weights(), tmp_path / "model-mtp.safetensors", {"format": "pt"})
    index = json.loads((path := tmp_path / "model.safetensors.index.json").read_text())
    index["weight_map"] |= dict.fromkeys(head.weights(), "model-mtp.safetensors")
    path.write_text(json.dumps(index))
    with LLM.from_pretrained(tmp_path, draft_model="mtp", **SETTINGS) as llm:
        assert_drafts_as(head, llm)


@pytest.mark.parametrize("fused", [False, True], ids=["apart", "fused"])
def test_from_gguf(tmp_path, fused):
    head = with_head("qwen3.5", source := tmp_path / "source")
    file = to_gguf.write_gguf(source, tmp_path / "model.gguf", fused=fused)
    assert "blk.3.nextn.eh_proj.weight" in [each.name for each in gguf.GGUFReader(file).tensors]
    with LLM.from_pretrained(file, tokenizer=str(source), draft_model="mtp", **SETTINGS) as llm:
        assert_drafts_as(head, llm)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_quantised_head_changes_no_reply(tmp_path, precision):
    with_head("qwen3.5", tmp_path / "model")
    replies = []
    for draft_model in (None, "mtp"):
        with LLM.from_pretrained(
            tmp_path / "model", draft_model=draft_model, **SETTINGS | {"precision": precision}
        ) as llm:
            if draft_model:
                Costs(llm._loaded.engine)
            events = list(llm.stream(IDS[:40], max_tokens=20, temperature=0, logprobs=1, ignore_eos=True))
            replies.append([token for each in events for token in each.tokens])
    assert replies[0] == replies[1]
    assert events[-1].usage.draft_tokens["model", "rejected"]


@pytest.mark.parametrize(
    ("name", "settings", "error", "reason"),
    [
        ("qwen3.5", {}, ModelError, "The stored model has no MTP head.*import it again"),
        ("qwen2", {}, InvalidValueError, "'qwen2' has no MTP head"),
        ("qwen2", {"backend": "torch"}, InvalidValueError, "needs the native backend"),
    ],
)
def test_a_model_without_one_is_refused(tiny, name, settings, error, reason):
    with pytest.raises(error, match=reason):
        LLM.from_pretrained(tiny(name), draft_model="mtp", **settings)
