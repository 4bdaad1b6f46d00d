"""How a model is loaded and served. Each field is a keyword, a `--flag` and a `TABSTOP_*` variable."""

import os
from typing import Any, Literal, Self

import attrs

from configs import fim
from configs.errors import InvalidValueError
from configs.strict import field, read_environment, read_fields

DEFAULT_MODEL = "Qwen/Qwen2.5-Coder-0.5B"
FALLBACK_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# These say which model is meant, so they cannot hold for several.
OF_ONE_MODEL = ("model", "revision", "tokenizer", "family", "base_model", "draft_model")
# The `draft_model` that means the checkpoint's own head for multi-token prediction.
MTP = "mtp"
# These cannot differ between a server's models.
OF_THE_SERVER = (
    "api_key",
    "api_keys_file",
    "public",
    "allowed_origins",
    "memory_mb",
    "max_queue",
    "max_requests_per_key",
)


@attrs.frozen(kw_only=True)
class Settings:
    model: str | None = field(
        None, "A hub id, `OWNER/REPO:QUANT`, a folder, a GGUF file, a store tag or an alias.", path=True
    )
    revision: str | None = field(None, "The hub's branch, tag or commit.")
    tokenizer: str | None = field(None, "A hub id or a folder to take the tokenizer from.", path=True)
    family: str | None = field(None, "A family's name, or `module:Class`. By default the checkpoint decides.")
    fim_format: str | None = field(None, "A format for filling in the middle, or `none`. By default it is detected.")
    chat_template: str | None = field(None, "A file with a Jinja template, in place of the model's own.", path=True)
    base_model: str | None = field(None, "A LoRA's base model, in place of the one that it names.", path=True)
    trust_remote_code: bool = field(False, "Run Python code that comes with the model.")
    device: Literal["auto", "cpu", "cuda", "mps", "xpu", "npu"] = field(
        "auto", "`auto` is CUDA if usable, else the CPU."
    )
    backend: Literal["auto", "native", "torch"] = field(
        "auto", "`auto` is native if that supports the model, else torch."
    )
    precision: Literal["float32", "float16", "bfloat16", "int8", "int4"] | None = field(
        None, "By default float16 on a CPU, or a quantised file's own, and bfloat16 on a GPU."
    )
    threads: int | None = field(None, "CPU threads; by default, the physical performance cores.", 1, 1024)
    context_length: int | None = field(None, "The most tokens in a prompt and its reply, if below the model's.", 1)
    cache_mb: float | None = field(
        None,
        "Memory for the KV cache; by default up to 2048 on a CPU (large hybrids: more), "
        "and 70% of what a GPU has free.",
        0,
    )
    editor_context: int | None = field(None, "The most tokens in an editor's prompt; 1536 on a CPU, 8192 on a GPU.", 32)
    repository: str | None = field(None, "A folder of code. Every editor's request gets passages of it.")
    speculation: bool = field(True, "Speculative decoding, with drafts from the prompt. It changes no reply.")
    draft_model: str | None = field(
        None,
        "A smaller model with the same vocabulary that writes drafts, or `mtp` for the model's own head.",
        path=True,
    )
    idle_prefill: bool = field(
        True, "Between keystrokes, prefill what the next will need. Turn it off to save a battery."
    )
    packed_cache_gb: float = field(
        32.0, "Disk for packed weights, with which a later start is quick; 0 keeps none.", 0, 2**20
    )
    cuda_graphs: bool = field(True, "On an NVIDIA GPU, replay small steps as CUDA graphs.")
    attention_kernel: bool = field(True, "On an NVIDIA GPU, read the KV cache in place with a Triton kernel.")
    tensor_parallel: int = field(1, "The number of processes that share the model, each with its own device.", 1, 64)
    offload: str | None = field(None, "A folder for the weights that do not fit in memory.", path=True)
    max_time: float | None = field(None, "Seconds after which any reply ends.", 0)

    # For the server alone
    api_key: str | None = field(None, "A key that requests must bring.", secret=True)
    api_keys_file: str | None = field(
        None, "A file with a name and a key on each line, read again when it changes.", path=True
    )
    public: bool = field(False, "Serve other machines with no key.")
    allowed_origins: tuple[str, ...] = field((), "Web origins that may call the server, such as https://*.ide.example.")
    memory_mb: float | None = field(
        None, "Memory for all loaded models and their KV caches; by default 80% of what is free.", 1
    )
    idle_unload: float | None = field(None, "Seconds after which an unused model is closed, until it is needed.", 0)
    max_queue: int = field(128, "The most open requests; one more gets 503.", 1)
    max_requests_per_key: int = field(32, "The most open requests with one key; one more gets 429.", 1)

    def __attrs_post_init__(self) -> None:
        if self.fim_format not in (None, *(names := (*fim.FORMATS, fim.NO_FORMAT))):
            raise InvalidValueError(
                f"fim_format must be one of {', '.join(names)}, not {self.fim_format!r}.", "fim_format"
            )
        if self.tensor_parallel > 1 and self.offload:
            raise InvalidValueError("offload cannot be combined with tensor_parallel.", "offload")
        if self.spread_by and self.backend == "native":
            raise InvalidValueError(f"{self.spread_by} needs the torch backend, not the native one.", "backend")

    @property
    def spread_by(self) -> str | None:
        """The name of the setting that spreads the weights over several processes or onto disk, if one does."""
        return "tensor_parallel" if self.tensor_parallel > 1 else "offload" if self.offload else None

    @property
    def separate_draft_model(self) -> str | None:
        """The name of the other model that is to write drafts, if there is one."""
        return self.draft_model if self.speculation and self.draft_model != MTP else None

    @property
    def wants_mtp(self) -> bool:
        return self.speculation and self.draft_model == MTP

    @property
    def is_started_apart(self) -> bool:
        """Whether the user started each process of `tensor_parallel`, with `RANK`. They end when the model closes."""
        return self.tensor_parallel > 1 and "RANK" in os.environ

    @classmethod
    def from_environment(cls, **given: Any) -> Self:
        given = {name: os.fspath(each) if isinstance(each, os.PathLike) else each for name, each in given.items()}
        return cls(**read_environment(cls) | read_fields(cls, given))
