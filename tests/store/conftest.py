import shutil
from pathlib import Path

import pytest

from tests.support.hub import fake_hub


@pytest.fixture
def folder(tiny, tmp_path):
    return Path(shutil.copytree(tiny("gpt2"), tmp_path / tmp_path.name))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setattr("llms.store.hub._FIRST_WAIT", 0)
    with fake_hub(monkeypatch, tmp_path / "hub-cache") as fake:
        yield fake
