"""Hugging Face's folders, and peft's adapters. Those libraries are reached only through the user's model."""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainrig import ConfigError

_ADAPTER_CONFIG = "adapter_config.json"
BASE_CONFIG = "base_config.json"
"""peft leaves out the labels and sizes. Under the name config.json, transformers would expect whole weights."""


def merged(model: nn.Module) -> nn.Module:
    # A model that peft wraps has the method. One that got its adapter by `add_adapter` has only peft's layers.
    adapted = [
        (name, each)
        for name, each in _outermost(model, "peft_config")
        if hasattr(each, "merge_and_unload") or (not _is_wrapped(each) and any(_outermost(each, "get_base_layer")))
    ]
    if not adapted:
        raise ConfigError("--merge: the model has no peft adapter that can be merged, as LoRA's can. Leave it out.")
    for name, each in adapted:
        whole = each.merge_and_unload() if hasattr(each, "merge_and_unload") else _unloaded(each, merge=True)
        model = _replaced(model, name, whole)
    return model


def saving_part(model: nn.Module) -> tuple[str, Any]:
    """The module whose `save_pretrained` writes all the model's weights, with its name."""
    found = list(_outermost(model, "save_pretrained"))
    if not found:
        raise ConfigError(
            f"--output: a folder is for models that have save_pretrained, and {type(model).__name__} has none. "
            "End the path with .safetensors, .pt2 or .onnx."
        )
    name, saved = found[0]
    inside = set(saved.parameters())
    if others := [key for key, each in model.named_parameters() if each not in inside]:
        raise ConfigError(
            f"--output: save_pretrained would write {name} alone, without {others[0]} and whatever else lies outside "
            "it. End the path with .safetensors, .pt2 or .onnx."
        )
    return name, saved


def saved_and_loaded(model: nn.Module, folder: Path) -> nn.Module:
    """The model, with what `from_pretrained` makes of the folder in place of what was saved."""
    name, saved = saving_part(model)
    saved.save_pretrained(folder)
    base = saved.get_base_model() if _is_wrapped(saved) else None
    if generation := getattr(base, "generation_config", None):  # peft leaves it out.
        generation.save_pretrained(folder)
    _lift_only_adapter(saved, folder)
    is_adapter = any(folder.rglob(_ADAPTER_CONFIG))
    if is_adapter and hasattr(getattr(saved, "config", None), "to_json_file"):
        saved.config.to_json_file(folder / BASE_CONFIG)
    return _replaced(model, name, (_with_adapters(saved, folder) if is_adapter else _like(saved, folder)).eval())


def _lift_only_adapter(saved: Any, folder: Path) -> None:
    """peft puts an adapter that is not called "default" one folder down, where `from_pretrained` would not look."""
    names = list(getattr(saved, "peft_config", ()))
    if len(names) == 1 and (inner := folder / names[0]).is_dir():
        for file in list(inner.iterdir()):
            file.replace(folder / file.name)
        inner.rmdir()


def _with_adapters(adapted: Any, folder: Path) -> nn.Module:
    """The base with the folder's adapters, of which the same ones are active."""
    active = adapted.active_adapters if _is_wrapped(adapted) else adapted.active_adapters()
    names = list(adapted.peft_config) if _is_wrapped(adapted) else active  # transformers saves only the active one.
    first, *others = ((folder / name if (folder / name).is_dir() else folder, name) for name in names)
    loaded = import_module("peft").PeftModel.from_pretrained(_base_of(adapted), *first)
    for other in others:
        loaded.load_adapter(*other)
    if len(active) > 1:
        loaded.base_model.set_adapter(active)
    elif others:
        loaded.set_adapter(active[0])
    return loaded  # type: ignore[no-any-return]


def _base_of(adapted: Any) -> Any:
    """As the adapter's user will get it, where that is known."""
    base = adapted.get_base_model() if _is_wrapped(adapted) else adapted
    if source := getattr(base, "name_or_path", ""):
        # Embeddings that have grown, for added tokens, are among what the adapter's file holds.
        return _like(base, source, config=base.config, ignore_mismatched_sizes=True)
    with torch.no_grad():  # What was trained must come from the folder.
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.zero_()
    return adapted.unload() if hasattr(adapted, "unload") else _unloaded(base, merge=False)


def _is_wrapped(model: nn.Module) -> bool:
    return hasattr(model, "get_base_model")


def _unloaded(model: Any, *, merge: bool) -> Any:
    """Without the layers that peft has put into it. peft offers this only for a model that it has wrapped."""
    for name, layer in list(_outermost(model, "unload_and_optionally_merge_module")):
        plain = layer.unload_and_optionally_merge_module(merge=merge, safe_merge=False, adapter_names=None)
        model.set_submodule(name, plain)
    for name, layer in list(_outermost(model, "get_base_layer")):
        if merge:
            layer.merge()
        model.set_submodule(name, layer.get_base_layer())
    vars(model).pop("peft_config", None)
    vars(model).pop("_hf_peft_config_loaded", None)  # With it, save_pretrained would write the adapter alone.
    return model


def _like(model: Any, source: Path | str, **arguments: Any) -> Any:
    return type(model).from_pretrained(source, **arguments).to(next(model.parameters()).dtype)


def _outermost(module: nn.Module, attribute: str, name: str = "") -> Iterator[tuple[str, Any]]:
    if hasattr(module, attribute):
        yield name, module
        return
    for key, child in module.named_children():
        yield from _outermost(child, attribute, f"{name}.{key}".removeprefix("."))


def _replaced(model: nn.Module, name: str, new: nn.Module) -> nn.Module:
    if not name:
        return new
    model.set_submodule(name, new)
    return model
