"""Real processes: the server, its clients and the command."""

import json
import re
import socket
import subprocess
import sys
import time

import openai
import pytest

from tests.conftest import GPT2
from tests.support import PROJECT, checkpoints, servers
from tests.support.http import force


def tabstop(*arguments, **options):
    command = [sys.executable, "-m", "llms.cli", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=PROJECT, **options)


def wait_for_log(server, pattern):
    for _ in range(600):
        if found := re.search(pattern, server.log):
            return found
        time.sleep(0.05)
    raise AssertionError(server.log)


def test_the_openai_client_streams_and_gets_errors(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="any", max_retries=0)
    request = {"model": "m", "prompt": "def add(a, b):", "max_tokens": 8, "temperature": 0, "logprobs": 1}
    whole = client.completions.create(**request)
    assert len(whole.choices[0].logprobs.token_logprobs) == whole.usage.completion_tokens == 8
    assert (
        "".join(chunk.choices[0].text for chunk in client.completions.create(**request, stream=True))
        == whole.choices[0].text
    )
    assert [model.id for model in client.models.list()] == [GPT2]
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model="m", prompt=" cat" * 1100)
    assert caught.value.code == "context_length_exceeded"


def test_a_copilot_request_streams_a_line(server):
    body = {"prompt": "def area(w, h):\n    size = ", "suffix": "return size\n", "max_tokens": 40, "temperature": 0}
    extra = {"n": 1, "stop": ["\n"], "nwo": "acme/shapes", "extra": {"language": "python", "next_indent": 4}}
    choices = [chunk["choices"][0] for chunk in server.stream("/v1/engines/tabstop/completions", body | extra)]
    text = "".join(choice["text"] for choice in choices)
    assert text.strip()
    assert "\n" not in text
    assert choices[-1]["finish_reason"]


def test_the_welcome_names_everything_and_its_example_works(server):
    example = wait_for_log(
        server,
        rf"ready at {server.url}, .*\n +model +{GPT2} .*\n +infill +none: .*\n"
        r" +backend +native, float16.*\n +try +curl \S+ -d '(.*)'",
    )
    assert server.post("/v1/completions", json.loads(example[1]))["choices"][0]["text"]


@pytest.mark.parametrize("stream", [True, False])
def test_closing_the_socket_cancels_the_work_and_logs_no_error(server, stream):
    connection = server.connect()
    body = {"prompt": "A", "max_tokens": 1000, "n": 8, "seed": 1000 + stream, "stream": stream, **force(3797)}
    connection.request("POST", "/v1/completions", json.dumps(body))
    time.sleep(0.3)
    connection.close()
    written = wait_for_log(server, rf"cancelled: 1 tokens in, 0 cached, (\d+) out.* seed {1000 + stream}")
    assert int(written[1]) < 8000
    assert "Traceback" not in server.log


@pytest.mark.full
def test_bentoml_serves_the_root_and_lists_the_model(tiny):
    env = {"TABSTOP_MODEL": str(tiny("qwen2")), "TABSTOP_FAMILY": "tests.support.subclasses:Hooked"}
    with servers.Server([sys.executable, "-m", "bentoml", "serve", "--host", "127.0.0.1"], env) as server:
        assert server.post("/v1/completions", {"prompt": "a", "max_tokens": 2})["choices"][0]["text"] == "ZZ"
    assert server.process.returncode == 0
    listing = subprocess.check_output([sys.executable, "-m", "bentoml", "models", "list", "-o", "json"], text=True)
    assert {"qwen2", "hooked-model"} <= {model["tag"].split(":")[0] for model in json.loads(listing)}


@pytest.mark.full
def test_a_busy_port_and_a_bad_name_each_get_one_sentence():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = tabstop("serve", GPT2, "--port", taken.getsockname()[1])
    missing = tabstop("serve", "./nowhere", "--port", servers.free_port())
    for result, cause in (
        (busy, "already in use"),
        (missing, "no folder"),
        (tabstop("serve", "--threads", "x"), "--threads"),
    ):
        assert result.returncode == 1
        assert re.fullmatch(f"Error: .*{cause}.*\n", result.stdout + result.stderr)


@pytest.mark.full
def test_a_model_that_fails_in_the_worker_ends_the_server(tmp_path):
    folder = checkpoints.build("gpt2", tmp_path / "short")
    checkpoints.edit_config(folder, n_layer=3)
    result = tabstop("serve", folder, "--port", servers.free_port())
    assert result.returncode == 1
    assert result.stderr.count("Error: The model is damaged") == 1
    assert "Traceback" not in result.stdout + result.stderr


@pytest.mark.full
def test_complete_and_models(gpt2):
    result = tabstop(
        "complete", "--model", "gpt2", "--max-tokens", 5, "--temperature", 0, "--echo", input="\ufeffimport os"
    )
    assert result.stdout == "import os" + gpt2.generate("import os", max_tokens=5, temperature=0)[0]
    assert re.search(
        rf"(?s)starcoder +bigcode/starcoder.*{gpt2.import_model().tag}\n.* gpt2, from", tabstop("models").stdout
    )
