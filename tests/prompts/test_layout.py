import pytest

from llms import LLM
from tests.support import checkpoints
from tests.support import vocabularies as v
from tests.support.http import serving

TOKENIZERS = [v.plain(), v.wrap(v.sentencepiece())]


def prompt_ids(llm, prompt, **options):
    return list(llm.stream(prompt, **options).task.prompt)


@pytest.mark.parametrize(
    ("name", "markers"),
    [
        ("starcoder", v.STARCODER),
        ("santacoder", v.SANTACODER),
        ("qwen2", v.QWEN),
        ("starcoder2", v.STARCODER2),
        ("deepseek", v.DEEPSEEK),
        ("neox", v.STARCODER),
    ],
)
def test_markers_are_placed_as_ids_and_a_typed_marker_stays_text(tiny, name, markers):
    original = v.Tokenizer.from_file(str(tiny(name) / "tokenizer.json"))
    prefix, middle, suffix = (original.token_to_id(marker) for marker in markers[:3])
    with LLM.from_pretrained(tiny(name)) as llm:
        for raw in (False, True):
            typed = prompt_ids(llm, f"a{markers[1]}", suffix=f"{markers[0]}<|endoftext|>", raw=raw)
            assert [token for token in typed if token in llm.tokenizer.special_ids] == [prefix, suffix, middle]
        assert (
            llm.tokenizer.decode(typed) == f"{markers[0]}a{markers[1]}{markers[2]}{markers[0]}<|endoftext|>{markers[1]}"
        )
        assert prompt_ids(llm, f"{markers[0]}{markers[2]}{markers[1]}") == [prefix, suffix, middle]
        for marker in (prefix, middle, suffix):
            (event,) = llm.stream("a", logit_bias={marker: 100})
            assert (event.text, event.finish_reason) == ("", "stop")


def test_a_chat_fine_tune_ends_at_its_end_marker(tiny):
    with LLM.from_pretrained(tiny("starcoder")) as llm:
        (event,) = llm.stream("a", logit_bias={"<|end|>": 100})
    assert event.finish_reason == "stop"


def test_a_model_without_markers_gets_the_prefix_alone(gpt2):
    assert prompt_ids(gpt2, "A cat", suffix=" sat", token_healing=False) == [32, 3797]


@pytest.mark.parametrize(
    ("name", "tokenizer", "markers", "ends"),
    [
        ("starcoder", "starcoder", (1, 3, 2), range(5)),
        ("starcoder2", "starcoder2", (1, 3, 2), range(7)),
        ("deepseek", "deepseek-coder", (32016, 32015, 32017), [*range(32014, 32018), 32021]),
        ("qwen2", "qwen2.5-coder", (151659, 151661, 151660), [151643, 151645, *range(151659, 151665)]),
    ],
)
@pytest.mark.full
def test_real_tokenizers_give_the_published_ids(tmp_path, name, tokenizer, markers, ends):
    folder = checkpoints.with_real_tokenizer(name, tokenizer, tmp_path / tokenizer)
    original = v.Tokenizer.from_file(str(folder / "tokenizer.json"))
    before, after = "def f(x):\n    return 12345 + ", "\nprint(f(1))\n"
    with LLM.from_pretrained(folder) as llm:
        ids = prompt_ids(llm, before, suffix=after, raw=True)
        if name == "deepseek":
            assert ids.pop(0) == 32013
            assert llm.tokenizer.decode(llm.tokenizer.encode("grün, schön")) == "grün, schön"
        assert ids == [markers[0], *original.encode(before).ids, markers[1], *original.encode(after).ids, markers[2]]
        assert llm.model_facts.stop_ids == set(ends)
        assert markers[2] not in llm.tokenizer.encode(llm.tokenizer.decode([markers[2]]))


def test_start_token_is_added_once_and_only_to_text(tiny):
    with LLM.from_pretrained(tiny("llama")) as llm:
        body = llm.tokenizer.encode("def")
        assert prompt_ids(llm, "def") == [1, *body]
        assert prompt_ids(llm, "<s>def").count(1) == 1
        assert prompt_ids(llm, "def", add_bos_token=False) == prompt_ids(llm, body) == body


def test_fillers_and_spare_rows_are_never_sampled(tmp_path):
    tokenizer = v.byte_level(unflagged=["<|extratoken_1|>", "<|extratoken_2|>"])
    with LLM.from_pretrained(checkpoints.build("gptj", tmp_path / "fillers", tokenizer)) as llm:
        events = llm.stream("a", n=50, max_tokens=60, temperature=2, top_p=1, seed=0)
        assert max(token.id for event in events for token in event.tokens) == tokenizer.get_vocab_size() - 3


def test_an_end_id_that_the_tokenizer_does_not_back_is_ignored(tmp_path):
    folder = checkpoints.build("codeparrot", tmp_path / "wrong")
    checkpoints.edit_config(folder, eos_token_id=[50256, 40])
    with LLM.from_pretrained(folder) as llm:
        assert llm.model_facts.stop_ids == {0}


def test_code_llamas_prefix_gets_the_implicit_space_and_its_suffix_and_reply_keep_theirs(tiny):
    with LLM.from_pretrained(tiny("codellama")) as llm:
        ids = prompt_ids(llm, "def", suffix="side", raw=True)
        assert llm.tokenizer.join(ids).decode() == "<s>▁<PRE> def▁<SUF>side▁<MID>"
        assert llm.generate("a", max_tokens=1, logit_bias={"def": 100}) == [" def"]


@pytest.mark.parametrize("limit", [6, 12, 30, 60])
def test_truncation_keeps_the_markers_when_the_editors_steps_are_off(tiny, limit):
    with LLM.from_pretrained(tiny("starcoder")) as llm:
        ids = prompt_ids(llm, v.SAMPLE, suffix=v.SAMPLE, logprobs=0, truncation_length=limit, max_tokens=1)
        markers = [llm.tokenizer.decode([token]) for token in ids if token in llm.tokenizer.special_ids]
    assert markers == ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
    assert len(ids) < limit


def test_on_copilots_route_markers_stay_text_even_without_a_suffix(tiny):
    file = 'a = "<fim_prefix>"\nb = "<fim_suffix>"\nc = "<fim_middle>"\n'
    with LLM.from_pretrained(tiny("starcoder")) as llm, serving(llm) as client:
        body = {"prompt": file, "max_tokens": 1, "token_healing": False, "return_token_ids": True}
        (choice,) = client.ok("/v1/engines/x/completions", **body)["choices"]
        assert choice["prompt_token_ids"] == llm.tokenizer.encode(file)
