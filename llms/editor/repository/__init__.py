"""A folder's source in memory, and the passages of it that help at a cursor. `Repository` is the way in."""

from llms.editor.repository.retrieval import Repository, require_folder
from llms.editor.repository.screening import is_secret_name

__all__ = ["Repository", "is_secret_name", "require_folder"]
