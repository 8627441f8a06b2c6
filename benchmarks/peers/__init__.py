"""Scripts that run in a peer's own environment. They take an .npz of arrays and JSON options, and print JSON."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent


def run_peer(peer, task, arrays, **options):
    """The peer's Python is in $D3RLPY_PYTHON or $OBP_PYTHON, or else in .venv-<peer>."""
    python = os.environ.get(f"{peer.upper()}_PYTHON", HERE.parents[1] / f".venv-{peer}" / "bin" / "python")
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/arrays.npz", **arrays)
        command = [python, HERE / f"with_{peer}.py", task, json.dumps(options)]
        return json.loads(
            subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1]
        )
