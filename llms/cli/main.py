"""The subcommands."""

import logging
import os
import sys
from typing import Any

import click

import llms
from configs.errors import TabstopError
from configs.generation import GenerationOptions
from configs.settings import Settings
from llms.cli import launch
from llms.cli.flags import flags_for, take


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except TabstopError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(llms.__version__, prog_name="tabstop")
def main() -> None:
    """A self-hosted server for code models."""
    os.environ["BENTOML_DO_NOT_TRACK"] = "true"
    logging.basicConfig(format="%(message)s")


@main.command()
@click.argument("name", metavar="[MODEL]", required=False)
@click.option("--host", default="127.0.0.1", envvar="TABSTOP_HOST", show_default=True, help="The address to listen on.")
@click.option("--port", default=3000, envvar="TABSTOP_PORT", show_default=True, type=click.IntRange(1, 65535))
@flags_for(Settings)
def serve(name: str | None, host: str, port: int, **flags: Any) -> None:
    """Serve a model over HTTP."""
    launch.serve(host, port, take(Settings, flags) | ({"model": name} if name else {}))


@main.command("import")
@click.argument("name", metavar="MODEL")
@flags_for(Settings, "revision", "tokenizer", "base_model", "family")
def import_(name: str, **flags: Any) -> None:
    """Save a model to the Bento store, and print its tag."""
    click.echo(llms.LLM.for_model(name, **take(Settings, flags)).import_model(refresh=True).tag)


@main.command()
def models() -> None:
    """List the families and the stored models."""
    from llms.cli.listing import print_models

    print_models()


@main.command()
@click.argument("prompt", required=False)
@click.option("--suffix", help="The text after the cursor.")
@flags_for(Settings, without=("max_time",))
@flags_for(GenerationOptions, "max_tokens", "max_time", "stop", "temperature", "top_k", "top_p", "seed", "echo")
def complete(prompt: str | None, suffix: str | None, **flags: Any) -> None:
    """Print one completion of PROMPT, or of standard input."""
    options = take(GenerationOptions, flags)
    GenerationOptions.resolve({}, options)  # a mistake should show before the model loads
    text = _read_standard_input() if prompt in (None, "-") else prompt
    with llms.LLM.from_pretrained(**take(Settings, flags)) as llm:
        if type(llm).generate is llms.LLM.generate:
            pieces = (event.text for event in llm.stream(text, suffix=suffix, **options))
        else:
            pieces = llm.generate(text, suffix=suffix, **options)
        for piece in pieces:
            sys.stdout.buffer.write(piece.encode())
            sys.stdout.flush()
    if sys.stdout.isatty():
        click.echo()


def _read_standard_input() -> str:
    data = sys.stdin.buffer.read()
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise TabstopError(f"Standard input is not UTF-8 text (at byte {error.start}).") from None
