"""The base class of every family."""

from __future__ import annotations

import hashlib
import logging
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import attrs

import llms
from configs import fim, strict, variables
from configs.base import ModelConfig
from configs.chat import ChatOptions, Message, for_template
from configs.errors import DownloadError, InvalidValueError, ModelError, UnavailableError
from configs.generation import GenerationOptions
from configs.pooling import Purpose, cannot
from configs.request import LogitsProcessor, Request, StoppingCriterion
from configs.settings import DEFAULT_MODEL, FALLBACK_MODEL, Settings
from llms import assembly, drafts
from llms.assembly import ModelFacts, Parts
from llms.backends.base import Backend
from llms.backends.decoder import Decoder, NotNativeError
from llms.chat.parsing import as_message
from llms.embedding.embedder import Embedder, Vectors
from llms.engine.priority import SharedDevices
from llms.engine.stream import Stream
from llms.engine.task import Occupancy, join_events
from llms.overrides import OwnGenerate, running_generate
from llms.prompts import formats
from llms.prompts.chat import rendered
from llms.prompts.layout import EncoderLayout, Layout
from llms.store import families, room
from llms.store.checkpoint import Checkpoint, Description
from llms.store.importing import Origin, names_of
from llms.store.locations import is_local_model
from llms.store.names import public_name
from llms.store.sources import Sizes
from llms.text.filters import TextFilter
from llms.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import bentoml


logger = logging.getLogger("tabstop")


class LLM:
    """A model. A subclass says what is special about its family, and one engine generates for all of them.

    Constructing one loads nothing. `load`, `with` and the first request do that.
    """

    config: ModelConfig = ModelConfig()
    is_fallback: ClassVar[bool] = False
    """True for a family that is asked whether it recognises a checkpoint only after all the others."""

    def __init__(self, model: str | Path | None = None, **settings: Any) -> None:
        variables.warn_of_unknown()
        self.settings = Settings.from_environment(model=model and str(model), **settings)
        name = self.settings.model or next(iter(self.config.models.values()), DEFAULT_MODEL)
        self.model_id = name if is_local_model(name) else families.hub_id(name) or name
        self._parts: Parts | None = None
        self._tokenizer_so_far: Tokenizer | None = None
        self._loading = threading.RLock()
        self._is_loading = self._is_retired = False
        self._shared_devices: SharedDevices | None = None
        self._draft_llm: LLM | None = None

    # Choosing and storing a model

    @classmethod
    def from_pretrained(cls, name: str | Path | None = None, **settings: Any) -> Self:
        """Picks the family from the checkpoint, imports the model if need be, and loads it."""
        return cls.for_model(name, **settings).load()

    @classmethod
    def for_model(cls, name: str | Path | None = None, **settings: Any) -> Self:
        """Picks the family, and loads nothing."""
        keyword = settings.pop("model", None)
        named = cls(name or keyword, **settings)
        try:
            description = Origin(named.model_id, **named.import_kwargs).describe()
        except DownloadError as error:
            if named.settings.model or named.config.models:
                raise
            logger.warning("%s Serving %s instead, which is not a code model.", error, FALLBACK_MODEL)
            return cls.for_model(FALLBACK_MODEL, **settings)
        return cls._family_for(description, named.settings.family)(named.model_id, **settings)

    @classmethod
    def _family_for(cls, description: Description, name: str | None = None) -> type[Self]:
        if name:
            family = families.by_name(name)
            if not (isinstance(family, type) and issubclass(family, LLM)):
                raise InvalidValueError(f"{name} is not a subclass of LLM.", "family")
        else:
            candidates = [each for each in families.all_families() if issubclass(each, cls)]
            family = next((each for each in candidates if each.recognises(description)), cls)
        family._require_readable(description)
        return family  # type: ignore[no-any-return]

    def choose_draft_model(self) -> LLM | None:
        """The model that `draft_model` names, not loaded. It takes no variables, since those are this model's."""
        if not self._draft_llm and (name := self.settings.separate_draft_model):
            model_id = LLM(name).model_id
            description = Origin(model_id).describe()
            self._draft_llm = LLM._family_for(description)(model_id)
            self._draft_llm.settings = drafts.settings_for(description, self.settings)
        return self._draft_llm

    def take_drafts_from(self, llm: LLM) -> None:
        """From its next load on, `draft_model` means `llm`, with that one's family and precision."""
        self._draft_llm = llm

    @classmethod
    def recognises(cls, description: Description) -> bool:
        return description.config.get("model_type") in cls.config.model_types

    @classmethod
    def _require_readable(cls, description: Description) -> None:
        if (kind := description.config["model_type"]) not in cls.config.model_types and not cls.is_fallback:
            advice = "`LLM.from_pretrained` picks the family"
            raise ModelError(f"{cls.__name__} cannot run a model of the type {kind!r}; {advice}.")

    @property
    def import_kwargs(self) -> dict[str, Any]:
        """What `import_model` passes to the store."""
        return {name: getattr(self.settings, name) for name in ("revision", "tokenizer", "base_model")}

    def import_model(self, **overrides: Any) -> bentoml.Model:
        """Saves the model and its tokenizer to the Bento store, unless they are there.

        With `refresh=True` the hub is asked for its newest commit, and a damaged copy is replaced.
        """
        return Origin(self.model_id, **self.import_kwargs | overrides).store(self.config.name, self._check_import)

    def _check_import(self, description: Description, sizes: Sizes) -> None:
        config = description.config
        if config["model_type"] not in self.config.model_types or (
            description.quantization_config and not description.quantisation
        ):
            from llms.backends.pytorch import loading

            loading.require_architecture(config)
            if self._is_loading:  # an import alone may be for an image that has other packages and settings
                loading.require_packages(config, self.settings.trust_remote_code)
        if self._is_loading and self.settings.backend == "native" and type(self) in families.built_in():
            from llms.backends.choice import require_native_checkpoint

            require_native_checkpoint(description, self.settings)
            self._check_native_config(description)
        asked = None if description.pooling else fim.FORMATS.get(self.settings.fim_format or "")
        if asked and description.tokenizer_spec:
            formats.require_spelt(asked, formats.Evidence(description.has_marker, config["model_type"], ()))
        room.warn_of_memory(sizes, description, self.settings)

    def _check_native_config(self, description: Description) -> None:
        """Raises `NotNativeError` where the config alone shows that `read_decoder` would."""
        if type(self).read_decoder is LLM.read_decoder:
            raise NotNativeError(f"the model type {description.config['model_type']!r}")

    # Loading

    def load(self) -> Self:
        with self._loading:
            if self._is_retired:
                raise UnavailableError("The model has been closed.")
            if self._is_loading:  # the lock keeps other threads out, so this is one of the hooks
                raise ModelError(
                    "A hook used the model while it was loading. Until `load` returns only `tokenizer` is ready, "
                    "and only after `create_tokenizer`."
                )
            self._is_loading = True
            try:
                self._parts = self._parts or assembly.load(self, self._shared_devices, self._keep_tokenizer)
            finally:
                self._is_loading, self._tokenizer_so_far = False, None
        return self

    def _keep_tokenizer(self, tokenizer: Tokenizer) -> None:
        self._tokenizer_so_far = tokenizer

    def close(self) -> None:
        with self._loading:
            parts, self._parts = self._parts, None
        if parts:
            parts.engine.close()
            if parts.repository:
                parts.repository.close()

    def close_for_good(self) -> None:
        """Closes the model for good. After `close` alone, the next request would load it again."""
        self._is_retired = True
        self.close()

    def __enter__(self) -> Self:
        return self.load()

    def __exit__(self, *_: object) -> None:
        self.close()

    def share_devices(self, shared: SharedDevices | None) -> None:
        """From its next load on, this model never runs a step on a device at the same time as others given `shared`."""
        self._shared_devices = shared

    def when_engine_dies(self, callback: Callable[[BaseException], None]) -> None:
        """Calls back if a fault outside any one request stops generation."""
        self._loaded.engine.on_death = callback

    @property
    def _loaded(self) -> Parts:
        while (parts := self._parts) is None:
            self.load()
        return parts

    def _made_for(self, purpose: Purpose) -> Parts:
        if (parts := self._loaded).purpose != purpose:
            raise InvalidValueError(f"{cannot(self.name, purpose)}; it is for `LLM.{parts.purpose}`.", "model")
        return parts

    def config_for_stored(self, stored: bentoml.Model, checkpoint: Checkpoint) -> ModelConfig:
        """The family's config, with this checkpoint's FIM format. It loads nothing."""
        names = names_of(stored, checkpoint)
        evidence = formats.Evidence(checkpoint.has_marker, checkpoint.config["model_type"], names)
        return formats.with_format(
            self.configure(checkpoint), evidence, assembly.known_formats(self.config), self.settings.fim_format
        )

    # Facts about the model. All but `engine_occupancy` load it.

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer_so_far or self._loaded.tokenizer

    @property
    def backend(self) -> Backend:
        return self._loaded.engine.backend

    @property
    def name(self) -> str:
        """The hub id, or for a folder its last part: a client need not learn the server's paths."""
        return public_name(self._loaded.stored)

    @property
    def fingerprint(self) -> str:
        """Changes when the same request may get another reply."""
        backend = self.backend
        parts = (llms.__version__, self._loaded.stored.tag, backend.name, backend.device, backend.precision)
        return "fp_" + hashlib.sha256(" ".join(map(str, parts)).encode()).hexdigest()[:12]

    @property
    def model_facts(self) -> ModelFacts:
        return self._loaded.facts

    @property
    def engine_occupancy(self) -> Occupancy:
        return parts.engine.occupancy if (parts := self._parts) else Occupancy()

    # What a family describes

    def configure(self, checkpoint: Checkpoint) -> ModelConfig:
        """Returns the config for this checkpoint. A family overrides it if its defaults depend on the checkpoint."""
        return self.config

    def read_decoder(self, checkpoint: Checkpoint) -> Decoder:
        """Maps the checkpoint onto the native decoder. Raises `NotNativeError` where that would be inexact."""
        raise NotNativeError(f"the model type {checkpoint.config['model_type']!r}")

    def create_tokenizer(self, checkpoint: Checkpoint) -> Tokenizer:
        return Tokenizer(
            checkpoint.tokenizer_spec,
            checkpoint.tokenizer_config,
            rows=checkpoint.decoder_config.get("vocab_size"),
            markers=self.config.special_tokens,
            filler_prefix=self.config.filler_prefix,
        )

    def create_layout(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> Layout:
        stop_ids = assembly.find_stop_ids(self.config, checkpoint, tokenizer)
        known = (tokenizer.bos_id, tokenizer.eos_id, *sorted(stop_ids), 0)
        start = next(token for token in known if token is not None)
        if checkpoint.config.get("is_encoder_decoder"):
            return EncoderLayout(tokenizer, min(checkpoint.token_ids("decoder_start_token_id"), default=start))
        return Layout(tokenizer, start, self.config.markers, self.config.repository)

    def create_backend(self, checkpoint: Checkpoint) -> Backend:
        from llms.backends.choice import choose_backend

        family = type(self).__name__ if type(self) in families.built_in() else None
        loaded = self._shared_devices.weights if self._shared_devices else None
        return choose_backend(checkpoint, lambda: self.read_decoder(checkpoint), self.settings, family, loaded)

    def apply_conventions(self, request: Request) -> Request:
        """Turns on the family's conventions, where the request leaves them open."""
        options = request.options
        turned_on: dict[str, Any] = {
            name: not options.raw for name in self.config.conventions if getattr(options, name) is None
        }
        return attrs.evolve(request, options=attrs.evolve(options, **turned_on)) if turned_on else request

    # Hooks, which act on every route

    def preprocess(self, prompt: str, options: GenerationOptions) -> str:
        """Changes a text prompt on its way in."""
        return prompt

    def postprocess(self, options: GenerationOptions) -> TextFilter | None:
        """A new filter for one reply's text on its way out. It acts before stop strings do."""
        return None

    def logits_processors(self, options: GenerationOptions) -> Sequence[LogitsProcessor]:
        """Functions `(input_ids, scores) -> scores` in transformers' form, for each step of one request."""
        return ()

    # Generating

    def generate(self, prompt: str | Sequence[int] | None = None, **options: Any) -> list[str]:
        """The new text of each of the `n` choices."""
        return [choice.text for choice in join_events(list(self.stream(prompt, **options)))]

    def generate_one(
        self, prompt: str, stop: str | Sequence[str] | None = None, **options: Any
    ) -> list[dict[str, str]]:
        """`[{"generated_text": ...}]`, without the stop string."""
        if "max_tokens" not in strict.read_fields(GenerationOptions, options, ignore_unknown=True):
            options["max_new_tokens"] = strict.read_environment(GenerationOptions).get("max_tokens", 200)
        return [{"generated_text": self.generate(prompt, stop=stop, **options)[0]}]

    def stream(
        self,
        prompt: str | Sequence[int] | None = None,
        *,
        inputs_embeds: Any = None,
        suffix: str | None = None,
        path: str | Path | None = None,
        prediction: str | None = None,
        logits_processor: Iterable[LogitsProcessor] | None = None,
        stopping_criteria: Iterable[StoppingCriterion] | None = None,
        **options: Any,
    ) -> Stream:
        """Events with the new text, logprobs, finish reasons and usage, for `for` and for `async for`.

        `inputs_embeds` is a tensor or an array of [tokens, width], in place of the prompt.
        """
        if prompt is None and inputs_embeds is not None:
            prompt = ()
        request = Request(
            prompt=strict.read("prompt", prompt, str | tuple[int, ...]),
            options=self.load().config.model_construct_env(**options),
            inputs_embeds=inputs_embeds,
            suffix=strict.read("suffix", suffix, str | None),
            path=strict.read("path", str(path) if isinstance(path, Path) else path, str | None) or "",
            prediction=strict.read("prediction", prediction, str | None),
            chosen_options=GenerationOptions.chosen_in(options),
            logits_processors=tuple(logits_processor or ()),
            stopping_criteria=tuple(stopping_criteria or ()),
        )
        outer = running_generate(self)
        return outer.stream_inner(self.stream_from_engine, request) if outer else self.stream_from_engine(request)

    def chat(self, messages: Sequence[Mapping[str, Any]], **options: Any) -> dict[str, Any]:
        """The assistant's message, in OpenAI's form, which can be appended to `messages`."""
        stream = self.stream_chat(messages, **options)
        if stream.task.options.n > 1:
            raise InvalidValueError("chat gives one message; stream_chat takes an n above 1.", "n")
        return as_message(join_events(list(stream))[0])

    def stream_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        prediction: str | None = None,
        logits_processor: Iterable[LogitsProcessor] | None = None,
        stopping_criteria: Iterable[StoppingCriterion] | None = None,
        **options: Any,
    ) -> Stream:
        """Streams the assistant's reply. Its events are those of `stream`, with `reasoning` and `tool_calls` too."""
        if not (conversation := for_template(strict.read("messages", messages, tuple[Message, ...]))):
            raise InvalidValueError("messages may not be empty.", "messages")
        others = {name: value for name, value in options.items() if name not in attrs.fields_dict(ChatOptions)}
        request = Request(
            prompt="",
            options=GenerationOptions.resolve({**self.load().config.defaults, "max_tokens": -1}, others),
            messages=conversation,
            chat=ChatOptions.read(options),
            prediction=strict.read("prediction", prediction, str | None),
            chosen_options=GenerationOptions.chosen_in(options),
            logits_processors=tuple(logits_processor or ()),
            stopping_criteria=tuple(stopping_criteria or ()),
        )
        return self.stream_from_engine(request) if running_generate(self) else self.stream_request(request)

    def score(self, prompt: str, continuation: str, suffix: str | None = None) -> list[float]:
        """The logprob of each token of `continuation`, which is tokenised apart from the prompt."""
        prompt, continuation = strict.read("prompt", prompt, str), strict.read("continuation", continuation, str)
        options = GenerationOptions(max_tokens=0, logprobs=0)
        events = self.stream_from_engine(
            Request(prompt, options, strict.read("suffix", suffix, str | None), continuation)
        )
        return [token.logprob for event in events for token in event.tokens if token.logprob is not None]

    def stream_request(self, request: Request) -> Stream:
        """Answers a route or a command, with the engine's events or the strings of a subclass's own `generate`."""
        if type(self).generate is LLM.generate:
            return self.stream_from_engine(request)
        request = rendered(request, self.tokenizer)
        runner = OwnGenerate(self, self.generate, request, self.config.model_construct_env(), self.tokenizer)
        return Stream(runner, self.stream_from_engine(request).task)

    def stream_from_engine(self, request: Request) -> Stream:
        """Checks and tokenises a request. The engine starts on it when the stream is read."""
        parts = self._made_for("generate")
        assert parts.preparer
        return Stream(parts.engine, parts.preparer.prepare(request, hooks=self))

    # Embedding and reranking

    def embed(self, texts: str | Sequence[str], *, dimensions: int | None = None, truncate: bool = False) -> Vectors:
        """An array with a row for each text, or for a single string its one vector."""
        return self.embedder_for("embed").embed(texts, dimensions, truncate)

    def rerank(self, query: str, documents: Sequence[str], *, truncate: bool = True) -> list[float]:
        """Each document's relevance to the query, from 0 to 1."""
        return self.embedder_for("rerank").rerank(query, documents, truncate)

    def embedder_for(self, purpose: Purpose) -> Embedder:
        embedder = self._made_for(purpose).embedder
        assert embedder
        return embedder
