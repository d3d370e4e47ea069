"""Lightning's own part of a checkpoint: taken from any Trainer, and given to it in steps."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.migration.utils import _pl_migrate_checkpoint
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.optim.swa_utils import SWALR

from trainrig._lightning.interception import intercepted
from trainrig._state.walk import FRAMEWORKS


def dump(trainer: Trainer) -> dict[str, Any]:
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def has_users_load_hook(callback: Callback) -> bool:
    return not callback.on_load_checkpoint.__module__.startswith(FRAMEWORKS)


class Loading:
    """Lightning loads the optimizers and the counters by itself, once it has been given the checkpoint."""

    def __init__(self, trainer: Trainer, checkpoint: dict[str, Any], path: Path) -> None:
        self._trainer: Any = trainer
        self._connector = trainer._checkpoint_connector
        self._connector._ckpt_path = str(path)
        self.checkpoint = self._connector._loaded_checkpoint = _pl_migrate_checkpoint(checkpoint, str(path))

    def load_model(self) -> None:
        """With the module's `on_load_checkpoint`."""
        self._connector.restore_model()

    def falling_back_on(self, loadable: Callable[[Any], Any]) -> AbstractContextManager[object]:
        """If the model refuses a state dict meanwhile, it is given what `loadable` makes of that, if anything."""

        def load(stock: Callable[..., None], checkpoint: dict[str, Any], *given: Any, **named: Any) -> None:
            try:
                stock(checkpoint, *given, **named)
            except RuntimeError:
                if (rest := loadable(checkpoint["state_dict"])) is None:
                    raise
                stock(checkpoint | {"state_dict": rest}, strict=False)

        return intercepted(self._trainer.strategy, "load_model_state_dict", load)

    def load_components(self) -> None:
        """The DataModule and the callbacks, with their `on_load_checkpoint`."""
        self._connector.restore_datamodule()
        self._connector.restore_callbacks()

    def keep(self, before_hooks: dict[str, Any]) -> None:
        """A second copy for loading again, as the hooks have edited it. The DataModule may have used its state up."""
        own = type(self._trainer.datamodule).__qualname__
        self.kept = before_hooks | containers_copied({key: x for key, x in self.checkpoint.items() if key != own})

    def change(self, **entries: Any) -> None:
        """Replace parts that have yet to be loaded."""
        self.checkpoint |= entries
        self.kept |= containers_copied(entries)

    def load_weights_again(self) -> None:
        self._trainer.strategy.load_model_state_dict(self.kept, strict=self._trainer.lightning_module.strict_loading)

    def load_components_again(self) -> None:
        """Users' load hooks have run, and may not bear a second call. Lightning's own callbacks need one."""
        trainer, self._connector._loaded_checkpoint = self._trainer, self.kept
        self._connector.restore_datamodule()
        for callback in trainer.callbacks if "callbacks" in self.kept else ():
            if not has_users_load_hook(callback):
                callback.on_load_checkpoint(trainer, trainer.lightning_module, self.kept)
        call._call_callbacks_load_state_dict(trainer, self.kept)

    def load_optimizers_again(self) -> None:
        self._connector.restore_optimizers_and_schedulers()
        _restore_swa_scheduler(self._trainer)
        self.checkpoint = self.kept = self._connector._loaded_checkpoint = {}


def averagers(trainer: Trainer) -> list[StochasticWeightAveraging]:
    return [each for each in vars(trainer)["callbacks"] if isinstance(each, StochasticWeightAveraging)]


def is_batch_norm_epoch_next(trainer: Trainer) -> bool:
    """SWA adds it. It neither computes gradients nor clears them, so any step in it uses those of the step before."""
    return any(each.swa_end < trainer.current_epoch < (trainer.max_epochs or 0) for each in averagers(trainer))


def _restore_swa_scheduler(trainer: Trainer) -> None:
    """SWA makes it again only within its own epochs, and not for the one that it adds for BatchNorm."""
    for swa in averagers(trainer):
        if swa._scheduler_state and not trainer.lr_scheduler_configs and trainer.current_epoch > swa.swa_end:
            scheduler: Any = SWALR.__new__(SWALR)  # Its constructor would change the rates.
            scheduler.optimizer, swa._swa_scheduler = trainer.optimizers[0], scheduler
            scheduler.load_state_dict(dict(swa._scheduler_state))
            trainer.lr_scheduler_configs.append(LRSchedulerConfig(scheduler))


def containers_copied(value: Any) -> Any:
    if not isinstance(value, dict | list):
        return value
    copied = value.copy()
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        copied[key] = containers_copied(item)
    if hasattr(value, "_metadata"):
        copied._metadata = value._metadata  # type: ignore[union-attr]
    return copied
