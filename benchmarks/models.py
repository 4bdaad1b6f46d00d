"""The checkpoints that benchmarks and tests share. Each is built once, and kept in the user's cache."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

PROJECT = Path(__file__).parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tabstop", "checkpoints")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN_SHAPES = {
    "qwen-0.5b": {
        "hidden_size": 896,
        "intermediate_size": 4864,
        "num_hidden_layers": 24,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
        "vocab_size": 151936,
        "tie_word_embeddings": True,
    },
    "qwen-7b": {
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "vocab_size": 152064,
    },
}


def _cached(name: str, build: Callable[[Path], object]) -> Path:
    CACHE.mkdir(parents=True, exist_ok=True)
    target, partial = CACHE / name, CACHE / f"partial-{name}"
    with filelock.FileLock(CACHE / f"{name}.lock"):
        if not target.exists():
            shutil.rmtree(partial, ignore_errors=True)
            build(partial)
            partial.rename(target)
    return target


def _run(module: str, *arguments: object) -> None:
    # In a process of its own, so that its memory and threads are gone before anything is measured.
    subprocess.run([sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)], check=True, cwd=PROJECT)


def standin(kind: str) -> Path:
    return _cached(kind, lambda folder: _run("standins", kind, folder))


def random_model(shape: str) -> Path:
    return _cached(shape, lambda folder: _run("models", shape, folder))


def gguf(folder: Path, precision: str) -> Path:
    return _cached(f"{folder.name}-{precision}.gguf", lambda file: _run("to_gguf", folder, file, precision))


def qwen_config(shape: str) -> Any:
    import transformers

    return transformers.Qwen2Config(**QWEN_SHAPES[shape], bos_token_id=0, eos_token_id=0)


def _build_random(shape: str, folder: str) -> None:
    import torch
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(standin("qwen-coder"))
    config: Any
    if shape == "gptj-1b":
        config = transformers.GPTJConfig(n_embd=2048, n_layer=16, n_head=16, bos_token_id=0, eos_token_id=0)
    else:
        config = qwen_config(shape)
        # Real tokens for every row, so that both servers sample over the whole of Qwen's vocabulary.
        tokenizer = _with_more_tokens(tokenizer, config.vocab_size)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _with_more_tokens(tokenizer: Any, size: int) -> Any:
    import json

    import tokenizers

    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    spec["model"]["vocab"] |= {f"Ġspare{token}": token for token in range(len(tokenizer), size)}
    grown = tokenizers.Tokenizer.from_str(json.dumps(spec))
    return type(tokenizer)(tokenizer_object=grown, bos_token=tokenizer.bos_token, eos_token=tokenizer.eos_token)


if __name__ == "__main__":
    _build_random(*sys.argv[1:])
