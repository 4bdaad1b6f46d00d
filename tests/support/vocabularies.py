"""Small tokenizers of both kinds, and the real ones where they are at hand."""

import functools
import json
import os
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from llms.text import tokenizer as ours

SAMPLE = '''
def area(width, height):
    """The area of a rectangle."""
    return width * height


class Shape:
    def __init__(self, sides):
        self.sides = [side for side in sides if side > 0]

    def perimeter(self):
        return sum(self.sides)
'''

STARCODER = ["<fim_prefix>", "<fim_middle>", "<fim_suffix>", "<fim_pad>", "<filename>", "<reponame>", "<|end|>"]
SANTACODER = ["<fim-prefix>", "<fim-middle>", "<fim-suffix>", "<fim-pad>"]
STARCODER2 = [*STARCODER[:4], "<repo_name>", "<file_sep>"]
DEEPSEEK = ["<｜fim▁begin｜>", "<｜fim▁end｜>", "<｜fim▁hole｜>"]
CODE_LLAMA = ["▁<PRE>", "▁<MID>", "▁<SUF>", "▁<EOT>"]
QWEN = ["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|repo_name|>", "<|file_sep|>"]


def byte_level(special=(), unflagged=(), sample=SAMPLE, size=330):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<|endoftext|>", *special],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([sample], trainer)
    tokenizer.add_tokens(list(unflagged))
    return tokenizer


def sentencepiece(special=()):
    """In Llama 2's manner: an implicit space, bytes for unknown characters, and a start token."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(SAMPLE.splitlines(), trainers.BpeTrainer(vocab_size=90, show_progress=False))
    model = json.loads(trained.to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, [tuple(merge) for merge in model["merges"]], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>", *special])
    return tokenizer


def wrap(tokenizer, config=None, **options):
    return ours.Tokenizer(json.loads(tokenizer.to_str()), config or {}, **options)


@functools.cache
def plain():
    return wrap(byte_level())


def outside_data(name):
    """Other people's files, which are not part of the repository."""
    root = Path(os.environ.get("TEST_DATA") or Path(__file__).parents[3] / "shared" / "data")
    if not (root / name).exists():
        pytest.skip(f"needs {name} under $TEST_DATA")
    return root / name
