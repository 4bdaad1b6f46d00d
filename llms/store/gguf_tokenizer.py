"""Rebuilds a tokenizer from a GGUF file's metadata."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from configs.errors import ModelError

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGITS = (r"\p{N}",)
# The file gives only a name for how text is split. Each has its patterns, and whether GPT-2's own follows them.
_SPLITS: dict[str, tuple[tuple[str, ...], bool]] = {
    "gpt-2": ((), True),
    "smollm": (_DIGITS, True),
    "starcoder": (_DIGITS, True),
    "refact": (_DIGITS, True),
    "qwen2": ((_WORDS % r"\p{N}",), False),
    "llama-bpe": ((_WORDS % r"\p{N}{1,3}",), False),
    "deepseek-coder": ((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+", r"\p{N}"), False),
}


def write_tokenizer(metadata: Mapping[str, Any], folder: Path) -> None:
    tokens: list[str] = metadata["tokenizer.ggml.tokens"]
    kinds: list[int] = metadata.get("tokenizer.ggml.token_type") or [_NORMAL] * len(tokens)
    while kinds and (kinds[-1] == _UNUSED or tokens[len(kinds) - 1].startswith("[PAD")):  # the model's spare rows
        kinds = kinds[:-1]
    vocabulary = {token: index for index, token in enumerate(tokens[: len(kinds)])}
    is_sentencepiece = metadata["tokenizer.ggml.model"] == "llama"
    tokenizer = _sentencepiece(metadata, vocabulary) if is_sentencepiece else _byte_level(metadata, vocabulary)
    tokenizer.add_special_tokens([token for token, index in vocabulary.items() if kinds[index] in (_UNKNOWN, _CONTROL)])
    if not is_sentencepiece:
        tokenizer.add_tokens([token for token, index in vocabulary.items() if kinds[index] == _USER_DEFINED])
    tokenizer.save(str(folder / "tokenizer.json"))

    ids = {role: metadata.get(f"tokenizer.ggml.{role}_id") for role in ("bos_token", "eos_token")}
    adds_start = is_sentencepiece or metadata.get("tokenizer.ggml.pre") == "llama-bpe"
    config = {role: tokens[index] for role, index in ids.items() if index is not None} | {
        "add_bos_token": metadata.get("tokenizer.ggml.add_bos_token", adds_start),
        "chat_template": metadata.get("tokenizer.chat_template"),
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=1))


def _byte_level(metadata: Mapping[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    split = metadata.get("tokenizer.ggml.pre")
    if metadata["tokenizer.ggml.model"] != "gpt2" or split not in _SPLITS:
        raise ModelError(
            f"The GGUF file's tokenizer ({split or 'unnamed'}) is unknown; name the original with --tokenizer."
        )
    merges = [tuple(merge.split(" ")) for merge in metadata["tokenizer.ggml.merges"]]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=split == "llama-bpe"))
    patterns, then_gpt2 = _SPLITS[split]
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=then_gpt2)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    if split == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _sentencepiece(metadata: Mapping[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    # SentencePiece joins any two pieces whose join is a piece, the best-scoring join first.
    scores = metadata["tokenizer.ggml.scores"]
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(vocabulary, key=lambda piece: -scores[vocabulary[piece]])
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    implicit_space = [normalizers.Prepend("▁")] if metadata.get("tokenizer.ggml.add_space_prefix", True) else []
    tokenizer.normalizer = normalizers.Sequence([*implicit_space, normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer
