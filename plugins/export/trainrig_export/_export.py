"""Loads a run's model, writes it in the format that the path asks for, and checks the result."""

from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import safetensors.torch
import torch
from torch import nn

from trainrig import ConfigError, Run, RunFailed, notices_once
from trainrig_export import FORMATS, _graphs, _pretrained, _tokenizer
from trainrig_export._example import Example, largest_difference


def write_checked(
    run: Run, overrides: list[str], checkpoint: str | None, path: Path, *, merge: bool, tokenizer: str | None
) -> str:
    """Returns what was checked."""
    with _tokenizer.watching(path.suffix not in FORMATS) as made:
        model = run.load_model(*overrides, checkpoint=checkpoint)
        example = _own_example(model) or Example(*run.example_call(*overrides))
    try:
        expected = example.outputs_of(model)
    except Exception as error:
        error.add_note(
            "The export called the model with a real batch. If forward takes others, set example_input_array."
        )
        raise
    if not expected:
        raise ConfigError("the model's output holds no tensor, so an export could not be checked. Return tensors.")
    if merge or path.suffix != ".safetensors":  # That format keeps the keys of the model that the config builds.
        model = _uncompiled(model)
    if merge:
        model = _pretrained.merged(model)

    remark = ""
    try:
        if path.suffix in (".pt2", ".onnx"):
            found, remark = _graphs.write(model, example, path)
            hint = "Its forward may branch on values, or draw random numbers. Export .safetensors instead."
        elif path.suffix == ".safetensors":
            safetensors.torch.save_model(model, str(path), metadata={"format": "pt"})
            loaded = _emptied_and_loaded(model, path) if merge else _built_anew(run, overrides, path, type(model))
            found = example.outputs_of(loaded)
            hint = "The model has state outside its state_dict. Keep that in persistent buffers, or export .pt2."
        else:
            _, saved = _pretrained.saving_part(model)
            remark = _tokenizer.save(saved, path, made, tokenizer, example.kwargs.get("input_ids"))
            found = example.outputs_of(_pretrained.saved_and_loaded(model, path))
            if (path / _pretrained.BASE_CONFIG).exists():
                remark += f" The adapter needs a base with the settings in {_pretrained.BASE_CONFIG}."
            hint = (
                "Merging may have changed them, as it does where the adapter is on tied weights. Leave out --merge."
                if merge
                else "Part of what was trained is not among what save_pretrained writes. For an adapter, add --merge."
            )
    except (OSError, safetensors.SafetensorError) as error:
        raise RunFailed(f"nothing was exported: {error}") from error
    difference = largest_difference(found, expected, hint)
    result = f"differ by at most {difference:.2g}" if difference else "are the same"
    return f"read back, its outputs for {example.samples} samples {result}.{remark}"


def _own_example(model: nn.Module) -> Example | None:
    """A LightningModule's, in any of the forms that Lightning takes."""
    given: Any = getattr(model, "example_input_array", None)
    if given is None:
        return None
    if isinstance(given, dict):
        return Example("", (), given)
    return Example("", tuple(given) if isinstance(given, list | tuple) else (given,), {})


def _uncompiled(model: nn.Module) -> nn.Module:
    """Without the wrappers of `torch.compile`, which hide a module's class and change its keys."""
    children = dict(model.named_children())
    if "_orig_mod" in children:
        return _uncompiled(children["_orig_mod"])
    for name, child in children.items():
        if (inner := _uncompiled(child)) is not child:
            setattr(model, name, inner)
    return model


def _built_anew(run: Run, overrides: list[str], path: Path, kind: type[nn.Module]) -> nn.Module:
    """The file's user calls no `on_load_checkpoint`. It is called here only if the weights do not fit without it."""
    with notices_once(silent=True):  # They would be about a file that the user has never named.
        if hasattr(kind, "on_load_checkpoint"):
            with suppress(ConfigError), patch.object(kind, "on_load_checkpoint", lambda *_: None):
                return run.load_model(*overrides, checkpoint=path)
        return run.load_model(*overrides, checkpoint=path)


def _emptied_and_loaded(model: nn.Module, path: Path) -> nn.Module:
    """The config builds no merged model."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    safetensors.torch.load_model(model, path)
    return model
