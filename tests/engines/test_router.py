"""Real routers on a simulated RTX 3060 serve what the report says."""

import json
import subprocess
import urllib.error
from contextlib import contextmanager
from pathlib import Path

import pytest
import simgpu
import trial
from launches import TIMEOUT, free_ports, launch, wait_until

MODELS = simgpu.LAB / "models"
pytestmark = pytest.mark.parametrize("build", ["7880", "debian"])
PRESET = f"""version = 1
[*]
ngl = 99
[llama]
model = {MODELS}/llama-3.1-8b-Q4_K_M.gguf
c = 65536
[qwen]
model = {MODELS}/qwen3-14b-Q4_K_M.gguf
ctx-size = 32768
[phi]
model = {MODELS}/phi-4-Q4_K_M.gguf
LLAMA_ARG_CTX_SIZE = 32768
"""


@pytest.fixture
def card(env):
    with simgpu.machine(["3060"]) as box:
        yield box.env | env | trial.SERVER_ENV


def command(build, *flags):
    # Without `--no-warmup`, layers on the CPU would really compute.
    return [str(simgpu.LAB / f"llama-{build}/bin/llama-server"), "--no-warmup", "--offline", *map(str, flags)]


def folder_of(path, files):
    for name, model in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).symlink_to(MODELS / f"{model}.gguf")
    return path


@contextmanager
def router(words, card):
    (port,) = free_ports(1)
    with launch([*words, "--port", port], card, port) as running:
        running.wait_until_ready()
        yield running


def check(guard, words, card):
    done = subprocess.run([guard, "check", "--format", "json", *words], env=card, capture_output=True, check=False)
    return {result["name"]: result for result in json.loads(done.stdout)["results"]}


def statuses(running):
    return {model["id"]: model["status"] for model in trial.call(running.port, "/models")["data"]}


def dies_loading(running, name):
    """By its process, since build 7880 lists a dead model as loading, and can crash before it logs why."""

    def is_dead():
        lists = Path(f"/proc/{running.process.pid}/task").glob("*/children")
        children = [pid for listed in lists for pid in listed.read_text().split()]
        return all(") Z " in Path(f"/proc/{pid}/stat").read_text() for pid in children)

    trial.call(running.port, "/models/load", {"model": name}, TIMEOUT)
    wait_until(lambda: is_dead() or statuses(running)[name]["value"] == "loaded")
    return statuses(running)[name]["value"] != "loaded"


def assert_serves_as_reported(running, name, planned):
    start = len(running.log)
    prompt = [300] * ((planned["context"] - 8) // 64 * 64)
    try:
        reply = trial.call(running.port, "/completion", {"model": name, "prompt": prompt, "n_predict": 1}, TIMEOUT)
    except urllib.error.HTTPError as error:
        pytest.fail(f"{name}: {error.read()}\n{running.log[-3000:]}")
    assert reply["tokens_evaluated"] == len(prompt)
    settings = trial.call(running.port, f"/props?model={name}")["default_generation_settings"]
    assert settings["n_ctx"] == planned["context"]
    assert trial.LAYERS.findall(running.log[start:])[-1] == (str(planned["gpu_layers"]), str(planned["layers"]))


def assert_dies_bare_and_serves_guarded(guard, words, card):
    report = check(guard, words, card)
    assert [result["verdict"] for result in report.values()] == ["adjusted"] * 3
    with router([guard, *words], card) as guarded:
        for name, result in report.items():
            assert_serves_as_reported(guarded, name, result["planned"])
        for name, status in statuses(guarded).items():
            if status["value"] == "loaded":
                trial.call(guarded.port, "/models/unload", {"model": name}, TIMEOUT)
        wait_until(lambda: all(status["value"] == "unloaded" for status in statuses(guarded).values()))
    for name in report:
        with router(words, card) as bare:
            assert dies_loading(bare, name), name


def test_three_presets_that_die_bare_serve_in_turn(guard, card, tmp_path, build):
    (preset := tmp_path / "models.ini").write_text(PRESET)
    assert_dies_bare_and_serves_guarded(guard, command(build, "--models-preset", preset), card)
    assert preset.read_text() == PRESET


def test_a_folder_of_models_that_die_bare_serves_in_turn(guard, card, tmp_path, build):
    files = {"llama.gguf": "llama-3.1-8b-Q8_0", "qwen/model.gguf": "qwen3-14b-Q4_K_M", "phi.gguf": "phi-4-Q4_K_M"}
    words = command(build, "--models-dir", folder_of(tmp_path / "models", files), "-c", 40960, "-ngl", 99)
    assert_dies_bare_and_serves_guarded(guard, words, card)


def test_two_small_models_stay_loaded_together(guard, card, tmp_path, build):
    files = {"a.gguf": "qwen3-4b-Q4_K_M", "b.gguf": "qwen3-4b-Q4_K_M", "c.gguf": "qwen3-4b-Q4_K_M"}
    words = command(build, "--models-dir", folder_of(tmp_path / "models", files), "-c", 12288)
    report = check(guard, words, card)
    with router([guard, *words], card) as guarded:
        loaded = []
        for name, result in report.items():
            assert_serves_as_reported(guarded, name, result["planned"])
            loaded.append([name for name, status in statuses(guarded).items() if status["value"] == "loaded"])
    assert loaded == [["a"], ["a", "b"], ["b", "c"]]


def test_a_model_that_cannot_fit_costs_the_others_nothing(guard, card, tmp_path, build):
    files = {"a.gguf": "qwen3-14b-Q4_K_M", "b.gguf": "qwen3-14b-Q4_K_M", "huge.gguf": "llama-3.3-70b-Q4_K_M"}
    words = command(build, "--models-dir", folder_of(tmp_path / "models", files), "-c", 4096, "-ngl", 99)
    card |= {"VRAMGUARD_KEEP": "layers"}
    report = check(guard, words, card)
    with router([guard, *words], card) as guarded:
        assert report["huge"]["verdict"] == "refused" and dies_loading(guarded, "huge")
        assert_serves_as_reported(guarded, "a", report["a"]["planned"])
        assert not dies_loading(guarded, "b")


def test_a_repositorys_preset_is_planned(guard, card, tmp_path, build):
    if build == "7880":
        pytest.skip("this build takes a repository's preset for one model's flags")
    repository, commit = tmp_path / "models--org--presets", "0" * 40
    for name, text in {"refs/main": commit, f"snapshots/{commit}/preset.ini": PRESET}.items():
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(text)
    card |= {"LLAMA_CACHE": str(tmp_path)}
    words = command(build, "-hf", "org/presets")
    report = check(guard, words, card)
    with router([guard, *words], card) as guarded:
        assert set(statuses(guarded)) == set(report) == {"llama", "phi", "qwen"}
        assert_serves_as_reported(guarded, "phi", report["phi"]["planned"])


def test_each_model_gets_the_arguments_that_were_planned(guard, card, tmp_path, build):
    """The router itself says which models it found, and how it would start them."""
    eight_b, commit = "llama-3.1-8b-Q4_K_M", "0" * 40
    files = {
        "models/plain.gguf": eight_b,
        "models/seeing/model.gguf": "gemma-3-12b-Q4_K_M",
        "models/seeing/mmproj-F16.gguf": "mmproj-gemma-3-12b-F16",
        f"cache/models--org--repo/snapshots/{commit}/model-UD-q4_k_m.gguf": eight_b,
        "cache/org_repo_model.gguf": eight_b,
    }
    folder_of(tmp_path, files)
    (refs := tmp_path / "cache/models--org--repo/refs").mkdir()
    (refs / "main").write_text(commit)
    if build == "7880":
        (tmp_path / "cache/manifest=org=repo=Q4_K_M.json").write_text('{"ggufFile": {"rfilename": "model.gguf"}}')
    text = f"[*]\nngl = 99\ntemp = 0.5\n[own]\nm = {MODELS}/{eight_b}.gguf\nc = 1024\nnkvo = false\n[plain]\nub = 256\n"
    (tmp_path / "models.ini").write_text(text, encoding="utf-8-sig", newline="\r\n")
    card |= {"LLAMA_CACHE": str(tmp_path / "cache")}
    words = command(build, "--models-dir", tmp_path / "models", "--models-preset", tmp_path / "models.ini")
    words += ["-c", "131072"]
    report = check(guard, words, card)
    with router([guard, *words], card) as guarded:
        found = statuses(guarded)
        assert not list(Path(card["SIMGPU_DIR"]).glob(f"proc.{guarded.process.pid}")), "the router holds a context"
    assert set(found) == set(report) == {"org/repo:Q4_K_M", "own", "plain", "seeing"}
    for name, status in found.items():
        again = [guard, "check", "--format", "json", *status["args"]]
        alone = json.loads(subprocess.run(again, env=card, capture_output=True, check=False).stdout)["asked"]
        figures = [
            [estimate[key] for key in ("context", "gpu_layers", "kv_type", "slots")]
            + [estimate["gpus"][0][key] for key in ("weights_bytes", "kv_bytes", "compute_bytes")]
            for estimate in (alone, report[name]["planned"])
        ]
        assert figures[0] == figures[1], name
        assert "0.5" in status["args"]
