"""A slice of tests/lab/sweep.py."""

import pytest
import sweep


@pytest.mark.parametrize("seed", range(10))
def test_a_random_launch_serves_a_full_context_as_reported(guard, seed):
    tally = sweep.sweep(guard, range(seed, seed + 1))
    assert tally["fits"] + tally["adjusted"] == len(sweep.MARGINS)
