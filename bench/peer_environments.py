"""A separate virtual environment for each peer, because their requirements conflict."""

import subprocess
import sys
from pathlib import Path

PEERS_DIRECTORY = Path(__file__).parents[1] / ".tools" / "peers"


def prepare_peer_interpreter(name: str, *requirements: str) -> Path:
    """Install `requirements` in the environment `name`, created if missing. Return its Python."""
    python = PEERS_DIRECTORY / name / "bin" / "python"
    if not python.exists():
        subprocess.run(
            [sys.executable, "-m", "venv", "--without-pip", PEERS_DIRECTORY / name], check=True
        )
    install_command = [sys.executable, "-m", "uv", "pip", "install", "--quiet"]
    options = ["--compile-bytecode", "--python", python]
    subprocess.run([*install_command, *options, *requirements], check=True)
    return python
