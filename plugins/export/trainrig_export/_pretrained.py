"""Hugging Face's folders, and peft's adapters. Those libraries are reached only through the user's model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from trainrig import ConfigError


def merged(model: nn.Module) -> nn.Module:
    adapted = list(_outermost(model, "merge_and_unload"))
    if not adapted:
        raise ConfigError("--merge: the model has no peft adapter that can be merged, as LoRA's can. Leave it out.")
    for name, each in adapted:
        model = _replaced(model, name, each.merge_and_unload())
    return model


def saved_and_loaded(model: nn.Module, folder: Path) -> nn.Module:
    """The model, with what `from_pretrained` makes of the folder in place of what was saved."""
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
    saved.save_pretrained(folder)
    is_adapter = hasattr(saved, "get_base_model")
    loaded = type(saved).from_pretrained(_base_of(saved), folder) if is_adapter else _like(saved, folder)
    return _replaced(model, name, loaded.eval())


def _base_of(adapted: Any) -> nn.Module:
    """As the adapter's user will get it, where that is known."""
    base = adapted.get_base_model()
    source = getattr(base, "name_or_path", "")
    return _like(base, source, config=base.config) if source else adapted.unload()  # type: ignore[no-any-return]


def _like(model: Any, source: Path | str, **arguments: Any) -> Any:
    return type(model).from_pretrained(source, **arguments).to(next(model.parameters()).dtype)


def _outermost(module: nn.Module, method: str, name: str = "") -> Iterator[tuple[str, Any]]:
    if hasattr(module, method):
        yield name, module
        return
    for key, child in module.named_children():
        yield from _outermost(child, method, f"{name}.{key}".removeprefix("."))


def _replaced(model: nn.Module, name: str, new: nn.Module) -> nn.Module:
    if not name:
        return new
    model.set_submodule(name, new)
    return model
