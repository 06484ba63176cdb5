#!/usr/bin/env python3
"""Measures what llama-server allocates for random commands, and prints a row for `score.py accuracy` for each."""

import argparse
import json
import random
import sys

import score
import trial

import commands

CARDS = ["huge"] * 4 + ["huge-pascal", "huge-volta", "huge-turing", "huge-hopper"]


def measure(command: commands.Command, card: str, gpus: int) -> None:
    unfitted = ["-fit", "off"] if command.build != 6800 else []
    result = trial.run([*command.words(), *unfitted, "--no-warmup", "-t", "1"], [card] * gpus, seconds=30)
    if result["outcome"] != trial.SERVED:
        print(f"{result['outcome']}: {gpus} x {card}: {command}: {trial.last_error(result['log'])}", file=sys.stderr)
        return
    row = {"model": command.model, "build": command.build, "gpus": gpus, "card": card, "flags": command.flags}
    row |= {"number": score.debian_number()} if command.build == "debian" else {}
    row |= {key: result[key] for key in ("layers", "buffers", "loaded_mib")}
    print(json.dumps(row | {"full_context_mib": result["peak_mib"]}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int)
    parser.add_argument("--model", action="append", choices=commands.CURRENT_MODELS, help="by default, each in turn")
    parser.add_argument("--old", action="store_true", help="measure builds 6800 and 7880, not Debian's")
    args = parser.parse_args()
    names = args.model or (commands.MAIN_MODELS if args.old else commands.CURRENT_MODELS)
    draw = commands.draw if args.old else commands.draw_current
    for seed in range(args.first, args.first + args.count):
        rng = random.Random(seed)
        gpus = rng.choice([1, 1, 1, 2, 2, 3])
        name = names[seed % len(names)]
        measure(draw(rng, name, gpus), rng.choice(commands.cards_for(name, CARDS)), gpus)


if __name__ == "__main__":
    main()
