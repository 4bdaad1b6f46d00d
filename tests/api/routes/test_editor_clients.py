"""What each editor plugin sends, with the checks that its parser makes."""

import json

import pytest

from llms import LLM
from tests.support import models
from tests.support.http import force, serving

COPILOT, INFILL, OPENAI = "/v1/engines/tabstop/completions", "/infill", "/v1/completions"
PREFIX, MIDDLE, SUFFIX, PAD = range(50257, 50261)
CAT = 3797


@pytest.fixture(scope="module")
def client():
    with (
        LLM.from_pretrained(models.standin("starcoder"), precision="int8", editor_context=200) as llm,
        serving(llm) as client,
    ):
        yield client


def suggest(client, route, prefix, suffix, **options):
    """The text, and the ids that the model was given."""
    options = {"token_healing": False, "return_token_ids": True, "max_tokens": 4, **options}
    if route == INFILL:
        reply = client.ok(route, input_prefix=prefix, input_suffix=suffix, **options)
        return reply["content"], reply["prompt_token_ids"]
    choice = client.complete(route, prompt=prefix, suffix=suffix, **options)
    return choice["text"], choice["prompt_token_ids"]


def spelt(client, ids):
    return client.ok("/detokenize", tokens=ids)["prompt"]


routes = pytest.mark.parametrize("route", [INFILL, COPILOT, OPENAI])


@routes
@pytest.mark.parametrize("marker", [PREFIX, MIDDLE, SUFFIX, PAD])
def test_a_marker_ends_the_suggestion(client, route, marker):
    assert suggest(client, route, "x = ", "\n", skip_special_tokens=False, **force(marker))[0] == ""


def test_a_file_separator_ends_the_suggestion(tiny):
    with LLM.from_pretrained(tiny("qwen2")) as llm, serving(llm) as client:
        reply = client.ok(
            INFILL, prompt="x = ", input_suffix="\n", token_healing=False, logit_bias={"<|file_sep|>": 100}
        )
    assert (reply["content"], reply["stop_type"], reply["tokens_predicted"]) == ("", "eos", 1)


@routes
def test_crlf_goes_in_as_lf_and_comes_back_as_crlf(client, route):
    text, ids = suggest(client, route, "\ufeffa = 1\r\nb = 2", "\r\n", max_tokens=1, **force(198))
    assert (text, ("\n", ids)) == ("\r\n", suggest(client, route, "a = 1\nb = 2", "\n", max_tokens=1, **force(198)))


@routes
def test_a_repeat_of_the_suffix_is_dropped_but_a_needed_bracket_stays(client, route):
    prefix = "A\n" if route == COPILOT else "A"  # Copilot's suffix always starts on the next line
    assert suggest(client, route, prefix, " cat cat cat\n", max_tokens=3, **force(CAT))[0] == ""
    assert suggest(client, route, "f(g(x", ")", max_tokens=1, **force(8))[0] == ")"


LINES = "".join(f"value_{n} = compute({n})\n" for n in range(1, 5))


@routes
@pytest.mark.parametrize(
    ("prefix", "suffix"),
    [
        (LINES.replace("\n", "\r\n") + "value_5 = comp", "\r\nprint()\r\n"),
        ("\ufeff" + LINES + "value_5 = comp", "\n"),
        ("if a:\n\t" + LINES.replace("\n", "\n\t") + "value_5 = comp", "\n\tpass\n"),
        (LINES + "value_5 = comp", ""),
        ("# 計算する, вычислить 😀\n" + LINES + "value_5 = comp", "\n# конец"),
        ("data = [" + "1, " * 350_000 + "]\n" + LINES + "value_5 = comp", "\nmore = '" + "é" * 1_000_000 + "'"),
        ("".join(f"value_{n % 5} = compute({n % 5}); " for n in range(45_000)) + "value_5 = comp", ""),
    ],
    ids=[
        "CRLF",
        "byte-order mark",
        "tabs",
        "no last newline",
        "non-Latin",
        "beside a megabyte line",
        "in a megabyte line",
    ],
)
def test_an_unusual_file_gets_a_proper_suggestion(client, route, prefix, suffix):
    # The stand-in was never trained on markers, so it is shown the prefix alone.
    assert suggest(client, route, prefix, suffix, token_healing=None, fill_in_the_middle=False)[0].startswith("ute(")
    text, ids = suggest(client, route, prefix, suffix)
    assert [token for token in ids if token >= PREFIX] == [PREFIX, SUFFIX, MIDDLE]
    assert len(ids) <= 200
    assert not {"\r", "\ufeff", "\ufffd"} & set(spelt(client, ids) + text.replace("\r\n", ""))


@routes
def test_only_a_trimmed_reply_says_so(client, route):
    def header(prefix, **more):
        return client.post(route, json={"prompt": prefix, "suffix": "", "max_tokens": 1, **more}).headers.get(
            "x-tabstop-truncated"
        )

    assert (header(LINES), header(LINES * 50), header(LINES * 50, stream=True)) == (None, "true", "true")
    assert client.refused(route, prompt=LINES * 50, suffix="", raw=True)["code"] == "context_length_exceeded"


def test_copilot(client):
    extra = {
        "language": "python",
        "next_indent": 4,
        "trim_by_indentation": True,
        "prompt_tokens": 14,
        "suffix_tokens": 3,
    }
    extra["context"] = ["Path: geo.py", "Compare this snippet from units.py:\nCM = 0.01"]
    body = {
        "prompt": "def area(w, h):\n    size = ",
        "suffix": "return size\n",
        "max_tokens": 500,
        "top_p": 1,
        "stop": ["\n"],
        "nwo": "acme/shapes",
    }
    choice = client.complete(
        COPILOT, **body | {"max_tokens": 9}, code_annotations=False, extra=extra, return_token_ids=True, anchor=False
    )
    assert spelt(client, choice["prompt_token_ids"]) == (
        "<fim_prefix># units.py\nCM = 0.01\n\n# geo.py\ndef area(w, h):\n    size ="
        "<fim_suffix>\n    return size\n<fim_middle>"
    )
    *chunks, _ = client.chunks(COPILOT, **body | {"max_tokens": 5}, n=3, temperature=0.2, extra=extra)
    assert sorted(part["index"] for chunk in chunks for part in chunk["choices"] if part["finish_reason"]) == [0, 1, 2]


def test_copilots_suffix_gets_tabs_in_a_file_of_tabs(client):
    _, ids = suggest(client, COPILOT, "if a:\n\tb", "c\n", extra={"next_indent": 1}, anchor=False)
    assert spelt(client, ids) == "<fim_prefix>if a:\n\tb<fim_suffix>\n\tc\n<fim_middle>"


@pytest.mark.parametrize(
    ("route", "fields", "text"),
    [
        (COPILOT, {"extra": {"trim_by_indentation": True}}, ""),
        (COPILOT, {"extra": {"trim_by_indentation": True, "force_indent": -1}}, "\n cat"),
        (COPILOT, {"extra": {"force_indent": 0}}, "\n cat"),
        (COPILOT, {"extra": {}}, "\n cat"),
        (INFILL, {"n_indent": 2}, ""),
        (INFILL, {"n_indent": 1}, "\n cat"),
    ],
)
def test_the_block_ends_where_the_client_asks(client, route, fields, text):
    line_then_word = {"logit_bias": {"198": 100, str(CAT): 70}, "no_repeat_ngram_size": 1, "max_tokens": 2}
    assert suggest(client, route, "  a", "", **line_then_word, **fields)[0] == text


VIM = {
    "input_prefix": "def area(w, h):\n",
    "prompt": "    return ",
    "input_suffix": "\n\n",
    "input_extra": [{"filename": "units.py", "text": "CM = 0.01\n", "time": [5, 7]}],
    "n_predict": 6,
    "n_indent": 4,
    "stop": [],
    "top_k": 40,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 250,
    "stream": False,
    "cache_prompt": True,
    "id_slot": 0,
    "model": "",
}
TIMINGS = [f"{phase}_{unit}" for phase in ("prompt", "predicted") for unit in ("n", "ms", "per_token_ms", "per_second")]


def test_llama_vim(client):
    fields = ["content", "truncated", "tokens_cached", *(f"timings/{name}" for name in TIMINGS)]
    response = client.post(
        INFILL, json=VIM | {"response_fields": [*fields, "no/such"]}, headers={"authorization": "Bearer"}
    )
    assert response.text.startswith('{"content":"')
    assert list(response.json()) == fields
    assert client.ok(INFILL, **VIM, response_fields=[""]) == {}


def test_a_warm_up_caches_the_other_files(client):
    chunks = {
        "input_extra": [{"text": f"chunk_{n} = {n}\n" * 3, "time": 1} for n in range(16)],
        "cache_salt": "warm-up",
    }
    warm = client.ok(INFILL, **VIM | chunks | {"input_prefix": "", "prompt": "", "input_suffix": "", "n_predict": 0})
    assert (warm["content"], warm["tokens_predicted"], warm["truncated"]) == ("", 0, True)
    assert "chunk_15" in warm["prompt"]
    assert "chunk_0" not in warm["prompt"]
    assert client.ok(INFILL, **VIM | chunks)["timings"]["cache_n"] >= warm["tokens_evaluated"] - 3
    assert client.ok(INFILL, **VIM | chunks | {"cache_prompt": False})["timings"]["cache_n"] == 0


def test_llama_vscode_gets_three_choices_of_which_the_first_is_greedy(client):
    single, replies = client.ok(INFILL, **VIM), client.ok(INFILL, **VIM, n_cmpl=3)
    assert [(each["index"], each["generation_settings"]["temperature"]) for each in replies] == [
        (0, 0),
        (1, 0.4),
        (2, 0.4),
    ]
    assert replies[0]["content"] == single["content"]
    assert (set(single["timings"]), single["generation_settings"]["n_ctx"]) == ({"cache_n", *TIMINGS}, 1024)


def test_infill_streams_without_a_done_line(client):
    body = VIM | {
        "token_healing": False,
        "stop": [" cat cat cat"],
        "logit_bias": {"198": 0, str(CAT): 100},
        "n_predict": 2,
    }
    *pieces, last = client.chunks(INFILL, **body | {"stop": []})
    assert [(each["content"], each["stop"], each["tokens_predicted"]) for each in pieces] == [
        (" cat", False, 1),
        (" cat", False, 2),
    ]
    assert (last["content"], last["stop"], last["stop_type"]) == ("", True, "limit")
    stopped = client.ok(INFILL, **body | {"n_predict": 9})
    assert (stopped["stop_type"], stopped["stopping_word"]) == ("word", " cat cat cat")


QWEN_PROMPT = "<|fim_prefix|>a = <|fim_suffix|>\n<|fim_middle|>"


@pytest.mark.parametrize(
    "body",
    [
        {
            "model": "qwen2.5-coder",
            "prompt": QWEN_PROMPT,
            "max_tokens": 4096,
            "temperature": 0.01,
            "stop": ["<|endoftext|>", "/src/"],
        },
        {"model": "m", "prompt": "a = ", "suffix": "\n", "max_tokens": 64, "temperature": 0.1, "presence_penalty": 0.0},
        {"model": "m", "prompt": "<fim_prefix>a = <fim_suffix>\n<fim_middle>", "suffix": None, "max_tokens": 64},
        {"model": "m", "prompt": "a = ", "suffix": "\n"},
        {"model": "m", "prompt": "<PRE> a =  <SUF>\n <MID>", "temperature": 0.2, "max_tokens": -1},
    ],
    ids=["Continue", "Tabby", "Tabby's vllm kind", "minuet", "twinny"],
)
def test_streaming_plugins(client, body):
    *chunks, done = client.chunks(OPENAI, **body, max_time=0.2, return_token_ids=True)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert spelt(client, choices[0]["prompt_token_ids"]) == "<fim_prefix><fim_suffix>\n<fim_middle>a ="
    assert all(isinstance(choice["text"], str) for choice in choices)
    assert (bool(choices[-1]["finish_reason"]), done) == (True, "[DONE]")


def test_zed_gets_a_whole_reply_at_a_low_temperature(client):
    body = {"model": "tabstop", "prompt": QWEN_PROMPT, "max_tokens": 8, "stop": ["<|endoftext|>", "<|fim_pad|>"]}
    reply = client.ok(OPENAI, **body, seed=1)
    assert {"id", "object", "created", "model", "usage"} <= set(reply)
    assert (
        reply["choices"][0]["text"]
        == client.complete(prompt="a = ", suffix="\n", max_tokens=8, seed=1, temperature=0.2)["text"]
    )


def test_llm_ls(client):
    parameters = {"max_new_tokens": 2, "token_healing": False, **force(CAT)}
    assert client.ok("/generate", inputs=QWEN_PROMPT, parameters=parameters) == {"generated_text": " cat cat"}


def test_twinny_never_sees_a_second_data_colon(client):
    body = {"prompt": "data: 1", "echo": True, "max_tokens": 0, "stream": True}
    event = client.post(OPENAI, json=body, headers={"authorization": ""}).text.split("\n\n")[0]
    assert (event.count("data:"), json.loads(event[6:])["choices"][0]["text"]) == (1, "data: 1")


def test_minuets_three_requests_get_seeds_of_their_own(client):
    assert len({client.ok(OPENAI, prompt="a = ", suffix="\n")["seed"] for _ in range(3)}) == 3
