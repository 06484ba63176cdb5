"""Real servers that start together on one card."""

from contextlib import ExitStack

import simgpu
import trial
from launches import LLAMA, MODEL, TIMEOUT, WHOLE_MODEL, free_ports, launch


def test_three_servers_at_the_same_instant_all_come_up(guard, env):
    """A 3090 holds two of them whole, so the third must give way."""
    for _ in range(10):
        with simgpu.machine(["3090"]) as machine, ExitStack() as stack:
            launches = [
                launch([guard, LLAMA, *WHOLE_MODEL, "--port", port], machine.env | env, port) for port in free_ports(3)
            ]
            servers = [stack.enter_context(each) for each in launches]
            for server in servers:
                server.wait_until_ready()
            assert all(server.process.poll() is None for server in servers)
            assert sorted("vramguard: fits" in server.log for server in servers) == [False, True, True]


def test_a_second_server_leaves_the_first_room_to_fill_its_context(guard, env):
    """A quantised cache is unpacked into scratch, which a server does not hold yet when it is ready."""
    command = [guard, LLAMA, "-m", MODEL, "-c", "131072", "-ngl", "99", "--no-warmup", "-ctk", "q8_0", "-ctv", "q8_0"]
    with simgpu.machine(["3090"]) as machine, ExitStack() as stack:
        servers = []
        for port in free_ports(2):
            servers.append(stack.enter_context(launch([*command, "--port", port], machine.env | env, port)))
            servers[-1].wait_until_ready()
        for server in reversed(servers):
            tokens = trial.call(server.port, "/props")["default_generation_settings"]["n_ctx"] - 64
            reply = trial.call(server.port, "/completion", {"prompt": [300] * tokens, "n_predict": 1}, TIMEOUT)
            assert reply["tokens_evaluated"] == tokens
        assert "which takes more as it is used" in servers[1].log
