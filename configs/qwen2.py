"""Qwen2.5-Coder, and other Qwen2 models."""

from collections.abc import Mapping

import attrs

from configs.base import Markers, ModelConfig, RepositoryFormat


@attrs.frozen(kw_only=True)
class Qwen2Config(ModelConfig):
    name: str = "qwen2"
    model_types: tuple[str, ...] = ("qwen2",)
    models: Mapping[str, str] = {
        "qwen-coder": "Qwen/Qwen2.5-Coder-0.5B",
        "qwen-coder-1.5b": "Qwen/Qwen2.5-Coder-1.5B",
        "qwen-coder-7b": "Qwen/Qwen2.5-Coder-7B",
    }
    markers: tuple[Markers, ...] = (Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),)
    stop_tokens: tuple[str, ...] = ("<|endoftext|>", "<|im_end|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>")
    repository: RepositoryFormat = RepositoryFormat(
        name_marker="<|repo_name|>",
        file_marker="<|file_sep|>",
        opening=("<|repo_name|>", "{name}\n"),
        needs_name=True,
        file=("<|file_sep|>", "{path_line}{text}"),
        files_in_prefix=False,
        before_prefix=("<|file_sep|>", "{path_line}"),
        after_prefix=(),
    )
