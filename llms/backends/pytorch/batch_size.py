"""How large a step may be on a GPU. Logits and their sampling take most of its memory, so they set the bounds."""

from typing import Self

import attrs

# For each token of the vocabulary: a row of logits as it is made, widened and summed; and one that is sorted and drawn.
_BYTES_TO_SCORE, _BYTES_TO_SAMPLE = 12, 64
# Up to here a GPU's step is bound by reading the weights.
CHEAP_TOKENS = 128


@attrs.frozen
class BatchSize:
    step_tokens: int
    sequences: int

    @classmethod
    def fitting(cls, spare_bytes: int, vocabulary_size: int) -> Self:
        """Each gets half of what the weights and the cache leave.

        The upper bounds are the host's: a keystroke waits for the step under way, and Python handles each sequence.
        """
        rows = spare_bytes // 2 // vocabulary_size
        return cls(_power_of_two(rows // _BYTES_TO_SCORE, 256, 4096), _power_of_two(rows // _BYTES_TO_SAMPLE, 16, 256))

    @property
    def graph_tokens(self) -> int:
        """Enough for every sequence to decode."""
        return max(CHEAP_TOKENS, self.sequences)


def _power_of_two(most: int, lowest: int, highest: int) -> int:
    return 1 << (max(lowest, min(most, highest)).bit_length() - 1)
