"""Takes the text model out of a checkpoint that also sees or hears. Families then meet only that model."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from llms.store import gptq

# Each with the type of its text model. In other multimodal types that model does not run rightly by itself.
_TEXT_TYPES = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
_SHARED_KEYS = re.compile(
    r"(bos|eos|pad)_token_id|tie_word_embeddings|(torch_)?dtype|quantization.*|_name_or_path|tabstop_.*"
)
_TEXT_PREFIX = re.compile(r"^(?:model\.)?language_model\.(?:model\.)?")


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The text model's, or `config` itself where the checkpoint must be loaded whole."""
    kind, text, quantised = config.get("model_type"), config.get("text_config"), config.get("quantization_config")
    is_known = isinstance(kind, str) and kind in _TEXT_TYPES and isinstance(text, dict)
    if not is_known or "auto_map" in config or (quantised and not gptq.is_native(quantised)):
        return config
    shared = {key: value for key, value in config.items() if _SHARED_KEYS.fullmatch(key) and value is not None}
    return {"model_type": _TEXT_TYPES[config["model_type"]], **config["text_config"], **shared}


def is_stored_apart(config: Mapping[str, Any]) -> bool:
    """Whether the store keeps the text model alone. A quantiser's loader needs the modules that its settings name."""
    return text_config(config) is not config and not config.get("quantization_config")


def text_name(name: str) -> str:
    """A tensor's or a module's name, as the text model alone would have it."""
    return _TEXT_PREFIX.sub("model.", name).replace("model.lm_head", "lm_head")


def text_names(names: Collection[str]) -> dict[str, str]:
    """The tensors of the text model, each with its `text_name`."""
    if not any(map(_TEXT_PREFIX.match, names)):
        return {name: name for name in names}
    own = (name for name in names if _TEXT_PREFIX.match(name) or name.startswith(("lm_head.", "mtp.")))
    return {name: text_name(name) for name in own}
