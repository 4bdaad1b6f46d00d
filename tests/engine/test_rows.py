import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from llms.engine import rows


@given(st.integers(1, 5), st.integers(1, 300), st.integers(1, 30), st.integers(1, 30))
def test_a_devices_summary_answers_as_the_whole_rows_do(count, size, summarised, asked):
    logits = torch.randn(count, size, generator=torch.Generator().manual_seed(size)) * 5
    logits[1:2, -1] = torch.nan
    for summary, whole in zip(rows.summarise(logits, summarised), rows.split(logits.numpy(), 1), strict=True):
        assert summary.is_finite == whole.is_finite
        if whole.is_finite:
            np.testing.assert_array_equal(summary.best(asked), whole.best(asked))
            best = int(whole.best(1)[0][0])
            assert summary.logprob(best) == pytest.approx(whole.logprob(best), abs=1e-5)
            assert ("values" in vars(summary)) == (asked > min(summarised, size))  # whether the row was copied
            assert summary.logprob(0) == pytest.approx(whole.logprob(0), abs=1e-5)
