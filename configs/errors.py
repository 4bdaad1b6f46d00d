"""Every failure that tabstop expects. Each message is one sentence for the user."""


class TabstopError(Exception):
    without_input: str | None = None
    """The message for a log, if the full one quotes what the user sent."""


class ModelError(TabstopError):
    """A model cannot be found, imported or loaded."""


class DownloadError(ModelError):
    """The hub did not hand over a model."""


class InvalidValueError(TabstopError, ValueError):
    """A setting, an option or a prompt is wrong. `param` names it."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, without_input: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.code, self.without_input = param, code, without_input


class ContextLengthError(InvalidValueError):
    def __init__(self, needed: int, limit: int, or_more: bool = False) -> None:
        # LiteLLM recognises an overflow by the first six words.
        message = (
            f"This model's maximum context length is {limit} tokens; the request needs {needed}{' or more' * or_more}."
        )
        super().__init__(message, "prompt", "context_length_exceeded")
        self.needed, self.limit = needed, limit


class GenerationError(TabstopError):
    """A request failed while it ran."""


class UnavailableError(TabstopError):
    """The model cannot take a request now, and may be able to later."""
