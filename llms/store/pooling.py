"""Tells from a source's files whether its model embeds or reranks, and how. It knows sentence-transformers' layout."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from configs.errors import ModelError
from configs.pooling import POOLING, Pooling
from llms.store.checkpoint import Description
from llms.store.sources import Source, short_name
from llms.store.weights import read_tensors

_DECODERS = ("llama", "mistral", "qwen2", "qwen3")
# Older files have a flag for each mode. This is the order in which their results are joined.
_MODE_OF_FLAG = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


@attrs.frozen
class _Module:
    kind: str
    folder: str
    config: dict[str, Any]


def config_additions(source: Source) -> dict[str, Any]:
    """What the stored config gains. It is empty for a model that writes text."""
    if not (pooling := _read_pooling(source)):
        return {}
    # A decoder that embeds may come without a head. Its logits are never used, so its embedding can stand in.
    has_no_head = pooling.purpose == "embed" and pooling.is_causal
    return {POOLING: attrs.asdict(pooling)} | ({"tie_word_embeddings": True} if has_no_head else {})


def copy_dense_layers(source: Source, folder: Path) -> None:
    """Stores the layers that follow the pooling, as `pooling.N.weight` for step N."""
    tensors: dict[str, Any] = {}
    for step, module in enumerate(_modules(source)[2:]):
        if module.kind == "Dense":
            found = (source.find(f"{module.folder}/{name}") for name in ("model.safetensors", "pytorch_model.bin"))
            if not (path := next(filter(None, found), None)):
                raise ModelError(f"The model is damaged: its folder {module.folder} has no weights.")
            tensors |= {name.replace("linear", f"pooling.{step}"): each for name, each in read_tensors([path])}
    if tensors:
        import safetensors.torch

        safetensors.torch.save_file(tensors, folder / "pooling.safetensors")


def _read_pooling(source: Source) -> Pooling | None:
    files, modules = Description(source.find), _modules(source)
    config = files.config
    is_causal = config.get("model_type") in _DECODERS and config.get("is_causal", True) and "auto_map" not in config
    is_classifier = "ForSequenceClassification" in str(config.get("architectures"))
    if any(each.kind == "Pooling" for each in modules):
        pooling = _read_embedding(files, modules)
        is_causal = is_causal and pooling.modes == ("lasttoken",)
    elif _is_qwen_reranker(source, files):
        pooling, is_causal = Pooling(purpose="rerank", asks_question=True), not is_classifier
    elif is_classifier and (len(config.get("id2label") or ()) or config.get("num_labels")) == 1:
        pooling, is_causal = Pooling(purpose="rerank", prefix=_default_prompt(files)), False
    else:
        return None
    own = files.json("sentence_bert_config.json")
    if "message" in (own.get("modality_config") or ()) and not pooling.asks_question:
        raise _unsupported("a chat template around its texts")
    limit = own.get("max_seq_length") or files.tokenizer_config.get("model_max_length")
    # A tokenizer with no limit gives 1e30.
    limit = limit if isinstance(limit, int) and 0 < limit < 2**31 else None
    return attrs.evolve(pooling, is_causal=bool(is_causal), max_tokens=limit, lower_case=bool(own.get("do_lower_case")))


def _is_qwen_reranker(source: Source, files: Description) -> bool:
    """Its first release differs from a chat model only in name. Later ones have the question as their chat template."""
    return files.config.get("model_type") == "qwen3" and (
        "qwen3-reranker" in short_name(source.name).lower()
        or "Judge whether the Document meets" in str(files.tokenizer_config.get("chat_template"))
    )


def _read_embedding(files: Description, modules: list[_Module]) -> Pooling:
    own, kinds = files.json("config_sentence_transformers.json"), [each.kind for each in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not {"Dense", "Normalize"}.issuperset(kinds[2:]):
        raise _unsupported(f"the modules {', '.join(kinds)}")
    if (kind := own.get("model_type", "SentenceTransformer")) != "SentenceTransformer":
        raise _unsupported(f"a {kind} that is made of modules")
    if not (settings := modules[1].config):
        raise ModelError(f"The model is damaged: it has no {modules[1].folder}/config.json.")
    named = settings.get("pooling_mode") or [mode for flag, mode in _MODE_OF_FLAG.items() if settings.get(flag)]
    modes = tuple(named or ["mean"]) if isinstance(named, list) else (named,)
    if unknown := [mode for mode in modes if mode not in _MODE_OF_FLAG.values()]:
        raise _unsupported(f"the pooling mode {unknown[0]!r}")
    prefix = _default_prompt(files)
    if prefix and not settings.get("include_prompt", True):
        raise _unsupported("a default prompt that the pooling leaves out")
    steps = ("normalise" if each.kind == "Normalize" else _activation(each.config) for each in modules[2:])
    return Pooling(purpose="embed", modes=modes, steps=tuple(steps), dimensions=own.get("truncate_dim"), prefix=prefix)


def _default_prompt(files: Description) -> str:
    own = files.json("config_sentence_transformers.json")
    return (own.get("prompts") or {}).get(own.get("default_prompt_name")) or ""


def _activation(dense: Mapping[str, Any]) -> str:
    name = str(dense.get("activation_function", "Tanh")).rpartition(".")[2]
    if name not in ("Identity", "Tanh") or dense.get("use_residual"):
        raise _unsupported(f"a dense layer with {'a residual' if dense.get('use_residual') else name}")
    return name.lower()


def _modules(source: Source) -> list[_Module]:
    if not (path := source.find("modules.json")):
        return []
    try:
        listed = [(each["type"].rpartition(".")[2], each["path"] + "") for each in json.loads(path.read_bytes())]
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ModelError("The model is damaged: its modules.json is not a list of types and paths.") from None
    if not all(re.fullmatch(r"[\w-]*", folder) for _, folder in listed):
        raise ModelError("The model is damaged: a path in its modules.json is not the name of a folder.")
    files = Description(source.find)
    return [_Module(kind, folder, files.json(f"{folder}/config.json") if folder else {}) for kind, folder in listed]


def _unsupported(what: str) -> ModelError:
    return ModelError(f"tabstop cannot run this sentence-transformers model, since it has {what}.")
