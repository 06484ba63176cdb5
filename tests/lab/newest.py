#!/usr/bin/env python3
"""Checks the estimate for architectures that are newer than the lab's CUDA builds. Exits 0 if it holds.

Build 9222's `llama-fit-params -fitp on` gives weights, cache and the compute buffer on the CPU, in whole MiB.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import simgpu
from builder import Model
from current_models import gemma4, qwen35
from simgpu import LAB

MIB = 1 << 20
FLAGS = [
    "-c 8192 -np 1",
    "-c 40000 -np 3",
    "-c 32768 -np 2 -fa on -ctk q8_0 -ctv q8_0 -ub 2048",
    "-c 8192 -np 1 -fa off",
]


# fmt: off
MODELS: dict[str, Callable[[], Model]] = {
    "qwen3.5-27b": lambda: qwen35(48, 0, layers=64, embd=5120, ff=17408, heads=24, kv=4, head=256, vocab=248320, ctx=262144),
    "qwen3.5-35b-a3b": lambda: qwen35(32, 256, layers=40, embd=2048, ff=512, heads=16, kv=2, head=256, vocab=248320, ctx=262144),
    "gemma-4-e4b": lambda: gemma4(512, 18, 256, 0, layers=42, embd=2560, ff=10240, heads=8, kv=2, head=512, vocab=262144, ctx=131072, tied=True),
    "gemma-4-26b-a4b": lambda: gemma4(1024, 0, 0, 128, layers=30, embd=2816, ff=2112, heads=16, kv=[8, 8, 8, 8, 8, 2] * 5, head=512, vocab=262144, ctx=262144, tied=True),
    "gemma-4-31b": lambda: gemma4(1024, 0, 0, 0, layers=60, embd=5376, ff=21504, heads=32, kv=[16, 16, 16, 16, 16, 4] * 10, head=512, vocab=262144, ctx=262144, tied=True),
}
# fmt: on


def holds(guard: str, path: Path, flags: str, env: dict[str, str]) -> bool:
    args, engine = ["-m", str(path), *flags.split()], LAB / "llama-9222/bin"
    printed = subprocess.check_output(
        [engine / "llama-fit-params", *args, "-fitp", "on", "--no-repack"], stderr=subprocess.DEVNULL
    )
    weights, cache, doubled_buffer = map(int, printed.split()[-3:])
    with simgpu.machine(["huge"]) as box:
        # Whether the prompt caches would be limited depends on the host's RAM.
        check = [guard, "check", "--keep", "prompt-cache", "--format", "json"]
        command = [*check, str(engine / "llama-server"), *args, "-ngl", "99"]
        asked = json.loads(subprocess.check_output(command, env=box.env | env))["asked"]
    gpu = asked["gpus"][0]
    errors = (
        (gpu["weights_bytes"] + asked["mapped_bytes"]) / MIB - weights,
        gpu["kv_bytes"] / MIB - cache,
        gpu["compute_bytes"] / MIB - doubled_buffer / 2,
    )
    print("{} {}: weights {:+.1f}, cache {:+.1f}, compute {:+.0f} MiB".format(path.stem, flags, *errors))
    # The engine rounds down, and the estimate pads tensors as CUDA does.
    return bool(0 <= errors[0] < 2 and 0 <= errors[1] < 1 and errors[2] >= 0)


def all_hold(guard: str, folder: Path, env: dict[str, str]) -> bool:
    results = []
    for name, build in MODELS.items():
        build().write(path := folder / f"{name}.gguf", merges=1)
        results += [holds(guard, path, flags, env) for flags in FLAGS]
    return all(results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--guard", required=True, help="the vramguard binary")
    guard = parser.parse_args().guard
    with tempfile.TemporaryDirectory() as home:
        return not all_hold(guard, Path(home), {f"XDG_{kind}_HOME": home for kind in ("CONFIG", "CACHE", "STATE")})


if __name__ == "__main__":
    sys.exit(main())
