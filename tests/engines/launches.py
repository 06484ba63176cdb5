"""Guarded servers in the background, for the tests of supervision and sharing."""

import os
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress

import simgpu
import trial

LLAMA = simgpu.LAB / "llama-7880/bin/llama-server"
MODEL = simgpu.LAB / "models/llama-3.1-8b-Q4_K_M.gguf"
# Without `--no-warmup`, layers on the CPU would really compute.
WHOLE_MODEL = ["-m", MODEL, "-c", "32768", "-ngl", "99", "--no-warmup"]
TIMEOUT = 120


class Launch:
    def __init__(self, process, log, port):
        self.process, self.port, self._log = process, port, log

    @property
    def log(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode(errors="replace")

    def wait_until_ready(self):
        assert trial.wait_until_ready(self.process, self.port, TIMEOUT), self.log

    def is_serving(self):
        reply = trial.call(self.port, "/completion", {"prompt": [300] * 64, "n_predict": 1}, TIMEOUT)
        return reply["tokens_evaluated"] == 64


def free_ports(count):
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    return ports


@contextmanager
def launch(command, env, port):
    """In a process group of its own, which does not outlive the test."""
    with tempfile.TemporaryFile() as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = subprocess.Popen([str(word) for word in command], env=env, start_new_session=True, **streams)
        try:
            yield Launch(process, log, port)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def wait_until(happened):
    deadline = time.monotonic() + TIMEOUT
    while time.monotonic() < deadline:
        with suppress(OSError):
            if happened():
                return
        time.sleep(0.05)
    raise TimeoutError
