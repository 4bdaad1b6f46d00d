"""What `tabstop status` prints."""

import click
import rich.filesize

from configs.errors import TabstopError
from llms.cli.remote import Remote


def print_status(server: Remote) -> None:
    if not (version := server.get("/api/version").get("tabstop")):
        raise TabstopError(f"What answers at {server.url} is not tabstop.")
    models, running = server.get("/v1/models")["data"], {each["name"]: each for each in server.get("/api/ps")["models"]}
    click.echo(f"tabstop {version} is ready at {server.url}")
    for place, model in enumerate(models):
        roles = [role for role, has in (("completion", place == 0), ("chat", model["chat_default"])) if has]
        click.echo(f"\n{click.style(model['id'], bold=True)}")
        if roles:
            click.echo(f"  default  for {' and '.join(roles)}")
        if loaded := running.get(model["id"]):
            size, device = rich.filesize.decimal(loaded["size"]), "a GPU" if loaded["size_vram"] else "the CPU"
            click.echo(f"  loaded   {size} of weights at {loaded['details']['quantization_level']}, on {device}")
        else:
            click.echo("  loaded   no; the next request for it loads it")
        click.echo(f"  context  {model['max_model_len'] or 'unknown'} tokens")
        click.echo(f"  infill   {model['fim_format'] or ('yes' if model['fill_in_the_middle'] else 'no')}")
