"""The files that start a server at login."""

import configparser
import plistlib
import shlex
import sys
from pathlib import Path

import pytest

from tests.support import PROJECT, extras, servers

pytestmark = pytest.mark.full


@pytest.fixture
def home(tiny, tmp_path):
    for folder in (".local/bin", ".config/tabstop", "Library/Logs"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / ".local/bin/tabstop").symlink_to(Path(sys.executable).with_name("tabstop"))
    (tmp_path / ".config/tabstop/tabstop.toml").write_text(f'[[models]]\nmodel = "{tiny("qwen2")}"\nname = "mine"')
    return tmp_path


def systemd_command(home):
    (unit := configparser.ConfigParser(interpolation=None)).read(PROJECT / "deploy/tabstop.service")
    return shlex.split(unit["Service"]["ExecStart"].replace("%h", str(home)))


def launchd_command(_):
    shell, flag, script = plistlib.loads((PROJECT / "deploy/tabstop.plist").read_bytes())["ProgramArguments"]
    return [shell, flag, f'{script} "$@"', shell]  # so that it takes the test's port


@pytest.mark.parametrize("command", [systemd_command, launchd_command])
def test_its_command_serves_the_users_config_and_ends_cleanly(home, command):
    env = {"HOME": str(home), "XDG_CACHE_HOME": str(Path.home() / ".cache"), "PATH": "/usr/bin:/bin"}
    with servers.Server(command(home), env, cwd=home) as server:
        assert server.post("/v1/completions", {"prompt": "a"})["model"] == "mine"
    assert server.process.returncode == 0


def test_systemd_accepts_the_unit(home):
    env = {"HOME": str(home), "XDG_RUNTIME_DIR": str(home)}
    extras.run(extras.program("systemd-analyze"), "--user", "verify", PROJECT / "deploy/tabstop.service", env=env)
