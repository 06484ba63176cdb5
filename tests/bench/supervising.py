#!/usr/bin/env python3
"""Prints the memory and CPU that vramguard uses while it supervises an idle llama-server in the lab."""

import argparse
import socket
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tests/lab"))

import simgpu
import trial

LIMIT_MB = 8


def field(file: Path, name: str) -> int:
    return next(int(line.split()[1]) for line in file.read_text().splitlines() if line.startswith(f"{name}:"))


def megabytes(process: Path, kind: str) -> float:
    return field(process / "smaps_rollup", kind) * 1024 / 1e6


def activity(process: Path) -> tuple[int, int]:
    """Clock ticks on a CPU, and times that any thread was woken."""
    ticks = sum(map(int, (process / "stat").read_text().rsplit(")", 1)[1].split()[11:13]))
    return ticks, sum(field(thread, "voluntary_ctxt_switches") for thread in process.glob("task/*/status"))


def report(guard: int, seconds: float) -> bool:
    keeper = int(Path(f"/proc/{guard}/task/{guard}/children").read_text())
    processes = {"guard": Path(f"/proc/{guard}"), "keeper": Path(f"/proc/{keeper}")}
    time.sleep(1)
    before = {name: activity(process) for name, process in processes.items()}
    time.sleep(seconds)
    print(f"{'':8}{'RSS MB':>8}{'PSS MB':>8}{'heap MB':>9}{'CPU ticks':>11}{'wake-ups':>10}   in {seconds:g} s")
    resident, is_idle = 0.0, True
    for name, process in processes.items():
        rss, pss, heap = (megabytes(process, kind) for kind in ("Rss", "Pss", "Anonymous"))
        ticks, wakeups = (now - then for now, then in zip(activity(process), before[name], strict=True))
        print(f"{name:8}{rss:8.1f}{pss:8.1f}{heap:9.1f}{ticks:11}{wakeups:10}")
        resident, is_idle = resident + pss, is_idle and not ticks and not wakeups
    print(f"together {resident:.1f} MB, with shared pages counted once; the target is {LIMIT_MB} MB and no CPU")
    return resident <= LIMIT_MB and is_idle


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--guard", default=ROOT / "target/release/vramguard")
    parser.add_argument("--seconds", type=float, default=10)
    args = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    tool = [simgpu.LAB / "llama-7880/bin/llama-server", "-m", simgpu.LAB / "models/llama-3.1-8b-Q4_K_M.gguf"]
    command = [args.guard, "--config", "/dev/null", "--mode", "supervise", *tool, "--no-warmup", "--port", str(port)]
    with simgpu.machine(["4060"]) as machine:
        guard = subprocess.Popen([str(word) for word in command], env=machine.env, stderr=subprocess.DEVNULL)
        try:
            if not trial.wait_until_ready(guard, port, 120):
                sys.exit("the server did not start; run tests/lab/setup llama-7880 first")
            return 0 if report(guard.pid, args.seconds) else 1
        finally:
            guard.terminate()
            guard.wait()


if __name__ == "__main__":
    sys.exit(main())
