"""Keeps the tensors that a hook takes out of a checkpoint although training has changed them, as pruning does."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils import prune

from trainrig._state.compiled import keyed_like, uncompiled_name
from trainrig._state.layers import InitialModuleState

STRIPPED = "trainrig_stripped"
_WHOLE, _MASK = "_orig", "_mask"
"""What torch's pruning appends to a parameter's name."""


def keep_stripped(checkpoint: dict[str, Any], root: nn.Module, initial_module_state: InitialModuleState) -> None:
    saved = keyed_like(root, checkpoint["state_dict"])  # An average may be a copy from before a child was compiled.
    tensors = dict(root.named_parameters()) | dict(root.named_buffers())
    initial_module_state.trained.update(name for name, each in tensors.items() if each.requires_grad)
    pruned = [name + end for name in _pruned(tensors) for end in (_WHOLE, _MASK)]
    kept = {name: saved.get(name, tensors[name]).detach() for name in pruned}  # What is saved may be an average.
    missing = {name: each for name, each in tensors.items() if name not in saved and _is_dense(each)}
    renamed = {each.data_ptr() for each in saved.values() if _is_dense(each)} if missing else set()
    trained = set(map(bare_name, initial_module_state.trained)) if missing else set()
    for name, tensor in missing.items():
        module, own_name = _owner(root, name)
        if tensor.data_ptr() in renamed or own_name in module._non_persistent_buffers_set:
            continue
        if (
            bare_name(name) in trained
            if isinstance(tensor, nn.Parameter)
            else initial_module_state.has_changed(module, own_name)
        ):
            kept[name] = tensor.detach()
    if kept:
        checkpoint[STRIPPED] = kept


def restore_stripped(checkpoint: Mapping[str, Any], root: nn.Module, *, prunes: bool) -> list[str]:
    """Gives their names. Without `prunes`, a layer that is not pruned stays so, with the zeros in its weights."""
    if not (kept := checkpoint.get(STRIPPED)):
        return []
    kept = keyed_like(root, kept)
    unpruned = dict(root.named_parameters()) if prunes else {}
    for name in filter(unpruned.__contains__, _pruned(kept)):
        prune.identity(*_owner(root, name))
    with torch.no_grad():
        for name, tensor in (*root.named_parameters(), *root.named_buffers()):
            if name in kept and _is_dense(tensor) and tensor.shape == kept[name].shape:
                tensor.copy_(kept[name])
            elif name in kept and not isinstance(tensor, nn.Parameter):
                setattr(*_owner(root, name), kept[name].to(tensor.device, copy=True))
    return list(kept)


def apply_masks(root: nn.Module) -> None:
    """Computes the pruned weights, as a forward pass does. Further pruning chooses by them."""
    tensors = dict(root.named_parameters()) | dict(root.named_buffers())
    for name in _pruned(tensors):
        whole = tensors[name + _WHOLE]
        setattr(*_owner(root, name), tensors[name + _MASK].to(whole.dtype) * whole)


def pruned_like(model: nn.Module, state: Mapping[str, Any]) -> Mapping[str, Any]:
    """The same weights, with a mask for exactly those layers that are pruned in the model."""
    own = dict(model.named_parameters()) | dict(model.named_buffers())
    here, there = set(_pruned(own)), set(_pruned(state))
    to_merge, to_split = (there - here) & own.keys(), (here - there) & state.keys()
    if not to_merge and not to_split:
        return state
    changed: Any = OrderedDict(state)
    changed._metadata = getattr(state, "_metadata", None)
    for name in to_merge:
        changed[name] = changed.pop(name + _WHOLE) * changed.pop(name + _MASK).to(state[name + _WHOLE].dtype)
    for name in to_split:
        changed[name + _WHOLE], changed[name + _MASK] = changed.pop(name), torch.ones_like(state[name])
    return changed  # type: ignore[no-any-return]


def bare_name(name: str) -> str:
    """A parameter's name without what pruning and `torch.compile` add to it."""
    return uncompiled_name(name.removesuffix(_WHOLE))


def _pruned(keys: Iterable[Any]) -> list[str]:
    """In the order given, which pruning them again then repeats."""
    names = dict.fromkeys(map(str, keys))
    stems = [name.removesuffix(_WHOLE) for name in names if name.endswith(_WHOLE)]
    return [stem for stem in stems if stem + _MASK in names]


def _owner(root: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, own_name = name.rpartition(".")
    return root.get_submodule(path), own_name


def _is_dense(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not torch.nn.parameter.is_lazy(value)
