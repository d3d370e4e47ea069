"""The validation that closes a stage off its schedule. A longer stage goes on from before it."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from lightning.pytorch.callbacks import Checkpoint

from trainrig._lightning.trainer import ObservedTrainer
from trainrig._state.digest import digest
from trainrig._state.walk import is_large


class CallbacksBeforeClosing:
    """Early stopping's patience is the usual case. A ModelCheckpoint's state stays, since its files do."""

    def __init__(self, trainer: ObservedTrainer) -> None:
        self._trainer = trainer
        self._before: dict[str, Any] = {}
        self._after: dict[str, str] = {}

    def before_validation(self) -> None:
        self._before = deepcopy(self._states())

    def after_validation(self) -> None:
        after = {key: digest(each) for key, each in self._states().items()} if self._before else {}
        self._after = {
            key: each for key, each in after.items() if key in self._before and each != digest(self._before[key])
        }

    def state_dict(self) -> dict[str, Any] | None:
        """Of the callbacks that the validation has changed, and nothing has since."""
        now = self._states() if self._after else {}
        return {key: self._before[key] for key, each in self._after.items() if digest(now.get(key)) == each} or None

    def load_state_dict(self, before: Mapping[str, Any] | None) -> None:
        self._before = deepcopy(dict(before or {}))
        self.after_validation()

    def _states(self) -> dict[str, Any]:
        states = {x.state_key: x.state_dict() for x in self._trainer.callbacks if not isinstance(x, Checkpoint)}
        return {key: each for key, each in states.items() if each and not is_large(each)}
