"""`engine export`: a run's model as a file that needs no trainrig."""

import os

from trainrig import Command, hookimpl

API_VERSION = 1
FORMATS = (".safetensors", ".pt2", ".onnx")
"""An output with none of these suffixes is a folder for `save_pretrained`."""

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it as it is imported.


@hookimpl
def trainrig_commands() -> list[Command]:
    return [
        Command("export", "trainrig_export._command:export", "Write a run's model for use elsewhere, and check it.")
    ]
