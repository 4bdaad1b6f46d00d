"""A folder's source in memory, and the passages of it that help at a cursor. `Repository` is the way in."""

from llms.editor.repository.retrieval import Repository, require_folder
from llms.editor.repository.screening import holds_a_key, is_secret_name

__all__ = ["Repository", "holds_a_key", "is_secret_name", "require_folder"]
