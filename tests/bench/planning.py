"""Times a release build on the lab's models and holds it to its targets. Exits 0 if all hold.

Every figure is the whole process, warm, on simulated cards, so a real driver's start is not in it.
"""

import argparse
import json
import math
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import builder
import models
import ollama_store
import simgpu
from simgpu import LAB

ROOT = Path(__file__).resolve().parents[2]
SERVER = str(LAB / "llama-7880/bin/llama-server")
OLLAMA = str(LAB / "ollama-0.17.0/bin/ollama")
EIGHT_B = str(LAB / "models/llama-3.1-8b-Q4_K_M.gguf")
ROUNDS = 5
Command = Sequence[str]


class Bench:
    def __init__(self, guard: str, scratch: Path, env: dict[str, str]) -> None:
        self.guard, self.scratch, self.missed = guard, scratch, 0
        # The guard finds the simulated NVML through the library path; a preload would tax the commands beside it.
        self.env = {name: value for name, value in env.items() if name != "LD_PRELOAD"} | {"HOME": str(scratch)}

    def ms(self, *commands: Command, runs: int = 40, env: dict[str, str] | None = None) -> list[float]:
        """Median milliseconds. The commands take turns, so that a busy moment weighs on all of them."""
        times: list[list[float]] = [[] for _ in commands]
        results = self.scratch / "times.json"
        for _ in range(ROUNDS if runs > 1 else 3):
            options = ["-N", "-i", f"--warmup={min(runs - 1, 2)}", f"--runs={runs}", f"--export-json={results}"]
            subprocess.run(
                ["hyperfine", *options, *map(shlex.join, commands)],
                env=self.env | (env or {}),
                check=True,
                capture_output=True,
            )
            for kept, result in zip(times, json.loads(results.read_text())["results"], strict=True):
                kept += result["times"]
        return [statistics.median(kept) * 1000 for kept in times]

    def mb(self, command: Command, env: dict[str, str] | None = None) -> float:
        """Peak resident memory. A guard that gave up would be fast for the wrong reason, so that is an error."""
        # The first run asks the tool about itself, and the figure would be the tool's.
        for _ in range(2):
            timed = ["time", "-f", "%M", *command]
            done = subprocess.run(timed, env=self.env | (env or {}), capture_output=True, text=True, check=False)
        if done.returncode or "unchecked" in done.stderr:
            raise SystemExit(f"{shlex.join(command)}:\n{done.stderr}")
        return int(done.stderr.split()[-1]) * 1024 / 1e6

    def plan(self, *command: str | Path) -> list[str]:
        return [self.guard, "--dry-run", *map(str, command)]

    def hold(self, work: str, value: float, unit: str, *, most: float = 0, least: float = 0) -> None:
        holds = value >= least if least else value <= most
        self.missed += not holds
        target = f"at least {least:g}" if least else f"at most {most:g}"
        print(f"{'ok  ' if holds else 'MISS'} {work:66} {value:8.2f} {unit:2}  {target}", flush=True)


def eight_b(bench: Bench) -> None:
    flags = ["-m", EIGHT_B, "-c", "32768"]
    command = bench.plan(SERVER, *flags)
    bench.hold("8B model, rewritten: memory", bench.mb(command), "MB", most=20)
    ours, head = bench.ms(command, ["head", "-c", "7000000", EIGHT_B])
    fitter = str(LAB / "llama-7880/bin/llama-fit-params")
    (theirs,) = bench.ms([fitter, *flags], runs=1, env={"LD_PRELOAD": str(LAB / "lib/libsimgpu.so")})
    bench.hold("8B model, rewritten: time", ours, "ms", most=10)
    bench.hold(f"  against llama-fit-params ({theirs:.0f} ms)", theirs / ours, "×", least=300)
    bench.hold(f"  against head -c 7000000 ({head:.2f} ms)", ours / head, "×", most=2)


def asked_before(bench: Bench) -> None:
    server, model = LAB / "llama-debian/bin/llama-server", LAB / "models/gemma-3-12b-Q4_K_M.gguf"
    (ms,) = bench.ms(bench.plan("--measure", "always", server, "-m", model, "-c", "131072"))
    bench.hold("12B model that the engine was asked about before: time", ms, "ms", most=15)


def shim(bench: Bench) -> None:
    real, shims = bench.scratch / "real", bench.scratch / "shims"
    real.mkdir()
    (real / "llama-server").symlink_to("/bin/true")
    env = {"PATH": f"{shims}:{real}:{bench.env['PATH']}"}
    subprocess.run(
        [bench.guard, "shims", "install", "--dir", shims], env=bench.env | env, check=True, capture_output=True
    )
    through, bare = [[str(folder / "llama-server"), "--version"] for folder in (shims, real)]
    shimmed, alone = bench.ms(through, bare, runs=100, env=env)
    bench.hold("No model, through a shim: time over the bare command", shimmed - alone, "ms", most=1.5)
    tracing = bench.env | env | {"LD_DEBUG": "files"}
    trace = subprocess.run(through, env=tracing, capture_output=True, text=True, check=True)
    bench.hold("  driver libraries loaded", trace.stderr.count("file=libnvidia"), "", most=0)


def synthetic(layers: int = 32, vocab: int = 128256) -> builder.Model:
    return models.dense("llama", layers=layers, embd=4096, ff=14336, heads=32, kv=8, head=128, vocab=vocab, ctx=131072)


def scaling(bench: Bench, work: str, build: Callable[[int], Command]) -> None:
    usual, tenfold = build(1), build(10)
    bench.hold(f"Ten times the {work}: memory", bench.mb(tenfold), "MB", most=30)
    small, large = bench.ms(usual, tenfold, runs=6)
    bench.hold(f"  time ({small:.1f} to {large:.1f} ms)", large / small, "×", most=10)


def growth(bench: Bench) -> None:
    def header(times: int) -> Command:
        model, path = synthetic(), bench.scratch / f"header-{times}.gguf"
        merges = model.keys("")["tokenizer.ggml.merges"]
        # The merges are three fifths of the usual header.
        model.meta |= {f"general.filler.{i}": merges for i in range((times - 1) * 5 // 3)}
        model.write(path)
        return bench.plan("llama-server", "-m", path, "-c", "32768")

    def layers(times: int) -> Command:
        synthetic(layers=32 * times).write(path := bench.scratch / f"layers-{times}.gguf")
        return bench.plan("--ram", "200G", SERVER, "-m", path, "-c", "32768", "-ngl", "999")

    def shards(times: int) -> Command:
        first = models.write_shards(synthetic(), bench.scratch / f"shards-{times}", 4 * times)
        return bench.plan(SERVER, "-m", first, "-c", "32768")

    def store(times: int) -> Command:
        folder = bench.scratch / f"store-{times}"
        for i in range(20 * times):
            copy = bench.scratch / f"stored-{i}.gguf"
            # Each name gets a blob of its own, since names that share one are read once.
            if not copy.exists():
                os.link(bench.scratch / "header-1.gguf", copy)
            ollama_store.add(folder, f"model-{i}:latest", copy)
        return ["env", f"OLLAMA_MODELS={folder}", "OLLAMA_CONTEXT_LENGTH=32768", *bench.plan(OLLAMA, "serve")]

    for work, build in {"header": header, "layers": layers, "shards": shards, "stored models": store}.items():
        scaling(bench, work, build)
    bench.hold("Ollama, a store of 20 models", bench.ms(store(1), runs=6)[0], "ms", most=60)


def checkpoint(folder: Path) -> Path:
    """The 8B model as four safetensors headers."""
    folder.mkdir()
    configs = json.loads((ROOT / "tests/fixtures/vllm/configs.json").read_text())
    (folder / "config.json").write_text(json.dumps(configs["llama-8b"]))
    for shard in range(4):
        entries, end = {}, 0
        for name, shape, _ in synthetic().tensors[shard::4]:
            start, end = end, end + 2 * math.prod(shape)
            entry = {"dtype": "BF16", "shape": shape[::-1], "data_offsets": [start, end]}
            entries[name.replace("blk.", "model.layers.")] = entry
        header = json.dumps(entries).encode()
        (folder / f"model-{shard + 1:05}-of-00004.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    return folder


def other_tools(bench: Bench) -> None:
    library = bench.scratch / ".lmstudio/models/meta/llama-8b"
    library.mkdir(parents=True)
    (library / "llama-8b.gguf").symlink_to(EIGHT_B)
    listing = json.dumps([{"modelKey": "llama-8b", "path": "meta/llama-8b/llama-8b.gguf"}])
    (lms := bench.scratch / "lms").write_text(f"#!/bin/sh\necho '{listing}'\n")
    lms.chmod(0o755)
    commands = {
        "KoboldCpp": bench.plan("koboldcpp", "--model", EIGHT_B, "--contextsize", "32768", "--gpulayers", "99"),
        "vLLM": bench.plan("--vram", "20G", "vllm", "serve", checkpoint(bench.scratch / "checkpoint")),
        "LM Studio": bench.plan(lms, "load", "llama-8b", "-c", "32768", "--gpu", "max"),
    }
    for tool, command in commands.items():
        bench.mb(command)
        bench.hold(f"{tool}, 8B model", bench.ms(command)[0], "ms", most=10)


def router(bench: Bench) -> None:
    (folder := bench.scratch / "routed").mkdir()
    for i in range(20):
        synthetic(layers=20 + i).write(folder / f"model-{i}.gguf")
    command = bench.plan(SERVER, "--models-dir", folder, "-c", "32768")
    bench.mb(command)
    bench.hold("A router of 20 models", bench.ms(command, runs=6)[0], "ms", most=80)


def fit(bench: Bench) -> None:
    (folder := bench.scratch / "hundred").mkdir()
    for i in range(100):
        synthetic(layers=8 + i).write(folder / f"model-{i}.gguf")
    command, env = [bench.guard, "fit", str(folder)], {"PATH": f"{Path(SERVER).parent}:{bench.env['PATH']}"}
    bench.hold("`fit` on 100 models: memory", bench.mb(command, env), "MB", most=40)
    bench.hold("  time", bench.ms(command, runs=2, env=env)[0], "ms", most=400)


def first_launch(bench: Bench) -> None:
    """With nowhere to keep the answer, each launch asks for `--help`."""
    env = {"XDG_CACHE_HOME": os.devnull, "LD_PRELOAD": str(LAB / "lib/libsimgpu.so")}
    ours, theirs = bench.ms(bench.plan(SERVER, "-m", EIGHT_B, "-c", "32768"), [SERVER, "--help"], runs=3, env=env)
    bench.hold(f"A first launch: time over the tool's own --help ({theirs:.0f} ms)", ours - theirs, "ms", most=20)


def deployment(bench: Bench) -> None:
    names = ["llama-3.1-8b-Q4_K_M", "qwen3-14b-Q4_K_M", "gemma-3-12b-Q4_K_M"]
    names += ["qwen3-30b-a3b-Q4_K_M", "gpt-oss-20b-MXFP4"]
    commands = [f"llama-server -m {LAB}/models/{name}.gguf -c {1024 * k}" for name in names for k in range(1, 11)]
    config = bench.scratch / "llama-swap.yaml"
    config.write_text(json.dumps({"models": {f"model-{i}": {"cmd": line} for i, line in enumerate(commands)}}))
    command = [bench.guard, "check", "--gpu", "h100", "--file", str(config)]
    bench.mb(command)
    bench.hold("A file with 50 launches on local models", bench.ms(command, runs=3)[0], "ms", most=300)


def four_cards(bench: Bench) -> None:
    command = bench.plan(SERVER, "-m", LAB / "models/qwen3-next-80b-Q4_K_M.gguf", "-c", "131072", "-ngl", "99")
    bench.mb(command)
    bench.hold("80B MoE model on four cards", bench.ms(command)[0], "ms", most=15)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--guard", default=str(ROOT / "target/release/vramguard"))
    guard = parser.parse_args().guard
    missed = 0
    groups = [
        (["4060"], [eight_b, first_launch, asked_before, shim, growth, other_tools, router, fit, deployment]),
        (["3060", "3060", "4060", "4060"], [four_cards]),
    ]
    for cards, cases in groups:
        with simgpu.machine(cards) as box, tempfile.TemporaryDirectory() as scratch:
            bench = Bench(guard, Path(scratch), box.env)
            for case in cases:
                case(bench)
            missed += bench.missed
    bench.hold("Release binary", os.path.getsize(guard) / 1e6, "MB", most=6)
    return bool(missed or bench.missed)


if __name__ == "__main__":
    sys.exit(main())
