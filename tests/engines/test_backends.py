"""Debian's ROCm and Vulkan backends on simulated cards."""

import pytest
import score
import trial
from simgpu import LAB

import commands


@pytest.mark.parametrize(("backend", "over_mib"), [("rocm", (160, 576)), ("vulkan", (64, 384))])
@pytest.mark.parametrize("kind", ["measured", "held_out"])
def test_the_rows_are_exact_and_never_under(guard, env, backend, over_mib, kind):
    rows = score.read_rows(score.HERE / f"{kind}_backends.jsonl", f'"build": "{backend}"')
    holds = score.accuracy(rows, guard, LAB / "models", env, over_mib)
    if not holds and (drift := score.drift(rows)):
        pytest.xfail(drift)
    assert holds


@pytest.mark.parametrize(
    ("backend", "card", "flags"),
    [
        # Given room, this pool would grow to many times the card.
        ("rocm", "7900xtx", "-c 131072 -fa off"),
        ("vulkan", "3060-vulkan", "-c 131072"),
    ],
)
def test_a_rewritten_command_serves_a_full_context(guard, env, backend, card, flags):
    words = commands.Command("llama-3.1-8b-Q4_K_M", backend, f"{flags} -ngl 99 -np 1 --no-warmup").words()
    result = trial.run([guard, "--margin", "exact", *words], [card], env=env)
    assert result["outcome"] == trial.SERVED, result["log"][-2000:]
    assert result["slot_context"] >= 32768
    assert result["layers"] == "33/33"
