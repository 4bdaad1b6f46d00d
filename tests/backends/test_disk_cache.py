"""The cache of compiled kernels."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from llms.backends.native.kernels import compiler, disk_cache
from tests.support import PROJECT


def double(value):
    return 2 * value


def compiles():
    """Whether a new start has to compile."""
    function = compiler.entry_point(double)
    assert function(21) == 42
    return bool(function.stats.cache_misses)


def zero_the_middle(data):
    return data[: len(data) // 4] + bytes(len(data) // 2) + data[len(data) // 4 + len(data) // 2 :]


DAMAGES = [lambda _: b"", lambda data: data[: len(data) // 2], lambda data: bytes(len(data)), zero_the_middle]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_folder", lambda: tmp_path / "kernels")
    return tmp_path / "kernels"


@pytest.mark.parametrize("damage", DAMAGES, ids=["emptied", "halved", "zeroed", "partly zeroed"])
def test_a_damaged_file_is_compiled_and_kept_again(folder, damage):
    assert [compiles(), compiles()] == [True, False]
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_a_full_disk_costs_only_a_compile_and_leaves_nothing(folder, monkeypatch, caplog):
    def fill_up(path, data):
        path.write_text("part")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    assert [compiles(), compiles(), list(folder.iterdir())] == [True, True, []]
    assert caplog.text.count("No space left") == 1


def test_a_folder_that_cannot_be_made_costs_only_a_compile(folder):
    folder.touch()
    assert [compiles(), compiles()] == [True, True]


@pytest.mark.full
def test_a_model_gives_the_same_reply_after_all_its_kernels_were_damaged(tiny, tmp_path):
    script = "import sys, llms; print(llms.LLM.from_pretrained(sys.argv[1]).score('def', ' area(width)'))"
    command, env = [sys.executable, "-c", script, tiny("gpt2")], os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    expected = subprocess.check_output(command, cwd=PROJECT, env=env)
    files = list(tmp_path.glob("tabstop/kernels/*/*"))
    assert len(files) >= len(DAMAGES)
    for index, path in enumerate(files):
        path.write_bytes(DAMAGES[index % len(DAMAGES)](path.read_bytes()))
    assert subprocess.check_output(command, cwd=PROJECT, env=env) == expected
