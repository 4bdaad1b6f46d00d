"""Runs the benchmarks, and prints the results in Markdown."""

import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click

from benchmarks import chart, comparison, constrained, embeddings, loading, sharing, suites
from benchmarks.comparison import Comparison
from tests.support import PROJECT
from tests.support.models import standin

_AGAINST_PEER = ["cold", "decode", "busy", "team", "typing", "long"]
_WAITS = ("start", "typist", "rewrite", "ngrams")
_DRAFTS = ("steps", "draft", "draft-loss")
_OTHERS = ("repeat", "score", "flan", "constrained", "embeddings", "contention", "limits", "loading")
_FILES = ("q4", "iq4", "q8", "experts", "hybrid")
_PARTS = (*_FILES, "hybrid-typing", "ik", *_DRAFTS, *_WAITS, *_AGAINST_PEER, *_OTHERS)


def _comparisons(parts: tuple[str, ...], precision: str, rounds: int) -> Iterator[Comparison]:
    model = standin("qwen-coder")
    # The peer takes half a minute for a round of typing, so that runs at one precision.
    names = [name for name in _AGAINST_PEER if name in parts and (name, precision) != ("typing", "float16")]
    yield from suites.against_llama_cpp(model, precision, names, rounds)
    if "repeat" in parts:
        yield from suites.against_no_speculation(model, precision, ["repeat", "decode"], rounds)
    if "score" in parts:
        yield from suites.scoring_against_transformers(model, precision, rounds)
    if "flan" in parts:
        yield from suites.flan_against_transformers(precision, rounds)


def _notes(parts: tuple[str, ...], precisions: tuple[str, ...], rounds: int) -> Iterator[str]:
    from benchmarks import waits

    for name in (name for name in _WAITS if name in parts):
        yield from getattr(waits, name)(rounds)
    model = standin("qwen-coder")
    for precision in precisions:
        if "contention" in parts:
            yield from sharing.report(model, precision, rounds)
        if "limits" in parts:
            from benchmarks import limits

            yield from (f"\n{note}" for note in limits.report(model, precision, rounds))
    if "loading" in parts:
        yield from (f"\n{note}" for note in loading.report())


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(_PARTS))
@click.option("--rounds", default=5, show_default=True)
@click.option("--precision", "precisions", multiple=True, default=("int8", "float16"), show_default=True)
@click.option(
    "--chart", "chart_path", type=Path, help="Where to draw the chart. A run of all parts draws docs/speed.svg."
)
@click.option(
    "--ik-server",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    help="ik_llama.cpp's llama-server, which the part `ik` needs.",
)
def main(
    parts: tuple[str, ...], rounds: int, precisions: tuple[str, ...], chart_path: Path | None, ik_server: Path | None
) -> None:
    """Run the named PARTS, or all of them. Nothing else should be running."""
    if "ik" in parts and not ik_server:
        raise click.UsageError("The part ik needs --ik-server.")
    chart_path = chart_path or (None if parts else PROJECT / "docs" / "speed.svg")
    parts = parts or _PARTS
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(BENTOML_HOME=home, TABSTOP_DEVICE="cpu", HF_HUB_DISABLE_PROGRESS_BARS="1")
        from benchmarks import drafts, same_file  # BentoML reads its home once

        print(f"llama.cpp is built with {comparison.peer_instructions()}.\n\n{comparison.HEADER}")
        headline, notes = [], []
        for result in (each for part in parts if part in same_file.FILES for each in same_file.compare(part, rounds)):
            if isinstance(result, str):
                notes.append(f"\n{result}")
            else:
                print(result.row, flush=True)
                headline.append(result)
        if chart_path and headline:
            chart_path.write_text(chart.draw(headline), encoding="utf-8")
        for result in itertools.chain(
            same_file.typing_on_hybrid(rounds) if "hybrid-typing" in parts else (),
            same_file.against_ik(ik_server, rounds) if ik_server and "ik" in parts else (),
            drafts.gain(rounds) if "draft" in parts else (),
            drafts.loss(rounds) if "draft-loss" in parts else (),
        ):
            if isinstance(result, str):
                notes.append(f"\n{result}")
            else:
                print(result.row, flush=True)
        notes += drafts.steps(rounds) if "steps" in parts else ()
        for result in (each for precision in precisions for each in _comparisons(parts, precision, rounds)):
            print(result.row, flush=True)
        for name, compare in (("constrained", constrained.compare), ("embeddings", embeddings.compare)):
            for result in compare(rounds) if name in parts else ():
                print(result.row, flush=True)
        for note in itertools.chain(notes, _notes(parts, precisions, rounds)):
            print(note, flush=True)


main()
