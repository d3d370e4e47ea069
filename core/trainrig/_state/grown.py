"""The entries of a state dict that a fit has added, resized or removed, such as a memory bank or a teacher's weights.

A newly built model refuses them. So a resume first loads the rest, makes room for them after the start hooks, and
then checks that the model has them all.
"""

from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import nn

from trainrig._base.errors import ConfigError, listed
from trainrig._state.compiled import speller, uncompiled_name
from trainrig._state.digest import digest
from trainrig._state.misfit import has_shape, misshapen_in

Kind = Literal["buffer", "parameter", "frozen", "other", "users"]
"""`other` is no tensor of the model's, or is gone. Only the user's code can put back what is `users`: a parameter that
an optimizer has or that is tied, or a tensor that a hook has taken out of the checkpoint."""
Shapes = dict[str, tuple[int, ...] | None]


def shapes_of(root: nn.Module) -> Shapes:
    """None for a lazy layer's, which takes any."""
    return {name: tuple(each.shape) if has_shape(each) else None for name, each in _tensors(root).items()}


def grown_since(
    built: Shapes, root: nn.Module, state: Mapping[str, Any], optimizers: Sequence[torch.optim.Optimizer]
) -> dict[str, Kind]:
    """`state` is what is being saved."""
    tensors, saved = _tensors(root), {uncompiled_name(str(key)) for key in state}
    grown: dict[str, Kind] = dict.fromkeys(sorted((saved ^ built.keys()) - tensors.keys()), "other")
    new = [name for name, x in tensors.items() if has_shape(x) and built.get(name, ...) not in (None, tuple(x.shape))]
    if not new:
        return grown
    uses = Counter(map(id, tensors.values()))
    uses.update(id(each) for optimizer in optimizers for group in optimizer.param_groups for each in group["params"])
    for name in new:
        if name not in saved or uses[id(tensor := tensors[name])] > 1:
            grown[name] = "users"
        elif isinstance(tensor, nn.Parameter):
            grown[name] = "parameter" if tensor.requires_grad else "frozen"
        else:
            grown[name] = "buffer"
    return grown


def _tensors(root: nn.Module) -> dict[str, torch.Tensor]:
    return {
        uncompiled_name(f"{path}.{name}".lstrip(".")): tensor
        for path, layer in root.named_modules(remove_duplicate=False)
        for name, tensor in (*layer._parameters.items(), *layer._buffers.items())
        if tensor is not None and name not in layer._non_persistent_buffers_set
    }


class Growth:
    """What a checkpoint has that its model did not have when it was built."""

    def __init__(self, root: nn.Module, state: Mapping[str, Any], grown: Mapping[str, Kind], on: torch.device) -> None:
        self._root, self._grown, self._device = root, grown, on
        self._saved = {name: each for key, each in state.items() if (name := uncompiled_name(str(key))) in grown}
        self._was_refused = False

    def loadable(self, state: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """The part to load of a state that the model has refused. None if growth does not explain that."""
        own, given = (
            {uncompiled_name(str(k)): x for k, x in each.items()} for each in (self._root.state_dict(), state)
        )
        misshapen = misshapen_in(given, own).keys()
        misfits = misshapen | ((own.keys() ^ given.keys()) if getattr(self._root, "strict_loading", True) else set())
        if not self._grown or any(self._grown.get(name, "users") == "users" for name in misfits):
            return None
        self._was_refused = True
        rest: Any = OrderedDict((key, x) for key, x in state.items() if uncompiled_name(str(key)) not in misshapen)
        rest._metadata = getattr(state, "_metadata", None)
        return rest  # type: ignore[no-any-return]

    def has_weights_for(self, path: str) -> bool:
        """Whether a layer that training has put there can get all its tensors back."""
        kinds = {kind for name, kind in self._grown.items() if name.startswith((f"{path}.", f"model.{path}."))}
        return bool(kinds) and "users" not in kinds

    def make_room(self) -> None:
        """Gives the layers that exist the tensors that they lack, and resizes their buffers."""
        layers = dict(self._root.named_modules(remove_duplicate=False)) if self._saved else {}
        spell = speller(self._root) if self._saved else str
        for name, value in self._saved.items():
            path, _, own = spell(name).rpartition(".")
            if (layer := layers.get(path)) is None or not isinstance(value, torch.Tensor):
                continue
            kind, present = self._grown[name], layer._buffers.get(own)
            if kind == "buffer" and (present is None or present.shape != value.shape):
                vars(layer).pop(own, None)
                layer.register_buffer(own, value.to(self._device if present is None else present.device, copy=True))
            elif kind in ("parameter", "frozen") and own in layer._parameters and layer._parameters[own] is None:
                layer._parameters[own] = nn.Parameter(value.to(self._device, copy=True), kind == "parameter")

    def check(self) -> None:
        """Once all is restored."""
        if not self._was_refused:
            return
        own = {uncompiled_name(key): each for key, each in self._root.state_dict().items()}
        names = [name for name, kind in self._grown.items() if kind != "users"]
        if lost := [name for name in names if digest(own.get(name)) != digest(self._saved.get(name))]:
            raise ConfigError(
                f"the checkpoint does not fit the model: training has changed {listed(lost, 3)} in a way that cannot "
                "be repeated. Have on_load_checkpoint give the model the layers that it had then."
            )
