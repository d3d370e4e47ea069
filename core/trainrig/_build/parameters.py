"""Finds a model's parameters by the names that the user knows."""

from fnmatch import fnmatchcase
from typing import Any

from lightning.pytorch import LightningModule
from torch import nn

from trainrig._base.errors import listed
from trainrig._base.terminal import notice
from trainrig._build.plain import PlainModule
from trainrig._config.plan.plan import StagePlan
from trainrig._state.stripped import bare_name


def named_parameters(module: LightningModule, *, every_name: bool = False) -> dict[str, nn.Parameter]:
    """A plain model's own names, and `loss.` before those of its loss. Tied weights have several names."""
    prefix = "model." if isinstance(module, PlainModule) else ""
    found = module.named_parameters(remove_duplicate=not every_name)
    return {name.removeprefix(prefix): parameter for name, parameter in found}


def is_covered(name: str, pattern: str) -> bool:
    """A pattern that names a submodule covers everything in it, and one that names a parameter holds after pruning."""
    return any(fnmatchcase(each, form) for each in (name, bare_name(name)) for form in (pattern, f"{pattern}.*"))


class Patterns:
    """Matches a stage's patterns."""

    def __init__(self, stage: StagePlan, module: LightningModule) -> None:
        self._stage, self._parameters = stage, named_parameters(module, every_name=True)

    def matching(self, pattern: str, *key: Any) -> set[nn.Parameter]:
        """`key` is the pattern's place in the config."""
        return {self._parameters[name] for name in self._names(pattern, *key)}

    def frozen(self) -> set[nn.Parameter]:
        patterns, parameters = enumerate(self._stage.keys.freeze), self._parameters
        names = {name for index, pattern in patterns for name in self._names(pattern, "freeze", index)}
        frozen = {parameters[name] for name in names}
        if frozen and all(each in frozen or not each.requires_grad for each in parameters.values()):
            raise self._stage.error("this freezes every parameter, which leaves nothing to train.", "freeze")
        if tied := [name for name, each in parameters.items() if each in frozen and name not in names]:
            notice(f"freeze also holds {listed(tied)}, which share their weights with frozen parameters.")
        return frozen

    def _names(self, pattern: str, *key: Any) -> set[str]:
        found = {name for name in self._parameters if is_covered(name, pattern)}
        if not found:
            message = f"no parameter matches {pattern!r}. The parameters: {listed(self._parameters, 12)}."
            raise self._stage.error(message, *key)
        return found
