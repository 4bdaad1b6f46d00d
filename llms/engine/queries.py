"""What a job will ask of a row of logits. It says so beforehand, so that a device can answer for all rows at once."""

from collections.abc import Sequence

import attrs

from llms.engine.adjustments import Edit
from llms.engine.sampler import Sampler


@attrs.frozen
class Draw:
    """One choice's next token."""

    choice: int
    sampler: Sampler
    quantile: float
    edits: Sequence[Edit] = ()


@attrs.frozen
class Query:
    best: int = 0
    """How many of the likeliest tokens."""
    scored: int = 0
    """A token whose logprob is wanted, beside those that are drawn."""
    draws: Sequence[Draw] = ()
