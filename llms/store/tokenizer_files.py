"""Brings a source's tokenizer into a folder, always with a `tokenizer.json`."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from configs.errors import ModelError
from llms.store.checkpoint import Checkpoint, copy_small_file
from llms.store.sources import Source

VOCABULARIES = ("tokenizer.json", "vocab.json", "tokenizer.model", "spiece.model", "vocab.txt")
_COMPANIONS = (
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)
TOKENIZER_FILES = (*VOCABULARIES, *_COMPANIONS)


def copy_tokenizer(source: Source, folder: Path) -> None:
    if not set(VOCABULARIES) & set(source.files):
        raise ModelError(f"{source.name} has no tokenizer; name a hub id or a folder that has it with --tokenizer.")
    for name in TOKENIZER_FILES:
        if path := source.find(name):
            copy_small_file(path, folder / name)
    target = folder / "tokenizer.json"
    if not target.exists():
        target.write_text(_convert(folder).to_str(), encoding="utf-8")
    try:
        tokenizers.Tokenizer.from_file(str(target))
    except Exception as error:  # the library raises no narrower type
        raise ModelError(f"The model is damaged: tokenizer.json cannot be read ({error}).") from None


def _convert(folder: Path) -> Any:
    import transformers

    try:
        converted = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if (folder / "tokenizer.model").exists() and not (config := folder / "tokenizer_config.json").exists():
            # SentencePiece models are trained with the start token, and only this file could say so.
            named = {"bos_token": converted.bos_token, "eos_token": converted.eos_token, "add_bos_token": True}
            config.write_text(json.dumps(named))
        return converted.backend_tokenizer
    except Exception as error:  # neither library raises a narrower type
        cause = error
    if (folder / "vocab.json").exists() and (folder / "merges.txt").exists():
        try:
            return _byte_level(folder)
        except Exception as error:
            cause = error
    reason = " ".join(str(cause).split()).rstrip(".")
    raise ModelError(
        f"The model's tokenizer cannot be converted ({type(cause).__name__}: {reason}); "
        "name one that has a tokenizer.json with --tokenizer."
    ) from cause


def _byte_level(folder: Path) -> tokenizers.Tokenizer:
    """For files that transformers no longer reads, such as CodeT5+'s, whose special tokens are stored as objects."""
    checkpoint = Checkpoint(folder)
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    added, config = checkpoint.json("added_tokens.json"), checkpoint.tokenizer_config
    tokenizer.add_tokens(sorted(added, key=added.__getitem__))
    special = [value for key, value in config.items() if key.endswith("_token") and isinstance(value, str | dict)]
    special += config.get("additional_special_tokens") or []
    tokenizer.add_special_tokens([each["content"] if isinstance(each, dict) else each for each in special])
    return tokenizer
