"""Runs the benchmarks, and prints a table in Markdown."""

import os
import tempfile

import click

from benchmarks import comparison, loading, models, suites

_PARTS = ("cold", "decode", "busy", "team", "loading")


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(_PARTS))
@click.option("--rounds", default=5, show_default=True)
@click.option("--precision", "precisions", multiple=True, default=("int8", "float16"), show_default=True)
def main(parts: tuple[str, ...], rounds: int, precisions: tuple[str, ...]) -> None:
    """Run the named PARTS, or all of them. Nothing else should be running."""
    parts = parts or _PARTS
    with tempfile.TemporaryDirectory() as home:
        os.environ["BENTOML_HOME"] = home
        print(comparison.HEADER)
        for precision in precisions:
            names: list[str] = [name for name in ("cold", "decode", "busy", "team") if name in parts]
            for result in suites.against_llama_cpp(models.standin("qwen-coder"), precision, names, rounds):
                print(result.row, flush=True)
        if "loading" in parts:
            print("", *loading.report(), sep="\n")


main()
