"""systemd's own parser reads the units that `vramguard systemd` prints."""

import os
import shlex
import subprocess

import pytest
import simgpu
from launches import LLAMA, MODEL, free_ports

AWKWARD = ["two words", "100% %h", "$HOME ${X}", 'it\'s "quoted"', "back\\slash", ";", "", "é"]


def verify(unit, env):
    """Returns systemd's account of the unit, which it must have read without a complaint."""
    command = ["systemd-analyze", "verify", "--man=no", "--recursive-errors=no", unit]
    quiet = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, check=False)
    assert (quiet.returncode, quiet.stderr) == (0, ""), unit.read_text()
    verbose = os.environ | env | {"SYSTEMD_LOG_LEVEL": "debug"}
    account = subprocess.run(command, env=verbose, capture_output=True, text=True, check=True).stdout
    return [line.strip() for line in account.splitlines()]


def command_of(account):
    """systemd shows it as a shell would quote it, and takes `$$` for `$` only when it starts the service."""
    commands = account[account.index("-> ExecStart:") :]
    [line] = [line.removeprefix("Command Line: ") for line in commands if line.startswith("Command Line: ")]
    return [word.replace("\\$\\$", "$") for word in shlex.split(line)]


@pytest.fixture
def print_unit(guard, env, tmp_path):
    folder = tmp_path / "100% of $my models"
    folder.mkdir()

    def run(*words, **variables):
        with simgpu.machine(["4060"]) as machine:
            command, full_env = [os.path.abspath(guard), "systemd", *words], machine.env | env | variables
            return subprocess.run(command, env=full_env, cwd=folder, capture_output=True, text=True, check=True).stdout

    return run


def test_a_unit_keeps_awkward_text_as_text(print_unit, env, tmp_path):
    words = [str(LLAMA), "-m", str(MODEL), *(word for text in AWKWARD for word in ("--alias", text))]
    unit = tmp_path / "llama-server.service"
    unit.write_text(print_unit("--grace", "5", *words, LLAMA_ARG_ALIAS='5% "of" $it', HF_TOKEN="secret"))
    account = verify(unit, env)
    assert command_of(account)[1:] == ["--grace", "5", *words]
    assert {
        f"WorkingDirectory: {tmp_path}/100% of $my models",
        'Environment: LLAMA_ARG_ALIAS=5% "of" $it',
        "KillMode: mixed",
        "TimeoutStopSec: 20s",
    } <= set(account)
    assert "MemoryMax: infinity" not in account


def test_a_drop_in_replaces_the_command_of_ollamas_unit(print_unit, env, tmp_path):
    ollama = str(simgpu.LAB / "ollama-0.17.0/bin/ollama")
    unit = tmp_path / "ollama.service"
    unit.write_text(f"[Service]\nExecStart={ollama} serve\nRestart=always\n")
    (tmp_path / "ollama.service.d").mkdir()
    drop_in = print_unit(ollama, "serve", OLLAMA_HOST=f"127.0.0.1:{free_ports(1)[0]}")
    (tmp_path / "ollama.service.d/vramguard.conf").write_text(drop_in)
    account = verify(unit, env)
    assert command_of(account)[1:] == [ollama, "serve"]
    assert "KillMode: mixed" in account
