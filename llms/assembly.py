"""Loads a stored model: it calls its family's hooks in order, and starts an engine on what they make."""

from __future__ import annotations

import contextlib
import copy
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import attrs

from configs import fim
from configs.base import FimFormat, ModelConfig
from configs.errors import InvalidValueError, ModelError
from configs.generation import GenerationOptions
from configs.pooling import Pooling, Purpose
from configs.request import Request
from configs.settings import Settings
from llms import drafts
from llms.backends.base import Backend, draft_settings
from llms.backends.decoder import Decoder
from llms.chat.template import read_template
from llms.embedding.embedder import Embedder
from llms.engine.priority import SharedDevices
from llms.prompts import formats
from llms.prompts.layout import EncoderLayout, Layout
from llms.prompts.passages import PassageSearch
from llms.prompts.preparer import Preparer
from llms.store import bento, families
from llms.store.checkpoint import Checkpoint, Description
from llms.store.names import public_name
from llms.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import bentoml

    from llms.editor.repository import Repository
    from llms.engine.loop import Engine

logger = logging.getLogger("tabstop")


@attrs.frozen
class ModelFacts:
    """Facts about a loaded model. As attributes of `LLM` itself, their names could clash with a subclass's."""

    fills_in_the_middle: bool
    fim_format: FimFormat | None
    """The model's FIM markers. None if it has none, which a family that fills in the middle may do without."""
    has_encoder: bool
    stop_ids: frozenset[int]
    """The tokens that end a reply."""


@attrs.frozen
class Parts:
    """Everything that `LLM.load` makes."""

    stored: bentoml.Model
    purpose: Purpose
    tokenizer: Tokenizer
    facts: ModelFacts
    engine: Engine
    preparer: Preparer | None = None
    """A model that writes text has this, and any other has an embedder."""
    embedder: Embedder | None = None
    repository: Repository | None = None


class Loadable(Protocol):
    """What loading asks of an `LLM`."""

    config: ModelConfig
    settings: Settings

    def import_model(self) -> bentoml.Model: ...

    def config_for_stored(self, stored: bentoml.Model, checkpoint: Checkpoint) -> ModelConfig: ...

    def create_tokenizer(self, checkpoint: Checkpoint) -> Tokenizer: ...

    def create_layout(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> Layout: ...

    def read_decoder(self, checkpoint: Checkpoint) -> Decoder: ...

    def create_backend(self, checkpoint: Checkpoint) -> Backend: ...

    def choose_draft_model(self) -> Any:
        """Another `LLM`, or None."""

    def _require_readable(self, description: Description) -> None: ...


def load(llm: Loadable, devices: SharedDevices | None, keep_tokenizer: Callable[[Tokenizer], None]) -> Parts:
    """`keep_tokenizer` gets the tokenizer as soon as it is made, since the family's later hooks may use it."""
    from llms.engine.loop import Engine

    repository = None
    if llm.settings.repository:
        from llms.editor.repository import Repository  # a start without one need not import its index

        repository = Repository(llm.settings.repository)
    stored = bento.check(llm.import_model())
    logger.info("Loading %s.", stored.tag)
    checkpoint = bento.open_checkpoint(stored)
    llm._require_readable(checkpoint)
    if pooling := checkpoint.pooling:
        keep_tokenizer(tokenizer := llm.create_tokenizer(checkpoint))
        return _load_embedder(llm, stored, checkpoint, pooling, tokenizer, devices)
    if llm.settings.chat_template:
        checkpoint.tokenizer_config["chat_template"] = read_template(llm.settings.chat_template)
    known = known_formats(llm.config)
    try:
        llm.config = llm.config_for_stored(stored, checkpoint)
        keep_tokenizer(tokenizer := llm.create_tokenizer(checkpoint))
        stop_ids = find_stop_ids(llm.config, checkpoint, tokenizer)
        layout = llm.create_layout(checkpoint, tokenizer)
        with contextlib.ExitStack() as on_failure:
            # First, since a GPU's KV cache takes most of what is free.
            if draft := _create_draft_backend(llm, checkpoint, tokenizer, devices):
                on_failure.callback(draft.close)
            on_failure.callback((backend := llm.create_backend(checkpoint)).close)
            if draft:
                drafts.require_rewindable(backend, "This model")
            on_failure.pop_all()
    except InvalidValueError:
        raise
    except (TypeError, ValueError, IndexError, ZeroDivisionError) as error:
        raise ModelError(f"The model is damaged: a value in its config makes no sense ({error}).") from error
    logger.info("%s runs on the %s backend, at %s.", stored.tag, backend.name, backend.precision)
    form = llm.config.fim_format if layout.markers else None
    empty = layout.arrange(Request("", GenerationOptions()))
    engine = Engine(backend, tokenizer, devices.join(backend) if devices else None, draft or backend.mtp)
    preparer = Preparer(
        layout,
        stop_ids,
        formats=known,
        is_order_assumed=form is not None and form.is_assumed,
        settings=llm.settings,
        context_length=backend.context_length,
        editor_context=llm.settings.editor_context or (1536 if backend.device == "cpu" else 8192),
        embedding_width=backend.embedding_width,
        is_hybrid=backend.state_count > 0,
        device=backend.device,
        passages=PassageSearch(repository, engine.cached_length),
    )
    engine.warm_up(empty.ids, empty.encoder_ids)
    if repository:
        repository.start()
    sees_suffix = layout.fills_in_the_middle and llm.settings.fim_format != fim.NO_FORMAT
    facts = ModelFacts(sees_suffix, form, isinstance(layout, EncoderLayout), stop_ids)
    return Parts(stored, "generate", layout.tokenizer, facts, engine, preparer, repository=repository)


def _load_embedder(
    llm: Loadable,
    stored: bentoml.Model,
    checkpoint: Checkpoint,
    pooling: Pooling,
    tokenizer: Tokenizer,
    devices: SharedDevices | None,
) -> Parts:
    from llms.engine.loop import Engine

    if pooling.is_causal:
        backend = llm.create_backend(checkpoint)
    else:
        from llms.backends.pytorch.encoder import EncoderBackend

        backend = EncoderBackend(checkpoint, pooling, tokenizer, llm.settings)
    backend.context_length = min(backend.context_length, pooling.max_tokens or backend.context_length)
    logger.info("%s runs on the %s backend, at %s.", stored.tag, backend.name, backend.precision)
    engine = Engine(backend, tokenizer, devices.join(backend) if devices else None)
    try:
        embedder = Embedder(checkpoint, pooling, tokenizer, backend.context_length, engine)
    except BaseException:
        engine.close()
        raise
    facts = ModelFacts(False, None, False, frozenset())
    return Parts(stored, pooling.purpose, tokenizer, facts, engine, embedder=embedder)


def check_draft_model(llm: Loadable) -> None:
    """Refuses a `draft_model` that `load` would, as far as that shows without loading any weights."""
    llm = copy.copy(llm)  # its config changes
    checkpoint = bento.open_checkpoint(stored := llm.import_model())
    llm.config = llm.config_for_stored(stored, checkpoint)
    if llm.settings.wants_mtp:
        from llms.backends.choice import require_mtp

        require_mtp(checkpoint, lambda: llm.read_decoder(checkpoint), llm.settings)
    else:
        _open_draft_model(llm, checkpoint, llm.create_tokenizer(checkpoint))


def _open_draft_model(llm: Loadable, target: Checkpoint, tokenizer: Tokenizer) -> tuple[Any, Checkpoint, str]:
    """Returns a new `LLM` for the draft model, its checkpoint, and what errors call it."""
    drafts.require_decoder(target, "This model")
    with drafts.naming_the_draft_model():
        chosen = llm.choose_draft_model()
        if spread_by := chosen.settings.spread_by:
            raise InvalidValueError(f"A model with {spread_by} cannot write drafts.", "draft_model")
        own = type(chosen)(chosen.model_id)  # `chosen` may be loaded or closed meanwhile, for its own requests
        own.settings = draft_settings(chosen.settings, llm.settings)
        stored = bento.check(own.import_model())
        checkpoint, name = bento.open_checkpoint(stored), f"The draft model {public_name(stored)}"
        drafts.require_decoder(checkpoint, name)
        own.config = own.config_for_stored(stored, checkpoint)
        drafts.require_same_vocabulary(tokenizer, own.create_tokenizer(checkpoint), name)
    return own, checkpoint, name


def _create_draft_backend(
    llm: Loadable, target: Checkpoint, tokenizer: Tokenizer, devices: SharedDevices | None
) -> Backend | None:
    if not llm.settings.separate_draft_model:
        return None
    own, checkpoint, name = _open_draft_model(llm, target, tokenizer)
    logger.info("%s is loading.", name)
    own.share_devices(devices)
    with drafts.naming_the_draft_model(), contextlib.ExitStack() as on_failure:
        backend: Backend = own.create_backend(checkpoint)
        on_failure.callback(backend.close)
        drafts.require_rewindable(backend, name)
        on_failure.pop_all()
    return backend


def known_formats(config: ModelConfig) -> list[FimFormat]:
    return formats.known_formats([config, *(family.config for family in families.all_families())])


def find_stop_ids(config: ModelConfig, checkpoint: Checkpoint, tokenizer: Tokenizer) -> frozenset[int]:
    # A config's ids can be wrong, so they count only if the tokenizer agrees that they are special.
    named = checkpoint.token_ids("eos_token_id") & tokenizer.special_ids
    spelt = map(tokenizer.added_id, config.special_tokens)
    return frozenset(token for token in (*named, *spelt, tokenizer.eos_id) if token is not None)
