"""Times the torch backend on a CUDA GPU against transformers' `generate`, on random weights.

It also says what share of the card's bandwidth one client's decode reads.
"""

import functools
import random
import statistics
import tempfile
import time
from collections.abc import Callable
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
# Far more than a GPU's caches hold.
_PROBE_BYTES = 4 << 30
# The server's log says so if a trial at load has failed, and then the figures are those of a slower path.
_FALLBACKS = ("Attention copies its pages", "without CUDA graphs")


def _build(shape: str, folder: Path, device: str, precision: str) -> Any:
    config = models.qwen_config(shape)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=precision)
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
    ids, count = torch.tensor(_prompts(name, number), device=model.device), _WORKLOADS[name][2]
    began = time.perf_counter()
    options = {"do_sample": True, "top_k": 40, "min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **options).cpu()
    return Round(time.perf_counter() - began, ids.numel(), output.numel() - ids.numel())


def _bandwidth(device: str) -> float:
    """Bytes a second: the best of a sum, which only reads, and a copy, which also writes."""
    source = torch.ones(_PROBE_BYTES // 4, device=device)
    target, rates = torch.empty_like(source), []
    probes: list[tuple[Callable[[], object], int]] = [(source.sum, 1), (lambda: target.copy_(source), 2)]
    for work, passes in probes * 5:
        torch.get_device_module(device).synchronize()
        began = time.perf_counter()
        for _ in range(10):
            work()
        torch.get_device_module(device).synchronize()
        rates.append(10 * passes * source.nbytes / (time.perf_counter() - began))
    return max(rates)


def _bytes_in_a_step(model: Any) -> int:
    """Of the embedding a step reads one row, unless it is the head too."""
    unread = 0 if model.config.tie_word_embeddings else model.get_input_embeddings().weight.nbytes
    return int(sum(each.nbytes for each in model.parameters()) - unread)


def _decode_report(rounds: list[Round], step_bytes: int, bandwidth: float) -> str:
    """The time is the client's, with HTTP and the prefill in it, so the share is a lower bound."""
    rate = statistics.median(each.completion_tokens / each.seconds for each in rounds)
    read = f"{rate:.0f} tokens/s of {step_bytes / 1e6:.1f} MB each"
    return f"One client decodes {read}: {rate * step_bytes / bandwidth:.0%} of the {bandwidth / 1e9:.0f} GB/s measured."


@click.command()
@click.argument("shape", type=click.Choice(list(models.QWEN_SHAPES)))
@click.option("--rounds", default=5, show_default=True, type=click.IntRange(1))
@click.option("--device", default="cuda", show_default=True, type=click.Choice(["cuda", "cpu"]))
def main(shape: str, rounds: int, device: str) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise click.ClickException(f"torch {torch.__version__} finds no CUDA GPU here.")
    title, precision = (torch.cuda.get_device_name(), "bfloat16") if device == "cuda" else ("CPU", "float32")
    bandwidth, found = _bandwidth(device), {}
    with tempfile.TemporaryDirectory() as scratch:
        model = _build(shape, folder := Path(scratch, shape), device, precision)
        torch.cuda.empty_cache()  # the server sizes its KV cache from what is free
        print(f"{title}, torch {torch.__version__}\n\n{comparison.HEADER}")
        # Without drafts, each token reads the weights once.
        flags = ("--backend", "torch", "--device", device, "--precision", precision, "--no-speculation")
        with servers.tabstop(folder, *flags, env={"BENTOML_HOME": scratch}) as server:
            for name in _WORKLOADS:
                ours, theirs = functools.partial(_ours, server, name), functools.partial(_theirs, model, name)
                ours(rounds), theirs(rounds)  # a GPU's first call of each size is slow
                results = comparison.run_in_turn(ours, theirs, rounds)
                found[name] = comparison.Comparison(name, precision, "transformers", *results)
                print(found[name].row, flush=True)
            fallbacks = [line for line in server.log.splitlines() if any(each in line for each in _FALLBACKS)]
    print("", _decode_report(found["decode"].our_rounds, _bytes_in_a_step(model), bandwidth), *fallbacks, sep="\n")


if __name__ == "__main__":
    main()
