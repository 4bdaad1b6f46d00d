"""The models that a server serves: what is known of each without loading it, and the names that pick one."""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

import attrs
import bentoml

from configs import fim
from configs.errors import InvalidValueError, ModelError, TabstopError
from configs.pooling import Purpose, cannot
from configs.server_config import ModelEntry, plain_name
from configs.settings import MTP
from llms import assembly, drafts
from llms.base import LLM
from llms.chat import template
from llms.store import bento, families, room
from llms.store.blocks import BlockFile
from llms.store.checkpoint import Checkpoint, open_safetensors
from llms.store.names import public_name
from llms.store.sources import short_name

# What the manual tells users to write where a client insists on a name.
_PLACEHOLDERS = ("", "tabstop", "any", "m")
_WILDCARD = "*"
_EXAMPLES = {
    "generate": "qwen-coder",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "context_length")


@attrs.frozen(kw_only=True)
class Abilities:
    """What a model can do. Until it is loaded this is an estimate: a small KV cache, for one, shortens the context."""

    context_length: int | None
    fills_in_the_middle: bool
    fim_format: str | None
    device: str | None = None

    @classmethod
    def of_loaded(cls, llm: LLM) -> Self:
        facts = llm.model_facts
        return cls(
            context_length=llm.backend.context_length,
            fills_in_the_middle=facts.fills_in_the_middle,
            fim_format=facts.fim_format.name if facts.fim_format else None,
            device=llm.backend.device,
        )

    @classmethod
    def expected(cls, llm: LLM, stored: bentoml.Model) -> Self:
        checkpoint = Checkpoint(Path(stored.path))
        has_none = checkpoint.pooling or llm.settings.fim_format == fim.NO_FORMAT
        form = None if has_none else llm.config_for_stored(stored, checkpoint).fim_format
        longest_input = checkpoint.pooling and checkpoint.pooling.max_tokens
        limits = (llm.settings.context_length, longest_input, *map(checkpoint.decoder_config.get, _CONTEXT_KEYS))
        return cls(
            context_length=min((each for each in limits if isinstance(each, int)), default=None),
            fills_in_the_middle=form is not None,
            fim_format=form.name if form else None,
        )


@attrs.frozen(kw_only=True)
class ModelCard:
    """What a list of models says about one. It comes from the stored files, so that listing loads nothing."""

    architecture: str
    purpose: Purpose
    is_encoder: bool
    precision: str
    stored_bytes: int
    weight_bytes: int
    """An estimate of the memory that the weights take once loaded."""
    chat_template: str | None
    is_instruct: bool

    @classmethod
    def read(cls, llm: LLM, stored: bentoml.Model) -> Self:
        checkpoint, own_file = Checkpoint(Path(stored.path)), llm.settings.chat_template
        weights = sum(path.stat().st_size for path in checkpoint.path.glob("*.safetensors"))
        weight_bytes, precision = room.loaded_size(weights, checkpoint, llm.settings)
        source = template.read_template(own_file) if own_file else template.own_source(checkpoint.tokenizer_config)
        source = None if checkpoint.pooling else source
        # Qwen's base models come with the template of its instruct models, but not with the EOS token that it uses.
        is_base = "<|im_end|>" in (source or "") and "<|endoftext|>" in str(
            checkpoint.tokenizer_config.get("eos_token")
        )
        return cls(
            architecture=checkpoint.config["model_type"],
            purpose=checkpoint.purpose,
            is_encoder=checkpoint.is_encoder,
            precision=precision,
            stored_bytes=bento.size_on_disk(stored),
            weight_bytes=weight_bytes,
            chat_template=source,
            is_instruct=bool(source and (own_file or not is_base)),
        )


def count_parameters(stored: bentoml.Model) -> int:
    """Counts from the files' headers, without reading the weights."""
    checkpoint, count = Checkpoint(Path(stored.path)), 0
    per_word = 32 // (checkpoint.config.get("quantization_config") or {}).get("bits", 4)
    per_element = {".qweight": per_word, "_blocks": 2, "_scales": 0}  # GPTQ's words, and MXFP4's bytes
    for path in checkpoint.path.glob("*.safetensors"):
        file, blocks = open_safetensors(path, "numpy"), BlockFile(path) if checkpoint.has_blocks else None
        for name in file.keys():  # noqa: SIM118
            shape = blocks.matrix(name).shape if blocks and name in blocks.names else file.get_slice(name).get_shape()
            count += math.prod(shape) * next((each for end, each in per_element.items() if name.endswith(end)), 1)
    return count


class ServedModel:
    """One model, loaded or not. The constructor imports the model if the store lacks it."""

    def __init__(self, llm: LLM, entry: ModelEntry | None = None) -> None:
        self.llm, self.entry = llm, entry or ModelEntry()
        self.stored = bento.check(llm.import_model())
        self.name = self.entry.name or public_name(self.stored)
        self.card = ModelCard.read(llm, self.stored)
        self.draft: ServedModel | None = None
        """The model that writes its drafts, once a `Catalogue` has found it. It need not be served itself."""

    @classmethod
    def of(cls, entry: ModelEntry) -> "ServedModel":
        return cls(LLM.for_model(entry.model, **entry.settings), entry)

    @functools.cached_property
    def abilities(self) -> Abilities:
        """Until the model has been loaded, this reads its tokenizer, so keep it off the event loop."""
        try:
            return Abilities.expected(self.llm, self.stored)
        except (TabstopError, OSError):  # it was removed or damaged, which its own requests will say
            return Abilities(context_length=None, fills_in_the_middle=False, fim_format=None)

    @functools.cached_property
    def parameter_count(self) -> int:
        try:
            return count_parameters(self.stored)
        except (TabstopError, OSError):
            return 0

    @property
    def draft_name(self) -> str | None:
        if self.draft:
            return self.draft.name
        return MTP if self.llm.settings.wants_mtp and self.card.purpose == "generate" else None

    def check_draft_model(self) -> None:
        """Refuses a `draft_model` that cannot work, for a model that is not loaded until later."""
        if self.draft:
            self.llm.take_drafts_from(self.draft.llm)
        try:
            if self.draft_name:
                assembly.check_draft_model(self.llm)
        except (InvalidValueError, ModelError) as error:
            raise InvalidValueError(f"{self.name}: {error}", "draft_model") from error

    def shares_weights_with_draft(self, device: str) -> bool:
        """Whether its draft model, if that is served too, has only one copy of its weights."""
        assert self.draft
        family, settings = type(self.draft.llm), self.draft.llm.settings
        if family not in families.built_in() or settings.wants_mtp:
            return False
        is_native = device == "cpu" and settings.backend != "torch" and family.read_decoder is not LLM.read_decoder
        return is_native or settings.threads == self.llm.settings.threads  # torch's copy comes with its threads

    @property
    def stored_draft(self) -> dict[str, str]:
        """The setting that finds its draft model with no import. Served models may share a tag, so a name wins."""
        return {"draft_model": self.draft.entry.name or str(self.draft.stored.tag)} if self.draft else {}

    @property
    def other_names(self) -> list[str]:
        """The names that come from its source, such as its hub id. Another model may have them too."""
        source, tag = public_name(self.stored), self.stored.tag
        aliases = (alias for alias, hub_id in self.llm.config.models.items() if hub_id.lower() == source.lower())
        return [source, source.rpartition("/")[2], short_name(self.llm.model_id), *aliases, str(tag), tag.name]

    @property
    def resolved(self) -> ModelEntry:
        """An entry with which the worker finds the stored model directly, unless a user's family stores it itself."""
        family = type(self.llm)
        if family not in families.built_in():
            return attrs.evolve(self.entry, model=self.llm.model_id)
        settings = {**self.entry.settings, **self.stored_draft, "family": f"{family.__module__}:{family.__name__}"}
        return attrs.evolve(self.entry, model=str(self.stored.tag), settings=settings)

    def renew(self) -> None:
        """Replaces the closed `LLM` with an unloaded one. The old one stays closed, so no stray use can load it."""
        settings = attrs.asdict(self.llm.settings)
        del settings["model"]
        self.llm = type(self.llm)(self.llm.model_id, **settings)


class UnknownModelError(InvalidValueError):
    def __init__(self, name: str, served: Sequence[str]) -> None:
        rest = f"is not served here. The models are: {', '.join(served)}."
        super().__init__(f"The model {name[:200]!r} {rest}", "model", "model_not_found", f"The model asked for {rest}")


class Catalogue:
    """A server's models, by each name that a request may use."""

    def __init__(self, models: Sequence[ServedModel]) -> None:
        # Those that write text come first, since clients take the first that is listed.
        models = sorted(models, key=lambda each: each.card.purpose != "generate")
        self.models, self.default = models, models[0]
        marked = [each for each in models if each.entry.chat]
        with_template = [each for each in models if each.card.chat_template]
        instruct = [each for each in with_template if each.card.is_instruct]
        self.for_chat = (marked or instruct or with_template or [self.default])[-1]
        if sum(each.llm.settings.tensor_parallel > 1 for each in models) > 1:  # torch has one group of processes
            message = "Only one of a server's models can use tensor_parallel; put it in its table in a --config file."
            raise InvalidValueError(message, "tensor_parallel")
        chosen: dict[str, ServedModel] = {}
        for model in models:
            for name in (model.name, *model.entry.aliases):
                if chosen.setdefault(plain_name(name), model) is not model:
                    message = f"Two models are called {name}; give each its own `name` in a --config file."
                    raise InvalidValueError(message, "model")
        self._by_name = {plain_name(name): model for model in reversed(models) for name in model.other_names} | chosen
        for model in models:
            model.draft = self._draft_of(model)

    def _draft_of(self, model: ServedModel) -> ServedModel | None:
        """A served model wins, by any of its names, so that its weights are loaded only once."""
        if model.card.purpose != "generate" or not (name := model.llm.settings.separate_draft_model):
            return None
        if (served := self._by_name.get(plain_name(name))) and served is not model:
            return served
        with drafts.naming_the_draft_model():
            llm = model.llm.choose_draft_model()
            assert llm
            own = ServedModel(llm)
        return next((each for each in self.models if each is not model and each.stored.tag == own.stored.tag), own)

    def names_of(self, model: ServedModel) -> list[str]:
        return [name for name, named in self._by_name.items() if named is model]

    def knows(self, name: str) -> bool:
        return plain_name(name) in self._by_name

    def find(
        self,
        name: str,
        for_chat: bool = False,
        allows_unknown: Callable[[], bool] = lambda: False,
        purpose: Purpose | None = None,
    ) -> ServedModel:
        """The model of that name. A placeholder gets the default, and so does any name if `allows_unknown` says so.

        The default is the first model that serves the purpose. One that does not serve it is refused.
        """
        able = [each for each in self.models if purpose in (None, each.card.purpose)]
        if self.knows(name):
            model = self._by_name[plain_name(name)]
        elif plain_name(name) in _PLACEHOLDERS or allows_unknown():
            model = self.for_chat if for_chat else (able or self.models)[0]
        elif self.knows(_WILDCARD):
            model = self._by_name[_WILDCARD]
        else:
            raise UnknownModelError(name, [each.name for each in self.models])
        if purpose and model not in able:
            advice = (
                f"use {(self.for_chat if for_chat else able[0]).name}"
                if able
                else f"no model here can, so add one such as {_EXAMPLES[purpose]} to `tabstop serve`"
            )
            raise InvalidValueError(f"{cannot(model.name, purpose)}; {advice}.", "model", "model_not_supported")
        return model
