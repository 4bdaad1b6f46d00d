"""Checkpoints that take a while to make. Each is built once, and kept in the user's cache."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import filelock

from tests.support import PROJECT, extras

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tabstop", "checkpoints")


def built_once(name: str, build: Callable[[Path], object]) -> Path:
    CACHE.mkdir(parents=True, exist_ok=True)
    target, partial = CACHE / name, CACHE / f"partial-{name}"
    with filelock.FileLock(CACHE / f"{name}.lock"):
        if not target.exists():
            shutil.rmtree(partial, ignore_errors=True)
            build(partial)
            partial.rename(target)
    return target


def run_module(module: str, *arguments: object) -> None:
    # In a process of its own, so that its memory and threads are gone before anything is measured.
    subprocess.run([sys.executable, "-m", module, *map(str, arguments)], check=True, cwd=PROJECT)


def standin(kind: str) -> Path:
    return built_once(kind, lambda folder: run_module("tests.support.standins", kind, folder))


def gguf(source: Path | str, kind: str) -> Path:
    """Any type but F16 is made by llama.cpp's own quantiser."""

    def build(file: Path) -> None:
        if kind == "F16":
            run_module("tests.support.to_gguf", source, file)
        else:
            extras.run(extras.program("llama-quantize"), gguf(source, "F16"), file, kind)

    return built_once(f"{Path(source).name}-{kind}.gguf", build)
