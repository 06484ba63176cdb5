"""The commands that `fit` suggests serve a full context."""

import json
import subprocess

import pytest
import simgpu
import trial
from simgpu import LAB

# The lab's files are holes, so weights in RAM take none of the machine's.
OPTIONS = ["--margin", "exact", "--ram", "64G", "--format", "json"]


@pytest.mark.parametrize(
    ("card", "model"),
    [
        ("4060", "llama-3.1-8b-Q4_K_M"),
        ("3060", "qwen3-14b-Q4_K_M"),
        ("3060", "qwen3.6-35b-a3b-mtp-Q4_K_M"),
        ("4060", "bge-m3-F16"),
    ],
)
def test_a_suggested_command_serves_a_full_context(guard, env, card, model):
    programs = LAB / "llama-debian/bin"
    with simgpu.machine([card]) as box:
        command = [guard, "fit", *OPTIONS, LAB / f"models/{model}.gguf"]
        found = env | {"PATH": f"{programs}:{box.env['PATH']}"}
        (row,) = json.loads(subprocess.check_output(command, env=box.env | found))["models"]
    tool, *args = row["command"]
    result = trial.run([str(programs / tool), *args, "--no-warmup"], [card], env=env)
    assert result["outcome"] == trial.SERVED, row
    assert result["slot_context"] == (int(args[args.index("-c") + 1]) or row["max_context"]["f16"])
