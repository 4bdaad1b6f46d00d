"""`draft_model` as users meet it: in Python, and among a server's models."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from configs.errors import InvalidValueError, ModelError
from configs.server_config import ModelEntry, ServerConfig
from llms import LLM
from llms.cli.building import build_bento
from llms.cli.remote import Remote, print_status
from llms.serving import memory
from llms.serving.models import Catalogue, ServedModel
from tests.serving.test_models import ask, loaded, serving_all
from tests.support import checkpoints
from tests.support.engines import Costs
from tests.support.http import metric

SMALL = {"cache_mb": 4, "threads": 1}
PROMPT = "def area(width, hei"


def with_free_drafts(llm):
    Costs(llm._loaded.engine)
    return llm


def reply(llm, **options):
    events = list(llm.stream(PROMPT, max_tokens=40, logprobs=1, seed=1, **options))
    return [token for event in events for token in event.tokens], events[-1].usage.draft_tokens


@pytest.fixture(scope="module", params=["native", pytest.param("torch", marks=pytest.mark.full)])
def pair(request, tiny):
    settings = SMALL | {"backend": request.param, "precision": "float32"}
    with (
        LLM.from_pretrained(tiny("qwen2"), draft_model=str(tiny("qwen2")), **settings) as drafted,
        LLM.from_pretrained(tiny("qwen2"), speculation=False, **settings) as plain,
    ):
        yield with_free_drafts(drafted), plain


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0.7, "top_k": 4},
        {"temperature": 0, "token_healing": True, "repetition_penalty": 1.3},
        {"temperature": 0, "grammar": "root ::= [^b]+", "repetition_penalty": 1.3},
    ],
    ids=str,
)
def test_a_reply_is_the_same_and_comes_partly_from_the_draft_model(pair, options):
    (found, counts), (expected, _) = (reply(each, **options) for each in pair)
    assert [each.id for each in found] == [each.id for each in expected]
    assert found == expected or pair[0].backend.name == "torch"
    assert counts["model", "accepted"]


def test_a_vocabulary_may_be_padded_in_another_way(tiny, tmp_path):
    with LLM.from_pretrained(tiny("qwen2"), **SMALL) as plain:
        expected, rows = reply(plain, temperature=1.0)[0], plain.backend.shape.vocab_size
    wider = checkpoints.build("qwen2", tmp_path / "wider", vocab_size=rows + 50)
    with LLM.from_pretrained(tiny("qwen2"), draft_model=str(wider), **SMALL) as llm:
        assert llm._loaded.engine.draft_model.backend.shape.vocab_size == rows + 50
        found, counts = reply(with_free_drafts(llm), temperature=1.0)
    assert (found, bool(counts["model", "rejected"])) == (expected, True)


@pytest.mark.parametrize(
    ("target", "draft", "reason"),
    [
        ("qwen2", "llama", r"The draft model llama has another vocabulary: its token \d+ is '.*', and this model's is"),
        ("qwen2", "gpt2", r"The draft model gpt2 has another vocabulary: its token \d+ is missing"),
        pytest.param("gpt2", "mamba", "The draft model mamba has no paged KV cache", marks=pytest.mark.full),
        pytest.param("mamba", "gpt2", "This model has no paged KV cache", marks=pytest.mark.full),
    ],
)
def test_a_pair_that_cannot_work_is_refused_at_the_start(tiny, target, draft, reason):
    before = set(threading.enumerate())
    with pytest.raises(InvalidValueError, match=reason):
        LLM.from_pretrained(tiny(target), draft_model=str(tiny(draft)), threads=2)
    assert not [each for each in set(threading.enumerate()) - before if each.name.startswith("tabstop")]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"draft_model": "first"}, "The draft model llama has another vocabulary"),
        ({"draft_model": "mtp"}, "A model of the type 'qwen2' has no MTP head"),
        ({"draft_model": "mtp", "backend": "torch"}, "A draft_model of mtp needs the native backend"),
    ],
)
def test_so_is_that_of_a_model_which_loads_later_or_goes_into_a_bento(tiny, settings, reason):
    first = ModelEntry(model=str(tiny("llama")), name="first")
    second = ModelEntry(model=str(tiny("qwen2")), name="second", settings=settings)
    with pytest.raises(InvalidValueError, match=f"^second: {reason}"), serving_all(first, second, **SMALL):
        pass
    with pytest.raises(InvalidValueError, match=f"^second: {reason}"):
        build_bento(ServerConfig((second, first), {}), {}, (), None)


def test_an_error_says_that_it_is_about_the_draft_model(tiny, tmp_path):
    with pytest.raises(ModelError, match=r"^The draft model cannot be used\. .* has no config\.json"):
        LLM.from_pretrained(tiny("qwen2"), draft_model=tmp_path)
    with pytest.raises(ModelError, match=r"^The draft model cannot be used\. There is no folder"):
        Catalogue([ServedModel(LLM.for_model(tiny("qwen2"), draft_model=tmp_path / "missing"))])
    with pytest.raises(ModelError, match=r"^The draft model cannot be used\. The cache needs"):
        LLM.from_pretrained(tiny("qwen2"), draft_model=tiny("qwen3.5"), cache_mb=0.1)


def test_one_checkpoint_drafts_for_itself_at_the_precision_that_was_meant(tiny):
    def entry(name, **settings):
        return ModelEntry(model=str(tiny("qwen2")), name=name, settings=settings)

    entries = [entry("exact", draft_model="int4"), entry("int8", precision="int8"), entry("int4", precision="int4")]
    for_worker = [each.resolved for each in Catalogue(list(map(ServedModel.of, entries))).models]
    assert Catalogue(list(map(ServedModel.of, for_worker))).default.draft.card.precision == "int4"
    alone = ServedModel.of(entry("exact", draft_model=str(tiny("qwen2"))))
    assert Catalogue([alone]).default.draft.card.precision == "int8"


def test_the_variables_of_the_model_do_not_reach_its_draft_model(tiny, monkeypatch):
    for name, value in {"DRAFT_MODEL": tiny("qwen3.5"), "FAMILY": "qwen2", "PRECISION": "float32"}.items():
        monkeypatch.setenv(f"TABSTOP_{name}", str(value))
    with LLM.from_pretrained(tiny("qwen2"), **SMALL) as llm:
        draft = llm._loaded.engine.draft_model.backend
        assert (draft.precision, bool(draft.state_count), draft._pool) == ("int8", True, llm.backend._pool)


def test_with_several_models_it_belongs_in_a_table(tiny, tmp_path):
    with pytest.raises(InvalidValueError, match="draft_model is about one model"):
        ServerConfig.read(["a", "b"], None, {"draft_model": "c"})
    (file := tmp_path / "tabstop.toml").write_text('[[models]]\nmodel = "a/b"\ndraft_model = "./small"')
    assert ServerConfig.read([], str(file), {}).entries[0].settings == {"draft_model": str(tmp_path / "small")}


def weights_of(client, name):
    return client.host.catalogue.find(name).card.weight_bytes / 2**20


@pytest.mark.parametrize("named_by", ["name", "folder"])
def test_a_served_model_drafts_for_another_with_its_weights_loaded_and_counted_once(tiny, named_by):
    small = ModelEntry(model=str(tiny("qwen2")), name="small", settings={"precision": "int4"})
    draft = {"name": "small", "folder": small.model}[named_by]
    large = ModelEntry(model=str(tiny("qwen3.5")), name="large", settings={"draft_model": draft})
    with serving_all(small, large, **SMALL) as client:
        needed = weights_of(client, "small") + weights_of(client, "large") + 4 + 4 + 1
    with serving_all(small, large, memory_mb=needed + 0.001, packed_cache_gb=0, **SMALL) as client:
        first = ask(client, "large")["choices"]
        assert loaded(client) == {"small", "large"}
        own, target = (client.host.catalogue.find(name).llm for name in ("small", "large"))
        assert target._loaded.engine.draft_model.backend._decoder is own.backend._decoder
    with serving_all(small, large, memory_mb=needed - 0.001, **SMALL) as client:
        assert ask(client, "large")["choices"] == first
        assert loaded(client) == {"large"}


@pytest.mark.parametrize(
    ("backend", "own", "copies"),
    [
        ("native", {"threads": 2}, 1),
        ("torch", {}, 1),
        ("torch", {"threads": 2}, 2),
        ("native", {"draft_model": "mtp"}, 2),
    ],
)
def test_a_served_draft_model_counts_twice_only_where_it_is_loaded_twice(tiny, backend, own, copies):
    small, large = (
        ServedModel(LLM.for_model(tiny(model), backend=backend, **SMALL | settings), ModelEntry(name=name))
        for name, model, settings in (("small", "qwen3.5", own), ("large", "qwen2", {"draft_model": "small"}))
    )
    shares = memory.share_out(Catalogue([small, large]).models, 100).values()
    weights = {model: size for share in shares for model, size in share.weights.items()}
    assert sum(weights.values()) == large.card.weight_bytes + copies * small.card.weight_bytes


def test_on_torch_too_the_weights_are_loaded_once_and_last_until_both_have_closed(tiny):
    small = ModelEntry(model=str(tiny("qwen2")), name="small")
    large = ModelEntry(model=small.model, name="large", settings={"draft_model": "small", "precision": "float32"})
    before = set(threading.enumerate())
    with serving_all(small, large, backend="torch", cache_mb=4, threads=2) as client:
        own, target = (client.host.catalogue.find(name).llm for name in ("small", "large"))
        expected = reply(own, temperature=0)[0]
        with ThreadPoolExecutor() as pool:  # the larger one loads while the smaller one runs
            loading = pool.submit(ask, client, "large")
            while not loading.done():
                assert [each.id for each in reply(own, temperature=0)[0]] == [each.id for each in expected]
        assert target._loaded.engine.draft_model.backend.model is own.backend.model
        own.close()
        assert reply(with_free_drafts(target), temperature=0, repetition_penalty=1.3)[1]["model", "accepted"]
    assert not [each for each in set(threading.enumerate()) - before if each.name == "tabstop-kernels"]


class InProcess(Remote):
    def __init__(self, client):
        super().__init__("127.0.0.1:3000", None)
        self.get = lambda path: client.get(path).json()


def test_metrics_and_status_show_the_share_accepted(tiny, capsys):
    with serving_all(tiny("qwen2"), draft_model=str(tiny("qwen2")), **SMALL) as client:
        print_status(InProcess(client))
        assert "drafts   from qwen2: none yet" in capsys.readouterr().out
        costs = Costs(client.host.catalogue.default.llm._loaded.engine)
        client.ok("/v1/completions", prompt=PROMPT, max_tokens=60, seed=1, top_k=50, ignore_eos=True)
        counts = {
            (source, outcome): metric(client, "model_draft_tokens_total", model="qwen2", source=source, outcome=outcome)
            for source in ("model", "text")
            for outcome in ("accepted", "rejected")
        }
        # Each step gives one token of its own, and checks one drafted token in each further row.
        steps = costs.rows["target"]
        assert sum(counts.values()) == sum(steps[1:]) - len(steps[1:])
        assert counts["model", "accepted"] + counts["text", "accepted"] == 60 - len(steps)
        print_status(InProcess(client))
    total = counts["model", "accepted"] + counts["model", "rejected"]
    assert f"from qwen2: {counts['model', 'accepted'] / total:.0%} of {total:g} tokens" in capsys.readouterr().out
