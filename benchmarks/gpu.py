"""Times the torch backend on a CUDA GPU against transformers' `generate`, both in bfloat16, on random weights."""

import functools
import os
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import tokenizers
import torch
import transformers

from benchmarks import comparison, models, workloads
from benchmarks.workloads import Round
from tests.support import servers
from tests.support.servers import Server

# name: clients, prompt tokens, new tokens
_WORKLOADS = {"cold": (1, 2000, 32), "decode": (1, 16, 128), "team": (32, 200, 48)}


def _build(shape: str, folder: Path) -> Any:
    config = models.qwen_config(shape)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    # Prompts are sent as ids, so any tokenizer of the right size does, and nothing is downloaded.
    pieces = ["<|endoftext|>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    pieces += [f"Ġspare{token}" for token in range(len(pieces), config.vocab_size)]
    tokenizer = tokenizers.ByteLevelBPETokenizer({piece: token for token, piece in enumerate(pieces)}, [])
    tokenizer.add_special_tokens(pieces[:1])
    tokenizer.save(str(folder / "tokenizer.json"))
    return model.eval()


def _prompts(name: str, number: int) -> list[list[int]]:
    clients, length, _ = _WORKLOADS[name]
    chance = random.Random(f"{name} {number}")
    return [chance.choices(range(1, 100_000), k=length) for _ in range(clients)]


def _ours(server: Server, name: str, number: int) -> Round:
    prompts, count = _prompts(name, number), _WORKLOADS[name][2]
    return workloads.at_once(lambda index: workloads.complete(server, prompts[index], count), len(prompts))


def _theirs(model: Any, name: str, number: int) -> Round:
    ids, count = torch.tensor(_prompts(name, number), device="cuda"), _WORKLOADS[name][2]
    began = time.perf_counter()
    options = {"do_sample": True, "top_k": 40, "min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **options).cpu()
    return Round(time.perf_counter() - began, ids.numel(), output.numel() - ids.numel())


@click.command()
@click.argument("shape", type=click.Choice(list(models.QWEN_SHAPES)))
@click.option("--rounds", default=5, show_default=True)
def main(shape: str, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["BENTOML_HOME"] = scratch
        model = _build(shape, folder := Path(scratch, shape))
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n\n{comparison.HEADER}")
        with servers.tabstop(folder, "--device", "cuda", "--precision", "bfloat16") as server:
            for name in _WORKLOADS:
                ours, theirs = functools.partial(_ours, server, name), functools.partial(_theirs, model, name)
                ours(rounds), theirs(rounds)  # a GPU's first call of each size is slow
                results = comparison.run_in_turn(ours, theirs, rounds)
                print(comparison.Comparison(name, "bfloat16", "transformers", *results).row, flush=True)


if __name__ == "__main__":
    main()
