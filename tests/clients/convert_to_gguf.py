"""Runs the converter of a llama.cpp checkout: CHECKOUT PRE_TOKENIZER, and then the converter's own arguments."""

import runpy
import sys

_, checkout, pre_tokenizer, *arguments = sys.argv
sys.path[:0] = [f"{checkout}/gguf-py", checkout]

from conversion import base, qwen  # noqa: E402

# It tells how text is split by a hash of the ids, and so knows only published vocabularies.
base.TextModel.get_vocab_base_pre = lambda *_: pre_tokenizer
# It joins Qwen3.5's projections unasked, which the packaged builds of llama.cpp cannot load yet.
if "--fuse-qkv" not in arguments:
    qwen.Qwen3_5TextModel._SHARED_INPUT_MERGES = ()
sys.argv[1:] = arguments
runpy.run_path(f"{checkout}/convert_hf_to_gguf.py", run_name="__main__")
