"""The settings of a script's run. They are some of a config's keys, and are read and checked as a config's are."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainrig._base.errors import ConfigError, suggest
from trainrig._config.plan.plan import Plan
from trainrig._config.plan.sections import sections_by_name
from trainrig._config.runs.as_trained import plan_to_train
from trainrig._config.schema import CONFIG_KEYS, DEFAULTS
from trainrig._config.sources import Layers, Source, read_layers
from trainrig._config.tree import Node
from trainrig._registry.registry import Registry

_SLOTS = ("callbacks", "loggers", "strategy", "sampler", "schedulers")
_KEYS = ("name", "work_dir", "version", "checkpoint", "stall_seconds", "plugins", "required_plugins", *_SLOTS)
_CHECKPOINT_KEYS = ("every_steps", "every_epochs", "every_seconds", "background", "attributes", "unsafe")
_LEFT_TO_THE_SCRIPT: dict[str, Any] = {"model": "torch.nn:Identity", "callbacks": [], "loggers": []}
_LEFT_TO_THE_SCRIPT |= {DEFAULTS: {"sampler": [], "scheduler": []}}
"""The model only fills its slot, and is never built. The lists keep the installed defaults out."""
_OF_CONFIGS_ALONE = {
    "prepare": "tries a stage before it is built, and a script builds its own. Use Lightning's Tuner there",
    "store": "shards the model, which only a config's run can save",
    "construct": "has a say in how the model is built, and a script builds its own",
    "device": "brings hardware of its own, and a script's Trainer chooses its accelerator itself",
}
"""The fields of a Component that need a config, and why."""


@dataclass(frozen=True)
class Settings:
    resume: bool | None = None
    sources: Sequence[Source] = field(default_factory=tuple)
    """Mappings and `KEY=VALUE` texts. Later ones win."""

    @classmethod
    def of_keywords(cls, keywords: Mapping[str, Any]) -> "Settings":
        if not isinstance(resume := keywords.get("resume"), bool | None):
            raise ConfigError(f"resume is {resume!r}, and should be True or False.")
        return cls(resume, [{key: value for key, value in keywords.items() if key != "resume"}])

    def under(self, other: "Settings") -> "Settings":
        return Settings(self.resume if other.resume is None else other.resume, [*self.sources, *other.sources])

    def layers(self, default_name: str) -> Layers:
        return read_layers([{"name": default_name, **_LEFT_TO_THE_SCRIPT}, *self.sources])

    def plan(self, default_name: str) -> Plan:
        layers = self.layers(default_name)
        given = [*layers.configs[1:], *layers.overrides]
        if problems := [problem for layer in given for problem in _keys_of_configs_alone(layer)]:
            raise ConfigError(*problems)
        if not any(layer.get("plugins") for layer in given):  # A config's message would offer all of a config's keys.
            _refuse_unknown_keys(given)
        plan = plan_to_train(layers, shown=shown_settings)
        if problems := list(_components_of_configs_alone(plan)):
            raise ConfigError(*problems)
        return plan


def name_of_main() -> str:
    """For `attach` and `enable`, in a program that Python itself has started."""
    file = Path(getattr(sys.modules["__main__"], "__file__", None) or "run").absolute()
    return file.parent.name if file.stem == "__main__" else file.stem


def shown_settings(plan: Plan) -> dict[str, Any]:
    """What plugins get as the run's config."""
    return {key: value for key, value in plan.document().items() if key in _KEYS or key not in CONFIG_KEYS}


def replaces(plan: Plan, key: str) -> bool:
    """Whether the settings take the place of the script's own sampler or schedulers. No plugin's default does."""
    return plan.tree.get(key) is not None


def _components_of_configs_alone(plan: Plan) -> Iterator[str]:
    for slot in plan.slots():
        if reason := next(
            (why for name, why in _OF_CONFIGS_ALONE.items() if getattr(slot.component, name, None)), None
        ):
            yield slot.origin.problem(f"{slot.name} cannot serve a script: it {reason}.")
        if getattr(slot.options, "max_restarts", 0):
            yield slot.origin.problem(
                "Lightning starts a script's ranks, and restarts none. Use torchrun --max-restarts."
            )


def _keys_of_configs_alone(layer: Node) -> list[str]:
    problems = [
        node.origin.problem(f"a script decides this itself. The settings of its run are {', '.join(_KEYS)}.")
        for key, node in layer.children().items()
        if key in CONFIG_KEYS and key not in _KEYS
    ]
    for key, node in checkpoint.children().items() if (checkpoint := layer.get("checkpoint")) else ():
        if key not in _CHECKPOINT_KEYS:
            advice = "Its own ModelCheckpoint keeps the best weights." if key in ("monitor", "mode", "top_k") else ""
            advice = advice or suggest(key, _CHECKPOINT_KEYS)
            problems.append(node.origin.problem(f"a script's run has no such setting. {advice}"))
    return problems


def _refuse_unknown_keys(layers: Sequence[Node]) -> None:
    others = [(key, node) for layer in layers for key, node in layer.children().items() if key not in _KEYS]
    known = [*_KEYS, *sections_by_name(Registry())] if others else []
    if unknown := [(key, node) for key, node in others if key not in known]:
        choices = [*known, "resume"]
        raise ConfigError(
            *(
                node.origin.problem(f"a script's run has no such setting. {suggest(key, choices)}")
                if key != "resume"
                else node.origin.problem("write --resume instead.")
                for key, node in unknown
            )
        )
