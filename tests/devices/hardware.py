"""The settings that put a run on the device that TEST_DEVICE names: cuda, cpu, or by default the pretend one."""

import os
from pathlib import Path

NAME = os.environ.get("TEST_DEVICE", "fake")
ON_DEVICE = {"accelerator": NAME, "devices": 1}
if NAME == "fake":
    ON_DEVICE["plugins"] = [str(Path(__file__).with_name("pretend_plugin.py"))]
if NAME == "cuda":
    ON_DEVICE["trainer"] = {"deterministic": True}
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # It counts only before the first use of the GPU.
