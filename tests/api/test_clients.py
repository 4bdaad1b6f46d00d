"""Other people's clients, against a real server."""

import json
import os
import sys

import pytest

from tests.conftest import GPT2
from tests.support import checkpoints, extras, servers

PROMPT = "def add(a, b):"


@pytest.fixture(scope="module")
def expected(server):
    options = {"max_tokens": 8, "temperature": 0}
    text = server.post("/v1/completions", {"prompt": PROMPT, **options})["choices"][0]["text"]
    chat = server.post("/v1/chat/completions", {"messages": [{"role": "user", "content": PROMPT}], **options})
    return text, chat["choices"][0]["message"]["content"], chat["usage"]["completion_tokens"]


def last_json(output):
    return json.loads([line for line in output.splitlines() if line.startswith('{"')][-1])


def test_openais_python_client_chats(server, expected):
    import openai

    chat = openai.OpenAI(base_url=f"{server.url}/v1", api_key="any", max_retries=0).chat.completions
    request = {
        "model": "m",
        "messages": [{"role": "user", "content": PROMPT}],
        "max_completion_tokens": 8,
        "temperature": 0,
    }
    whole = chat.with_raw_response.create(**request, logprobs=True, top_logprobs=2)
    checked = openai.types.chat.ChatCompletion.model_validate(json.loads(whole.text))
    with chat.stream(**request, logprobs=True, top_logprobs=2) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices[0]
    assert checked.choices[0].message.content == streamed.message.content == expected[1]
    assert streamed.logprobs.model_dump() == checked.choices[0].logprobs.model_dump()


def test_the_example_finds_doubtful_tokens(server):
    output = extras.run(sys.executable, "examples/doubtful_tokens.py", "A", "--url", f"{server.url}/v1", "--below", 0.1)
    first = server.post("/v1/completions", {"prompt": "A", "max_tokens": 1, "temperature": 0})["choices"][0]["text"]
    assert f"line 1: {first!r} " in output


@pytest.mark.full
def test_openais_node_client(server, expected):
    env = os.environ | {"NODE_PATH": str(extras.path("node/node_modules"))}
    found = last_json(
        extras.run(extras.program("node"), "tests/clients/openai.cjs", f"{server.url}/v1", PROMPT, env=env)
    )
    assert found == {"texts": [expected[0]] * 2, "chats": [expected[1]] * 4, "counts": [expected[2]] * 4}


@pytest.mark.full
def test_langchain_and_litellm(server, expected):
    found = last_json(extras.run_script("frameworks.py", f"{server.url}/v1", PROMPT))
    assert found == {"texts": [expected[0]] * 5, "chats": [expected[1]] * 4}


@pytest.mark.full
def test_the_evaluation_harness_gets_its_own_models_scores(tmp_path):
    with servers.tabstop(GPT2, "--precision", "float32") as server:
        scores = last_json(extras.run_script("harness.py", server.url, GPT2, tmp_path))
    (ours, our_flags), (theirs, their_flags) = (zip(*scores[name], strict=True) for name in ("local-completions", "hf"))
    print("largest difference:", max(abs(a - b) for a, b in zip(ours, theirs, strict=True)))
    assert len(ours) == 12
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert our_flags == their_flags
    assert set(our_flags) == {True, False}


@pytest.mark.full
@pytest.mark.parametrize(
    "options", [{"bits": 4}, {"bits": 4, "desc_act": True, "sym": False, "act_group_aware": False}], ids=str
)
def test_a_checkpoint_from_a_real_gptq_quantiser_scores_as_in_its_own_loader(tmp_path, options):
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 4,
        "attention_bias": False,
        "mlp_bias": False,
    }
    folder = checkpoints.build("llama-biased", tmp_path / "plain", **sizes)
    scores = last_json(extras.run_script("gptq.py", folder, tmp_path / "quantised", json.dumps(options)))
    assert scores["found"] == dict.fromkeys(("native", "torch"), pytest.approx(scores["expected"], abs=0.1))
