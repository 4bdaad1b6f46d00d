"""Loads a stored model with transformers, onto its device."""

import contextlib
import importlib.util
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import torch
import transformers

from configs.errors import ModelError
from configs.pooling import POOLING
from configs.settings import Settings
from llms.backends.stored import StoredModel

# The extras that bring each kind of quantised checkpoint's loader, and a module by which to tell that they are there.
_QUANTISERS = {
    "gptq": ("gptq", "gptqmodel"),
    "awq": ("gptq", "gptqmodel"),
    "bitsandbytes": ("bitsandbytes", "bitsandbytes"),
}


def read_config(stored: StoredModel, trust_remote_code: bool) -> Any:
    require_architecture(stored.config)
    require_packages({**stored.config, "quantization_config": stored.quantization_config}, trust_remote_code)
    with _explaining_failure("cpu"):
        config = transformers.AutoConfig.from_pretrained(stored.path, trust_remote_code=trust_remote_code)
    if stored.quantization_config:
        config.quantization_config = stored.quantization_config
    return config


def load_model(
    stored: StoredModel,
    device: str,
    precision: str,
    settings: Settings,
    placement: Mapping[str, Any],
    encoder_class: Any = None,
) -> Any:
    """`placement` is transformers' options for where weights go. An encoder comes with its class among theirs.

    Those that a CPU's native layers will pack stay mapped from their files, in their own number type.
    """
    # Or transformers may ask the hub to convert weights, and download compiled kernels from it and run them.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    config = read_config(stored, settings.trust_remote_code)
    stored.require_intact()
    if config.model_type == "rwkv" and not transformers.utils.is_env_variable_true("USE_HUB_KERNELS"):
        from transformers.models.rwkv import modeling_rwkv

        modeling_rwkv.load_wkv_cuda_kernel = lambda _: None  # it ignores that variable
    options = {"config": config, "output_loading_info": True, **placement}
    with _explaining_failure(device):
        if stored.has_blocks:
            tensors = {name: _UnreadTensor(stored, name) for name in stored.names}
            dtype = "float16" if precision.startswith("int") else precision
            architecture = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
            model, report = architecture.from_pretrained(None, state_dict=tensors, dtype=dtype, **options)
        else:
            kind = encoder_class or (
                transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
            )
            dtype = "auto" if device == "cpu" and not (settings.spread_by or encoder_class) else precision
            model, report = kind.from_pretrained(
                stored.path, dtype=dtype, trust_remote_code=settings.trust_remote_code, **options
            )
    # transformers would fill these with random numbers. A bare encoder's pooler is never used.
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
        raise ModelError(f"The model is damaged: it has no tensor {missing[0]}.")
    return model.eval().requires_grad_(False)


@contextlib.contextmanager
def _explaining_failure(device: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise _too_big(device) from None
    except Exception as error:
        reason = re.split(r"\n|(?<=\.) ", str(error).strip())[0].rstrip(".")
        raise ModelError(f"transformers cannot load this model ({type(error).__name__}: {reason}).") from error


@attrs.frozen
class _UnreadTensor:
    """transformers reads a tensor as `tensor[...]` when it places it, so a GPU's host never holds the whole model."""

    stored: StoredModel
    name: str

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.stored.tensor(self.name)[index].contiguous()


def device_map(device: str) -> str:
    """`auto` spreads a model over the GPUs if one is too small."""
    return "auto" if device in ("cuda", "xpu", "npu") else device


def require_on_device(places: Mapping[str, Any], device: str) -> None:
    if device != "cpu" and any(place in ("cpu", "disk") for place in places.values()):
        raise _too_big(device)


def _too_big(device: str) -> ModelError:
    return ModelError(
        f"This model does not fit in the {device} memory; try a quantised one, --tensor-parallel or --offload."
    )


def require_architecture(config: Mapping[str, Any]) -> None:
    """Refuses, from its config alone, a model that no setting or extra would make run."""
    from transformers.models.auto import modeling_auto as tables

    kind = config["model_type"]
    if "group_size" in (config.get("quantization") or ()):
        raise ModelError("This checkpoint is quantised for Apple's MLX; use the original model, or its GGUF files.")
    if "auto_map" in config or kind in tables.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
        return
    if kind not in transformers.CONFIG_MAPPING:
        raise ModelError(f"transformers does not know the model type {kind!r}; try a newer one.")
    if POOLING in config:
        return
    is_encoder = kind in tables.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not (
        config.get("is_decoder") or config.get("causal")
    )
    if is_encoder or kind not in tables.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise ModelError(
            f"A model of the type {kind!r} does not write text, and this one is neither a sentence-transformers model "
            "nor a cross-encoder, so tabstop cannot run it."
        )


def require_packages(config: Mapping[str, Any], trust_remote_code: bool) -> None:
    if (kind := config["model_type"]) not in transformers.CONFIG_MAPPING and not trust_remote_code:
        advice = "it brings its own code, which --trust-remote-code runs"
        raise ModelError(f"transformers does not know the model type {kind!r}; {advice}.")
    method = (config.get("quantization_config") or {}).get("quant_method")
    if method == "compressed-tensors" and not importlib.util.find_spec("compressed_tensors"):
        raise ModelError("A compressed-tensors checkpoint needs its package: pip install compressed-tensors.")
    if method in _QUANTISERS and not importlib.util.find_spec(_QUANTISERS[method][1]):
        extra = _QUANTISERS[method][0]
        raise ModelError(
            f"A {method} checkpoint needs tabstop's {extra} extra: pip install '.[{extra}]' in its folder."
        )
