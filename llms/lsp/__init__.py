"""The language server. It is a client of the HTTP API, with an index of the workspace, and loads no model."""

# The method and the figures are in docs/repository.md.
DEFAULT_CONFIDENCE = 0.4
