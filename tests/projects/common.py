"""What the tests of configs and those of scripts share."""

import runpy
from pathlib import Path

import numpy as np
import torch

from support import wait_until

HERE = Path(__file__).parent
ENVIRONMENT = {
    "PYTHONPATH": str(HERE / "harness"),
    "CUDA_VISIBLE_DEVICES": "",
    "MPLBACKEND": "agg",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "LIGHTLY_DID_VERSION_CHECK": "True",
    "RAY_USAGE_STATS_ENABLED": "0",
    "PROJ_NETWORK": "OFF",
}
_SYNTHETIC = runpy.run_path(HERE / "synthetic.py")


def write_data(kind, folder):
    """`kind` is a function of synthetic.py."""
    (folder / "data").mkdir()
    _SYNTHETIC[kind](folder / "data", np.random.default_rng(0))


def tally(folder, name):
    """How many batches the callback `Tally` has counted."""
    file = folder / f"{name}.tally"
    return file.stat().st_size if file.exists() else 0


def kill_at(process, folder, name, batches):
    """Returns the process's status."""
    try:
        wait_until(lambda: process.poll() is not None or tally(folder, name) == batches, seconds=600)
    finally:
        process.kill()
        process.wait()
    return process.returncode


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
