"""The estimate against what llama-server was measured to allocate."""

import re

import newest
import score
from simgpu import LAB

LARGE_BATCH = re.compile(r"-ub \d{4}")


def more_rows(large_batch):
    rows = score.read_rows(score.HERE / "measured_more.jsonl")
    return [row for row in rows if bool(LARGE_BATCH.search(row["flags"])) == large_batch]


def test_the_first_set_is_exact_never_under_and_close(guard, env):
    assert score.accuracy(score.read_rows(score.HERE / "measured.jsonl"), guard, LAB / "models", env, (96, 384))


def test_random_commands_are_exact_never_under_and_close(guard, env):
    assert score.accuracy(more_rows(large_batch=False), guard, LAB / "models", env, (96, 384))


def test_random_commands_with_large_batches_are_exact_and_never_under(guard, env):
    """The room left for the allocator's gaps grows with the batch, so these are further over."""
    assert score.accuracy(more_rows(large_batch=True), guard, LAB / "models", env, (256, 1024))


def test_newer_architectures_match_the_engines_own_planner(guard, env, tmp_path):
    assert newest.all_hold(guard, tmp_path, env)
