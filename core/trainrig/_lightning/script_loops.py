"""The loops of an attached Trainer: their loaders' place, their metrics, and the moments that only scripts need."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol

from lightning.fabric.utilities.distributed import DistributedSamplerWrapper

from trainrig._lightning.boundaries import Loops
from trainrig._lightning.interception import Handler, intercepted

State = Mapping[str, Any]

_PLACE_OF_FETCHER = ("fetched", "done", "batches", "_batch", "_batch_idx")
_METRICS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")


class Moments(Protocol):
    def loaders_requested(self, split: str, loaders: Sequence[Any]) -> None:
        """Before they are first iterated."""

    def awaits_validation_loaders(self) -> bool:
        """Whether they are needed before `on_train_start`, although Lightning would request them later."""

    def first_iterating(self) -> AbstractContextManager[object]:
        """Around the iteration that Lightning starts as soon as it has the training loaders."""

    def before_training_end(self) -> None: ...


class ScriptLoops(Loops):
    intercepted = staticmethod(intercepted)

    @property
    def epoch(self) -> int:
        return int(self._trainer.current_epoch)

    @property
    def reloads(self) -> bool:
        return bool(self._trainer.reload_dataloaders_every_n_epochs)

    def training_iterators(self) -> Sequence[object]:
        return list(self._fit_loop._combined_loader._iterator.iterators)

    def wrapped_samplers(self, sampler: Any) -> list[Any]:
        return [vars(sampler.dataset)["_sampler"]] if isinstance(sampler, DistributedSamplerWrapper) else []

    def reading_through(self, split: str, stand_ins: Sequence[object]) -> AbstractContextManager[object]:
        combined = (self._fit_loop if split == "train" else self._epoch_loop.val_loop)._combined_loader

        def iterate(stock: Any) -> Any:
            if (self._trainer.evaluating or self._trainer.sanity_checking) == (split == "train"):
                return stock()  # It serves both splits.
            loaders, combined._flattened = combined._flattened, list(stand_ins)
            try:
                return stock()
            finally:
                combined._flattened = loaders

        return intercepted(combined, "__iter__", iterate)

    def place_in_epoch(self) -> State:
        fetcher, mode = self._fit_loop._data_fetcher, self._fit_loop._combined_loader._iterator
        return {
            "fetcher": {name: vars(fetcher)[name] for name in _PLACE_OF_FETCHER if name in vars(fetcher)},
            "mode": {name: vars(mode)[name] for name in ("_idx", "_consumed") if name in vars(mode)},
            "batches": self._epoch_loop.batch_progress.current.ready,  # A step may take any number from the fetcher.
        }

    def enter_epoch_at(self, place: State, iterators: Sequence[object]) -> None:
        vars(self._fit_loop._data_fetcher).update(place["fetcher"])
        vars(self._fit_loop._combined_loader._iterator).update(place["mode"], iterators=list(iterators))
        progress = self._epoch_loop.batch_progress.current
        progress.ready = progress.started = progress.processed = progress.completed = place["batches"]

    @property
    def validation_reload_epoch(self) -> float:
        """Loaders that only the sanity check has asked for count as never built."""
        return self._epoch_loop.val_loop._last_val_dl_reload_epoch  # type: ignore[no-any-return]

    @validation_reload_epoch.setter
    def validation_reload_epoch(self, epoch: float) -> None:
        self._epoch_loop.val_loop._last_val_dl_reload_epoch = epoch

    def scores(self) -> dict[str, float]:
        return {name: float(value) for name, value in self._trainer._logger_connector._callback_metrics.items()}

    def metrics(self) -> dict[str, Any]:
        """Unlike the Trainer's properties, this computes none."""
        return {name: dict(getattr(self._trainer._logger_connector, name)) for name in _METRICS}

    def restore_metrics(self, metrics: State) -> None:
        for name in _METRICS:
            getattr(self._trainer._logger_connector, name).update(metrics[name])

    def also_reporting_to(self, moments: Moments, loops: Loops) -> AbstractContextManager[None]:
        """Enter it before `loops.reporting_to`, so that these moments lie within those."""
        fit, validation = self._fit_loop, self._epoch_loop.val_loop
        iterating = ExitStack()

        def set_up_training(stock: Any) -> None:
            with iterating:
                stock()

        def before_first_iteration(stock: Any) -> None:
            moments.loaders_requested("train", fit._combined_loader.flattened)
            stock()  # What `ckpt_path` loads into a stateful loader is then on record.
            iterating.enter_context(moments.first_iterating())

        def set_up_validation(stock: Any) -> None:
            stock()
            if validation._combined_loader is not None:
                moments.loaders_requested("val", validation._combined_loader.flattened)

        def start_training(stock: Any) -> None:
            if moments.awaits_validation_loaders():
                self._trainer.validating = True
                validation.setup_data()
                self._trainer.training = True
            stock()

        def end_training(stock: Any) -> None:
            moments.before_training_end()
            stock()

        handlers: list[Handler] = [
            (fit, "setup_data", set_up_training),
            (fit, "_load_combined_loader_states", before_first_iteration),
            (validation, "setup_data", set_up_validation),
            (fit, "on_run_start", start_training),
            (fit, "on_run_end", end_training),
        ]
        return loops.intercepting(handlers)
