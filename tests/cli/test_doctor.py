"""`tabstop doctor` against real servers, healthy and with each failure."""

import fcntl
import http.server
import os
import re
import subprocess
import sys
import threading

import pytest
from click.testing import CliRunner

from llms.cli import doctor as checks
from llms.cli.main import main
from llms.editor.repository import index
from llms.lsp import handshake, state_folder
from llms.lsp.keeper import SharedFolder
from tests.playground.script import Script, Scripted
from tests.support import checkpoints, projects, servers, vocabularies
from tests.support.waiting import wait_until

KEY, REPLY = "open-sesame", " a + b  # written"
NAMES = ["server", "model", "processor", "memory", "index", "sample"]


class SlowToLoad(Scripted):
    def load(self):
        wait_until(lambda: not Script(os.environ["PLAYGROUND_SCRIPT"]).holds_at(0))
        return super().load()


def rows_of(output):
    """Gives each check's verdict and text, by its name."""
    rows = re.findall(r"(?m)^(ok|FAIL|skip) +(\w+) +(.*(?:\n +.*)*)", output)
    assert [name for _, name, _ in rows] == NAMES, output
    return {name: f"{verdict} {' '.join(text.split())}" for verdict, name, text in rows}


def doctor(*arguments, failing=()):
    result = CliRunner().invoke(main, ["doctor", *map(str, arguments)], catch_exceptions=False)
    rows = rows_of(result.output)
    assert [name for name in NAMES if rows[name].startswith("FAIL")] == list(failing), result.output
    assert result.exit_code == (1 if failing else 0)
    assert len(result.output.splitlines()) <= 24
    assert not [secret for secret in ("sesame", "barley", "written", projects.DEFINITION) if secret in result.output]
    return rows


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    projects.write_files(tmp_path / "project", {"shapes.py": projects.SHAPES})
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    # The machine that runs the tests may be busy.
    monkeypatch.setattr(checks, "_SLOW_SECONDS", 600)
    monkeypatch.setattr(checks, "_LEAST_FREE_BYTES", 1)


@pytest.fixture(scope="module")
def script_file(tmp_path_factory):
    return tmp_path_factory.mktemp("doctor") / "script.json"


@pytest.fixture
def script(script_file):
    script = Script(script_file)
    script.say(REPLY)
    return script


@pytest.fixture(scope="module")
def running(tiny, script_file):
    Script(script_file).say(REPLY)
    flags = ("--family", "tests.playground.script:Scripted", "--api-key", KEY)
    with servers.tabstop(tiny("qwen2"), *flags, env={"PLAYGROUND_SCRIPT": str(script_file)}) as server:
        server.flags = ("--port", server.port, "--api-key", KEY)
        yield server


@pytest.fixture
def editors_folder():
    """Is the folder in which editors meet, for a port on which nothing listens."""
    folder = SharedFolder(state_folder() / f"server-{(port := servers.free_port())}")
    folder.flags = ("--port", port)
    folder.join().close()
    return folder


def hold_as_keeper(folder, port):
    folder.port.write_text(str(port))
    fcntl.flock(lock := folder.keeper.open("a"), fcntl.LOCK_EX)
    return lock


def test_without_a_server_the_other_checks_still_run():
    rows = doctor("--port", servers.free_port(), failing=["server"])
    assert "`tabstop serve` starts one" in rows["server"]
    assert (rows["sample"][:4], rows["index"][-3:]) == ("skip", " 1.")


def test_a_server_that_an_editor_starts_is_waited_for_and_its_error_is_quoted(editors_folder):
    editors_folder.log.write_text("Loading.\nError: This model needs 9.0 GiB.\n")
    assert "This model needs 9.0 GiB." in doctor(*editors_folder.flags, failing=["server"])["server"]
    with hold_as_keeper(editors_folder, servers.free_port()):
        assert "An editor is starting it" in doctor(*editors_folder.flags, failing=["server"])["server"]


@pytest.mark.parametrize("form", ["http://127.0.0.1:{}/key/open-sesame/v1", "http://me:open-sesame@127.0.0.1:{}"])
def test_a_key_in_an_address_that_fails_is_not_printed(form):
    assert "Check the address" in doctor("--url", form.format(servers.free_port()), failing=["server"])["server"]


def test_another_program_on_the_port_is_named_and_gets_no_key():
    seen = []

    class Other(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(str(self.headers))
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Other) as other:
        threading.Thread(target=other.handle_request, daemon=True).start()
        rows = doctor("--port", other.server_port, "--api-key", KEY, failing=["server"])
    assert "is not tabstop" in rows["server"]
    assert [KEY in headers for headers in seen] == [False]


def test_only_another_machine_is_reached_through_the_proxy_and_a_failure_there_has_its_cause(monkeypatch):
    seen = []

    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_CONNECT(self):
            seen.append(self.path)
            self.send_error(403)

    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    address = f"127.0.0.1:{servers.free_port()}"
    with http.server.HTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.handle_request, daemon=True).start()
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{proxy.server_port}")
        assert "Connection refused" in doctor("--url", f"https://{address}", failing=["server"])["server"]
        assert not seen
        monkeypatch.setattr(handshake, "is_local", lambda _: False)
        assert "403 Forbidden" in doctor("--url", f"https://{address}", failing=["server"])["server"]
    assert seen == [address]


def test_an_index_that_is_empty_or_cut_short_or_lacks_git_fails(tmp_path, monkeypatch):
    def finding(*folder):
        return doctor(*folder, "--port", servers.free_port(), failing=["server", "index"])["index"]

    (tmp_path / "empty").mkdir()
    assert "No source file" in finding(tmp_path / "empty")
    monkeypatch.setattr(index, "MOST_CHARACTERS", 10)
    assert "the rest is left out" in finding()
    monkeypatch.setattr("llms.editor.repository.has_git", lambda: False)
    assert "Install git" in finding()


@pytest.mark.full
def test_a_healthy_server_passes_by_its_port_its_address_or_the_port_that_an_editor_gave_it(
    running, script, editors_folder
):
    rows = doctor(*running.flags)
    assert "sees the suffix, in the format qwen" in rows["model"]
    assert re.fullmatch(r"ok A keystroke got \d+ tokens in [\d,]+ ms\.", rows["sample"])
    assert "weights take" in rows["memory"]
    doctor("--url", f"{running.url}/key/{KEY}/v1")
    editors_folder.pid.write_text("4321")
    with hold_as_keeper(editors_folder, running.port):
        finding = doctor(*editors_folder.flags, "--api-key", KEY)["server"]
    assert (running.url in finding, "`kill 4321`" in finding, "kill" in rows["server"]) == (True, True, False)


@pytest.mark.full
@pytest.mark.parametrize("key", [(), ("--api-key", "open-barley")], ids=["none", "wrong"])
def test_a_refused_key_fails(running, key):
    assert "TABSTOP_API_KEY" in doctor("--port", running.port, *key, failing=["server"])["server"]


@pytest.mark.full
def test_a_sample_that_is_empty_slow_or_stuck_fails(running, script, monkeypatch):
    monkeypatch.setattr(checks, "_SLOW_SECONDS", 0)
    assert "smaller model" in doctor(*running.flags, failing=["sample"])["sample"]
    script.say("")
    assert "suggested nothing" in doctor(*running.flags, failing=["sample"])["sample"]
    script.say(REPLY, hold_after=0)
    monkeypatch.setattr(checks, "_LOAD_SECONDS", 0.2)
    try:
        assert "restart the server" in doctor(*running.flags, failing=["sample"])["sample"]
    finally:
        script.release()


@pytest.mark.full
def test_too_little_memory_fails_unless_the_server_is_on_another_machine(running, script, monkeypatch):
    monkeypatch.setattr(checks.resources, "available_memory", lambda: 0)
    assert "Close other programs" in doctor(*running.flags, failing=["memory"])["memory"]
    monkeypatch.setattr(handshake, "is_local", lambda _: False)
    assert "on the server's machine" in doctor(*running.flags)["memory"]


@pytest.mark.full
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="every Arm processor has NEON")
def test_a_processor_without_vector_instructions_fails(running, script):
    command = [sys.executable, "-m", "llms.cli", "doctor", os.getcwd(), *map(str, running.flags)]
    generic = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    done = subprocess.run(command, env=generic, cwd=servers.PROJECT, capture_output=True, text=True, check=False)
    assert (done.returncode, rows_of(done.stdout)["processor"][:18]) == (1, "FAIL It lacks AVX2")


@pytest.mark.full
def test_a_model_that_is_loading_or_cannot_see_the_suffix_or_is_the_stand_in_fails(tmp_path, script, monkeypatch):
    checkpoints.build("qwen2", tmp_path / "plain", vocabularies.byte_level())
    script.say(REPLY, hold_after=0)
    command = [sys.executable, "-m", "llms.cli", "serve", tmp_path / "plain", "--family", f"{__name__}:SlowToLoad"]
    with servers.Server(command, {"PLAYGROUND_SCRIPT": str(script.path)}, probe="/livez") as server:
        assert "still loading. Wait" in doctor("--port", server.port, failing=["server"])["server"]
        script.release()
        wait_until(lambda: server.status("/health") == 200)
        finding = doctor("--port", server.port, failing=["model"])["model"]
        assert "cannot see the suffix" in finding
        monkeypatch.setattr(checks, "FALLBACK_MODEL", finding.split()[1])
        assert "not a code model" in doctor("--port", server.port, failing=["model"])["model"]
