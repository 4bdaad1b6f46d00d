"""Prints lm-evaluation-harness's scores for a local task, through a server and through its own `hf` model."""

import json
import sys
from pathlib import Path

import lm_eval
from lm_eval.tasks import TaskManager

url, model, folder = sys.argv[1:]
rows = [
    {"question": "def add(a, b):\n    return", "choices": ["a + b", "a - b", "None"], "label": 0},
    {"question": "The capital of France is", "choices": ["Rome", "Paris", "a city of lights, 😀"], "label": 1},
    {"question": "for i in", "choices": ["range(10):", "while", "café"], "label": 0},
    {"question": "import numpy as", "choices": ["pd", "np", "tf"], "label": 1},
]
data = Path(folder, "rows.json")
data.write_text(json.dumps(rows))
task = {
    "task": "local",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": folder},
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "question",
    "doc_to_choice": "choices",
    "doc_to_target": "label",
    "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
}
models = {
    "local-completions": f"model=m,base_url={url}/v1/completions,tokenizer_backend=remote,max_length=1024,batch_size=3",
    "hf": f"pretrained={model},dtype=float32,device=cpu",
}
# By default it reads the thousands of tasks that it ships, for each model.
scores, options = {}, {"task_manager": TaskManager(include_defaults=False), "bootstrap_iters": 0}
for name, arguments in models.items():
    samples = lm_eval.simple_evaluate(name, arguments, tasks=[dict(task)], **options)["samples"]["local"]
    scores[name] = [
        answer for sample in sorted(samples, key=lambda each: each["doc_id"]) for answer in sample["filtered_resps"]
    ]
print(json.dumps(scores))
