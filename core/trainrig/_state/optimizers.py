"""What training changes in the attributes of a user's optimizer, such as a count of steps. torch saves none of it."""

from collections.abc import Callable, Sequence

from torch.optim import Optimizer

from trainrig._state.restoring import Rules, restore
from trainrig._state.saving import NOTHING, Saved, changed_state
from trainrig._state.watch import Holder, Watch

_METHODS = ("step", "zero_grad", "add_param_group")
"""Schedulers and the engine replace them on the instance."""


def first_compound(saved: Saved) -> str | None:
    """The label of a saved attribute that holds parts, or lies in one. A reference to torch's `state` is neither."""
    for entry in saved["entries"]:
        (_, path, _), value = entry["place"], entry["value"]
        if path or (type(value) is tuple and value[0] == "row"):
            return str(entry["label"])
    return None


class OptimizerAttributes:
    """They have a watch of their own, since a fit's optimizers end with it and the model's attributes do not."""

    def __init__(self, of_fit: Watch, optimizers: Callable[[], Sequence[Optimizer]]) -> None:
        self._of_fit, self._optimizers, self._watch = of_fit, optimizers, Watch(of_fit.device)
        self._watch.holders, self._watch.landmarks = self._holders, self._landmarks

    def note_as_built(self) -> None:
        left_out = [f"!{holder.label}.{name}" for holder in self._holders() for name in _METHODS]
        self._watch.patterns, self._watch.folders = [*self._of_fit.patterns, *left_out], self._of_fit.folders
        self._watch.look("start")

    def state_dict(self) -> Saved:
        return changed_state(self._watch, is_within_epoch=True) if self._holders() else NOTHING

    def load_state_dict(self, saved: Saved) -> None:
        restore(self._watch, saved or NOTHING, Rules())

    def _holders(self) -> list[Holder]:
        """One with a `state_dict` of its own decides for itself what is saved."""
        return [
            Holder(f"optimizer {index} {type(each).__name__}", type(each).__name__, each)
            for index, each in enumerate(self._optimizers())
            if getattr(type(each), "state_dict", None) is Optimizer.state_dict
            and not type(each).__module__.startswith("torch.")
        ]

    def _landmarks(self) -> dict[str, object]:
        """Whatever is saved elsewhere, or belongs to torch."""
        found = {**self._of_fit.landmarks(), **{each.key: each.value for each in self._of_fit.holders()}}
        for holder in self._holders():
            own = vars(holder.value).items()
            found |= {
                f"{holder.key}.{name}": each
                for name, each in own
                if name in ("state", "param_groups", "defaults") or name.startswith("_optimizer_")
            }
        return found
