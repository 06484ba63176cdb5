"""Real servers that start together on one card."""

from contextlib import ExitStack

import simgpu
from launches import LLAMA, WHOLE_MODEL, free_ports, launch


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
