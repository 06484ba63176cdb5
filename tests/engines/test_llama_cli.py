"""Real llama-cli builds run the rewritten command, with the cache that was planned."""

import json
import re
import subprocess

import pytest
import simgpu
import trial
from launches import MODEL, TIMEOUT


@pytest.mark.parametrize("build", ["7880", "debian"])
def test_a_chat_that_dies_bare_answers_guarded(guard, env, build):
    words = [simgpu.LAB / f"llama-{build}/bin/llama-cli", "-m", MODEL, "-c", "65536", "-ngl", "99", "--no-warmup"]
    words += ["--single-turn", "-p", "a" * 64, "-n", "1", "-v"]
    with simgpu.machine(["4060"]) as box:
        options = {"env": box.env | env, "stdin": subprocess.DEVNULL, "capture_output": True, "timeout": TIMEOUT}
        checked, bare, guarded = [
            subprocess.run([*before, *words], check=False, text=True, errors="replace", **options)
            for before in ([guard, "check", "--format", "json"], [], [guard])
        ]
    planned = json.loads(checked.stdout)["planned"]
    # Build 7880 can crash before it logs why.
    assert bare.returncode != 0
    assert guarded.returncode == 0, guarded.stderr[-3000:]
    assert planned["slots"] == 1 and re.search(r"n_seq_max += 1\n", guarded.stderr)
    assert trial.buffers(guarded.stderr)["CUDA0"]["KV"] == planned["gpus"][0]["kv_bytes"] / 2**20
