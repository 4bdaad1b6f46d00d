"""Real processes that start, stop and die, alone and behind HAProxy."""

import concurrent.futures
import contextlib
import json
import os
import ssl
import subprocess
import sys
import time

import attrs
import httpx
import pytest

from configs.generation import GenerationOptions
from llms.serving import supervisor
from tests.conftest import GPT2
from tests.support import PROJECT, extras, servers
from tests.support.http import force

LONG = {"prompt": "A", "max_tokens": 200, "stream": True, **force(3797)}


def test_listening_beyond_loopback_without_a_key_warns(tiny, monkeypatch, caplog):
    import click

    monkeypatch.setattr(os, "environ", {**os.environ, "TABSTOP_MODEL": str(tiny("gpt2"))})
    monkeypatch.setattr(supervisor, "claimable_address", lambda *_: "")

    def warns(host):
        caplog.clear()
        with click.Context(click.Command("serve")) as context:
            context.params["host"] = host
            supervisor.prepare_to_serve(is_bento=False)
        return "without an API key" in caplog.text

    assert [warns(host) for host in ("127.0.0.1", "::1", "0.0.0.0", None)] == [False, False, True, True]
    os.environ["TABSTOP_API_KEY"] = "s3cret"
    assert not warns("0.0.0.0")


def test_a_bento_never_falls_back(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(supervisor, "DEFAULT_MODEL", "./absent")
    with pytest.raises(SystemExit, match="no folder"):
        supervisor.prepare_to_serve(is_bento=True)


@pytest.mark.full
def test_readiness_comes_last_and_sigterm_lets_a_stream_finish():
    server, statuses = servers.tabstop(GPT2), []
    while 200 not in statuses and server.process.poll() is None:
        with contextlib.suppress(httpx.TransportError):
            statuses.append(httpx.get(f"{server.url}/readyz").status_code)
        time.sleep(0.05)
    with server:
        assert statuses[0] == 503
        assert httpx.get(f"{server.url}/livez").status_code == 200
        chunks = server.stream("/v1/completions", LONG | {"logit_bias": {}, "ignore_eos": True, "seed": 0})
        next(chunks)
        server.process.terminate()
        assert list(chunks)[-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(30) == 0


@pytest.mark.full
def test_if_the_engine_dies_open_requests_get_an_error_and_the_process_exits():
    with servers.tabstop(GPT2, "--family", "tests.support.subclasses:Dying") as server:
        assert "engine has stopped" in list(server.stream("/v1/completions", LONG))[-1]["error"]["message"]
        assert server.process.wait(30) == 1


class Proxy:
    def __init__(self, folder, replicas):
        certificate, port = folder / "tls.pem", servers.free_port()
        subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
        extras.run(
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "rsa:2048",
            "-nodes",
            *subject,
            "-out",
            certificate,
            "-keyout",
            f"{certificate}.key",
        )
        env = {"LISTEN": f"127.0.0.1:{port}", "CERTIFICATE": str(certificate)}
        env |= {f"REPLICA_{n}": f"127.0.0.1:{replica.port}" for n, replica in enumerate(replicas, start=1)}
        command, self.log = [extras.program("haproxy"), "-f", PROJECT / "deploy/base/haproxy.cfg"], folder / "proxy.log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, env=env, stdout=log, stderr=log)
        self.tls = ssl.create_default_context(cafile=certificate)
        self.client = httpx.Client(base_url=f"https://127.0.0.1:{port}", verify=self.tls, timeout=120)
        time.sleep(1)

    def request(self, user, body):
        """Odd users send their key as Copilot must, beside a token of GitHub's that keeps changing."""
        path, bearer = (f"/key/secret-{user}", f"github-{time.time()}") if user % 2 else ("", f"secret-{user}")
        return self.client.stream(
            "POST", f"{path}/v1/completions", json=body, headers={"authorization": f"Bearer {bearer}"}
        )

    def ask(self, user):
        with self.request(user, {"prompt": f"The file of user {user} is", "max_tokens": 2}) as response:
            return json.loads(response.raise_for_status().read())["usage"]["prompt_tokens_details"]["cached_tokens"]

    def stream_to_end(self, user):
        with (
            contextlib.suppress(httpx.HTTPError),
            self.request(user, LONG | {"logit_bias": {}, "ignore_eos": True}) as response,
        ):
            return response.read().endswith(b"data: [DONE]\n\n")
        return False


@pytest.fixture
def cluster(tmp_path):
    (tmp_path / "keys").write_text("".join(f"user-{user} secret-{user}\n" for user in range(20)))
    flags = ("--precision", "int8", "--threads", 1, "--api-keys-file", tmp_path / "keys")
    with servers.tabstop(GPT2, *flags) as first, servers.tabstop(GPT2, *flags) as second:
        proxy = Proxy(tmp_path, [first, second])
        try:
            yield proxy, first, second
        finally:
            proxy.process.kill()
            proxy.process.wait()


def open_requests(replica):
    return int(float(httpx.get(f"{replica.url}/metrics").text.split("\ntabstop_queue_length ")[1].split()[0]))


@contextlib.contextmanager
def eight_streams(proxy, first, second):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        streams = [pool.submit(proxy.stream_to_end, user) for user in range(8)]
        while open_requests(first) + open_requests(second) < 8:
            assert not any(stream.done() for stream in streams)
        time.sleep(0.5)  # until each has begun its reply
        assert 0 < open_requests(first) < 8
        yield streams


@pytest.mark.full
def test_users_keep_their_replica_and_a_graceful_stop_loses_nothing(cluster):
    proxy, first, second = cluster
    assert not any(proxy.ask(user) for user in range(20))
    assert all(proxy.ask(user) for user in range(20))
    assert proxy.client.get("/metrics").status_code == proxy.client.get("/key/x/metrics").status_code == 404
    shown = "".join(httpx.get(f"{replica.url}/metrics").text for replica in (first, second))

    with eight_streams(proxy, first, second) as streams, concurrent.futures.ThreadPoolExecutor(4) as pool:
        first.process.terminate()
        assert len(list(pool.map(proxy.ask, list(range(20)) * 3))) == 60
    assert all(stream.result() for stream in streams)
    assert first.process.wait(30) == 0
    shown += proxy.log.read_text() + first.log + second.log
    assert all(word in shown for word in ("POST 200 replica1", "POST 200 replica2", "key user-7"))
    assert "secret-" not in shown
    assert "github-" not in shown


@pytest.mark.full
def test_behind_the_proxy_machines_that_share_a_key_share_no_cache(cluster):
    proxy, *_ = cluster

    def is_cached(address, **headers):
        transport = httpx.HTTPTransport(verify=proxy.tls, local_address=address)
        with httpx.Client(base_url=proxy.client.base_url, transport=transport, headers=headers, timeout=120) as client:
            reply = client.post("/key/secret-0/v1/completions", json={"prompt": "One two three", "max_tokens": 1})
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    assert [is_cached(address) for address in ("127.0.0.2", "127.0.0.2", "127.0.0.3")] == [False, True, False]
    assert not is_cached("127.0.0.4", **{"x-forwarded-for": "127.0.0.2"})


@pytest.mark.full
def test_killing_a_replica_fails_only_its_own_open_requests(cluster):
    proxy, first, second = cluster
    with eight_streams(proxy, first, second) as streams:
        doomed = open_requests(first)
        first.kill()
        assert len([proxy.ask(user) for user in range(20)]) == 20
    assert [stream.result() for stream in streams].count(False) == doomed


def without_generation_options(schema):
    if schema.get("type") == "object" and (fields := schema.get("properties")):
        options = attrs.fields_dict(GenerationOptions).keys() - schema.get("required", [])
        schema["properties"] = {key: each for key, each in fields.items() if each.get("x-alias-of", key) not in options}
    return schema


@pytest.mark.full
def test_schemathesis_finds_no_500(tiny, tmp_path):
    """Every route gets random generation options. One class reads them, so only one route gets each edge of each."""
    program = extras.program("schemathesis")
    with servers.tabstop(tiny("qwen2")) as server:
        whole = httpx.get(f"{server.url}/openapi.json")
        edges = whole.json(object_hook=without_generation_options)
        edges["paths"]["/v1/completions"] = whole.json()["paths"]["/v1/completions"]
        (tmp_path / "edges.json").write_text(json.dumps(edges))
        checks = ("--checks", "not_a_server_error", "--max-examples", 40, "--seed", 1, "--request-timeout", 60)
        for schema, phase in ((whole.url, "examples,fuzzing,stateful"), ("edges.json", "coverage")):
            report = extras.run(program, "run", schema, "--url", server.url, "--phases", phase, *checks, cwd=tmp_path)
            print(report[-600:])
        assert "Traceback" not in server.log
        assert " failed: " not in server.log


@pytest.mark.full
def test_a_real_api_server_accepts_the_manifests_and_refuses_a_misspelt_one(tmp_path):
    env = os.environ | {"PATH": f"{os.path.dirname(extras.program('kube-apiserver'))}:{os.environ['PATH']}"}
    (tmp_path / "wrong.yaml").write_text(
        (PROJECT / "deploy/base/replicas.yaml").read_text().replace("startupProbe", "startProbe")
    )
    result = subprocess.run(
        [PROJECT / "deploy/check-manifests", tmp_path / "wrong.yaml"], env=env, capture_output=True, text=True
    )
    assert result.stdout.count("deployment.apps/tabstop created") == 2, result.stderr
    assert "secret/tabstop-keys created" in result.stdout
    assert (result.returncode, "startProbe" in result.stderr) == (1, True)


@pytest.mark.full
def test_the_typists_benchmark_reports_waits(tiny):
    with servers.tabstop(tiny("qwen2")) as server:
        output = extras.run(sys.executable, "-m", "benchmarks.typists", server.url, "--seconds", 1, "--pause", 0.05)
    assert "4 typists" in output
    assert "0 refused: median" in output
