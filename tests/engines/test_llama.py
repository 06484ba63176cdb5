"""Real llama-server builds take the rewritten commands, and serve them."""

import json
import os
import subprocess
import sys

import pytest
import score
import trial
from conftest import ROOT
from simgpu import LAB

MODELS = LAB / "models"
# Between them, these take every rung that llama-server has.
REWRITES = {
    "kv ctx": ("--vram 6.6G", "-m llama-3.1-8b-Q4_K_M.gguf -c 32768 -ngl 99"),
    "split": ("--vram 23G,7G", "-m qwen3-32b-Q4_K_M.gguf -c 8192 -ngl 99 -ts 1,1"),
    "experts": ("--vram 8G", "-m qwen3-30b-a3b-Q4_K_M.gguf -c 8192 -ngl 99"),
    "batch": ("--vram 7G", "-m llama-3.1-8b-Q4_K_M.gguf -c 8192 -ngl 99 -b 8192 -ub 8192"),
    "projector": ("--vram 9G", "-m gemma-3-12b-Q4_K_M.gguf --mmproj mmproj-gemma-3-12b-F16.gguf -c 8192 -ngl 99"),
    "slots": ("--vram 7G", "-m llama-3.1-8b-Q4_K_M.gguf -c 65536 -np 8 -ngl 99"),
    "layers": ("--vram 4G", "-m qwen3-32b-Q4_K_M.gguf -c 8192 -ngl 99"),
    "kv-place": ("--vram 7G --keep layers,ctx", "-m llama-3.1-8b-Q4_K_M.gguf -c 131072 -ngl 99"),
}


def server(build):
    return str(LAB / f"llama-{build}/bin/llama-server")


@pytest.mark.parametrize("build", [5649, 6800, 7880, 9222, "debian"])
@pytest.mark.parametrize("changes", REWRITES)
def test_the_build_accepts_the_rewrite(guard, env, build, changes):
    options, flags = REWRITES[changes]
    run = {"env": os.environ | env | {"LD_LIBRARY_PATH": str(LAB / "lib")}, "cwd": MODELS, "capture_output": True}
    check = [guard, "check", "--format", "json", *options.split(), server(build), *flags.split()]
    report = json.loads(subprocess.run(check, check=False, **run).stdout)
    assert set(changes.split()) <= {change["setting"] for change in report["changes"]}
    assert all(change["written"] for change in report["changes"])
    # `--version` exits 0 only if every argument before it parses.
    parsed = subprocess.run([*report["command"], "--version"], check=False, **run)
    assert parsed.returncode == 0, parsed.stderr


@pytest.mark.parametrize("margin", [[], ["--margin", "exact"]], ids=["default", "exact"])
@pytest.mark.parametrize("cases, idle_mib", [("launches.jsonl", "600"), ("launches_current.jsonl", "512")])
def test_every_launch_serves_a_full_context(guard, margin, cases, idle_mib):
    options = ["--guard", guard, "--cases", score.HERE / cases, "--idle-mib", idle_mib, *margin]
    command = [sys.executable, ROOT / "tests/lab/score.py", "launches", *options]
    scored = subprocess.run(command, capture_output=True, text=True, check=False)
    if scored.returncode and (moved := score.drift(score.read_rows(score.HERE / cases))):
        pytest.xfail(f"{moved}\n{scored.stdout}")
    assert scored.returncode == 0, scored.stdout + scored.stderr


def test_the_readmes_command_dies_bare_and_serves_guarded(guard, env):
    command = [server(7880), "-m", str(MODELS / "llama-3.1-8b-Q4_K_M.gguf"), "-c", "65536", "-ngl", "99", "--no-warmup"]
    assert "cudaMalloc failed: out of memory" in trial.run(command, ["4060"])["log"]
    guarded = trial.run([guard, *command], ["4060"], env=env)
    assert (guarded["outcome"], guarded["layers"]) == ("served a full context", "33/33")
    assert f"-c {guarded['slot_context']}\n" in guarded["log"]
