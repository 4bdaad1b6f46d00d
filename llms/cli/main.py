"""The subcommands."""

import contextlib
import logging
import os
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

import llms
from configs import server_config
from configs.errors import TabstopError
from configs.generation import GenerationOptions
from configs.request import Request
from configs.settings import OF_THE_SERVER, Settings
from configs.strict import decode_text, read_environment, whole_text
from llms.cli import launch
from llms.cli.building import NOT_IN_A_BENTO, build_bento
from llms.cli.flags import flags_for, take
from llms.lsp import DEFAULT_CONFIDENCE

_SERVER_ONLY = ("max_time", "idle_unload", *OF_THE_SERVER)
_COMPARISONS = ("healing", "anchor", "precision", "repository", "confidence")
_port_flag = click.option(
    "--port", default=3000, envvar="TABSTOP_PORT", show_default=True, type=click.IntRange(1, 65535)
)
_url_flag = click.option(
    "--url", envvar="TABSTOP_URL", help="A team's server. Without it, the one on this machine is used."
)
_config_flag = click.option(
    "--config",
    envvar=server_config.CONFIG_VARIABLE,
    metavar="FILE",
    help="A TOML file with models, and settings for each.",
)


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
@click.argument("names", metavar="[MODEL]...", nargs=-1)
@_config_flag
@click.option("--host", default="127.0.0.1", envvar="TABSTOP_HOST", show_default=True, help="The address to listen on.")
@_port_flag
@flags_for(Settings)
@flags_for(GenerationOptions, "anchor")
def serve(names: tuple[str, ...], config: str | None, host: str, port: int, **flags: Any) -> None:
    """Serve models over HTTP. The first is the default, and the others load on first use."""
    own, options = take(Settings, flags), take(GenerationOptions, flags)
    named = [each for each in names if each] or ([own["model"]] if "model" in own else [])
    settings = read_environment(Settings) | own
    Settings.from_environment(**own)
    variables = launch.as_variables(settings | options)
    if named:
        variables[server_config.MODELS_VARIABLE] = server_config.as_json(_read_config(named, config, settings).entries)
    if config:
        variables[server_config.CONFIG_VARIABLE] = os.path.abspath(os.path.expanduser(config))
    launch.serve(host, port, variables)


def _read_config(names: Sequence[str], config: str | None, settings: Mapping[str, Any]) -> server_config.ServerConfig:
    """Reads the config for the named models. A path becomes absolute, unless the file gives a model that name."""
    listed = server_config.ServerConfig.read((), config, {}).entries
    own_names = {name for each in listed for name in (each.name, *each.aliases)}
    return server_config.ServerConfig.read(
        [name if name in own_names else launch.absolute(name) for name in names], config, settings
    )


@main.command()
@_url_flag
@_port_flag
@click.option(
    "--linger",
    default=600.0,
    show_default=True,
    type=click.FloatRange(0),
    help="Seconds that a server which this starts outlasts the last editor.",
)
@click.option("--stdio", is_flag=True, hidden=True, expose_value=False)  # some editors add it
@flags_for(GenerationOptions, "min_confidence", "max_tokens")
@flags_for(Settings, without=("repository", *(name for name in _SERVER_ONLY if name not in ("api_key", "idle_unload"))))
def lsp(url: str | None, port: int, linger: float, **flags: Any) -> None:
    """Be a language server, on standard input and output. It starts a server with these settings if none answers."""
    from llms.lsp.local_server import LocalServer
    from llms.lsp.protocol import serve_editor

    defaults = {"min_confidence": DEFAULT_CONFIDENCE, "max_tokens": 64}
    options = GenerationOptions.resolve(defaults, take(GenerationOptions, flags))
    settings = take(Settings, flags)
    key = Settings.from_environment(**settings).api_key
    server = url or LocalServer(port, linger, launch.as_variables(settings))
    serve_editor(server, key, {name: getattr(options, name) for name in defaults})


def _not_blank(_: click.Context, __: click.Parameter, given: str | tuple[str, ...]) -> str | tuple[str, ...]:
    """An unset shell variable must not pass for the default model."""
    if not all(name.strip() for name in ([given] if isinstance(given, str) else given)):
        raise click.BadParameter("it is empty.")
    return given


@main.command("import")
@click.argument("model", callback=_not_blank)
@click.option("--name", help="A name of your own for it, which `serve` takes and clients see.")
@flags_for(Settings, "revision", "tokenizer", "base_model", "family")
def import_(model: str, name: str | None, **flags: Any) -> None:
    """Save a model to the Bento store, and print its tag, or the name that it was given."""
    from llms.store import bento, names

    if name is not None:
        names.require_usable(name)  # a mistake should show before the download
    before = {each.tag for each in bento.stored_models()}
    stored = llms.LLM.for_model(model, **take(Settings, flags)).import_model(refresh=True)
    if name is not None:
        unnamed, stored = stored, names.give_name(stored, name)
        if unnamed.tag not in before:
            bento.delete(unnamed)
    click.echo(name or stored.tag)


@main.command()
@click.argument("names", metavar="MODEL...", nargs=-1, required=True, callback=_not_blank)
@click.option("--keep-download", is_flag=True, help="Leave its files in the hub's cache, which other programs use too.")
def remove(names: tuple[str, ...], keep_download: bool) -> None:
    """Remove models from the store, with their packed weights and their downloads."""
    from llms.store import removal

    for model in {each.tag: each for name in names for each in removal.find(name)}.values():
        for line in removal.remove(model, keep_download):
            click.echo(line)


@main.command()
@click.argument("names", metavar="MODEL...", nargs=-1, callback=_not_blank)
@_config_flag
@click.option(
    "--package", "packages", multiple=True, help="One more requirement for the image, such as a family's package."
)
@click.option("--base-image", help="The image to start from, in place of python:slim.")
@flags_for(Settings, without=("model", *NOT_IN_A_BENTO))
def build(
    names: tuple[str, ...], config: str | None, packages: tuple[str, ...], base_image: str | None, **flags: Any
) -> None:
    """Build a Bento that holds models, and print its tag. Other flags become its default settings."""
    settings = take(Settings, flags)
    wanted = _read_config(names, config, settings)
    if wanted.entries[0].model is None:
        raise click.UsageError("Name a MODEL, or a --config file that lists some.")
    click.echo(build_bento(wanted, settings, packages, base_image))


@main.command()
@_url_flag
@_port_flag
@flags_for(Settings, "api_key")
def status(url: str | None, port: int, **flags: Any) -> None:
    """Show a running server's models, and which are loaded."""
    from llms.cli.remote import Remote, print_status

    print_status(Remote(url or f"127.0.0.1:{port}", Settings.from_environment(**take(Settings, flags)).api_key))


@main.command()
@click.argument("folder", default=".", type=click.Path(exists=True, file_okay=False, path_type=Path))
@_url_flag
@_port_flag
@flags_for(Settings, "api_key")
def doctor(folder: Path, url: str | None, port: int, **flags: Any) -> None:
    """Say why an editor shows no suggestion in FOLDER, by default this one. The status is 1 if a check fails."""
    from llms.cli.doctor import report
    from llms.cli.remote import Remote
    from llms.lsp.local_server import LocalServer

    key, local = Settings.from_environment(**take(Settings, flags)).api_key, LocalServer(port, 0, {})
    if not report(Remote(url or local.address(), key), None if url else local, folder):
        sys.exit(1)


@main.command()
@click.option("--days", default=30, show_default=True, type=click.IntRange(1, 36500), help="How far back to count.")
@click.option("--reset", is_flag=True, help="Delete the counts.")
def stats(days: int, reset: bool) -> None:
    """Show how many suggestions and next edits were shown and accepted on this machine."""
    from llms.lsp import stats as counts

    if reset:
        counts.reset()
    click.echo(counts.report(days))


@main.command()
@click.argument("name", metavar="[MODEL]", required=False)
@click.option("--system", help="A system message.")
@_url_flag
@_port_flag
@flags_for(Settings, without=("model", "repository", *(name for name in _SERVER_ONLY if name != "api_key")))
@flags_for(GenerationOptions, "max_tokens", "temperature", "top_k", "top_p", "seed", "json_schema")
def chat(name: str | None, system: str | None, url: str | None, port: int, **flags: Any) -> None:
    """Chat in the terminal, through the running server. Any MODEL that it does not serve is loaded here."""
    from llms.cli import chatting
    from llms.cli.remote import NoServerError, Remote

    settings, options = take(Settings, flags), take(GenerationOptions, flags) | {"n": 1}
    GenerationOptions.resolve({}, options)
    server = Remote(url or f"127.0.0.1:{port}", Settings.from_environment(**settings).api_key)
    served = None
    if url or not settings.keys() - {"api_key"}:  # a setting can only be for a model that loads here
        with contextlib.suppress(*(() if url or not name else (NoServerError,))):
            served = server.model_called(name)
    if served:
        chatting.converse(chatting.through_server(server, served, options), served, system)
    elif url or not name:
        raise TabstopError(f"{server.url} does not serve {name}." if url else "With settings, name the MODEL to load.")
    else:
        with llms.LLM.from_pretrained(name, **settings) as llm:
            chatting.converse(chatting.in_this_process(llm, options), llm.name, system)


@main.command()
def models() -> None:
    """List the families and the stored models."""
    from llms.cli.listing import print_models

    print_models()


@main.command()
@click.argument("prompt", required=False)
@click.option("--suffix", help="The text after the cursor.")
@click.option("--path", default="", help="The file's path, which the model is shown.")
@flags_for(Settings, without=_SERVER_ONLY)
@flags_for(
    GenerationOptions,
    "max_tokens",
    "max_time",
    "stop",
    "temperature",
    "top_k",
    "top_p",
    "seed",
    "echo",
    "min_confidence",
)
def complete(prompt: str | None, suffix: str | None, path: str, **flags: Any) -> None:
    """Print one completion of PROMPT, or of standard input."""
    options = take(GenerationOptions, flags) | {"n": 1}
    GenerationOptions.resolve({}, options)  # a mistake should show before the model loads
    text = decode_text(sys.stdin.buffer.read(), "Standard input") if prompt is None or prompt == "-" else prompt
    with llms.LLM.from_pretrained(**take(Settings, flags)) as llm:
        chosen = llm.config.model_construct_env(**options)
        request = Request(whole_text(text), chosen, suffix and whole_text(suffix), path=whole_text(path))
        for event in llm.stream_request(request):
            sys.stdout.buffer.write(event.text.encode())
            sys.stdout.flush()
    if sys.stdout.isatty():
        click.echo()


@main.command("eval")
@click.argument("source", metavar="FILE|FOLDER", type=click.Path(exists=True, path_type=Path))
@click.option("--compare", multiple=True, type=click.Choice(_COMPARISONS), help="Try this both ways.")
@click.option("--history", is_flag=True, help="Replay the folder's git commits, and judge the next edits offered.")
@click.option("--show", is_flag=True, help="Print each suggestion beside what was expected.")
@click.option(
    "--limit", type=click.IntRange(1), help="The most cases. By default all of a file's, or 100 holes or commits."
)
@click.option(
    "--cut", type=click.Choice(["word", "line"]), default="word", help="A hole starts in mid-word, or after the indent."
)
@click.option("--glob", "pattern", help="Which of a folder's files to use. By default, those of common languages.")
@click.option(
    "--samples", type=click.Path(dir_okay=False, path_type=Path), help="Write completions for HumanEval's scorer."
)
@flags_for(Settings, without=_SERVER_ONLY)
@flags_for(
    GenerationOptions,
    "max_tokens",
    "temperature",
    "seed",
    "token_healing",
    "anchor",
    "fill_in_the_middle",
    "min_confidence",
)
def evaluate(
    source: Path,
    compare: tuple[str, ...],
    history: bool,
    show: bool,
    limit: int | None,
    cut: str,
    pattern: str | None,
    samples: Path | None,
    **flags: Any,
) -> None:
    """Measure suggestions on HumanEval-style JSONL, or on holes cut from a folder of code. No generated code is run."""
    from llms.cli import cases, evaluation

    settings, options = take(Settings, flags), take(GenerationOptions, flags)
    GenerationOptions.resolve({}, options)
    if history and (compare or samples or options or cut != "word"):
        raise click.UsageError("--history takes only --limit, --glob, --show and the model's settings.")
    if history:
        from llms.cli.history import report

        with _reporting_an_early_stop():
            report(source, limit or 100, pattern, settings, show)
        return
    if samples and samples.exists() and samples.samefile(source):
        raise TabstopError("--samples names the file of tasks, which it would overwrite.")
    if "repository" in compare and not Settings.from_environment(**settings).repository:
        if not source.is_dir():
            raise TabstopError("With a file of tasks, --compare repository needs --repository.")
        settings["repository"] = str(source)
    if source.is_dir():
        chosen = cases.cut_holes(source, limit or 100, cut == "word", pattern, options.get("seed", 0))
    else:
        chosen = cases.read_tasks(source)[:limit]
    with _reporting_an_early_stop():
        evaluation.report(chosen, settings, options, compare, samples, show)


@contextlib.contextmanager
def _reporting_an_early_stop() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        click.echo("Stopped early. Only the finished cases are reported.", err=True)
        sys.exit(128 + signal.SIGINT)
