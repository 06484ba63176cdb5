#!/usr/bin/env python3
"""Measures random commands on Debian's ROCm or Vulkan backend, and prints a row for `score.py accuracy` for each.

ROCm's pool grows into whatever is free and gives it back when it must, so its rows hold the least that it runs on.
"""

import argparse
import json
import random
import re
import sys

import score
import trial
from simgpu import LAB

import commands

CARDS = {"rocm": ["huge-vega", "huge-cdna", "huge-rdna2", "huge-rdna3", "huge-rdna4"], "vulkan": ["huge-vulkan"]}
# Vulkan copies every weight through RAM, which takes a second for each gigabyte.
LARGEST_ON_VULKAN = 8 << 30
# A second model or context is counted alike on every backend, and hides the buffers of the first.
SIDE_LOADS = re.compile("--mmproj|--lora|--spec-type|-sm tensor|--moe-cache")


def measure(backend: str, seed: int) -> None:
    rng = random.Random(seed)
    sizes = {name: (LAB / f"models/{name}.gguf").stat().st_size for name in commands.CURRENT_MODELS}
    names = [name for name, size in sizes.items() if backend == "rocm" or size < LARGEST_ON_VULKAN]
    name = names[seed % len(names)]
    gpus = rng.choice([1, 1, 2]) if backend == "rocm" else 1
    while SIDE_LOADS.search(flags := commands.draw_current(rng, name, gpus).flags):
        pass
    card = rng.choice(CARDS[backend])
    words = [*commands.Command(name, backend, flags).words(), "-fit", "off", "--no-warmup", "-t", "1"]
    result = trial.run(words, [card] * gpus, seconds=40, env={"SIMGPU_NO_SLACK": "1"})
    # Only the pool tries again, and some commands also regrow their compute buffer. Those get their slack.
    if backend == "rocm" and result["outcome"] == "answered with an error":
        result = trial.run(words, [card] * gpus, seconds=40)
    if result["outcome"] != trial.SERVED:
        print(f"{result['outcome']}: {card}: {name} {flags}: {trial.last_error(result['log'])}", file=sys.stderr)
        return
    row = {"model": name, "build": backend, "gpus": gpus, "card": card, "flags": flags, "number": score.debian_number()}
    row |= {key: result[key] for key in ("layers", "buffers", "loaded_mib")}
    print(json.dumps(row | {"full_context_mib": result["peak_mib"]}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=CARDS)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int)
    args = parser.parse_args()
    for seed in range(args.first, args.first + args.count):
        measure(args.backend, seed)


if __name__ == "__main__":
    main()
