"""Makes one fit of a Trainer resumable. It follows the loops and watches the objects, for save.py and resume.py."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from typing_extensions import override

from trainrig._lightning.patches import convert_lottery_ticket, lottery_ticket
from trainrig._state.cudnn_dropout import cudnn_dropout_state, has_cudnn_dropout
from trainrig._state.grown import shapes_of
from trainrig._state.module_state import HIDDEN, frozen_names, users_model
from trainrig._state.optimizers import OptimizerAttributes
from trainrig._state.randomness import rng_state
from trainrig._state.restoring import Rules, Takes, restore, takes_all
from trainrig._state.saving import Saved, outline
from trainrig._state.walk import FRAMEWORKS, forget_classes, is_stateful
from trainrig._state.watch import Cause, Holder, holders_of_modules, tensors_of
from trainrig._trainer.parts import Client, Fit, Part, Phase, RunningFit
from trainrig._trainer.resume import Resume, SavedFit
from trainrig._trainer.save import Save


class ResumableFit(RunningFit):
    def __init__(self, fit: Fit, client: Client, saved: SavedFit | None = None, inherited: Saved | None = None) -> None:
        """`inherited` is the observed state that the fit before has left, if another process ran that."""
        super().__init__(fit, client)
        self._trainer, self._watch = fit.trainer, fit.watch
        self.save, self.resume = Save(self), Resume(self, saved) if saved else None
        self._inherited = inherited
        self.of_optimizers = OptimizerAttributes(fit.watch, lambda: fit.trainer.optimizers)
        self._has_been_set_up = self._has_started = self._has_epoch_hooks = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """Call `trainer.fit` within it."""
        try:
            with self.loops.reporting_to(self):
                yield
        finally:
            forget_classes()

    @override
    def parts(self) -> list[Part]:
        """The generators come last, since restoring may draw from them."""
        save, resume, trainer = self.save, self.resume, self._trainer
        of_rank, first, second = partial(Part, is_per_rank=True), Phase.BEFORE_OPTIMIZERS, Phase.AFTER_OPTIMIZERS
        return [
            of_rank("module", None, resume.layer_values if resume else None, first),
            of_rank("components", save.components, resume.components if resume else None, first),
            Part("should_stop", lambda: trainer.should_stop, partial(setattr, trainer, "should_stop"), second),
            Part("metrics", save.metrics, resume.metrics if resume else None, second),
            Part("strict_loading", lambda: trainer.lightning_module.strict_loading),
            of_rank("feeds", save.feeds, resume.feeds if resume else None),
            of_rank(
                "epoch_rng", lambda: self.epoch_rng if self.is_in_epoch else None, resume.epoch if resume else None
            ),
            of_rank("module", None, resume.over_start_hooks if resume else None),
            *self.client.parts(),
            of_rank("module", save.module, resume.module if resume else None),
            of_rank("optimizers", self.of_optimizers.state_dict, self.of_optimizers.load_state_dict),
            of_rank("sums", self.loops.running_sums, resume.sums if resume else None),
            of_rank("rng", self._rng_state_with_cudnn, resume.last_rng if resume else None),
        ]

    def rng_state(self) -> dict[str, Any]:
        return rng_state(self.objects.device, self.objects.device_index)

    def _rng_state_before_hooks(self) -> dict[str, Any]:
        return self.rng_state() | {HIDDEN: self.hidden.state_dict()}

    def _rng_state_with_cudnn(self) -> dict[str, Any]:
        if not has_cudnn_dropout(self._trainer.lightning_module, self.objects.device):
            return self.rng_state()
        return self.rng_state() | {"cudnn": cudnn_dropout_state(self.objects.device_index)}

    # The moments of the loops.

    @property
    def is_resumed(self) -> bool:
        return self.resume is not None

    def had_validation_loaders_first(self) -> bool:
        return self.resume is not None and self.resume.had_validation_loaders_first()

    def before_setup(self) -> None:
        watch, module = self._watch, self._trainer.lightning_module
        watch.holders, watch.landmarks, watch.exempt = self._holders, self._landmarks, self.objects.data.replayed
        self.objects.data.observe_fetches(self._fetching)
        self._watch.look(self._cause_of_setup)
        self.hidden.find()
        if self.objects.is_first:
            return
        self.frozen_at_start = frozen_names(module)
        if self.resume:
            self._inherited = self.resume.before_hooks("fit")
        # What `setup` has made stays out for now, or its guards would keep it from making the data and the layers.
        self._inherit(lambda entry: not entry["is_as_made"])
        self.hidden.load_state_dict((self._inherited or {}).get(HIDDEN, {}))
        self.before_hooks["fit"] = {**(self._inherited or outline(watch)), HIDDEN: self.hidden.state_dict()}

    def before_optimizers(self) -> None:
        for callback in callbacks_of(self._trainer):
            convert_lottery_ticket(callback, self._trainer.precision_plugin)
        self._watch.look(self._cause_of_setup, at_values=True)
        self._watch.count_data_as_built(with_large_values=self.objects.is_first)
        self._has_been_set_up = True
        self._watch.look(self._cause_of_setup)
        self._inherit(takes_all)
        self.shapes = shapes_of(self._trainer.lightning_module)
        if self.resume:
            self.resume.before_optimizers()

    def after_optimizers(self) -> None:
        if self.resume:
            self.resume.restore(Phase.AFTER_OPTIMIZERS)

    @contextmanager
    def requesting_loaders(self, split: str) -> Iterator[None]:
        known = {each.key for each in self.objects.data.holders()}
        state = outline(self._watch, "training" if self._has_started else "start")
        self.before_hooks.pop(split, None)  # The keys stay in the order of the requests.
        rng = self._rng_state_before_hooks()
        self.before_hooks[split] = {"epoch": self._trainer.current_epoch, "rng": rng, "state": state}
        with self.resume.requesting_loaders(split) if self.resume and not self._has_started else nullcontext():
            yield
        self._watch.look(self._cause_of_hooks)
        self._watch.count_data_as_built(with_large_values=self.objects.is_first and not self._has_started)
        new = {each.key for each in self.objects.data.holders()} - known
        if not self.resume:
            self._inherit(lambda entry: entry["place"][0] in new)
        elif self._has_started:
            self.resume.observed(lambda entry: entry["place"][0] in new)

    def after_start_hooks(self) -> None:
        holders = (self._trainer.lightning_module, *callbacks_of(self._trainer))
        self._has_epoch_hooks = any(is_overridden("on_train_epoch_start", each) for each in holders if _is_users(each))
        self._watch.look("start", at_values=True)
        self.of_optimizers.note_as_built()
        self.hidden.find()
        if self.resume:
            self.resume.restore(Phase.AFTER_START_HOOKS)
        self._has_started = True
        self.client.training_started()

    @contextmanager
    def starting_epoch(self) -> Iterator[None]:
        self.epoch_rng = self._rng_state_before_hooks()
        if self._has_epoch_hooks:
            self.before_hooks["epoch"] = outline(self._watch)
        yield
        if self._has_epoch_hooks:
            self._watch.look("epoch")

    def starting_batches(self) -> AbstractContextManager[object]:
        self.is_in_epoch = True
        return self.objects.data.starting_batches()

    def step_done(self) -> None:
        self._watch.step += 1
        if self._watch.step.bit_count() == 1:  # Handles are mostly opened early, and their flags change with them.
            self._watch.look("training")
        self.client.step_done()

    def epoch_done(self) -> None:
        self.is_in_epoch = False
        self._watch.step += 1
        self.client.epoch_done()

    def training_done(self) -> None:
        self.client.training_done()

    # What is observed.

    @property
    def _cause_of_setup(self) -> Cause:
        return "setup" if self.objects.is_first else "start"

    @property
    def _cause_of_hooks(self) -> Cause:
        return "epoch" if self._has_started else "start"

    def _inherit(self, takes: Takes) -> None:
        if self._inherited and self.resume:
            self.resume.outline(self._inherited, Rules(is_older=True), takes)
        elif self._inherited:
            restore(self._watch, self._inherited, Rules(is_older=True), takes)

    @contextmanager
    def _fetching(self, *parts: object) -> Iterator[None]:
        self._watch.look("training" if self._has_started else "start", within=parts)
        yield
        self._watch.look("fetch", within=parts)

    def _holders(self) -> list[Holder]:
        trainer, module = self._trainer, self._trainer.lightning_module
        found = holders_of_modules(model := users_model(module), "model", "")
        if model is not module:
            found += holders_of_modules(module.loss, "loss", "loss")
        callbacks = callbacks_of(trainer)
        for key, callback in zip(keys_of(callbacks), callbacks, strict=True):
            if _is_users(callback):
                found.append(Holder(key, type(callback).__name__, callback))
            if self._has_been_set_up and (ticket := lottery_ticket(callback)):
                found.append(Holder(f"{key}.ticket", "lottery_ticket", ticket, is_new=not self.objects.is_first))
        for index, logger in enumerate(self.objects.loggers):
            if _is_users(logger):
                found.append(Holder(f"logger {index}", type(logger).__name__, logger))
        if is_stateful(strategy := trainer.strategy):
            found.append(Holder("strategy", type(strategy).__name__, strategy, has_state_dict=True))
        of_data = self.objects.data.holders()
        found += [each for each in of_data if not each.is_data]
        if (data_module := vars(trainer).get("datamodule")) is not None and self._has_been_set_up:
            found.append(Holder("data module", type(data_module).__name__, data_module, is_data=True))
        return found + [each for each in of_data if each.is_data]

    def _landmarks(self) -> dict[str, object]:
        trainer, module = self._trainer, self._trainer.lightning_module
        found = tensors_of(model := users_model(module), "model")
        if model is not module:
            found |= tensors_of(loss, "loss") if isinstance(loss := module.loss, torch.nn.Module) else {}
            found["wrapper"] = module
        groups: dict[str, Sequence[object]] = {
            "trainer": [trainer],
            "data module": list(filter(None, [vars(trainer).get("datamodule")])),
            "optimizer": trainer.optimizers,
            "scheduler": [each.scheduler for each in trainer.lr_scheduler_configs],
            "logger": trainer.loggers,
        }
        found |= {f"{name} {index}": each for name, group in groups.items() for index, each in enumerate(group)}
        return found | dict(zip(keys_of(callbacks_of(trainer)), callbacks_of(trainer), strict=True))


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return vars(trainer)["callbacks"]  # type: ignore[no-any-return]


def keys_of(callbacks: Sequence[Callback]) -> Iterator[str]:
    """Unlike `state_key`, these tell two of one class apart, and do not change with a callback's settings."""
    seen: Counter[str] = Counter()
    for name in (type(each).__name__ for each in callbacks):
        seen[name] += 1
        yield f"callback {name} {seen[name]}"


def _is_users(thing: object) -> bool:
    return not type(thing).__module__.startswith(FRAMEWORKS)
