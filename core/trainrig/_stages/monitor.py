"""Watches one metric: when it has a new value, and which direction is better."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from trainrig._base.errors import ConfigError, never_logged
from trainrig._base.terminal import notice, say
from trainrig._folder.metric_names import Mode, mode_by_name

if TYPE_CHECKING:  # This module stays light, because plugins may import all of trainrig's public names.
    from lightning.pytorch import Trainer

    from trainrig._config.plan.plan import Plan, StagePlan


class Monitor:
    """A validation metric is new after each validation; any other metric, at the end of each epoch.

    Call `start` from `on_train_start`, `after_validation` from `on_validation_end` outside the sanity check, and
    `after_epoch` from `on_train_epoch_end`. Each of those two gives the value if it is new, and otherwise None.
    They raise `ConfigError` as soon as it is clear that nothing tells the direction.
    """

    def __init__(self, name: str, mode: Mode | None = None, *, owner: str = "", fallback: Mode | None = None) -> None:
        """`owner` names the watcher, or its place in the config, in messages. `fallback` is the last resort."""
        self.name, self._owner, self._fallback = name, owner, fallback
        self.mode: Mode = mode or mode_by_name(name) or fallback or "min"
        """If none was given, it is final from the first value on."""
        self.has_direction = bool(mode or mode_by_name(name) or fallback)
        """While this is False, `mode` means nothing."""
        self._is_settled = self._is_unchecked = mode is not None
        self._is_restored = False
        self._is_per_epoch = name.startswith("train")

    def start(self, trainer: Trainer) -> None:
        """Take the direction from the metric, or else from the config's other watchers, or else from the name."""
        self._doubt_inherited_mode(trainer)
        self._check_given_mode(trainer)
        if not self._is_settled and self._find_direction(trainer) and trainer.is_global_zero:
            better, other = ("Higher", "min") if self.mode == "max" else ("Lower", "max")
            say(f"{self._prefix}{better} {self.name} counts as better, by its name. If not, set mode: {other}.")

    def after_validation(self, trainer: Trainer) -> float | None:
        if self.name not in trainer.callback_metrics and not self.name.startswith("val"):
            self._is_per_epoch = True  # It may yet be logged when the epoch ends.
        return None if self._is_per_epoch else self._read(trainer)

    def after_epoch(self, trainer: Trainer) -> float | None:
        return self._read(trainer) if self._is_per_epoch or not trainer.enable_validation else None

    def state_dict(self) -> dict[str, Any]:
        return {"per_epoch": self._is_per_epoch, "mode": self.mode if self._is_settled else None}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._is_per_epoch = state.get("per_epoch", self._is_per_epoch)
        if state.get("mode"):
            self._is_settled = self._is_restored = self._take(state["mode"])

    @property
    def _prefix(self) -> str:
        return f"{self._owner}: " if self._owner else ""

    def _read(self, trainer: Trainer) -> float:
        metrics = trainer.callback_metrics
        if self.name not in metrics:
            raise ConfigError(f"{self._prefix}{never_logged(self.name, metrics)}")
        if not self._is_settled:  # A metric that the sanity check did not log shows itself only now.
            before = self.mode if self.has_direction else None
            if self._take(_mode_of_metric(trainer, self.name)) and self.mode != before and trainer.is_global_zero:
                say(f"{self._prefix}{self.name} says itself that its mode is {self.mode}, which is used.")
            if not self.has_direction:
                raise self._no_direction()
            self._is_settled = True
        self._check_given_mode(trainer)
        self._is_unchecked = False
        return float(metrics[self.name])

    def _find_direction(self, trainer: Trainer) -> bool:
        """Returns whether it was read from a name."""
        from trainrig._build.directions import may_show_later, name_in_code
        from trainrig._build.monitors import mode_in_run, stated_mode

        setup = getattr(trainer, "stage_setup", None)  # A plugin's callback may also run under the stock Trainer.
        stated = stated_mode(setup.objects.plan, setup.stage, self.name) if setup else None
        if self._take(_mode_of_metric(trainer, self.name) or stated):
            return False
        if self._take(mode_by_name(self.name) or mode_by_name(name_in_code(trainer, self.name))):
            return True
        elsewhere = mode_in_run(setup.objects.plan, setup.run.folder, self.name) if setup else None
        if not self._take(elsewhere or self._fallback) and not may_show_later(trainer, self.name):
            raise self._no_direction()
        return False

    def _take(self, mode: Mode | None) -> bool:
        if mode:
            self.mode, self.has_direction = mode, True
        return mode is not None

    def _no_direction(self) -> ConfigError:
        return ConfigError(
            f"{self._prefix}nothing says whether a higher or a lower {self.name} is better. Set mode: max or "
            "mode: min beside the monitor (for a scheduler, among its args)."
        )

    def _doubt_inherited_mode(self, trainer: Trainer) -> None:
        """A mode that was written for another metric counts only if nothing is known of this one."""
        from trainrig._build.monitors import inherits_mode, stated_mode

        setup = getattr(trainer, "stage_setup", None)
        if setup is None or self._is_restored or not inherits_mode(setup.objects.plan, setup.stage):
            return
        keys, stated = setup.stage.keys.checkpoint, stated_mode(setup.objects.plan, setup.stage, self.name)
        if (keys.monitor, keys.mode) == (self.name, self.mode) and stated != self.mode:
            self._fallback, self._is_settled, self._is_unchecked = self.mode, False, False

    def _check_given_mode(self, trainer: Trainer) -> None:
        if not self._is_unchecked:
            return
        own = _mode_of_metric(trainer, self.name)
        self._is_unchecked = own is None
        if own not in (None, self.mode) and trainer.is_global_zero:
            notice(
                f"{self._prefix}the mode is {self.mode}, but {self.name} says that "
                f"{'higher' if own == 'max' else 'lower'} is better, so its worst value counts as the best. If that is "
                f"not meant, set mode: {own} beside the monitor."
            )


def require_direction(trainer: Trainer, name: str, owner: str) -> None:
    """Raise now what a watcher of that name with no mode would raise when its stage starts."""
    Monitor(name, owner=owner)._find_direction(trainer)


def known_modes(trainer: Trainer, plan: Plan, stage: StagePlan, names: Iterable[str]) -> dict[str, Mode]:
    """The directions that the config or the metrics themselves give, for whoever compares runs later."""
    from trainrig._build.directions import name_in_code
    from trainrig._build.monitors import stated_mode

    def mode_of(name: str) -> Mode | None:
        known = stated_mode(plan, stage, name) or _mode_of_metric(trainer, name)
        return known or (None if mode_by_name(name) else mode_by_name(name_in_code(trainer, name)))

    return {name: mode for name in names if (mode := mode_of(name))}


def _mode_of_metric(trainer: Trainer, name: str) -> Mode | None:
    from trainrig._build.directions import known_direction

    higher_is_better = known_direction(trainer, name)
    return None if higher_is_better is None else "max" if higher_is_better else "min"
