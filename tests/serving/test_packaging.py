"""The wheel and the Bento, away from the checkout."""

import ast
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import httpx
import pytest
from packaging.requirements import Requirement

from tests.lsp.editor import Editor
from tests.support import PROJECT, extras, servers

REQUEST = {"prompt": "def area", "max_tokens": 5, "temperature": 0}


def test_every_package_that_the_source_imports_is_declared():
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    declared = {Requirement(each).name.replace("_", "-") for each in project["dependencies"]}
    files = [PROJECT / "service.py", *(PROJECT / "llms").rglob("*.py"), *(PROJECT / "configs").rglob("*.py")]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    with_a_devices_torch = {"torch_npu", "triton"}
    outside = {name.partition(".")[0] for name in modules} - sys.stdlib_module_names - with_a_devices_torch
    outside -= {"llms", "configs"}
    used_by_transformers = {"protobuf", "sentencepiece"}
    owners = importlib.metadata.packages_distributions()
    assert {owners[name][0].lower().replace("_", "-") for name in outside} == declared - used_by_transformers


def test_the_manual_installs_torchs_cpu_build_at_the_tested_version():
    manual, pins = (PROJECT / "docs/install.md").read_text(), (PROJECT / "constraints.txt").read_text()
    assert re.search(r"(?m)^uv tool install .*--torch-backend cpu --constraints constraints\.txt", manual)
    assert re.findall(r"torch==[\d.]+", manual) == re.findall(r"(?m)^torch==.*", pins)


def install(folder, requirement):
    """An environment that has this copy of tabstop, and borrows only its dependencies."""
    extras.run(sys.executable, "-m", "venv", "--without-pip", folder)
    packages = next(folder.glob("lib/*/site-packages"))
    extras.run(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-deps", requirement)
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree, as a fresh repository."""
    folder = tmp_path_factory.mktemp("source")
    for name in extras.run("git", "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if (PROJECT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(PROJECT / name, folder / name)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Copy"],
    ):
        extras.run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def from_wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    extras.run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, source)
    return install(folder / "env", next(folder.glob("*.whl")))


@pytest.fixture
def elsewhere(tiny, tmp_path):
    """A user's folder, with a model and with files that bear our modules' names."""
    shutil.copytree(tiny("qwen2"), tmp_path / "work" / "my-model")
    (tmp_path / "work" / "configs").mkdir()
    for name in ("service.py", "click.py", "configs/__init__.py"):
        (tmp_path / "work" / name).write_text("raise SystemExit('the wrong file ran')")
    return tmp_path / "work"


@pytest.mark.full
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_serves_and_is_a_language_server_in_any_folder(
    source, from_wheel, elsewhere, tmp_path, keepers, way
):
    programs = from_wheel if way == "wheel" else install(tmp_path / "env", f"git+file://{source}")
    with servers.Server([programs / "tabstop", "serve", "my-model"], cwd=elsewhere) as server:
        assert server.post("/v1/completions", REQUEST)["usage"]["completion_tokens"] == 5
        assert Path(server.processes[-1].cwd()).is_relative_to(programs.parent)
        (connection := server.connect()).request("GET", "/playground/main.js")
        assert connection.getresponse().status == 200
    flags = ("--model", "my-model", "--port", servers.free_port(), "--linger", 0, "--min-confidence", 0)
    with Editor(elsewhere, *flags, env={"XDG_STATE_HOME": str(tmp_path)}, program=programs / "tabstop") as editor:
        editor.open("a.py", "size = \n")
        assert editor.items("a.py", 0, 7)[0]["insertText"]
        assert Path(keepers()[0].children(recursive=True)[-1].cwd()).is_relative_to(programs.parent)


def assert_holds_only_the_product(bento):
    files = [path for path in bento.rglob("*") if path.is_file()]
    assert {path.relative_to(bento / "src").parts[0] for path in files if path.is_relative_to(bento / "src")} == {
        "bentofile.yaml",
        "configs",
        "llms",
        "service.py",
    }
    assert (bento / "src/llms/api/playground/index.html").exists()
    assert "torch==" in (bento / "env/python/requirements.txt").read_text()
    assert not [path for path in files if b"hush-hush" in path.read_bytes()]


SECRETS = {"TABSTOP_API_KEY": "hush-hush", "HF_TOKEN": "hush-hush"} | dict.fromkeys(
    ("PIP_INDEX_URL", "UV_INDEX", "UV_INDEX_URL"), "file:///hush-hush"
)


STRAYS = (
    ".env",
    "llms/.env",
    "llms/notes.py",
    "llms/private/keys.py",
    "llms/api/playground/.env",
    "llms/api/playground/token.local.js",
    "configs/tabstop.toml",
    "configs/local_secrets.py",
)
OWN_FAMILY = {
    "llms/mine.py": "from configs import mine\nfrom .qwen2 import Qwen2\nclass Mine(Qwen2): config = mine.CONFIG",
    "configs/mine.py": "import configs.base\nCONFIG = configs.base.ModelConfig(model_types=('qwen2',), name='mine')",
}


@pytest.mark.parametrize("builder", ["bentoml", pytest.param("tabstop", marks=pytest.mark.full)])
def test_a_bento_from_a_checkout_holds_the_product_and_a_users_family_but_no_stray_file(
    source, tiny, tmp_path, builder
):
    checkout = shutil.copytree(source, tmp_path / "checkout")
    product = set(extras.run("git", "ls-files", "service.py", "llms", "configs", cwd=checkout).split())
    for name, text in (dict.fromkeys(STRAYS, "KEY = 'hush-hush'") | OWN_FAMILY).items():
        (checkout / name).parent.mkdir(exist_ok=True)
        (checkout / name).write_text(text)
    command = ("bentoml", "build") if builder == "bentoml" else ("llms.cli", "build", tiny("qwen2"))
    env = os.environ | SECRETS | {"BENTOML_HOME": str(tmp_path), "PYTHONPATH": str(checkout)}
    extras.run(sys.executable, "-m", *command, cwd=checkout, env=env)

    (held,) = tmp_path.glob("bentos/tabstop/*/src")
    assert_holds_only_the_product(held.parent)
    files = {str(path.relative_to(held)) for path in held.rglob("*") if path.is_file()}
    assert files == {*product, *OWN_FAMILY, "bentofile.yaml"}
    script = "import llms; print(llms.Mine.config.name)"
    assert extras.run(sys.executable, "-c", script, cwd=held, env=env | {"PYTHONPATH": str(held)}) == "mine\n"


@pytest.mark.full
@pytest.mark.parametrize("is_stored", [True, False], ids=["a stored model", "mtp"])
def test_bentoml_build_takes_a_draft_model(source, tiny, tmp_path, is_stored):
    building = {"cwd": source, "env": os.environ | {"BENTOML_HOME": str(tmp_path), "PYTHONPATH": str(source)}}
    tag = extras.run(sys.executable, "-m", "llms.cli", "import", tiny("qwen2"), **building).strip()
    argument = f"draft_model={tag if is_stored else 'mtp'}"
    extras.run(sys.executable, "-m", "bentoml", "build", "--arg", argument, **building)
    described = extras.run(sys.executable, "-m", "bentoml", "get", "tabstop:latest", "-o", "json", **building)
    assert [each["tag"] for each in json.loads(described)["services"][0]["models"]] == [tag] * is_stored


@pytest.mark.full
def test_a_bento_holds_its_model_and_serves_offline_in_an_empty_home(from_wheel, elsewhere, tmp_path):
    building = {"cwd": elsewhere, "env": os.environ | SECRETS | {"BENTOML_HOME": str(tmp_path / "first")}}
    bentoml = [from_wheel / "python", "-P", "-m", "bentoml"]
    tag = extras.run(from_wheel / "tabstop", "build", "my-model", "--precision", "int8", **building).strip()
    assert json.loads(extras.run(*bentoml, "get", tag, "-o", "json", **building))["services"][0]["models"][0][
        "tag"
    ].startswith("my-model:")
    assert_holds_only_the_product(tmp_path / "first/bentos" / tag.replace(":", "/"))
    extras.run(*bentoml, "export", tag, tmp_path / "out.bento", **building)
    shutil.rmtree(tmp_path / "first"), shutil.rmtree(elsewhere / "my-model")

    offline = {"BENTOML_HOME": str(tmp_path / "second"), "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "no-hub")}
    extras.run(*bentoml, "import", tmp_path / "out.bento", cwd=tmp_path, env=os.environ | offline)
    with servers.Server([*bentoml, "serve", tag, "--host", "127.0.0.1"], offline, cwd=tmp_path) as server:
        reply = server.post("/v1/completions", REQUEST)
        assert (reply["model"], reply["usage"]["completion_tokens"]) == ("my-model", 5)
    assert "native, int8" in server.log


@pytest.mark.full
def test_a_bento_embeds_offline_with_its_models_dense_layer(from_wheel, tmp_path):
    from tests.embedding.conftest import build_embedder, modules, oracle

    folder = build_embedder(tmp_path / "source", after=[modules.Dense(32, 8)])
    expected, bentoml = oracle(folder).encode("def area").tolist(), [from_wheel / "python", "-P", "-m", "bentoml"]
    env = {"BENTOML_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1", "PYTHONPATH": ""}
    tag = extras.run(from_wheel / "tabstop", "build", folder, cwd=tmp_path, env=os.environ | env).strip()
    shutil.rmtree(tmp_path / "source")
    with servers.Server([*bentoml, "serve", tag, "--host", "127.0.0.1"], env, cwd=tmp_path) as server:
        assert server.post("/api/embeddings", {"prompt": "def area"})["embedding"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.full
def test_a_bento_holds_several_models_each_with_its_own_settings(from_wheel, elsewhere, tiny, tmp_path):
    (elsewhere / "tabstop.toml").write_text(
        f'[[models]]\nmodel = "my-model"\n[[models]]\nmodel = "{tiny("llama")}"\nname = "big"\ncontext_length = 64\n'
        f'draft_model = "{tiny("mistral")}"'
    )
    bentoml, env = (
        [from_wheel / "python", "-P", "-m", "bentoml"],
        os.environ | {"BENTOML_HOME": str(tmp_path / "first")},
    )
    tag = extras.run(from_wheel / "tabstop", "build", "--config", "tabstop.toml", cwd=elsewhere, env=env).strip()
    extras.run(*bentoml, "export", tag, tmp_path / "out.bento", cwd=tmp_path, env=env)
    refused = subprocess.run([from_wheel / "tabstop", "remove", "llama"], env=env, capture_output=True, text=True)
    assert refused.stderr == f"Error: A Bento needs llama; first run `bentoml delete {tag}`.\n"
    shutil.rmtree(tmp_path / "first"), shutil.rmtree(elsewhere)

    offline = {"BENTOML_HOME": str(tmp_path / "second"), "HF_HUB_OFFLINE": "1"}
    extras.run(*bentoml, "import", tmp_path / "out.bento", cwd=tmp_path, env=os.environ | offline)
    with servers.Server([*bentoml, "serve", tag, "--host", "127.0.0.1"], offline, cwd=tmp_path) as server:
        assert [server.post("/v1/completions", REQUEST | {"model": each})["model"] for each in ("big", "any")] == [
            "big",
            "my-model",
        ]
        assert server.post("/tokenize", {"model": "big", "prompt": "a"})["max_model_len"] == 64
        listed = httpx.get(f"{server.url}/v1/models").json()["data"]
        assert [each["draft_model"] for each in listed] == [None, "mistral"]
