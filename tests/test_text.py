import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llms import LLM, TextFilter
from llms.text.filters import BlankLines, StopStrings
from llms.text.pipeline import TextPipeline
from llms.text.tokenizer import Tokenizer
from tests.support import checkpoints
from tests.support import vocabularies as v
from tests.support.engines import reciting, scripted
from tests.support.http import serving

TOKENIZERS = [v.plain(), v.wrap(v.sentencepiece())]


@given(st.sampled_from(TOKENIZERS), st.text().filter(lambda text: "▁" not in text))
def test_any_text_comes_back_unchanged(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.join(tokenizer.encode(text, continues=True)) == text.encode()


@settings(max_examples=300)
@given(
    st.lists(
        st.sampled_from([b"a", b"b", b"ab", b"\n", b"ba\n", b"", "é".encode(), b"\xf0\x9f", b"\x98\x80"]), max_size=12
    ),
    st.lists(st.text("ab\né😀", min_size=1, max_size=4), max_size=3),
)
def test_pieces_join_to_the_text_before_the_first_stop_and_offsets_index_it(tokens, stops):
    pipeline, pieces, fed = TextPipeline([StopStrings(stops)]), [], []
    for index, token in enumerate(tokens):
        fed.append(token)
        pieces += pipeline.push(index, token)
        if pipeline.ended_by:
            break
    pieces += pipeline.finish()

    whole, text = b"".join(fed).decode(errors="replace"), "".join(piece for _, piece in pieces)
    assert text == whole[: min((whole.index(stop) for stop in stops if stop in whole), default=len(whole))]
    assert not any(stop in b"".join(fed[:-1]).decode(errors="replace") for stop in stops)
    assert [label for label, _ in pieces if label is not None] == list(range(len(fed)))
    for place, (label, _) in enumerate(pieces):
        if label is not None and b"".join(fed[: label + 1]).decode(errors="replace").count("\ufffd") == 0:
            offset = sum(len(piece) for _, piece in pieces[:place])
            assert offset == min(len(text), len(b"".join(fed[:label]).decode(errors="ignore")))


def test_offsets_follow_a_filter_that_rewrites_after_one_that_holds_back():
    class Doubling(TextFilter):
        def feed(self, text):
            return "".join(character * 2 for character in text)

    pipeline = TextPipeline([StopStrings(["abX"]), Doubling()])
    pieces = [piece for token in "abc" for piece in pipeline.push(token, token.encode())]
    assert pieces == [("a", "aa"), ("b", "bb"), ("c", "cc")]


def test_stop_string_split_across_tokens_is_never_streamed():
    with scripted(reciting(v.plain().encode("x = 1\ndef f():"))) as driver:
        events = list(driver.stream([5], stop="\ndef", temperature=0))
    assert "".join(event.text for event in events) == "x = 1"
    assert (events[-1].finish_reason, events[-1].stopped_by) == ("stop", "\ndef")


def test_a_character_split_over_tokens_goes_out_whole():
    with scripted(reciting(v.plain().encode("😀é"))) as driver:
        assert [event.text for event in driver.stream([5], temperature=0)] == ["😀", "é", ""]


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
        assert llm.loaded.planner.end_ids == set(ends)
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
        assert llm.loaded.planner.end_ids == {0}


def test_added_tokens_are_literal_text():
    tokenizer = Tokenizer(json.loads(v.byte_level(unflagged=["üb", "\t\t"]).to_str()), {})
    assert len(ids := tokenizer.encode("üb\t\t")) == 2
    assert tokenizer.decode(ids) == "üb\t\t"


def test_code_llamas_prefix_gets_the_implicit_space_and_its_suffix_and_reply_keep_theirs(tiny):
    with LLM.from_pretrained(tiny("codellama")) as llm:
        ids = prompt_ids(llm, "def", suffix="side", raw=True)
        assert llm.tokenizer.join(ids).decode() == "<s>▁<PRE> def▁<SUF>side▁<MID>"
        assert llm.generate("a", max_tokens=1, logit_bias={"def": 100}) == [" def"]


def test_markers_count_if_only_the_vocabulary_lists_them_but_not_past_the_models_rows():
    spec = json.loads(v.sentencepiece().to_str())
    size = len(spec["model"]["vocab"])
    spec["model"]["vocab"]["▁<PRE>"] = size
    assert Tokenizer(spec, {}, markers=["▁<PRE>"]).added_id("▁<PRE>") == size
    assert Tokenizer(spec, {}, markers=["▁<PRE>"], rows=size).added_id("▁<PRE>") is None


@given(st.lists(st.text("a\n \r", max_size=4), max_size=10))
def test_two_blank_lines_end_a_reply_however_the_tokens_fall(pieces):
    pipeline, whole = TextPipeline([BlankLines()]), "".join(pieces)
    out = [piece for token in pieces for piece in pipeline.push(None, token.encode())] + pipeline.finish()
    assert "".join(text for _, text in out) == re.split(r"\r?\n *\r?\n *\r?\n", whole)[0]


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
