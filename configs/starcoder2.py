"""StarCoder2."""

from collections.abc import Mapping

import attrs

from configs.base import Markers, ModelConfig, RepositoryFormat


@attrs.frozen(kw_only=True)
class StarCoder2Config(ModelConfig):
    name: str = "starcoder2"
    model_types: tuple[str, ...] = ("starcoder2",)
    models: Mapping[str, str] = {"starcoder2": "bigcode/starcoder2-3b", "starcoder2-7b": "bigcode/starcoder2-7b"}
    markers: tuple[Markers, ...] = (Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),)
    stop_tokens: tuple[str, ...] = ("<|endoftext|>", "<fim_pad>", "<repo_name>", "<file_sep>")
    repository: RepositoryFormat = RepositoryFormat(
        name_marker="<repo_name>",
        file_marker="<file_sep>",
        opening=("<repo_name>", "{name}"),
        file=("<file_sep>", "{path_line}{text}"),
        files_in_prefix=False,
        before_prefix=("<file_sep>",),
        after_prefix=("{path_line}",),
    )
