"""Quantises a checkpoint with GPTQ, and prints a completion's scores from transformers and from tabstop."""

import json
import os
import sys

import torch
import transformers

from llms import LLM

# Its packer in C++ takes longer to compile than the one in Python takes to run.
os.environ["GPTQMODEL_DISABLE_PACK_EXT"] = "1"

source, target, options = sys.argv[1:]
tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(source, pad_token="<|endoftext|>")
torch.manual_seed(0)
samples = [tokenizer.decode(torch.randint(1, 300, (60,))) for _ in range(8)]
config = transformers.GPTQConfig(group_size=32, dataset=samples, tokenizer=tokenizer, **json.loads(options))
transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=config, device_map="cpu").save_pretrained(
    target
)
tokenizer.save_pretrained(target)

found = {}
for backend in ("native", "torch"):
    with LLM.from_pretrained(target, backend=backend) as llm:
        prompt, rest = llm.tokenizer.encode("def area"), llm.tokenizer.encode("(width, height):")
        found[backend], size = llm.score("def area", "(width, height):"), llm.tokenizer.size
with torch.inference_mode():
    logits = transformers.AutoModelForCausalLM.from_pretrained(target, device_map="cpu")(
        torch.tensor([prompt + rest])
    ).logits
expected = logits[0, len(prompt) - 1 : -1, :size].float().log_softmax(-1)[range(len(rest)), rest]
print("\n" + json.dumps({"found": found, "expected": expected.tolist()}))
