"""Marks the tokens of a completion that the model doubted, and shows what else it considered.

python examples/doubtful_tokens.py "def is_prime(n):"
"""

import argparse
import math

import openai

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt")
parser.add_argument("--url", default="http://127.0.0.1:3000/v1")
parser.add_argument("--key", default="none")
parser.add_argument("--below", type=float, default=0.5, help="the probability under which a token is doubtful")
arguments = parser.parse_args()

client = openai.OpenAI(base_url=arguments.url, api_key=arguments.key)
choice = client.completions.create(
    model="any", prompt=arguments.prompt, max_tokens=40, temperature=0, logprobs=3
).choices[0]
whole, found = arguments.prompt + choice.text, choice.logprobs
print(whole, end="\n\n")

# Offsets count from the start of the prompt.
for token, logprob, others, offset in zip(
    found.tokens, found.token_logprobs, found.top_logprobs, found.text_offset, strict=True
):
    if math.exp(logprob) < arguments.below:
        line = whole.count("\n", 0, offset) + 1
        rivals = ", ".join(f"{other!r} {math.exp(value):.0%}" for other, value in others.items() if other != token)
        print(f"line {line}: {token!r} {math.exp(logprob):.0%}, against {rivals}")
