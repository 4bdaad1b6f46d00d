"""Who is served without a key, and whose cache a client can reach."""

import json
import subprocess
import sys

import httpx
import pytest

from llms.api.app import ENDPOINTS
from tests.support import PROJECT, extras, servers
from tests.support.http import Client, guarded

PATH = "/v1/completions"
SHORT = {"prompt": "def area(width, height):", "max_tokens": 1}
HERE, THERE, ELSEWHERE = "127.0.0.1", "192.0.2.1", "192.0.2.2"
PROBES = ("/health", "/livez", "/readyz", "/healthz")


def from_address(client, address, **headers):
    return Client(client.app, client=(address, 1), base_url="http://localhost:3000", headers=headers)


@pytest.mark.parametrize("settings", [{}, {"api_key": ""}, {"allowed_origins": "*"}], ids=str)
def test_without_a_key_another_machine_gets_only_the_probes(tiny, settings):
    routes = [(each.method, each.route.format(engine="e", name="any")) for each in ENDPOINTS]
    pages = [("GET", path) for path in ("/", "/metrics", "/openapi.json", "/playground/defaults.json", "/key/k/")]
    with guarded(tiny, **settings) as client:
        other = from_address(client, THERE)
        for method, path in routes + pages:
            response = other.request(method, path, json=SHORT)
            assert (response.status_code, "--api-key" in response.text, "--public" in response.text) == (
                403,
                True,
                True,
            )
        assert isinstance(other.post("/api/chat").json()["error"], str)
        assert other.get("/health").status_code == 200
        for address in (HERE, "::1", "::ffff:127.0.0.1"):
            from_address(client, address).ok(PATH, **SHORT)


@pytest.mark.parametrize("header", ["x-forwarded-for", "x-real-ip", "forwarded"])
def test_a_proxys_header_can_lose_access_and_cannot_gain_it(tiny, header):
    def status(peer, forwarded):
        value = f'proto=http;for="{forwarded}:80"' if header == "forwarded" else forwarded
        return from_address(client, peer, **{header: value}).post(PATH, json=SHORT).status_code

    with guarded(tiny) as client:
        assert [status(HERE, HERE), status(HERE, THERE), status(THERE, HERE)] == [200, 403, 403]


@pytest.mark.parametrize("settings", [{"public": True}, {"api_key": "shared"}], ids=str)
def test_machines_share_no_cache(tiny, settings):
    def is_cached(peer, forwarded="", **fields):
        other = from_address(client, peer, **{"authorization": "Bearer shared", "x-forwarded-for": forwarded})
        return other.ok(PATH, **SHORT, **fields)["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    with guarded(tiny, **settings) as client:
        machines = [(HERE,), (THERE,), (ELSEWHERE,), (ELSEWHERE, THERE), (HERE, THERE), (HERE, f"{THERE}, {ELSEWHERE}")]
        assert [is_cached(*each) for each in machines * 2] == [False] * len(machines) + [True] * len(machines)
        assert is_cached(HERE, f"{THERE}:4711")
        assert [is_cached(peer, cache_salt="same") for peer in (HERE, THERE, THERE)] == [False, False, True]


def statuses_in_this_namespace():
    """Runs as a process of its own, in a network that has nothing but loopback and one more address."""
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["ip", "address", "add", f"{THERE}/32", "dev", "lo"], check=True)
    # uvicorn then believes anyone's X-Forwarded-For, and BentoML prints what it would report to its maker.
    env = {"FORWARDED_ALLOW_IPS": "*", "BENTOML_DO_NOT_TRACK": "", "__BENTOML_DEBUG_USAGE": "true"}
    with servers.Server([sys.executable, "-m", "bentoml", "serve"], env) as server:

        def status(address, path=PATH, **headers):
            with httpx.Client(headers={"authorization": "Bearer s3cret", **headers}, trust_env=False) as client:
                url = f"http://{address}:{server.port}{path}"
                return (client.post(url, json=SHORT) if path == PATH else client.get(url)).status_code

        return {
            "here": [status(HERE)],
            "there": [status(THERE), status(THERE, **{"x-forwarded-for": HERE}), status(THERE, "/schema.json")],
            "probes": [status(THERE, path) for path in PROBES],
            "is tracked": "Tracking Payload" in server.log,
        }


@pytest.mark.full
@pytest.mark.parametrize(
    ("variable", "there"), [("TABSTOP_API_KEY=", 403), ("TABSTOP_API_KEY=s3cret", 200), ("TABSTOP_PUBLIC=true", 200)]
)
def test_plain_bentoml_serve_in_a_network_namespace(tiny, variable, there):
    unshare = extras.without_network()
    command = [*unshare, "env", variable, f"TABSTOP_MODEL={tiny('qwen2')}", sys.executable, "-m", __name__]
    found = json.loads(subprocess.check_output(command, cwd=PROJECT))
    assert found == {"here": [200], "there": [there] * 3, "probes": [200] * len(PROBES), "is tracked": False}


if __name__ == "__main__":
    print(json.dumps(statuses_in_this_namespace()))
