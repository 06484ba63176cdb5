#!/usr/bin/env python3
"""Holds the cache formulas against the engine's own sizes, for every architecture that it has. Exits 0 if all agree.

llama.cpp's `test-llama-archs` writes a tiny model of each, and `llama-fit-params` sizes it.
Usage: architectures.py GUARD [FLAGS...]
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import simgpu

BIN = simgpu.LAB / "llama-debian/bin"
# The models are tiny, so only a long context shows a fault in whole MiB.
FLAGS = ["-c", "262144", "-np", "1", "-ngl", "99"]


def write_models(folder: Path) -> list[Path]:
    subprocess.run([BIN / "test-llama-archs", "-s", "1", "-o", folder], capture_output=True, check=True)
    return sorted(folder.glob("*.gguf"))


def compare(guard: str, words: list[str], env: Mapping[str, str]) -> str | None:
    """What is wrong, or an empty text if the two agree. `None` if the engine itself rejects the command."""
    ask = [str(BIN / "llama-fit-params"), *words, "-fitp", "on"]
    sized = subprocess.run(ask, env=env, capture_output=True, text=True, check=False)
    if not sized.stdout.startswith("CUDA0"):
        return None
    wanted = int(sized.stdout.split()[2])
    check = [guard, "check", "--format", "json", str(BIN / "llama-server"), *words]
    report = json.loads(subprocess.run(check, env=env, capture_output=True, check=False).stdout)
    if not report["asked"]:
        return f"unjudged: {report['notes'][0]}"
    got = report["asked"]["gpus"][0]["kv_bytes"] >> 20
    return "" if abs(got - wanted) <= 1 else f"{got} MiB of cache, not {wanted}"


def survey(guard: str, models: Sequence[Path], flags: Sequence[str]) -> tuple[int, dict[str, str]]:
    """How many models the engine sized, and the fault of each on which vramguard disagrees."""
    with tempfile.TemporaryDirectory() as home, simgpu.machine(["huge"]) as box, ThreadPoolExecutor(2) as pool:
        # Left to itself, vramguard would ask the engine about some, and be compared with that answer.
        env = box.env | {f"XDG_{kind}_HOME": home for kind in ("CONFIG", "CACHE", "STATE")}
        env["VRAMGUARD_MEASURE"] = "never"
        results = list(pool.map(lambda model: compare(guard, ["-m", str(model), *flags], env), models))
    faults = {model.stem: result for model, result in zip(models, results, strict=True) if result}
    return len(results) - results.count(None), faults


def main(guard: str, flags: Sequence[str]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        sized, faults = survey(guard, write_models(Path(folder)), flags)
    for name, fault in faults.items():
        print(f"{name}: {fault}")
    print(f"{sized - len(faults)} of {sized} models agree")
    return sized > 0 and not faults


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1], sys.argv[2:] or FLAGS))
