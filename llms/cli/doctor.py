"""`tabstop doctor`: the checks that say why an editor shows no suggestion. They print no code and no key."""

import textwrap
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import click
from rich.filesize import decimal

from configs.errors import TabstopError
from configs.settings import DEFAULT_MODEL, FALLBACK_MODEL
from llms.backends import resources
from llms.cli.remote import NoServerError, RefusedError, Remote
from llms.editor.repository import Repository
from llms.lsp.local_server import LocalServer

_LEAST_FREE_BYTES = 500_000_000
_INDEX_SECONDS = 10
_LOAD_SECONDS, _SLOW_SECONDS = 120, 2
_SAMPLE = {
    "path": "sample.py",
    "input_prefix": "def subtract(a, b):\n    return a - b\n\n\ndef add(a, b):\n",
    "input_suffix": "\n",
    "max_tokens": 8,
    "min_confidence": 0,
    "response_fields": ["content", "tokens_predicted"],
}
_WIDTH = 100
_LIGHTER = "Serve a smaller model, or add --precision int8."


@attrs.frozen
class Check:
    name: str
    finding: str
    advice: str | None = None
    """What to do, if it failed."""
    is_skipped: bool = False


def report(server: Remote, local: LocalServer | None, folder: Path) -> bool:
    """Prints each check as it ends, and says whether all passed. `local` is the editors' server, if that is meant."""
    failures = 0
    for check in _checks(server, local, folder):
        verdict, colour = ("FAIL", "red") if check.advice else ("skip", None) if check.is_skipped else ("ok", "green")
        lines = [
            line
            for text in (check.finding, check.advice or "")
            for line in textwrap.wrap(text, _WIDTH - 17, break_long_words=False, break_on_hyphens=False)
        ]
        click.echo(f"{click.style(f'{verdict:6}', fg=colour)}{check.name:11}" + f"\n{'':17}".join(lines))
        failures += bool(check.advice)
    if not failures:
        click.echo("\nAll passed. If one file gets no suggestion, the language server's status in the editor says why.")
    return not failures


def _checks(server: Remote, local: LocalServer | None, folder: Path) -> Iterator[Check]:
    model = loaded = None
    try:
        version, model = server.version(), server.get("/v1/models")["data"][0]
        loaded = next((each for each in server.get("/api/ps")["models"] if each["name"] == model["id"]), None)
        finding = f"tabstop {version} is ready at {server.url}."
        # It has no terminal and outlasts the editors, so nothing else says how to restart it.
        if local and (pid := local.keeper_pid):
            finding += f" An editor started it. To restart it, run `kill {pid}`, and type in the editor."
        yield Check("server", finding)
    except TabstopError as error:
        yield Check("server", str(error), _advice_on_server(error, local))
    yield _check_model(model) if model else Check("model", "It needs the server.", is_skipped=True)
    if server.is_local:
        yield _check_processor(is_on_gpu=bool(loaded and loaded["size_vram"]))
        yield _check_memory(loaded)
    else:
        for name in ("processor", "memory"):
            yield Check(name, "Run `tabstop doctor` on the server's machine for this.", is_skipped=True)
    yield _check_index(folder)
    yield _check_sample(server) if model else Check("sample", "It needs the server.", is_skipped=True)


def _advice_on_server(error: TabstopError, local: LocalServer | None) -> str:
    if isinstance(error, RefusedError) and error.status == 401:
        return "Set TABSTOP_API_KEY to a key that it accepts, here and for the editor."
    if isinstance(error, RefusedError):
        return "Wait a moment, and run this again." if error.status == 503 else "Ask whoever runs the server."
    if not (local and isinstance(error, NoServerError)):
        return "Check the address in --url, TABSTOP_URL or --port, and that the server runs."
    if local.is_kept:
        return f"An editor is starting it, and may be fetching the model. Wait, or read {local.log}."
    advice = "An editor starts one too, once it runs `tabstop lsp`: check that `tabstop` is on the editor's PATH."
    return f"{advice} The last one has ended. {local.cause_of_death()}" if local.log.exists() else advice


def _check_model(model: Mapping[str, Any]) -> Check:
    name = model["id"]
    if name == FALLBACK_MODEL:
        finding = f"{name} is not a code model, and cannot see the suffix, the text after the cursor."
        advice = f"Run `tabstop import {DEFAULT_MODEL}` while online, and restart the server with that model."
        return Check("model", finding, advice)
    if not model["fill_in_the_middle"]:
        advice = f"Serve a code model first, such as {DEFAULT_MODEL}. If this is one, name its --fim-format."
        return Check("model", f"{name} cannot see the suffix, the text after the cursor.", advice)
    return Check("model", f"{name} sees the suffix, in the format {model['fim_format'] or 'of its family'}.")


def _check_processor(is_on_gpu: bool) -> Check:
    if is_on_gpu:
        return Check("processor", "The model runs on a GPU.", is_skipped=True)
    from llms.backends.native.kernels import processor  # Numba takes a second to import

    vectors = "NEON" if processor.IS_ARM else {16: "AVX-512", 8: "AVX2"}.get(processor.REGISTER_LANES)
    if not (vectors and processor.HAS_FMA and processor.HAS_FLOAT16):
        advice = "In a virtual machine, pass the host's CPU type through. Otherwise use another machine, with --url."
        return Check("processor", "It lacks AVX2, FMA or F16C, so models run slowly.", advice)
    byte_dot = (" and sdot" if processor.IS_ARM else " and VNNI") if processor.HAS_BYTE_DOT else ""
    return Check("processor", f"It has {vectors}{byte_dot}. Cores for the model: {resources.default_threads()}.")


def _check_memory(loaded: Mapping[str, Any] | None) -> Check:
    free = max(0, resources.available_memory())
    finding = f"{decimal(free)} is free." + (f" The model's weights take {decimal(loaded['size'])}." if loaded else "")
    return Check("memory", finding, f"Close other programs. {_LIGHTER}" if free < _LEAST_FREE_BYTES else None)


def _check_index(folder: Path) -> Check:
    """Builds the index that the language server would build for this folder."""
    warnings: list[str] = []
    try:
        repository = Repository(folder, warnings.append)
    except TabstopError as error:
        return Check("index", str(error), "Install git. Without it, no file of a git project gets suggestions.")
    repository.start()
    is_whole = repository.wait_until_read(_INDEX_SECONDS)
    repository.close()
    if warnings:
        return Check("index", warnings[0], "Correct that, or open a smaller folder in the editor.")
    if not (count := len(repository.index.files)):
        advice = "Name your project: `tabstop doctor FOLDER`. If this is it, see what `git status --ignored` lists."
        return Check("index", f"No source file was found in {repository.root}.", advice)
    return Check("index", f"Source files in {repository.root}: {count:,}{'' if is_whole else ' so far'}.")


def _check_sample(server: Remote) -> Check:
    """Times the second of two keystrokes, since the first may have to load the model."""
    try:
        server.post("/infill", _SAMPLE | {"prompt": "    retur"}, _LOAD_SECONDS)
        began = time.perf_counter()
        reply = server.post("/infill", _SAMPLE | {"prompt": "    return"}, _LOAD_SECONDS)
    except TabstopError as error:
        return Check("sample", str(error), "Read the server's log, and restart the server if it is stuck.")
    seconds = time.perf_counter() - began
    if not reply["content"].strip():
        advice = "Serve a base model for code, and check the server's stop and fim_format settings."
        return Check("sample", "The model suggested nothing for an easy line.", advice)
    finding = f"A keystroke got {reply['tokens_predicted']} tokens in {1000 * seconds:,.0f} ms."
    advice = f"The next keystroke would cancel it. {_LIGHTER} Or wait until the machine is less busy."
    return Check("sample", finding, advice if seconds > _SLOW_SECONDS else None)
