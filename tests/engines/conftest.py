"""Fixtures for the tests against real engines. Run them with tests/engines/run."""

import os
import socket
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tests/lab"))


@pytest.fixture(scope="session")
def guard():
    return os.environ.get("VRAMGUARD_BIN", str(ROOT / "target/release/vramguard"))


@pytest.fixture
def env(tmp_path):
    """Keeps a test away from the user's config, cache and state."""
    home = tmp_path / "home"
    folders = {f"XDG_{kind}_HOME": home / kind.lower() for kind in ("CONFIG", "CACHE", "STATE", "DATA")}
    folders |= {"HOME": home, "XDG_RUNTIME_DIR": home / "run"}
    for folder in folders.values():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return {name: str(folder) for name, folder in folders.items()}


@pytest.fixture
def port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
