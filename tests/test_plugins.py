"""A family from another package."""

from llms import LLM
from tests.support import PROJECT, checkpoints
from tests.support import vocabularies as v
from tests.support.http import serving


def test_the_example_family_is_found_through_its_entry_point_and_its_hooks_act(tmp_path, monkeypatch):
    info = tmp_path / "safe_python-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: safe-python\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[tabstop.families]\nsafe-python = safe_python:SafePython\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(PROJECT / "examples")
    folder = checkpoints.build("qwen2", tmp_path / "model", v.byte_level(unflagged=["eval"]))
    with LLM.from_pretrained(folder) as llm, serving(llm) as client:
        choice = client.complete(prompt="x", max_tokens=1, logit_bias={"eval": 100, "\t": 70}, return_token_ids=True)
        assert (llm.config.name, llm.tokenizer.decode(choice["prompt_token_ids"])) == ("safe-python", "# Python 3\nx")
    assert choice["text"] == "    "
