"""A server starts beside another that has filled a card."""

import pytest
import trial
from simgpu import LAB

# It leaves the 4060 less than a driver context.
CHAT = [("chat", 7750, 0)]


def command(guard, build, model, flags):
    server = LAB / f"llama-{build}/bin/llama-server"
    return [
        guard,
        "--mode",
        "exec",
        str(server),
        "-m",
        str(LAB / f"models/{model}.gguf"),
        *flags.split(),
        "--no-warmup",
    ]


@pytest.mark.parametrize("build", [7880, "debian"])
def test_an_embedding_server_runs_on_the_cpu(guard, env, build):
    words = command(guard, build, "qwen3-embedding-0.6b-Q8_0", "--embeddings -c 512 -ngl 99")
    result = trial.run(words, ["4060"], CHAT, fill=False, env=env)
    assert (result["outcome"], result["peak_mib"]) == ("loaded", [0])


@pytest.mark.parametrize("build", [7880, "debian"])
def test_a_full_card_is_left_out(guard, env, build):
    words = command(guard, build, "llama-3.1-8b-Q4_K_M", "-c 4096 -ngl 99 -ts 1,1")
    result = trial.run(words, ["4060", "3060"], CHAT, env=env)
    assert (result["outcome"], result["layers"], result["peak_mib"][0]) == (trial.SERVED, "33/33", 0)
