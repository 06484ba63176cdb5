"""The estimate against what llama-server was measured to allocate."""

import re

import measure
import newest
import pytest
import score
from simgpu import LAB

LARGE_BATCH = re.compile(r"-ub \d{4}")


def more_rows(large_batch):
    rows = score.read_rows(score.HERE / "measured_more.jsonl")
    return [row for row in rows if bool(LARGE_BATCH.search(row["flags"])) == large_batch]


def current_rows(name, cards=None, large_batch=None):
    rows = score.read_rows(score.HERE / name)
    rows = [row for row in rows if cards is None or row["card"] in cards]
    return [row for row in rows if large_batch in (None, bool(LARGE_BATCH.search(row["flags"])))]


CURRENT = {
    "first": (current_rows("measured_current.jsonl"), (48, 192)),
    "held-out": (current_rows("held_out.jsonl"), (64, 256)),
    "random": (current_rows("measured_current_more.jsonl", measure.CARDS, large_batch=False), (48, 192)),
    "large-batches": (current_rows("measured_current_more.jsonl", measure.CARDS, large_batch=True), (128, 768)),
    "older-cards": (current_rows("measured_current_more.jsonl", measure.OLDER_CARDS), (256, 1024)),
}


@pytest.mark.parametrize("name", CURRENT)
def test_the_current_build_is_exact_never_under_and_close(guard, env, name):
    rows, over_mib = CURRENT[name]
    holds = score.accuracy(rows, guard, LAB / "models", env, over_mib)
    if moved := score.drift(rows):
        pytest.xfail(f"{moved}; they {'still hold' if holds else 'no longer hold'}")
    assert holds


def test_the_first_set_is_exact_never_under_and_close(guard, env):
    assert score.accuracy(score.read_rows(score.HERE / "measured.jsonl"), guard, LAB / "models", env, (96, 384))


def test_random_commands_are_exact_never_under_and_close(guard, env):
    assert score.accuracy(more_rows(large_batch=False), guard, LAB / "models", env, (96, 384))


def test_random_commands_with_large_batches_are_exact_and_never_under(guard, env):
    """The room left for the allocator's gaps grows with the batch, so these are further over."""
    assert score.accuracy(more_rows(large_batch=True), guard, LAB / "models", env, (256, 1024))


def test_newer_architectures_match_the_engines_own_planner(guard, env, tmp_path):
    assert newest.all_hold(guard, tmp_path, env)
