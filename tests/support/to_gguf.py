"""Write a GPT-2, Llama or Qwen2 checkpoint as GGUF, so llama.cpp runs the same weights in a benchmark.

    python -m tests.support.to_gguf HuggingFaceTB/SmolLM2-135M-Instruct smol-q8.gguf Q8_0

Needs `gguf`, `torch` and `transformers`. Only for GPT-2's and SmolLM2's tokenizers.
"""

import json
import sys
from typing import Any

import gguf
import torch
import transformers

ARCHITECTURES = {"gpt2": gguf.MODEL_ARCH.GPT2, "llama": gguf.MODEL_ARCH.LLAMA, "qwen2": gguf.MODEL_ARCH.QWEN2}


def write_tokenizer(writer: Any, tokenizer: Any, config: Any, pre_tokenizer: str) -> None:
    vocab_size = config.vocab_size
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    special = {token["id"] for token in spec["added_tokens"] if token["special"]}
    by_id = {index: text for text, index in tokenizer.get_vocab().items()}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list([by_id.get(i, f"[PAD{i}]") for i in range(vocab_size)])
    writer.add_token_types([kinds.CONTROL if i in special else kinds.NORMAL for i in range(vocab_size)])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in spec["model"]["merges"]])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def interleave_rotary_halves(weight: torch.Tensor, heads: int) -> torch.Tensor:
    """transformers rotates the two halves of a head; llama.cpp rotates neighbouring pairs."""
    return torch.unflatten(weight, 0, (heads, 2, -1)).transpose(1, 2).reshape(weight.shape)


def convert(source: str, target: str, precision: str = "F16") -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    config = model.config
    if config.model_type not in ARCHITECTURES:
        sys.exit(f"{source} is a {config.model_type} model; this handles {', '.join(ARCHITECTURES)}")
    is_gpt2, is_llama = config.model_type == "gpt2", config.model_type == "llama"

    writer = gguf.GGUFWriter(target, config.model_type)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{precision}"])
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    if not is_gpt2:
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
        writer.add_rope_dimension_count(config.hidden_size // config.num_attention_heads)
    else:
        writer.add_feed_forward_length(4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(source)
    write_tokenizer(writer, tokenizer, config, "gpt-2" if is_gpt2 else "smollm")

    names = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)
    for name, tensor in model.named_parameters():
        if is_llama and name.endswith("q_proj.weight"):
            tensor = interleave_rotary_halves(tensor, config.num_attention_heads)
        elif is_llama and name.endswith("k_proj.weight"):
            tensor = interleave_rotary_halves(tensor, config.num_key_value_heads)
        elif is_gpt2 and ".h." in name and tensor.ndim == 2:
            tensor = tensor.T
        kind = gguf.GGMLQuantizationType[precision if tensor.ndim == 2 and ".wpe." not in name else "F32"]
        gguf_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(gguf_name, gguf.quantize(tensor.detach().contiguous().numpy(), kind), raw_dtype=kind)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    convert(*sys.argv[1:])
