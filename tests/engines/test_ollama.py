"""The real Ollama, on simulated cards, does what the guard plans and foretells."""

import http.server
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import threading
import time
import urllib.request
from contextlib import ExitStack, contextmanager

import ollama_store
import pytest
import simgpu
from simgpu import LAB

OLLAMA = str(LAB / "ollama-0.17.0/bin/ollama")
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
TIMEOUT = 300
LLAMA_8B, QWEN_14B, QWEN_SMALL = "llama-3.1-8b-Q4_K_M", "qwen3-14b-Q4_K_M", "qwen2.5-0.5b-Q8_0"
QWEN_32B, EMBEDDER = "qwen3-32b-Q4_K_M", "bge-m3-F16"


class Server:
    """A running `ollama serve` on a port of its own. `env` is for its clients."""

    def __init__(self, env, log):
        self.env, self.log = env, log

    def ask(self, route, **body):
        data = json.dumps(body).encode() if body else None
        with DIRECT.open(f"http://{self.env['OLLAMA_HOST']}/api/{route}", data, timeout=TIMEOUT) as answer:
            return json.load(answer)

    def load(self, model):
        """Its entry in /api/ps."""
        self.ask("generate", model=model, stream=False)
        return next(entry for entry in self.ask("ps")["models"] if entry["name"] == f"{model}:latest")

    def layers_on_gpu(self):
        """Of the model loaded last."""
        return int(re.findall(r"offloaded (\d+)/\d+ layers", self.log.read_text())[-1])


@contextmanager
def running(command, env, variables, log):
    with log.open("w") as errors:
        process = subprocess.Popen(command, env=env | variables, stderr=errors, start_new_session=True)
    server = Server(env, log)
    try:
        deadline = time.monotonic() + TIMEOUT
        while "Listening on" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        yield server
    finally:
        os.killpg(process.pid, signal.SIGTERM)
        process.wait()


@pytest.fixture
def serve(env, tmp_path):
    """Starts `before`, then `ollama serve`, with `models` in its store and `variables` set for it alone."""
    with ExitStack() as stack:

        def start(cards, models, *before, held=0, **variables):
            box = stack.enter_context(simgpu.machine(cards))
            if held:
                box.hold("browser", held)
            for model in models:
                ollama_store.add(tmp_path / "store", f"{model}:latest", LAB / f"models/{model}.gguf")
            with socket.create_server(("127.0.0.1", 0)) as listener:
                host = f"127.0.0.1:{listener.getsockname()[1]}"
            clean = {name: value for name, value in box.env.items() if not name.startswith("OLLAMA_")}
            variables |= {"MODELS": tmp_path / "store", "NOPRUNE": 1, "NO_CLOUD": 1}
            own = {f"OLLAMA_{name}": str(value) for name, value in variables.items()}
            command = [*before, OLLAMA, "serve"]
            return stack.enter_context(running(command, clean | env | {"OLLAMA_HOST": host}, own, tmp_path / "log"))

        yield start


@contextmanager
def replaying(answers):
    """The address of a server that gives these answers, by route."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(200)
            self.send_header("Connection", "close")
            self.end_headers()
            self.wfile.write(json.dumps(answers[self.path]).encode())

        do_POST = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def check_run(guard, server, model):
    command = [guard, "check", OLLAMA, "run", model]
    return subprocess.run(command, env=server.env, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(("card", "model"), [("4060", LLAMA_8B), ("3060", QWEN_14B)])
def test_the_model_stays_on_the_gpu_with_a_long_context(guard, serve, card, model):
    loaded = serve([card], [model], guard, CONTEXT_LENGTH=32768).load(model)
    assert loaded["size_vram"] == loaded["size"]
    assert loaded["context_length"] >= 16384


def test_a_store_is_planned_over_two_busy_cards_with_several_slots(guard, serve):
    models = ["llama-3.1-8b-Q8_0", "deepseek-v2-lite-Q4_K_M"]
    server = serve(
        ["3060", "4060"], models, guard, "--margin", "exact", held=1200, CONTEXT_LENGTH=65536, NUM_PARALLEL=2
    )
    for model in models:
        loaded = server.load(model)
        assert loaded["size_vram"] == loaded["size"], model


def test_a_large_model_costs_a_small_one_neither_its_context_nor_its_place(guard, serve):
    server = serve(["3090"], [LLAMA_8B, QWEN_32B, EMBEDDER], guard, CONTEXT_LENGTH=65536)
    loaded = server.load(LLAMA_8B)
    assert (loaded["context_length"], loaded["size_vram"]) == (65536, loaded["size"])
    server.ask("embed", model=EMBEDDER, input="a")
    assert {entry["name"] for entry in server.ask("ps")["models"]} == {f"{LLAMA_8B}:latest", f"{EMBEDDER}:latest"}

    tokens, line = re.search(r"fits at a context of (\d+); to give it that, run: (.*)", server.log.read_text()).groups()
    subprocess.run(line.replace("ollama", OLLAMA), shell=True, env=server.env, check=True)
    loaded = server.load(QWEN_32B)
    assert (loaded["context_length"], loaded["size_vram"]) == (int(tokens), loaded["size"])


def test_the_planned_context_can_be_filled(guard, serve):
    server = serve(["4060"], [LLAMA_8B], guard, "--margin", "exact", held=1200, CONTEXT_LENGTH=32768)
    loaded = server.load(LLAMA_8B)
    tokens = loaded["context_length"] - 16
    answer = server.ask(
        "generate", model=LLAMA_8B, prompt="a" * tokens, raw=True, stream=False, options={"num_predict": 1}
    )
    assert loaded["size_vram"] == loaded["size"]
    assert answer["prompt_eval_count"] >= tokens


def test_a_spill_is_foretold_to_the_layer(guard, serve):
    server = serve(["4060"], [LLAMA_8B], CONTEXT_LENGTH=32768)
    checked = check_run(guard, server, LLAMA_8B)
    assert checked.returncode == 1, checked.stdout
    server.load(LLAMA_8B)
    assert f"(about {server.layers_on_gpu()} of 33 layers on the GPU) will spill" in checked.stdout
    assert "is loaded, with" in check_run(guard, server, LLAMA_8B).stdout


@pytest.mark.parametrize(("second", "evicts"), [(QWEN_SMALL, False), ("llama-3.1-8b-Q8_0", True)])
def test_an_eviction_is_foretold(guard, serve, second, evicts):
    server = serve(["3060"], [LLAMA_8B, second])
    server.load(LLAMA_8B)
    checked = check_run(guard, server, second)
    server.load(second)
    assert checked.returncode == 0, checked.stdout
    assert ("will evict" in checked.stdout) == (len(server.ask("ps")["models"]) == 1) == evicts


def test_the_servers_listing_gives_the_figures_that_the_file_does(guard, serve):
    server = serve(["3060"], [QWEN_14B])
    command = [guard, "check", "--format", "json", OLLAMA, "run", QWEN_14B]
    from_file = json.loads(subprocess.run(command, env=server.env, capture_output=True, check=False).stdout)
    shown = server.ask("show", model=QWEN_14B)
    del shown["modelfile"]
    with replaying({"/api/show": shown, "/api/ps": {}, "/api/version": server.ask("version")}) as host:
        checked = subprocess.run(command, env=server.env | {"OLLAMA_HOST": host}, capture_output=True, check=False)
    for figure in ("weights_bytes", "kv_bytes", "compute_bytes"):
        assert json.loads(checked.stdout)["asked"]["gpus"][0][figure] == from_file["asked"]["gpus"][0][figure]


def test_another_name_for_a_loaded_model_evicts_nothing(guard, serve, tmp_path):
    server = serve(["4060"], [LLAMA_8B])
    library = tmp_path / "store/manifests/registry.ollama.ai/library"
    shutil.copytree(library / LLAMA_8B, library / "alias")
    server.load(LLAMA_8B)
    assert "already loaded" in check_run(guard, server, LLAMA_8B).stdout
    checked = check_run(guard, server, "alias")
    assert checked.returncode == 0 and "evict" not in checked.stdout, checked.stdout
    server.ask("generate", model="alias", stream=False)
    assert len(re.findall(r"offloaded \d+/\d+ layers", server.log.read_text())) == 1
