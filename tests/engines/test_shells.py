"""One profile line in real bash, zsh and fish, and shims in a script, on a simulated RTX 4060."""

import os
import pty
import select
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import simgpu
import trial

LLAMA = simgpu.LAB / "llama-7880/bin"
MODEL = simgpu.LAB / "models/llama-3.1-8b-Q4_K_M.gguf"
TOO_LARGE = f"llama-server -m {MODEL} -c 32768 -ngl 99 --no-warmup"
TIMEOUT = 120

PROFILES = {
    "bash": (".bashrc", 'eval "$(vramguard init bash)"'),
    "zsh": (".zshrc", 'eval "$(vramguard init zsh)"'),
    "fish": ("config/fish/config.fish", "vramguard init fish | source"),
}
# Each shell's completion system, and a completion of the tool's own. In zsh they come after our line, the harder order.
COMPLETIONS = {
    "bash": ". /usr/share/bash-completion/bash_completion; complete -W --from-the-tool llama-server",
    "zsh": "setopt rc_quotes; autoload -U compinit; compinit -u; _own() { compadd -- --from-the-tool }; compdef _own llama-server",
    "fish": "complete -c llama-server -l from-the-tool",
}


@pytest.fixture(params=PROFILES)
def shell(request):
    assert shutil.which(request.param), f"these tests need {request.param}"
    return request.param


@pytest.fixture
def user(env, guard, tmp_path):
    """The environment of someone who has installed vramguard and llama.cpp."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/vramguard").symlink_to(Path(guard).resolve())
    # Without this folder, fish's first start reads every manual page in the background.
    (Path(env["XDG_DATA_HOME"]) / "fish/generated_completions").mkdir(parents=True)
    return env | {"PATH": f"{tmp_path}/bin:{LLAMA}:{os.environ['PATH']}", "TERM": "xterm"}


def write_profile(user, shell, more=""):
    name, line = PROFILES[shell]
    profile = Path(user["HOME"]) / name
    profile.parent.mkdir(parents=True, exist_ok=True)
    profile.write_text(f"{line}\n{more}\n")


class Terminal:
    def __init__(self, fd):
        self.fd, self.seen = fd, ""

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def expect(self, text):
        deadline = time.monotonic() + TIMEOUT
        while text not in self.seen:
            ready, _, _ = select.select([self.fd], [], [], max(0, deadline - time.monotonic()))
            assert ready, f"no {text!r} in:\n{self.seen}"
            self.seen += os.read(self.fd, 1 << 16).decode(errors="replace")
        before, _, self.seen = self.seen.partition(text)
        return before


@contextmanager
def terminal(command, env):
    """Runs a command at a terminal, whose closing hangs up all that it started."""
    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    process = subprocess.Popen(["setsid", "--ctty", *command], env=env, cwd=env["HOME"], **streams)
    os.close(theirs)
    try:
        yield Terminal(ours)
    finally:
        os.close(ours)
        process.wait(TIMEOUT)


def assert_serves(command, keys, user, port):
    with simgpu.machine(["4060"]) as machine, terminal(command, machine.env | user) as screen:
        screen.type(keys)
        log = screen.expect("listening on")
        assert log.count("now needs") == 1, log
        assert trial.call(port, "/completion", {"prompt": [1, 2, 3], "n_predict": 1}, TIMEOUT)["tokens_evaluated"] == 3
        screen.type("\x03")
        screen.expect("cleaning up")


def test_the_bare_command_runs_out_of_memory(user, port):
    with simgpu.machine(["4060"]) as machine:
        command = [*TOO_LARGE.split(), "--port", str(port)]
        bare = subprocess.run(command, env=machine.env | user, capture_output=True, timeout=TIMEOUT, check=False)
    assert bare.returncode != 0


def test_one_profile_line_makes_the_plain_command_serve(shell, user, port):
    write_profile(user, shell)
    assert_serves([shell], f"{TOO_LARGE} --port {port}\n", user, port)


def test_a_script_serves_through_the_shims_and_removal_leaves_nothing(user, port):
    data = Path(user["XDG_DATA_HOME"])
    subprocess.run(["vramguard", "shims", "install"], env=user, check=True)
    with_shims = user | {"PATH": f"{data}/vramguard/shims:{user['PATH']}"}
    assert_serves(["sh", "-c", f"{TOO_LARGE} --port {port}"], "", with_shims, port)
    subprocess.run(["vramguard", "shims", "remove"], env=user, check=True)
    assert not (data / "vramguard").exists()


def test_our_completions_and_the_tools_own(shell, user):
    write_profile(user, shell, COMPLETIONS[shell])
    cases = {
        "vramguard che": "vramguard check",
        "vramguard --min-k": "vramguard --min-kv",
        "vramguard check --keep exp": "vramguard check --keep experts",
        "vramguard --quiet kob": "vramguard --quiet koboldcpp",
        "vramguard shims rem": "vramguard shims remove",
        "llama-server --from": "llama-server --from-the-tool",
        "vramguard --quiet llama-server -c 1 --from": "vramguard --quiet llama-server -c 1 --from-the-tool",
        "vramguard check llama-server --from": "vramguard check llama-server --from-the-tool",
    }
    with terminal([shell], os.environ | user) as screen:
        for typed, completed in cases.items():
            # Ctrl-A goes back to put `echo` in front, so the line is shown and not run.
            screen.type(f"{typed}\t\x01echo BE''GIN \x05 E''ND\n")
            screen.expect("BEGIN ")
            assert screen.expect(" END") == completed
