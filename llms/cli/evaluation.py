"""Runs `tabstop eval`, and compares settings side by side."""

import gzip
import itertools
import json
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import rich.console
import rich.progress
import rich.table
from rapidfuzz.distance import Levenshtein

from configs.errors import TabstopError
from llms.base import LLM
from llms.cli.cases import Case

_SWITCHES = {"healing": "token_healing", "anchor": "anchor"}


@attrs.frozen
class Answer:
    case: Case
    text: str
    seconds: float

    @property
    def compared(self) -> tuple[str, str]:
        """Whitespace at the end is not held against a suggestion."""
        return self.text.rstrip(), self.case.expected.rstrip()


def edit_similarity(a: str, b: str) -> float:
    """One minus the Levenshtein distance over the longer length."""
    return float(Levenshtein.normalized_similarity(a, b))


def report(
    cases: Sequence[Case],
    settings: Mapping[str, Any],
    options: Mapping[str, Any],
    compare: Sequence[str],
    samples: Path | None,
) -> None:
    if samples and not samples.parent.is_dir():
        raise TabstopError(f"There is no folder {samples.parent} to write the samples in.")
    table = rich.table.Table("Setting", box=None, pad_edge=False)
    for heading in ("Cases", "Exact match", "Edit similarity", "Median ms"):
        table.add_column(heading, justify="right", no_wrap=True)
    for label, answers in _run_variants(cases, settings, options, compare):
        exact = statistics.fmean(a == b for a, b in (answer.compared for answer in answers))
        similarity = statistics.fmean(edit_similarity(*answer.compared) for answer in answers)
        latency = 1000 * statistics.median(answer.seconds for answer in answers)
        table.add_row(label, str(len(answers)), f"{exact:.1%}", f"{similarity:.1%}", f"{latency:.0f}")
        if samples:
            tag = label.replace(", ", ".").replace(" ", "-")
            _write_samples(_tagged(samples, tag) if compare else samples, answers)
    rich.console.Console(markup=False, highlight=False).print(table)


def _run_variants(
    cases: Sequence[Case], settings: Mapping[str, Any], options: Mapping[str, Any], compare: Sequence[str]
) -> Iterator[tuple[str, list[Answer]]]:
    switches = [name for name in _SWITCHES if name in compare]
    for llm in _models(settings, "precision" in compare):
        for states in itertools.product((True, False), repeat=len(switches)):
            chosen = dict(zip(switches, states, strict=True))
            label = ", ".join(
                [llm.backend.precision, *(f"{name} {'on' if on else 'off'}" for name, on in chosen.items())]
            )
            # A salt of its own, so that no setting is timed on another's cache.
            own = {**options, "cache_salt": label} | {_SWITCHES[name]: on for name, on in chosen.items()}
            console = rich.console.Console(stderr=True)
            yield label, [_answer(llm, case, own) for case in rich.progress.track(cases, label, console=console)]


def _models(settings: Mapping[str, Any], both_precisions: bool) -> Iterator[LLM]:
    """One at a time, since two may not fit in memory."""
    with LLM.from_pretrained(**settings) as llm:
        pair = ("int8", "float16") if llm.backend.device == "cpu" else ("float32", "float16")
        other = next(precision for precision in pair if precision != llm.backend.precision)
        yield llm
    if both_precisions:
        with LLM.from_pretrained(**{**settings, "precision": other}) as llm:
            yield llm


def _answer(llm: LLM, case: Case, options: Mapping[str, Any]) -> Answer:
    defaults = {
        "temperature": 0,
        "max_tokens": 48 if case.stops == ("\n",) else 256,
        # A plain HumanEval prompt ends in a line break, which many tokenizers would join with the indent.
        "token_healing": not llm.model_facts.has_encoder,
    }
    began = time.perf_counter()
    try:
        text = llm.generate(case.prefix, suffix=case.suffix, stop=case.stops, **{**defaults, **options})[0]
    except TabstopError as error:
        raise TabstopError(f"On the case {case.name}: {error}") from None
    return Answer(case, text, time.perf_counter() - began)


def _tagged(path: Path, tag: str) -> Path:
    ending = "".join(path.suffixes[-2 if path.suffix == ".gz" else -1 :])
    return path.with_name(f"{path.name.removesuffix(ending)}.{tag}{ending}")


def _write_samples(path: Path, answers: Sequence[Answer]) -> None:
    rows = ({"task_id": answer.case.name, "completion": answer.text + answer.case.ending} for answer in answers)
    data = "".join(json.dumps(row) + "\n" for row in rows).encode()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
