import concurrent.futures
import json
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from configs.errors import InvalidValueError
from llms import LLM
from llms.engine.task import join_events
from tests.conftest import SMOLLM2
from tests.support import schemas
from tests.support.chats import Scripted
from tests.support.http import serving

POINT = {
    "type": "object",
    "properties": {"x": {"type": "integer", "minimum": 0, "maximum": 99}, "label": {"enum": ["é", "日本"]}},
    "required": ["x", "label"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module", params=["qwen2", "llama"])
def llm(request, tiny):
    with LLM.from_pretrained(tiny(request.param)) as loaded:
        yield loaded


def choices(llm, prompt="def", **options):
    return join_events(list(llm.stream(prompt, **{"temperature": 1, "seed": 0} | options)))


def validate(text, schema):
    jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    "option",
    [
        {"json_schema": POINT},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "p", "schema": POINT, "strict": True}}},
        {"response_format": {"type": "json_object", "schema": POINT}},
        {"structured_outputs": {"json": json.dumps(POINT)}},
    ],
)
def test_each_way_to_give_a_schema_is_followed_by_every_choice(llm, option):
    found = choices(llm, n=6, **option)
    for each in found:
        validate(each.text, POINT)
    assert {each.finish_reason for each in found} == {"stop"}
    assert len({each.text for each in found}) > 1


@pytest.mark.parametrize(
    ("option", "pattern"),
    [
        ({"grammar": 'root ::= " a" | "(" root ")"  # GBNF'}, r"\(* a\)*"),
        ({"grammar": 'start: "x=" NUMBER\nNUMBER: /[0-9]{2}/'}, r"x=\d\d"),
        ({"structured_outputs": {"regex": r"a/\d{1,3}😀"}}, "a/[0-9]{1,3}😀"),
        ({"structured_outputs": {"choice": ["", 'a"b', "<|endoftext|>"]}}, r'|a"b|<\|endoftext\|>'),
        ({"structured_outputs": {"grammar": 'root ::= [a-c]{2} "\\n\\n\\n!"'}}, "[a-c]{2}\n\n\n!"),
    ],
)
@pytest.mark.parametrize("context", [{}, {"prompt": ""}, {"prompt": "f(", "suffix": ")\r\n"}, {"ignore_eos": True}])
def test_grammars_regexes_and_choices_are_followed(llm, option, pattern, context):
    for each in choices(llm, n=4, max_tokens=100, **option, **context):
        assert (bool(re.fullmatch(pattern, each.text)), each.finish_reason) == (True, "stop"), each.text


A, B = ({"type": "object", "properties": {name: {"const": 1}}, "required": [name]} for name in "ab")


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (A, {"a": 1}),
        ({"anyOf": [{"$ref": "#/$defs/a"}], "$defs": {"a": A}}, {"a": 1}),
        (A | {"additionalProperties": True}, {"a": 1, "b": 1}),
        (A | {"required": ["a", "b"]}, {"a": 1, "b": 1}),
        ({"allOf": [A, B]}, {"a": 1, "b": 1}),
        (A | {"$ref": "#/$defs/b", "$defs": {"b": B}}, {"a": 1, "b": 1}),
    ],
)
def test_an_object_has_only_its_listed_properties_unless_the_schema_asks_for_more(talkative, schema, expected):
    assert json.loads(talkative.generate("x", json_schema=schema, temperature=0)[0]) == expected


@pytest.fixture(scope="module")
def talkative(tiny):
    with Scripted(tiny("qwen2")) as llm:
        llm.script = '{"a":1,"b":1}'
        yield llm


def test_one_token_may_hold_the_healed_words_end_and_the_start_of_the_reply(gpt2):
    (reply,) = choices(gpt2, "The United Sta", token_healing=True, temperature=0, grammar='root ::= "tes" | "rs"')
    assert (reply.text, reply.written_ids[0]) == ("tes", *gpt2.tokenizer.encode(" States"))
    (reply,) = choices(gpt2, "The United Sta", token_healing=True, json_schema={"const": [1]})
    assert json.loads(reply.text) == [1]


def test_logprobs_stay_the_models_own(llm):
    (reply,) = choices(llm, json_schema=POINT, logprobs=3, return_token_ids=True)
    ids = [*llm.stream("def").task.prompt, *reply.written_ids]
    (scored,) = choices(llm, ids, echo=True, logprobs=3, max_tokens=0)
    assert [(each.logprob, each.alternatives) for each in reply.tokens] == [
        (each.logprob, each.alternatives) for each in scored.tokens[-len(reply.tokens) :]
    ]


def test_bans_yield_where_the_grammar_leaves_nothing_else(llm):
    (reply,) = choices(
        llm, grammar='root ::= "("', min_tokens=5, suppress_tokens=llm.tokenizer.encode("(", continues=True)
    )
    assert (reply.text, reply.finish_reason) == ("(", "stop")


@pytest.fixture(scope="module")
def pair(tiny):
    with LLM.from_pretrained(tiny("qwen2")) as fast, LLM.from_pretrained(tiny("qwen2"), speculation=False) as plain:
        yield fast, plain


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.sampled_from(schemas.varied(60)), st.integers(0, 9), st.booleans()), min_size=2, max_size=5)
)
def test_a_constrained_reply_is_the_same_in_a_batch_with_drafts_as_alone_without(pair, asked):
    def ask(llm, schema, seed, heals, **more):
        found = choices(
            llm, "def are", json_schema=schema, seed=seed, token_healing=heals, n=2, logprobs=1, max_tokens=40, **more
        )
        return [(each.text, each.tokens, each.finish_reason) for each in found]

    expected = [ask(pair[1], *each) for each in asked]
    with concurrent.futures.ThreadPoolExecutor(len(asked)) as pool:
        running = [
            pool.submit(ask, pair[0], *each, prediction=e[0][0]) for each, e in zip(asked, expected, strict=True)
        ]
        assert [each.result() for each in running] == expected


def test_tokens_that_the_grammar_forces_take_few_steps(pair):
    steps, backend = [], pair[0].backend
    backend.forward = lambda spans: steps.append(spans) or type(backend).forward(backend, spans)
    (reply,) = choices(pair[0], json_schema={"const": "abcdefghijklmnopqrstuvwxyz0123456789"})
    del backend.forward
    assert len(steps) * 4 < len(reply.tokens)


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ({"json_schema": {"type": "strng"}}, "json_schema cannot be enforced: Invalid type: strng"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "string", "minLength": 3, "maxLength": 2}}, "Unsatisfiable"),
        ({"json_schema": {"$ref": "http://127.0.0.1:9/schema"}}, "cannot be enforced"),
        ({"json_schema": {"$ref": "#"}}, "cannot be enforced"),
        ({"json_schema": {"description": "a" * 140_000}}, "at most 131072 characters"),
        ({"json_schema": {"properties": {"a": {}}, "required": None}}, "required"),
        ({"json_schema": {"properties": 5}}, "properties"),
        ({"grammar": "root ::= root"}, "allows no text"),
        ({"grammar": "root ::= missing"}, "grammar cannot be enforced.*missing"),
        ({"grammar": "root ::= " + "(" * 9000}, "grammar cannot be enforced"),
        ({"structured_outputs": {"regex": "(?=a)"}}, "structured_outputs cannot be enforced.*look-around"),
        ({"structured_outputs": {"json": "[1"}}, "cannot be enforced"),
        ({"structured_outputs": {}}, "exactly one of"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag is not supported"),
        ({"response_format": {"type": "json_schema"}}, "needs a json_schema"),
        ({"grammar": 'root ::= "a"', "json_schema": {}}, "json_schema cannot be combined with grammar"),
        ({"json_schema": {}, "num_beams": 2}, "json_schema cannot be combined with num_beams"),
    ],
)
def test_what_cannot_be_enforced_is_refused_before_it_starts(pair, option, cause):
    with pytest.raises(InvalidValueError, match=cause):
        pair[0].stream("def", **option)


@pytest.mark.full
@pytest.mark.parametrize(
    "option",
    [
        {"grammar": "start: a0\n" + "".join(f"a{n}:a{n + 1}\n" for n in range(10_000)) + 'a10000:"b"'},
        {"grammar": "start: A0\n" + "".join(f'A{n}:(A{n + 1})?"a"\n' for n in range(7000)) + 'A7000:"b"'},
        {
            "grammar": "start: A0\n"
            + "".join(f"A{n}:{'(' * 20}A{n + 1}{'C)*' * 20}\n" for n in range(1400))
            + 'A1400:C\nC:"b"'
        },
        {
            "json_schema": {
                "$ref": "#/$defs/0",
                "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(4000)} | {"4000": {}},
            }
        },
    ],
    ids=["rules", "terminals", "nested terminals", "references"],
)
def test_the_longest_chain_of_rules_is_followed_or_refused_and_the_server_lives(server, option):
    assert server.status("/v1/completions", json.dumps({"max_tokens": 8, **option}).encode()) in (200, 400)
    assert server.status("/health") == 200


def test_every_route_that_generates_follows_a_schema(pair):
    label = POINT["properties"]["label"]
    with serving(pair[0]) as client:
        own, hello = {"json_schema": label}, [{"role": "user", "content": "Hello"}]
        texts = [
            client.complete(**own)["text"],
            client.complete("/v1/engines/e/completions", suffix="}", **own)["text"],
            client.ok("/v1/chat/completions", messages=hello, **own)["choices"][0]["message"]["content"],
            client.ok("/infill", input_prefix="x = ", input_suffix='"\n', **own)["content"],
            client.ok("/generate", inputs="x", parameters={"grammar": {"type": "json", "value": label}})[
                "generated_text"
            ],
            client.ok("/api/generate", prompt="x", format=label, stream=False)["response"],
        ]
        assert client.refused("/v1/completions", grammar="?")["param"] == "grammar"
    for text in texts:
        validate(text, label)


@pytest.mark.full
@pytest.mark.parametrize(("model", "count"), [("random", 200), (SMOLLM2, 40)])
def test_replies_follow_varied_schemas(tiny, model, count):
    def ask(seed, schema):
        options = {"json_schema": schema, "seed": seed, "max_tokens": 160}
        if model == "random":
            return choices(llm, **options)[0]
        question = [{"role": "user", "content": "Give me a short example, in JSON."}]
        return join_events(list(llm.stream_chat(question, temperature=seed % 2, **options)))[0]

    varied, source = schemas.varied(count), tiny("qwen2") if model == "random" else model
    with LLM.from_pretrained(source, precision="int8") as llm, concurrent.futures.ThreadPoolExecutor(32) as pool:
        replies = zip(pool.map(ask, range(count), varied), varied, strict=True)
        ended = [(reply.text, schema) for reply, schema in replies if reply.finish_reason == "stop"]
    print(f"{len(ended)} of {count} ended with stop")
    assert len(ended) >= 0.8 * count
    for text, schema in ended:
        validate(text, schema)
