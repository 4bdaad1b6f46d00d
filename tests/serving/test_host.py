import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from configs.errors import UnavailableError
from llms import LLM
from llms.serving.host import Host
from tests.support.http import force, guarded
from tests.support.waiting import wait_until


def test_a_host_that_has_stopped_stays_closed_and_is_not_ready(tiny, monkeypatch):
    with guarded(tiny) as client:
        client.app.state.host.stop()
        monkeypatch.setattr("llms.assembly.load", lambda *_: pytest.fail("it loaded again"))
        assert "tabstop_cache_pages 0" in client.get("/metrics").text
        assert client.get("/health").status_code == client.get("/v1/models").status_code == 503
        with pytest.raises(UnavailableError):  # as a request that was already under way would
            client.llm.generate("a")


def test_a_model_that_loads_after_the_host_has_stopped_is_closed(tiny, monkeypatch):
    llm, host = LLM.from_pretrained(tiny("qwen2")), Host()
    monkeypatch.setattr(LLM, "for_model", lambda _: host.stop() or llm)
    host._load()
    assert (host.ready, llm.engine_occupancy.pages) == (False, 0)


def test_requests_in_progress_are_counted_under_bentomls_name(server):
    def gauge():
        families = text_string_to_metric_families(httpx.get(f"{server.url}/metrics").text)
        (family,) = (each for each in families if each.name == "bentoml_service_request_in_progress")
        (sample,) = (each for each in family.samples if each.labels["endpoint"] == "/v1/completions")
        assert set(sample.labels) == {"endpoint", "service_name", "service_version", "runner_name"}
        assert sample.labels["service_name"] == sample.labels["runner_name"] == "tabstop"
        return sample.value

    wait_until(lambda: gauge() == 0)
    chunks = server.stream("/v1/completions", {"prompt": "A", "max_tokens": 1000, "n": 8, **force(3797)})
    next(chunks)
    assert gauge() == 1
    chunks.close()
    wait_until(lambda: gauge() == 0)
