"""Asking the engine, against what its server then allocates.

vramguard reads a copy of each model under an architecture's name that nobody knows, so no row of its table applies.
A wrapper around `llama-fit-params` gives the engine the original.
"""

import json
import shlex
import subprocess

import pytest
import score
import simgpu
import trial
from simgpu import LAB

import commands

HEADER_BYTES = 32 << 20
CASES = {
    "gemma-4-e4b-Q4_K_M": ["-c 20000", "-c 49152 -np 3 -ub 1024 -ctk q8_0 -ctv q8_0 -ts 1,2"],
    "granite-4.0-h-tiny-Q4_K_M": ["-c 30000 -ctk q4_0 -ctv q4_0 -ts 3,1"],
    "qwen3.6-27b-mtp-Q4_K_M": ["-c 65536 -np 2 -ts 1,1"],
    "gpt-oss-20b-MXFP4": ["-c 6000 -ngl 13 -fa off --swa-full"],
    "deepseek-v2-lite-Q4_K_M": ["-c 12288 -np 1"],
}


def disguise(name, folder):
    """Returns the server to give vramguard, and the model."""
    real, copy, arch = LAB / f"models/{name}.gguf", folder / "new.gguf", commands.shape(name).arch.encode()
    with real.open("rb") as original, copy.open("wb") as file:
        file.write(original.read(HEADER_BYTES).replace(arch, b"z" * len(arch)).rstrip(b"\0"))
        file.truncate(real.stat().st_size)
    (folder / "llama-server").write_text(f'#!/bin/sh\nexec {score.server("debian")} "$@"\n')
    asker = LAB / "llama-debian/bin/llama-fit-params"
    (folder / "llama-fit-params").write_text(f'#!/bin/sh\necho >>{folder}/asked\nexec {asker} "$@" -m {real}\n')
    for script in folder.glob("llama-*"):
        script.chmod(0o755)
    return folder / "llama-server", copy


@pytest.mark.parametrize("name", CASES)
def test_an_unknown_architecture_gets_its_weights_and_cache_within_a_mib(guard, env, tmp_path, name):
    server, model = disguise(name, tmp_path)
    questions = set()
    for flags in CASES[name]:
        cards = ["huge"] * (1 + ("-ts" in flags))
        real = commands.Command(name, "debian", f"-ngl 99 {flags} -fit off --no-warmup").words()
        logged = trial.run(real, cards, fill=False)["buffers"]
        check = [guard, "check", "--format", "json", server, "-m", model, "-ngl", "99", *shlex.split(flags)]
        with simgpu.machine(cards) as box:
            asked = json.loads(subprocess.run(check, env=box.env | env, capture_output=True, check=False).stdout)[
                "asked"
            ]
        assert asked["source"] == "engine"
        for index, gpu in enumerate(asked["gpus"]):
            buffers = logged[f"CUDA{index}"]
            assert gpu["kv_bytes"] / score.MIB == pytest.approx(buffers.get("KV", 0) + buffers.get("RS", 0), abs=1)
            assert gpu["weights_bytes"] / score.MIB == pytest.approx(buffers["model"], abs=1)
            assert gpu["compute_bytes"] / score.MIB >= buffers["compute"]
        questions.add((tmp_path / "asked").read_text())
    assert len(questions) == 1, "only the first command asks"
