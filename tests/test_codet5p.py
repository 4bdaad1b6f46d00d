import concurrent.futures
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from llms import LLM, CodeT5p
from llms.backends.pytorch.codet5p_model import CodeT5pModel
from tests.support import checkpoints, traffic
from tests.support import vocabularies as v
from tests.support.engines import all_logits
from tests.support.gpu import DEVICES
from tests.support.http import serving

LARGE = Path(__file__).parent / "data" / "codet5p-tiny"
CASES = json.loads((LARGE / "expected.json").read_text())
FLAN = "google/flan-t5-small"
PLAIN = {"temperature": 0, "max_tokens": 12, "convert_indentation": False, "no_repeat_ngram_size": 0}


@pytest.fixture(scope="module")
def large():
    with LLM.from_pretrained(LARGE) as llm:
        yield llm


@pytest.fixture(scope="module")
def small(tiny):
    with LLM.from_pretrained(tiny("t5"), precision="float32") as llm:
        yield llm


@pytest.mark.parametrize("device", DEVICES)
def test_large_gives_the_expected_logits(device):
    with CodeT5p(LARGE, device=device, precision="float32", cache_mb=16) as llm:
        for case in CASES:
            logits = all_logits(llm.backend, case["decoder_ids"], chunk=7, encoder_ids=case["encoder_ids"])
            assert logits[-1].tolist() == pytest.approx(case["next_logits"], abs=1e-3)


def test_large_gives_the_expected_ids_alone_batched_and_over_http(large):
    texts = [large.tokenizer.decode(case["greedy_ids"]) for case in CASES]
    with serving(large) as client:
        together = client.ok(
            "/v1/completions", prompt=[case["prompt"] for case in CASES], logprobs=0, return_token_ids=True, **PLAIN
        )
        assert [client.complete(prompt=case["prompt"], **PLAIN)["text"] for case in CASES] == texts
    for case, choice, text in zip(CASES, together["choices"], texts, strict=True):
        assert (choice["encoder_token_ids"], choice["prompt_token_ids"]) == (case["encoder_ids"], case["decoder_ids"])
        assert choice["token_ids"] == case["greedy_ids"]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(case["greedy_logprobs"], abs=1e-3)
        assert large.generate_one(case["prompt"], [], **PLAIN) == [{"generated_text": text}]
    traffic.assert_nothing_is_held(large._parts.engine.scheduler)
    assert not large.backend._memories


def test_large_reuses_its_decoders_cache_but_reads_each_prompt_afresh(large):
    prompt = CASES[0]["prompt"]
    large.generate(prompt + "and more", **PLAIN)
    events = list(large.stream(prompt, n=2, **PLAIN))
    assert events[-1].usage.cached_tokens == len(CASES[0]["encoder_ids"])
    assert [token.id for event in events if event.index for token in event.tokens] == CASES[0]["greedy_ids"]


def test_an_older_config_without_a_start_id_uses_the_end_token(tmp_path):
    folder = shutil.copytree(LARGE, tmp_path / "older")
    decoder = json.loads((folder / "config.json").read_text())["decoder"]
    checkpoints.edit_config(folder, decoder=decoder | {"decoder_start_token_id": None})
    with LLM.from_pretrained(folder) as llm:
        assert llm.stream("a", raw=True).task.prompt == [256]


def test_the_real_2b_config_builds_the_right_shapes():
    config = json.loads(v.outside_data("configs/codet5p-2b/config.json").read_text())
    with torch.device("meta"):
        shapes = {name: tuple(tensor.shape) for name, tensor in CodeT5pModel(config).state_dict().items()}
    assert shapes["encoder.h.19.attn.qkv_proj.weight"] == (3072, 1024)
    assert shapes["enc_to_dec_proj.weight"] == (2560, 1024)
    assert shapes["decoder.transformer.h.31.mlp.fc_in.weight"] == (10240, 2560)
    assert shapes["decoder.lm_head.weight"] == (51200, 2560)
    crossing = {
        name.removeprefix("decoder.transformer.h.31.crossattention."): shape
        for name, shape in shapes.items()
        if "cross" in name
    }
    assert crossing == {"q_attn.weight": (2560, 2560), "qkv_proj.weight": (5120, 2560), "out_proj.weight": (2560, 2560)}


@pytest.mark.parametrize(
    ("prompt", "options", "seen", "reply"),
    [
        ("a\n    b", {}, "a\n\tb", "    "),
        ("a\n\tb", {}, "a\n\tb", "\t"),
        ("a\n    b", {"convert_indentation": False}, "a\n    b", "\t"),
        ("a\n    b", {"raw": True}, "a\n    b", "\t"),
    ],
)
def test_indentation_is_converted_both_ways_unless_turned_off(small, prompt, options, seen, reply):
    stream = small.stream(prompt, max_tokens=1, logit_bias={"\t": 100}, **options)
    assert small.tokenizer.decode(stream.task.encoder_ids) == f"<s>{seen}</s>"
    assert "".join(event.text for event in stream) == reply


def test_blank_lines_end_a_codet5p_reply_by_default_and_any_other_on_request(small, gpt2):
    lines = {"max_tokens": 5, "logit_bias": {"\n": 100}}
    with serving(small) as client:
        assert client.complete(**lines)["finish_reason"] == "stop"
    assert small.generate("a", **lines) == gpt2.generate("a", stop_at_blank_line=True, **lines) == [""]
    assert small.generate("a", stop_at_blank_line=False, **lines) == gpt2.generate("a", **lines) == ["\n" * 5]
    assert (small.config.model_construct_env().top_k, small.config.model_construct_env().no_repeat_ngram_size) == (
        50,
        10,
    )


def test_the_decoder_is_primed_unless_turned_off(large):
    assert len(large.stream("abc").task.prompt) == 4
    assert large.stream("abc", prime_decoder=False).task.prompt == [256]


def test_suffix_uses_the_sentinel_and_the_next_one_ends_the_reply(small):
    stream = small.stream("if a:\n    ", suffix="\n    b", logit_bias={"<extra_id_1>": 100})
    assert small.tokenizer.decode(stream.task.encoder_ids) == "<s>if a:\n\t<extra_id_0>\n\tb</s>"
    assert [(event.text, event.finish_reason) for event in stream] == [("", "stop")]
    assert (
        small.tokenizer.decode(small.stream("a", suffix="b", fill_in_the_middle=False).task.encoder_ids) == "<s>a</s>"
    )


def test_score_on_an_encoder_decoder_matches_transformers(small, tiny):
    source, target = small.stream("def area").task.encoder_ids, small.tokenizer.encode("(width, height)")
    logits = checkpoints.reference(tiny("t5"))(
        torch.tensor([source]), decoder_input_ids=torch.tensor([[0, *target[:-1]]])
    ).logits
    expected = logits[0, :, : small.tokenizer.size].log_softmax(-1)[range(len(target)), target]
    assert small.score("def area", "(width, height)") == pytest.approx(expected.tolist(), abs=1e-4)


def test_the_published_tokenizer_files_load(tmp_path):
    folder = checkpoints.with_real_tokenizer("t5", "codet5p-small", tmp_path / "published")
    expected = v.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(v.SAMPLE).ids
    (folder / "tokenizer.json").unlink()
    shutil.copytree(
        v.outside_data("tokenizers/codet5p-small/raw"), folder, dirs_exist_ok=True, copy_function=shutil.copyfile
    )
    folder.chmod(0o755)
    with LLM.from_pretrained(folder) as llm:
        assert llm.stream(v.SAMPLE, raw=True).task.encoder_ids == expected
        assert llm.stream("\t", suffix="x").task.encoder_ids[:3] == [1, *llm.tokenizer.encode("\t"), 32099]


@pytest.fixture(scope="module")
def flan():
    with LLM.from_pretrained(FLAN, precision="float32") as llm:
        yield llm, checkpoints.reference(FLAN), transformers.AutoTokenizer.from_pretrained(FLAN)


@pytest.mark.full
def test_flan_t5_matches_transformers_streamed_or_not(flan):
    llm, reference, tokenizer = flan
    prompts = ["Translate to German: The house is small.", "Answer: what is the capital of    France?"]
    with serving(llm) as client, concurrent.futures.ThreadPoolExecutor() as pool:
        choices = list(pool.map(lambda prompt: client.complete(prompt=prompt, max_tokens=20, logprobs=0), prompts))
        assert client.refused("/v1/completions", prompt="a", echo=True)["param"] == "echo"
    for prompt, choice in zip(prompts, choices, strict=True):
        out = reference.generate(
            **tokenizer(prompt, return_tensors="pt"),
            max_new_tokens=20,
            output_logits=True,
            return_dict_in_generate=True,
        )
        assert choice["text"] == tokenizer.decode(
            out.sequences[0], skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        expected = torch.cat(out.logits)[:, :32100].log_softmax(-1).amax(-1)
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected.tolist(), abs=1e-3)
    assert (llm.config.conventions, llm.config.model_construct_env().no_repeat_ngram_size) == ((), 0)


@pytest.mark.full
@pytest.mark.parametrize(
    "options", [{}, {"length_penalty": 2.0, "early_stopping": True}, {"length_penalty": 0.5, "early_stopping": "never"}]
)
def test_flan_t5s_beams_match_transformers(flan, options):
    llm, reference, tokenizer = flan
    prompt, options = (
        "Summarise: the cat sat on the mat all day.",
        options | {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 16},
    )
    expected = reference.generate(**tokenizer(prompt, return_tensors="pt"), **options)
    assert llm.generate(prompt, **options) == tokenizer.batch_decode(
        expected, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
