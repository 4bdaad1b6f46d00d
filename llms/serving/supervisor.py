"""What happens in BentoML's supervisor, before the port opens."""

import logging
import os
import sys
from types import TracebackType

import click

from configs.errors import TabstopError
from configs.generation import GenerationOptions
from configs.settings import DEFAULT_MODEL, Settings
from llms.base import LLM
from llms.serving.addresses import claimable_address, is_loopback
from llms.serving.host import ADDRESS_VARIABLE
from llms.serving.keys import Keys

logger = logging.getLogger("tabstop")


def prepare_to_serve(is_bento: bool) -> None:
    """Checks the port and the settings, and imports the model. A mistake ends the command with one sentence."""
    # Without this, a worker that cannot load its model is restarted for ever.
    os.environ["BENTOML_CONTAINERIZED"] = "true"
    sys.excepthook = _report_unless_worker_ended
    if is_bento:
        os.environ.setdefault("TABSTOP_MODEL", DEFAULT_MODEL)  # a model that is named never falls back
    try:
        has_keys = Keys(Settings.from_environment()).required
        if context := click.get_current_context(silent=True):
            host, port = context.params.get("host") or "0.0.0.0", context.params.get("port") or 3000
            os.environ[ADDRESS_VARIABLE] = claimable_address(host, port)
            if not has_keys and not is_loopback(host):
                logger.warning("Listening on %s without an API key: anyone who can reach it can use the model.", host)
        GenerationOptions.resolve({}, {})
        llm = LLM.for_model()
        llm.import_model()
    except TabstopError as error:
        sys.exit(f"Error: {error}")
    os.environ["TABSTOP_MODEL"] = llm.model_id  # so that the worker does not try the default model again


def _report_unless_worker_ended(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """A worker that gives up has said why. The supervisor's own traceback would bury that."""
    if "No active process" not in str(error):
        sys.__excepthook__(kind, error, trace)
