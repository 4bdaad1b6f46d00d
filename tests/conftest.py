import functools
import gc
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import hypothesis
import psutil
import pytest
from hypothesis.internal.conjecture import providers

from tests.support import extras

# Before BentoML is imported: it reads its home once.
HOME = tempfile.mkdtemp(prefix="tabstop-tests-")
os.environ.update(BENTOML_HOME=HOME, BENTOML_DO_NOT_TRACK="true")
for name in [name for name in os.environ if name.startswith("TABSTOP_")]:
    del os.environ[name]
os.environ["TABSTOP_DEVICE"] = "cpu"  # the GPU tests ask for theirs by name
# Further threads would only take time from the other worker. A test of threads names their number.
os.environ.update(TABSTOP_THREADS="1", OMP_NUM_THREADS="1")
# A shell starts a background job with Ctrl+C ignored, and the servers under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Some images forbid bytecode, and then each process under test would compile the whole source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
gc.set_threshold(50_000)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis.settings.load_profile("seeded")
# Hypothesis also draws the constants of imported modules, so examples would depend on the tests that ran before.
# This private pool stays empty. Check that when upgrading it.
providers.HypothesisProvider._local_constants = providers._local_constants

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_collection_modifyitems(items):
    """Starts with the longest files, so that neither worker is left alone with one at the end."""
    longest = ("tests/vscode/", "tests/store/", "tests/serving/", "tests/test_")
    items.sort(key=lambda item: not item.nodeid.startswith(longest))


def pytest_collection_finish():
    gc.freeze()  # so that no collection walks the objects of torch and transformers again


def pytest_runtest_setup(item):
    """Hides the extras from a test without the `full` mark, since `make test` must pass without them."""
    extras.EXTRAS = extras.EXTRAS.with_name(".venv-extras" if item.get_closest_marker("full") else ".no-extras")


def pytest_unconfigure():
    shutil.rmtree(HOME, ignore_errors=True)


@pytest.fixture(scope="module", autouse=True)
def _small_store():
    """Takes a file's tiny models out of the store after its tests, since finding a hub's model reads every entry."""
    yield
    for folder in Path(HOME).glob("models/*/"):
        if sum(file.stat().st_size for file in folder.glob("*/*")) < 50e6:
            shutil.rmtree(folder)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random checkpoint, by its name in `support.checkpoints`."""
    from tests.support import checkpoints

    return functools.cache(lambda name: checkpoints.build(name, tmp_path_factory.mktemp("tiny") / name))


@pytest.fixture(scope="session")
def gpt2():
    from llms import LLM

    with LLM.from_pretrained(GPT2) as llm:
        yield llm


@pytest.fixture(scope="session")
def api(gpt2):
    """The routes on GPT-2, in this process."""
    from tests.support.http import serving

    with serving(gpt2) as client:
        yield client


@pytest.fixture(scope="session")
def server():
    """A real server process with GPT-2."""
    from tests.support import servers

    with servers.tabstop(GPT2) as running:
        yield running


@pytest.fixture
def keepers(tmp_path):
    """Lists the language server's keepers whose state is in this test's folder. None outlasts the test."""

    def keepers():
        commands = ((each, " ".join(each.info["cmdline"] or ())) for each in psutil.process_iter(["cmdline"]))
        return [each for each, command in commands if f"llms.lsp.keeper {tmp_path}/" in command]

    yield keepers
    for keeper in keepers():
        keeper.terminate()
