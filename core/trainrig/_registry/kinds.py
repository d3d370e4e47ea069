"""The kinds of component: the hook that gives each, where a config names it, and what the engine hands to it."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

# The fields of a Component that only some of the engine's own machinery reads.
_SPECIAL_FIELDS = ("default", "order", "interval", "device", "launcher", "store", "construct", "every_rank")


@dataclass(frozen=True)
class Kind:
    name: str
    plural: str
    key: str
    """Its place in a config, with dots between the levels."""
    holds: Literal["one", "list", "mapping"] = "one"
    _: KW_ONLY
    supplied: tuple[str, ...] = ()
    """What the engine passes to a target that has a parameter of that name. Part of the public interface."""
    is_users: bool = False
    """It is most often the user's own class or function, and so is never chosen by a plugin's default."""

    @property
    def hook(self) -> str:
        return f"trainrig_{self.plural}"

    @property
    def refused_fields(self) -> tuple[str, ...]:
        return _SPECIAL_FIELDS if self.is_users else ()

    def setting(self, slot: Any, label: str) -> dict[str, Any]:
        """The part of a config that uses the slot. `label` is its key where the place holds a mapping."""
        value = {"one": slot, "list": [slot], "mapping": {label: slot}}[self.holds]
        top, _, inner = self.key.partition(".")
        return {top: {inner: value} if inner else value}

    def snippet(self, slot: str, label: str) -> str:
        """The same as YAML, for a slot that is YAML already."""
        value = {"one": f" {slot}", "list": f"\n  - {slot}", "mapping": f"\n  {label}: {slot}"}[self.holds]
        return self.key.replace(".", ":\n  ") + f":{value}"


_FOR_A_SAMPLER = ("run", "dataset", "data_source", "labels", "label2category", "batch_size", "generator", "model")
_FOR_A_SCHEDULER = ("run", "optimizer", "total_steps", "steps_per_epoch")

KINDS = {
    kind.name: kind
    for kind in (
        Kind("strategy", "strategies", "strategy", supplied=("run", "device")),
        Kind("logger", "loggers", "loggers", "list", supplied=("run",)),
        Kind("sampler", "samplers", "sampler", supplied=_FOR_A_SAMPLER),
        Kind("scheduler", "schedulers", "schedulers", "list", supplied=_FOR_A_SCHEDULER),
        Kind("callback", "callbacks", "callbacks", "list", supplied=("run",)),
        Kind("optimizer", "optimizers", "optimizer", supplied=("run", "params")),
        Kind("model", "models", "model", is_users=True),
        Kind("loss", "losses", "loss", is_users=True),
        Kind("metric", "metrics", "metrics", "mapping", is_users=True),
        Kind("dataset", "datasets", "data.train", is_users=True),
    )
}

ALL_KINDS = (*KINDS, "command", "section", "listener")
"""With what a plugin can give besides components."""


def kind_for_slot(slot_kind: str | None) -> Kind | None:
    """The kind whose components can fill a slot. A DataModule is registered as a data set."""
    return KINDS.get("dataset" if slot_kind == "module" else slot_kind or "")
