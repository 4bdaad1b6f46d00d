"""The tables of `tabstop models`."""

from pathlib import Path

import rich.console
import rich.filesize
import rich.table

from llms.store import bento, families


def print_models() -> None:
    console = rich.console.Console(markup=False, highlight=False)
    known = rich.table.Table("Family", "Alias", "Hub id", box=None, pad_edge=False)
    for family in sorted(families.all_families(), key=lambda each: each.config.name):
        for alias, hub_id in family.config.models.items() or [("", "")]:
            known.add_row(family.config.name, alias, hub_id)
    console.print(known)
    console.print()

    stored = rich.table.Table(box=None, pad_edge=False)
    for heading in ("Stored model", "Family", "Size", "Source"):
        stored.add_column(heading, overflow="fold", no_wrap=heading != "Source")
    for model in bento.stored_models():
        size = rich.filesize.decimal(sum(path.stat().st_size for path in Path(model.path).iterdir()))
        labels = model.info.labels
        stored.add_row(str(model.tag), labels["family"], "damaged" if bento.damage(model) else size, labels["source"])
    console.print(stored if stored.rows else "No model is stored yet; `tabstop import MODEL` stores one.")
