#!/usr/bin/env python3
"""Draws random llama-server commands, and measures what they allocate.

draw  prints a command on each line, for seeds from FIRST on
run   reads such lines, or rows measured before, and prints a row for `score.py accuracy` for each
"""

import argparse
import json
import random
import sys

import score
import trial
from score import Row

import commands

CARDS = ["huge"] * 4 + ["huge-hopper"]
OLDER_CARDS = ["huge-pascal", "huge-volta", "huge-turing"]
COMMAND_KEYS = ("model", "build", "gpus", "card", "flags")


def draw(seed: int, names: list[str], cards: list[str], old_builds: bool) -> Row:
    rng = random.Random(seed)
    gpus = rng.choice([1, 1, 1, 2, 2, 3])
    name = names[seed % len(names)]
    command = (commands.draw if old_builds else commands.draw_current)(rng, name, gpus)
    card = rng.choice(commands.cards_for(name, cards))
    return {"model": name, "build": command.build, "gpus": gpus, "card": card, "flags": command.flags}


def measure(row: Row) -> None:
    row = {key: ({"card": "huge"} | row)[key] for key in COMMAND_KEYS}
    command = commands.Command(row["model"], row["build"], row["flags"])
    unfitted = [] if command.build == 6800 else ["-fit", "off"]
    result = trial.run([*command.words(), *unfitted, "--no-warmup", "-t", "1"], [row["card"]] * row["gpus"])
    if result["outcome"] != trial.SERVED:
        print(f"{result['outcome']}: {json.dumps(row)}: {trial.last_error(result['log'])}", file=sys.stderr)
        return
    row |= {"number": score.debian_number()} if command.build == "debian" else {}
    row |= {key: result[key] for key in ("layers", "buffers", "loaded_mib")}
    print(json.dumps(row | {"full_context_mib": result["peak_mib"]}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["draw", "run"])
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=60)
    parser.add_argument("--model", action="append", choices=commands.SHAPES, help="by default, each in turn")
    parser.add_argument("--held-out", action="store_true", help="draw on the shapes in held_out_models.py")
    parser.add_argument("--old-builds", action="store_true", help="draw for builds 6800 and 7880, not Debian's")
    parser.add_argument("--old-cards", action="store_true", help="draw on cards before Ampere too")
    args = parser.parse_args()
    if args.what == "run":
        for line in sys.stdin:
            measure(json.loads(line))
        return
    names = commands.MAIN_MODELS if args.old_builds else commands.CURRENT_MODELS
    names = args.model or (commands.HELD_OUT_MODELS if args.held_out else names)
    for seed in range(args.first, args.first + args.count):
        print(json.dumps(draw(seed, names, CARDS + OLDER_CARDS * args.old_cards, args.old_builds)))


if __name__ == "__main__":
    main()
