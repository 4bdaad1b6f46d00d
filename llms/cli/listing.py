"""What `tabstop models` prints. It fits 80 columns, and never breaks a name that may be copied."""

import textwrap

import click
import rich.filesize

from llms.store import bento, families

_WIDTH = 80


def print_models() -> None:
    click.secho("Aliases", bold=True)
    known = sorted((each.config for each in families.all_families()), key=lambda config: config.name)
    aliases = {alias: hub_id for config in known for alias, hub_id in config.models.items()}
    for alias, hub_id in aliases.items():
        click.echo(f"  {alias:{max(map(len, aliases))}}  {hub_id}")
    click.secho("\nFamilies", bold=True)
    names = ", ".join(dict.fromkeys(config.name for config in known))
    click.echo(textwrap.fill(names, _WIDTH, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False))

    click.secho("\nStored models", bold=True)
    for model in (stored := bento.stored_models()):
        labels = model.info.labels
        size = "damaged" if bento.damage(model) else rich.filesize.decimal(bento.size_on_disk(model))
        facts, source = f"    {size}, {labels['family']}, from", labels["source"]
        click.echo(
            f"  {labels.get('name', model.tag)}\n{facts}" + (" " if len(facts + source) < _WIDTH else "\n    ") + source
        )
    if not stored:
        click.echo("  No model is stored yet; `tabstop import MODEL` stores one.")
