"""Real servers stop cleanly, leave no worker, and recover."""

import os
import signal
from pathlib import Path

import ollama_store
import pytest
import simgpu
import trial
from launches import LLAMA, MODEL, TIMEOUT, WHOLE_MODEL, free_ports, launch, wait_until

OLLAMA = simgpu.LAB / "ollama-0.17.0/bin/ollama"


def command_lines(group):
    """Of the live processes in a process group."""
    lines = []
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            if os.getpgid(int(folder.name)) == group:
                lines.append((folder / "cmdline").read_text())
        except OSError:
            continue
    return [line.replace("\0", " ") for line in lines if line]


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_sigterm_gives_llama_servers_clean_exit(send, guard, env):
    [port] = free_ports(1)
    command = [guard, "--mode", "supervise", LLAMA, *WHOLE_MODEL, "--port", port]
    with simgpu.machine(["3090"]) as machine, launch(command, machine.env | env, port) as server:
        server.wait_until_ready()
        assert server.is_serving()
        send(server.process.pid, signal.SIGTERM)
        assert server.process.wait(TIMEOUT) == 0, server.log
        assert "cleaning up before exit" in server.log


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL], ids=lambda stop: stop.name)
def test_ollama_leaves_no_runner(stop, guard, env, tmp_path):
    [port] = free_ports(1)
    ollama_store.add(tmp_path / "store", "llama:8b", MODEL)
    env |= {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_MODELS": str(tmp_path / "store")}
    env |= {"OLLAMA_NOPRUNE": "1", "OLLAMA_NO_CLOUD": "1"}
    with simgpu.machine(["3090"]) as machine, launch([guard, OLLAMA, "serve"], machine.env | env, port) as server:
        wait_until(lambda: trial.call(port, "/api/version"))
        assert trial.call(port, "/api/generate", {"model": "llama:8b", "stream": False}, TIMEOUT)["done"]
        group = server.process.pid
        assert any(" runner " in line for line in command_lines(group))
        server.process.send_signal(stop)
        assert server.process.wait(TIMEOUT) == (0 if stop == signal.SIGTERM else -stop)
        if stop == signal.SIGKILL:
            wait_until(lambda: not command_lines(group))
        assert command_lines(group) == []


def test_vram_taken_between_plan_and_load(guard, env, tmp_path):
    [port] = free_ports(1)
    taken, held_up = tmp_path / "taken", tmp_path / "llama-server"
    held_up.write_text(
        f'#!/bin/sh\nuntil [ "$1" = --help ] || [ -e "{taken}" ]; do sleep 0.1; done\nexec "{LLAMA}" "$@"\n'
    )
    held_up.chmod(0o755)
    command = [guard, "--mode", "supervise", held_up, *WHOLE_MODEL, "--port", port]
    with simgpu.machine(["3060"]) as machine, launch(command, machine.env | env, port) as server:
        wait_until(lambda: "vramguard: fits" in server.log)
        machine.hold("game", 4000)
        taken.touch()
        server.wait_until_ready()
        assert server.is_serving()
        assert server.log.count("ran out of VRAM, as other programs took 4.0 GiB") == 1, server.log
        assert not (Path(env["XDG_STATE_HOME"]) / "vramguard").exists()


def test_a_shortfall_is_measured_and_spares_the_next_launch(guard, env):
    [port] = free_ports(1)
    command = [guard, "--mode", "supervise", LLAMA, *WHOLE_MODEL, "--port", port]
    with simgpu.machine(["3060"]) as machine:
        # A driver that takes 3.5 GiB for each process, which no estimate expects.
        total, reserved, _, rest = simgpu.CARDS["3060"].split(" ", 3)
        (machine.folder / "gpus").write_text(f"{total} {reserved} 3584 {rest}\n")
        for retries in (1, 0):
            with launch(command, machine.env | env, port) as server:
                server.wait_until_ready()
                wait_until(lambda: "vramguard forget" in server.log)
                assert server.is_serving()
                assert server.log.count("ran out of VRAM, though") == retries, server.log
                server.process.terminate()
                assert server.process.wait(TIMEOUT) == 0
