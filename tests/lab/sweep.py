#!/usr/bin/env python3
"""Launches random commands through vramguard on small or busy simulated cards, under both margins. Exits 0 if
each one serves a full context, with the layers, the weights in RAM and the context that the report gave.
"""

import argparse
import json
import math
import random
import re
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from typing import Any

import builder
import simgpu
import trial
from simgpu import LAB

import commands

CARDS = ["1080", "4060", "3060", "5060ti", "3090", "4090", "h100"]
MARGINS = ["1.15", "exact"]
# A cache in RAM is really allocated, so plans are kept within this much.
RAM = "4G"
# The engine rounds each slot's context up to this.
CELL_STEP = 256
# The parts of a model by which its weights in RAM may differ from the report: in our own placement, and in a fitter's.
EXACT, ABOUT = 0.01, 0.1


@dataclass
class Case:
    command: commands.Command
    cards: list[str]
    holds: list[simgpu.Hold]

    def __str__(self) -> str:
        machine = [f"--gpu {card}" for card in self.cards] + ["--hold {}:{}:{}".format(*hold) for hold in self.holds]
        return " ".join([*machine, "--", shlex.join(self.command.words())])


def draw(seed: int) -> Case:
    """Leaves free between 0.5 and 1.4 times the model's size, plus a little, so that most plans are tight."""
    rng = random.Random(seed)
    name = rng.choice(commands.MAIN_MODELS)
    count = rng.choice([1, 1, 1, 2, 2, 3])
    command = commands.draw(rng, name, count)
    if rng.random() < 0.3:
        command.flags = re.sub(r"-ngl \d+ ", "", command.flags)
    if rng.random() < 0.3 and commands.shape(name).trained <= 40960 and "--embeddings" not in command.flags:
        command.flags = re.sub(r"-c \d+", "", command.flags)

    size = (LAB / f"models/{name}.gguf").stat().st_size >> 20
    cards: list[str] = []
    holds: list[simgpu.Hold] = []
    for gpu in range(count):
        share = rng.uniform(1.4, 2) if commands.must_stay_on_gpus(name) else rng.uniform(0.5, 1.4) / count
        free = int(size * share) + rng.randint(800, 2200)
        cards.append(
            rng.choice([card for card in commands.cards_for(name, CARDS) if usable(card) > free][:4] or CARDS[-1:])
        )
        if usable(cards[-1]) > free:
            holds.append(("other", usable(cards[-1]) - free, gpu))
    return Case(command, cards, holds)


def usable(card: str) -> int:
    """The MiB that one program can hold."""
    total, reserved, context = map(int, simgpu.CARDS[card].split()[:3])
    return total - reserved - context


def report(case: Case, guard: list[str], env: dict[str, str]) -> Any:
    with simgpu.machine(case.cards) as box:
        for hold in case.holds:
            box.hold(*hold)
        command = [guard[0], "check", "--format", "json", *guard[1:], *case.command.words()]
        return json.loads(subprocess.run(command, env=box.env | env, capture_output=True, check=False).stdout)


def fault(case: Case, planned: dict[str, Any], result: dict[str, Any]) -> str | None:
    if result["outcome"] not in (trial.SERVED, "loaded"):
        return f"{result['outcome']}: {trial.last_error(result['log'])}"
    if planned["gpu_layers"] not in (None, int(result["layers"].split("/")[0])):
        return f"reported {planned['gpu_layers']} layers, ran {result['layers']}"
    step = CELL_STEP * planned["slots"]
    if not planned["context"] <= result["context"] <= math.ceil(planned["context"] / step) * step:
        return f"reported a context of {planned['context']}, ran {result['context']}"
    if not 0 <= result["slot_context"] - planned["slot_context"] <= CELL_STEP:
        return f"reported {planned['slot_context']} tokens for a request, gave {result['slot_context']}"
    size = (LAB / f"models/{case.command.model}.gguf").stat().st_size / 2**20
    tied = all(tensor[0] != "output.weight" for tensor in commands.shape(case.command.model).tensors)
    least, most = weights_in_ram(result["buffers"], size - skipped_mib(case.command), tied)
    most += adapters_mib(case.command)
    reported, slack = (
        planned["cpu_weights_bytes"] / 2**20,
        size * (EXACT if planned["gpu_layers"] is not None else ABOUT),
    )
    if not least - slack <= reported <= most + slack:
        return f"reported {reported:.0f} MiB of weights in RAM, ran {least:.0f} to {most:.0f}"
    return None


def skipped_mib(command: commands.Command) -> float:
    """The last block of a model that can draft for itself, which the engine does not load."""
    model = commands.shape(command.model)
    last = [tensor for tensor in model.tensors if tensor[0].startswith(f"blk.{model.layers - 1}.")]
    return builder.header({}, last)[1] / 2**20 if model.has("nextn_predict_layers") else 0


def adapters_mib(command: commands.Command) -> float:
    """A LoRA's matrices lie beside those that they adapt, so any part of them may be in RAM."""
    adapters = re.findall(r"--lora (\S+)", command.flags)
    return sum((LAB / "models" / name).stat().st_size for name in adapters) / 2**20


def weights_in_ram(buffers: dict[str, dict[str, float]], size: float, tied: bool) -> tuple[float, float]:
    """Bounds in MiB. The log's mapped buffer spans any tensors on a GPU that lie between two in RAM, so the figure is
    what the GPUs lack of the file; only a tied output matrix, which is in both places, leaves it open.
    """
    weights = {device: kinds.get("model", 0) for device, kinds in buffers.items()}
    on_gpus = sum(mib for device, mib in weights.items() if re.match(r"CUDA\d", device))
    return size - on_gpus, sum(weights.values()) - on_gpus if tied else size - on_gpus


def sweep(binary: str, seeds: range) -> Counter[str]:
    """Counts the verdicts, and the launches that failed."""
    tally: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as home:
        env = {f"XDG_{kind}_HOME": home for kind in ("CONFIG", "CACHE", "STATE")}
        for seed in seeds:
            case = draw(seed)
            results: dict[str, dict[str, Any]] = {}
            for margin in MARGINS:
                # In exec mode no retry can hide a plan that was wrong.
                guard = [binary, "--margin", margin, "--ram", RAM, "--mode", "exec"]
                said = report(case, guard, env)
                problem = "no verdict" if said["verdict"] == "unknown" else None
                if said["planned"]:
                    # Both margins often give the same command, which need run only once.
                    if (final := shlex.join(said["command"])) not in results:
                        words = [*guard, *case.command.words(), "--no-warmup", "-t", "1"]
                        # A draft on the CPU would really compute the prompt, so such a plan is only loaded.
                        fill = all(change["setting"] != "draft" for change in said["changes"])
                        results[final] = trial.run(words, case.cards, case.holds, fill, seconds=300, env=env)
                    problem = fault(case, said["planned"], results[final])
                outcome = "failed" if problem else said["verdict"]
                tally[outcome] += 1
                print(seed, margin, outcome, *([f"({problem}):", case] if problem else []), flush=True)
    return tally


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--guard", required=True, help="the vramguard binary")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=220)
    args = parser.parse_args()
    tally = sweep(args.guard, range(args.first, args.first + args.count))
    print(", ".join(f"{count} {outcome}" for outcome, count in tally.most_common()))
    return tally["failed"] > 0


if __name__ == "__main__":
    sys.exit(main())
