"""Which settings a draft model runs with, and which models can draft for which."""

import contextlib
from collections.abc import Iterator

from configs.errors import InvalidValueError, ModelError
from configs.settings import Settings
from llms.backends.base import Backend
from llms.backends.pytorch.devices import choose_device
from llms.store.checkpoint import Description
from llms.text.tokenizer import Tokenizer

_INHERITED = ("trust_remote_code", "device", "backend", "packed_cache_gb", "cuda_graphs", "attention_kernel")


def settings_for(draft: Description, target: Settings) -> Settings:
    """For a draft model that is not served itself. Rounding changes no reply here, so a CPU runs it at `int8`."""
    is_on_cpu = target.backend == "native" or choose_device(target.device) == "cpu"
    is_quantised = draft.quantisation or draft.quantization_config
    precision = None if is_quantised else "int8" if is_on_cpu else target.precision
    return Settings(**{name: getattr(target, name) for name in _INHERITED}, precision=precision)


@contextlib.contextmanager
def naming_the_draft_model() -> Iterator[None]:
    """The store and the backends speak of "this model", which a user would take for the larger one."""
    try:
        yield
    except ModelError as error:
        raise type(error)(f"The draft model cannot be used. {error}") from error


def require_same_vocabulary(target: Tokenizer, draft: Tokenizer, name: str) -> None:
    """The draft model may have more tokens, which it is then never let write."""
    if (token := target.first_difference(draft)) is None:
        return
    ours, theirs = (repr(each.token_bytes(token).decode(errors="backslashreplace")) for each in (target, draft))
    found = f"is {theirs}" if token < draft.size else "is missing"
    message = f"{name} has another vocabulary: its token {token} {found}, and this model's is {ours}."
    raise InvalidValueError(message, "draft_model")


def require_decoder(model: Description, name: str) -> None:
    if model.purpose != "generate":
        raise _refusal(name, "does not write text")
    if model.config.get("is_encoder_decoder"):
        raise _refusal(name, "has an encoder")


def require_rewindable(backend: Backend, name: str) -> None:
    """Both sides must be able to take back a wrong token, which needs a paged KV cache."""
    if not backend.page_count:
        raise _refusal(name, f"has no paged KV cache on the {backend.name} backend")


def _refusal(name: str, reason: str) -> InvalidValueError:
    return InvalidValueError(f"{name} {reason}, so it cannot be used with draft_model.", "draft_model")
