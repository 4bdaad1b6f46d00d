"""Builds a Bento that holds its models, from a checkout or from an installed copy."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from configs import server_config
from configs.errors import InvalidValueError, TabstopError
from llms.cli.launch import PROJECT, as_variables, bentoml_command

# Secrets, and files of this machine.
NOT_IN_A_BENTO = ("repository", "offload", "api_key", "api_keys_file", "chat_template")


def build_bento(
    wanted: server_config.ServerConfig, flags: Mapping[str, Any], packages: Sequence[str], base_image: str | None
) -> str:
    """Returns the Bento's tag. The flags and the file's settings become its defaults."""
    from llms.base import LLM
    from llms.serving.models import Catalogue, ServedModel
    from llms.serving.packaging import requirements
    from llms.serving.product import product_files

    for table in (wanted.shared, *(each.settings for each in wanted.entries)):
        if name := next((name for name in NOT_IN_A_BENTO if name in table), None):
            raise InvalidValueError(f"A Bento does not hold {name}; set its variable where the Bento runs.", name)
    models = [ServedModel(LLM.for_model(each.model, **{**flags, **each.settings}), each) for each in wanted.entries]
    for model in Catalogue(models).models:  # it refuses two models of one name, and finds their draft models
        model.check_draft_model()

    def after_import(model: ServedModel, settings: Mapping[str, Any]) -> dict[str, Any]:
        kept = {name: value for name, value in settings.items() if name not in model.llm.import_kwargs}
        return kept | model.stored_draft if "draft_model" in kept else kept

    variables = as_variables(after_import(models[0], {**wanted.shared, **flags}))
    entries = [
        attrs.evolve(each.entry, model=str(each.stored.tag), settings=after_import(each, each.entry.settings))
        for each in models
    ]
    # Without the list, TABSTOP_MODEL can replace the one model.
    if entries != [server_config.ModelEntry(model=entries[0].model)]:
        variables[server_config.MODELS_VARIABLE] = server_config.as_json(entries)
    first, *others = dict.fromkeys(str(each.stored.tag) for model in models for each in (model, model.draft) if each)
    arguments = {
        "model": first,
        "other_models": others,
        "variables": variables,
        "packages": [*requirements(), *packages],
    }
    with tempfile.TemporaryDirectory(prefix="tabstop-build-") as scratch:
        # A copy of tabstop alone, since an installed one has all of site-packages beside it.
        context = Path(scratch, "context")
        for path in product_files(PROJECT):
            (context / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(PROJECT / path, context / path)
        (context / "bentofile.yaml").write_text("service: service:Tabstop\n")
        (argument_file := Path(scratch, "arguments.yaml")).write_text(
            json.dumps(arguments | {"base_image": base_image or ""})
        )
        command = bentoml_command("build", str(context), "--arg-file", str(argument_file), "--output", "tag")
        result = subprocess.run(command, stdout=subprocess.PIPE, text=True, cwd=context)
    if result.returncode:
        raise TabstopError("BentoML could not build the Bento; its reason is above.")
    return result.stdout.rpartition("__tag__:")[2].strip()
