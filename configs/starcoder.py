"""StarCoder, SantaCoder and their chat fine-tunes."""

from collections.abc import Mapping

import attrs

from configs.base import Markers, ModelConfig, RepositoryFormat


@attrs.frozen(kw_only=True)
class StarCoderConfig(ModelConfig):
    name: str = "starcoder"
    model_types: tuple[str, ...] = ("gpt_bigcode",)
    models: Mapping[str, str] = {
        "starcoder": "bigcode/starcoder",
        "starcoderbase-1b": "bigcode/starcoderbase-1b",
        "santacoder": "bigcode/gpt_bigcode-santacoder",
    }
    markers: tuple[Markers, ...] = (
        Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
        Markers("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    )
    stop_tokens: tuple[str, ...] = ("<|endoftext|>", "<fim_pad>", "<fim-pad>", "<|end|>")
    # It was trained on one file a document, so each other file is a document of its own.
    repository: RepositoryFormat = RepositoryFormat(
        other_markers=("<filename>", "<|endoftext|>"),
        file=("{path_comment}{text}", "<|endoftext|>"),
        files_in_prefix=False,
        after_prefix=("<filename>", "{path_line}"),
    )
