"""A family of one's own. Serve it with `PYTHONPATH=examples tabstop serve --family safe_python:SafePython`."""

from collections.abc import Sequence
from typing import Any

import attrs

from configs.generation import GenerationOptions
from llms import Qwen2, TextFilter


class SpacesForTabs(TextFilter):
    def feed(self, text: str) -> str:
        return text.replace("\t", "    ")


class SafePython(Qwen2):
    config = attrs.evolve(Qwen2.config, name="safe-python")

    def preprocess(self, prompt: str, options: GenerationOptions) -> str:
        return "# Python 3\n" + prompt

    def postprocess(self, options: GenerationOptions) -> TextFilter:
        return SpacesForTabs()

    def logits_processors(self, options: GenerationOptions) -> Sequence[Any]:
        spellings = (self.tokenizer.encode(word) for word in ("eval", " eval", "exec", " exec"))
        unwanted = [ids[0] for ids in spellings if len(ids) == 1]

        def never_eval(input_ids: Any, scores: Any) -> Any:
            scores[:, unwanted] = -float("inf")
            return scores

        return [never_eval]
