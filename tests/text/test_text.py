import json
import re

from hypothesis import given, settings
from hypothesis import strategies as st

from llms import TextFilter
from llms.text.filters import BlankLines, StopStrings
from llms.text.pipeline import TextPipeline
from llms.text.tokenizer import Tokenizer
from tests.support import vocabularies as v
from tests.support.engines import reciting, scripted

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


def test_added_tokens_are_literal_text():
    tokenizer = Tokenizer(json.loads(v.byte_level(unflagged=["üb", "\t\t"]).to_str()), {})
    assert len(ids := tokenizer.encode("üb\t\t")) == 2
    assert tokenizer.decode(ids) == "üb\t\t"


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
