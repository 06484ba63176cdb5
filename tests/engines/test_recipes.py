"""The commands in docs/recipes.md, as the page has them, and the messages in docs/troubleshooting.md."""

import json
import os
import re
import shlex
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import ollama_store
import pytest
import simgpu
import trial
import yaml

ROOT = Path(__file__).resolve().parents[2]
LLAMA = simgpu.LAB / "llama-7880/bin"
MODELS = simgpu.LAB / "models"
CHECKPOINT = "meta-llama/Llama-3.1-8B-Instruct"
AS_PID_1 = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"]
TIMEOUT = 120


def block(heading):
    """The first code block under a heading."""
    section = (ROOT / "docs/recipes.md").read_text().split(f"\n## {heading}\n")[1]
    return re.search(r"```\w+\n(.*?)```", section, re.DOTALL)[1]


@pytest.fixture
def user(env, guard, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/vramguard").symlink_to(Path(guard).resolve())
    folders = [tmp_path / "bin", LLAMA, simgpu.LAB / "ollama-0.17.0/bin", os.environ["PATH"]]
    return env | {"PATH": ":".join(map(str, folders)), "HF_HUB_OFFLINE": "1"}


@contextmanager
def running(command, env):
    """On an RTX 4060, and in a process group of its own."""
    with simgpu.machine(["4060"]) as machine:
        server = subprocess.Popen(command, env=machine.env | env, stdin=subprocess.DEVNULL, process_group=0)
        try:
            yield server
        finally:
            server.kill()
            server.wait()


def stop_container(unshare):
    """As a container's runtime does: SIGTERM to PID 1 alone."""
    first = Path(f"/proc/{unshare.pid}/task/{unshare.pid}/children").read_text()
    os.kill(int(first), signal.SIGTERM)
    return unshare.wait(TIMEOUT)


def context(port):
    return trial.call(port, "/props", timeout=TIMEOUT)["default_generation_settings"]["n_ctx"]


def test_llama_swap(user, port):
    line = yaml.safe_load(block("llama-swap"))["models"]["llama-8b"]["cmd"]
    with running(shlex.split(line.replace("${PORT}", str(port)).replace("/models", str(MODELS))), user) as server:
        assert trial.wait_until_ready(server, port, TIMEOUT)
        assert context(port) >= 16384
        os.killpg(server.pid, signal.SIGTERM)
        assert server.wait(TIMEOUT) == 0


def test_docker(user, port):
    lines = dict(line.split(" ", 1) for line in block("Docker").splitlines() if line)
    ollama_store.add(Path(user["HOME"]) / ".ollama/models", "llama:8b", MODELS / "llama-3.1-8b-Q4_K_M.gguf")
    env = user | dict([lines["ENV"].split("=")]) | {"OLLAMA_HOST": f"127.0.0.1:{port}"}
    env |= {"OLLAMA_CONTEXT_LENGTH": "32768", "OLLAMA_NOPRUNE": "1", "OLLAMA_NO_CLOUD": "1"}
    with running(AS_PID_1 + json.loads(lines["ENTRYPOINT"]) + json.loads(lines["CMD"]), env) as container:
        deadline = time.monotonic() + TIMEOUT
        while subprocess.run(["ollama", "ps"], env=env, capture_output=True, check=False).returncode:
            assert container.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
        trial.call(port, "/api/generate", {"model": "llama:8b"}, TIMEOUT)
        (loaded,) = trial.call(port, "/api/ps", timeout=TIMEOUT)["models"]
        assert loaded["size_vram"] == loaded["size"]
        assert stop_container(container) == 0


def test_kubernetes(user, port):
    (spec,) = yaml.safe_load(block("Kubernetes"))["spec"]["containers"]
    line = shlex.join(spec["command"] + spec["args"]).replace("8080", str(port)).replace("0.0.0.0", "127.0.0.1")
    command = shlex.split(line.replace("/app", str(LLAMA)).replace("/models", str(MODELS)))
    with running(AS_PID_1 + command, user | {"LLAMA_ARG_NO_WARMUP": "1"}) as container:
        assert trial.wait_until_ready(container, port, TIMEOUT)
        assert context(port) == 32768
        assert stop_container(container) == 0


@pytest.fixture
def shell(user, tmp_path):
    """Runs a script beside the header of Llama 3.1 8B, with a `vllm` that prints its arguments."""
    config = json.loads((ROOT / "tests/fixtures/vllm/configs.json").read_text())["llama-8b"]
    weights = {f"model.layers.{layer}.mlp.up_proj": 218_112_000 for layer in range(32)}
    weights |= {"model.embed_tokens": 525_336_576, "lm_head": 525_336_576}
    tensors, end = {}, 0
    for name, count in weights.items():
        tensors[f"{name}.weight"] = {
            "dtype": "BF16",
            "shape": [count // 4096, 4096],
            "data_offsets": [end, end + 2 * count],
        }
        end += 2 * count
    folder, header = tmp_path / CHECKPOINT, json.dumps(tensors).encode()
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    (tmp_path / "bin/vllm").write_text('#!/bin/sh\necho "$@"\n')
    (tmp_path / "bin/vllm").chmod(0o755)

    def run(script, env):
        command = ["bash", "-ec", script]
        return subprocess.run(command, env=env | user, cwd=tmp_path, capture_output=True, text=True, check=False)

    return run


def test_several_machines(shell):
    def node(rank, held):
        with simgpu.machine(["3090", "3090"]) as machine:
            machine.hold("train.py", held)
            return shell(block("vLLM on several machines"), machine.env | {"RANK": str(rank), "HEAD": "127.0.0.1"})

    idle, busy, full = node(0, 1), node(1, 8000), node(1, 20000)
    assert (idle.returncode, busy.returncode, full.returncode) == (0, 0, 125), (idle, busy, full)
    same = idle.stdout.strip().replace("--node-rank 0", "--node-rank 1")
    assert re.fullmatch(re.escape(same) + r" --headless --gpu-memory-utilization 0\.6\d?\n", busy.stdout)


@pytest.fixture
def deployed(tmp_path):
    (tmp_path / "compose.yaml").write_text(block("vLLM under Compose"))
    (tmp_path / "k8s").mkdir()
    (tmp_path / "k8s/vllm 8b.yaml").write_text(block("vLLM under Kubernetes").replace(CHECKPOINT, "/models/llama"))


def test_a_ci_job(shell, deployed):
    inputs = yaml.safe_load(block("A CI job"))["jobs"]["fits"]["steps"][-1]["with"]
    runner = {name.upper(): value for name, value in inputs.items()} | {"GITHUB_ACTIONS": "true", "ALLOW_CHANGES": ""}
    runner |= {"GPU": "2x4090", "MAP": f"{inputs['map']}\n{CHECKPOINT}=./{CHECKPOINT}", "VRAMGUARD_KEEP": "none"}
    check = shlex.quote(str(ROOT / ".github/action/check"))
    passed = shell(check, runner)
    assert passed.returncode == 0 and passed.stdout.count(" fits ") == 2, passed
    runner["MAX_MODEL_LEN"] = "131072"
    failed = shell(check, runner)
    assert failed.returncode == 1 and failed.stderr.startswith("::error file=compose.yaml,line=2,")
    assert shell(check, runner | {"ALLOW_CHANGES": "true"}).returncode == 0


def test_the_action_installs_only_an_intact_archive(shell, tmp_path):
    name = "vramguard-x86_64-unknown-linux-gnu"
    pack = f"mkdir dist {name}; touch {name}/vramguard; tar -czf dist/{name}.tar.gz {name}"
    assert shell(f"{pack}; cd dist; sha256sum -- *.tar.gz > SHA256SUMS", {}).returncode == 0
    (tmp_path / "bin/gh").write_text('#!/bin/sh\ncase $3 in v[0-9]*) cp "$RUNNER_TEMP"/dist/* . ;; esac\n')
    (tmp_path / "bin/gh").chmod(0o755)
    runner = {"RUNNER_OS": "Linux", "RUNNER_ARCH": "X64", "RUNNER_TEMP": str(tmp_path)}
    runner |= {"GITHUB_ACTION_PATH": str(ROOT), "GITHUB_PATH": str(tmp_path / "path")}
    install = '"$GITHUB_ACTION_PATH/.github/action/install"'
    assert shell(f'{install}; test -f "$(cat path)/vramguard"', runner).returncode == 0
    assert "FAILED" in shell(f"echo >> dist/{name}.tar.gz; {install}", runner).stdout


def test_pre_commit(shell, deployed):
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    hook |= yaml.safe_load(block("pre-commit"))["repos"][0]["hooks"][0]
    assert re.search(hook["files"], "compose.yaml")
    line = f"{hook['entry']} {shlex.join(hook['args'])} compose.yaml k8s/*"
    done = shell(line, {"VRAMGUARD_MAP": f"/models/llama={CHECKPOINT},{CHECKPOINT}={CHECKPOINT}"})
    assert done.returncode == 0, done


def test_troubleshooting_quotes_messages_that_exist():
    source = "".join(file.read_text() for file in (ROOT / "src").rglob("*.rs"))
    ours = (ROOT / "docs/troubleshooting.md").read_text().split("\n## The server's own errors\n")[0]
    quotes = [quote for cell in re.findall(r"^\| (`.*?) \|", ours, re.MULTILINE) for quote in cell.split("`")[1::2]]
    assert quotes
    assert [part for quote in quotes for part in quote.split("…") if part.strip(" :") not in source] == []
