"""Drives the config's schedulers."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.optim import lr_scheduler

from trainrig._base.terminal import notice
from trainrig._build.construct import build
from trainrig._build.rates import RATES, keep_in_proportion, multipliers_for, unscaled
from trainrig._build.signature import Signature
from trainrig._checkpoints.state import StageState
from trainrig._config.plan.plan import StagePlan
from trainrig._config.plan.slots import Slot
from trainrig._config.schema import SchedulerKeys
from trainrig._lightning.schedulers import EngineScheduler
from trainrig._registry.contracts import RunInfo
from trainrig._stages.intervals import Interval, doubt_about, interval_of, is_by_arguments
from trainrig._stages.length import Length
from trainrig._stages.monitor import Monitor
from trainrig._trainer.schedules.plateau_cuts import forget_best
from trainrig._trainer.schedules.replay import play, scheduled_settings, without_added_groups

_EPOCH_END = -1


class _Event(NamedTuple):
    """An epoch's end, or a value that a plateau scheduler saw. The list of them lets a resume replay the schedules."""

    step: int
    link: int
    """The index of the scheduler that saw a value, or `_EPOCH_END`."""
    value: float | None
    """None means that a branch made the scheduler forget its best value here."""


@dataclass
class _Link:
    """One scheduler of the config's chain, and how far it has come."""

    keys: SchedulerKeys
    interval: Interval
    begin: int
    end: int | None
    rates: list[dict[str, Any]]
    """This scheduler's own view of each parameter group's rates."""
    scheduler: Any = None
    monitor: Monitor | None = None
    total: int | None = None
    values_seen: int = 0
    left_at: int | None = None
    """Its `last_epoch` when we last looked. If that has moved since, the module has stepped it, and we do not."""
    derived: dict[str, Any] = field(default_factory=dict)
    """The interval and multipliers that we inferred. A state that was saved under others is replayed, not loaded."""

    def is_active(self, count: int) -> bool:
        """Whether it acts once `count` of its intervals are complete."""
        return self.begin < count <= (self.end or count)

    def has_moved_from(self, saved: Mapping[str, Any]) -> bool:
        window = self.begin, self.end
        return bool(self.total != saved["total"] or window != saved.get("window", window))


class Schedules:
    """Each scheduler works on its own copy of the learning rate, and their ratios to the base rate multiply.

    So any of them chain: one counts as 1 before its `begin`, and keeps its last ratio after its `end`. They stand in
    `trainer.lr_scheduler_configs`, and all stop when a callback replaces or removes one there.
    """

    def __init__(
        self, trainer: Trainer, stage: StagePlan, run: RunInfo, roots: Sequence[Path], lr_scale: float = 1.0
    ) -> None:
        self._trainer, self._stage, self._run, self._roots, self._lr_scale = trainer, stage, run, roots, lr_scale
        self._links: list[_Link] = []
        self._shown: list[EngineScheduler] = []
        """Our entries in `trainer.lr_scheduler_configs`."""
        self._base: list[float] = []
        self._rate_tensors: dict[int, torch.Tensor] = {}
        """For each group whose rate is a tensor. Schedulers change those in place, so we compute with numbers."""
        self._scales: list[float] = []
        """For each group, what callbacks have done to its rate, as a factor."""
        self._applied: list[float] = []
        """The rates that we set last. A group that has another has been changed by a callback."""
        self._as_attached: list[dict[str, Any]] = []
        self._counts = {"step": 0, "epoch": 0}
        self._events: list[_Event] = []
        self._is_new = True

    def note_base_rates(self, saved: Mapping[str, Any] | None) -> None:
        """Call it before the optimizer's saved state is loaded, while the groups have their unscheduled rates."""
        if not self._stage.schedulers:
            return
        optimizers, own_schedulers = self._trainer.optimizers, self._trainer.lr_scheduler_configs
        if len(optimizers) != 1 or own_schedulers:
            found = "its own schedulers" if own_schedulers else f"{len(optimizers)} optimizers"
            raise self._stage.error(f"the LightningModule configures {found}. Schedule them there.", "schedulers")
        self._optimizer, self._is_new = optimizers[0], not self._run.resumed_step
        rates: list[Any] = [group.get("lr") for group in self._optimizer.param_groups]
        if any(each is None for each in rates):
            raise self._stage.error("the optimizer has no learning rate to schedule. Give it an lr.", "schedulers")
        self._base = list(map(float, (saved or {}).get("base") or rates))
        self._rate_tensors = {index: x.clone() for index, x in enumerate(rates) if isinstance(x, torch.Tensor)}
        self._scales = [1.0] * len(self._base)

    def attach(self, length: Length) -> None:
        for slot, keys in zip(self._stage.schedulers, self._stage.keys.schedulers, strict=True):
            interval = interval_of(slot, keys)
            link = _Link(keys, interval, *self._window(keys, interval, length), [{"lr": rate} for rate in self._base])
            before = [dict(group) for group in self._optimizer.param_groups]
            with without_added_groups(self._optimizer, len(self._base)), self._own_rates(link):
                self._build(link, slot, length)
            if is_by_arguments(slot, keys):
                link.derived["interval"] = interval
            rates = [each["lr"] for each in link.rates] if any(self._base) else []
            if self._is_new and (doubt := doubt_about(slot, keys, rates, length.epochs, length.steps_per_epoch)):
                message = f"{doubt} Say what it counts: set interval: step or interval: epoch."
                raise self._stage.error(message, "schedulers", len(self._links))
            if link.begin:  # Building a OneCycleLR or CyclicLR sets the momentum, which must wait for `begin`.
                for group, settings in zip(self._optimizer.param_groups, before, strict=True):
                    group.update({key: settings[key] for key in ("momentum", "betas") if key in settings})
            self._links.append(link)
            self._shown.append(_as_config(link))
        if self._links:
            self._trainer.lr_scheduler_configs.extend(self._shown)
            self._apply()
            self._as_attached = scheduled_settings(self._optimizer.param_groups[: len(self._base)])

    def start(self) -> None:
        for link in self._links:
            link.left_at = getattr(link.scheduler, "last_epoch", None)
            if link.monitor:
                link.monitor.start(self._trainer)

    def step(self) -> None:
        if self._is_in_charge():
            self._advance("step")

    def end_epoch(self) -> None:
        if self._is_in_charge():
            self._read_monitors(Monitor.after_epoch)
            self._events.append(_Event(self._counts["step"], _EPOCH_END, None))
            self._advance("epoch")

    def end_validation(self) -> None:
        if self._is_in_charge():
            self._read_monitors(Monitor.after_validation)

    def state_dict(self) -> dict[str, Any] | None:
        if not self._is_in_charge():
            return None
        links = [
            {
                "scheduler": link.scheduler.state_dict(),
                "rates": link.rates,
                "total": link.total,
                "window": (link.begin, link.end),
                "values_seen": link.values_seen,
                "derived": link.derived,
                "monitor": link.monitor and link.monitor.name,
                **(link.monitor.state_dict() if link.monitor else {}),
            }
            for link in self._links
        ]
        rates = {"base": self._base, "scales": self._scales, "applied": self._applied}
        return {"links": links, "counts": self._counts, "events": list(map(tuple, self._events)), **rates}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Call it after the optimizer's own state is loaded."""
        if state is None:  # A callback, such as SWA, had replaced our schedulers, and restores its own.
            return self._withdraw()
        if not self._is_in_charge():
            return
        pairs = list(zip(self._links, state["links"], strict=True))
        self._scales = state.get("scales", self._scales)
        for link, saved in pairs:
            if link.monitor:
                has_acted = saved["scheduler"].get("last_epoch", 0) > 0
                link.monitor.load_state_dict({"mode": saved["scheduler"].get("mode") if has_acted else None, **saved})
        is_derived_anew = any(link.derived != saved.get("derived", {}) for link, saved in pairs)
        if is_derived_anew or any(link.has_moved_from(saved) for link, saved in pairs):
            what = "A scheduler's interval or lowest rate" if is_derived_anew else "The stage's length"
            notice(f"{what} has changed, so the schedulers go on as if it had always been the new one.")
            return self._replay([_Event(*each) for each in state["events"]], state["counts"]["step"])
        self._counts, self._events = dict(state["counts"]), [_Event(*each) for each in state["events"]]
        self._applied = state.get("applied") or self._rates()
        for link, saved in pairs:
            link.scheduler.load_state_dict(saved["scheduler"])
            link.rates, link.values_seen = saved["rates"], saved["values_seen"]

    def play_again(self, saved: StageState) -> None:
        """For a branch with other schedulers or rates. A plateau scheduler that has stayed sees its values again."""
        assert saved.branch is not None
        if not self._is_in_charge():
            return
        for group, settings in zip(self._optimizer.param_groups, self._as_attached, strict=False):
            group.update(settings)
        state = saved.schedules or {"links": [], "events": [(0, _EPOCH_END, None)] * saved.epoch}
        places = {_EPOCH_END: _EPOCH_END}  # From a link's index in the parent to its index here.
        watchers = {index: link.monitor for index, link in enumerate(self._links) if link.monitor}
        for place, before in enumerate(state["links"]):
            same = [index for index, monitor in watchers.items() if monitor.name == before.get("monitor")]
            # An earlier release did not save the metric's name, so its plateau must be at the same index.
            if "monitor" not in before and not saved.branch.has(rf"schedulers\[{place}]\.(name|monitor)"):
                same = [place] if place in watchers else []
            if same:
                places[place] = same[0]
                watchers.pop(same[0]).load_state_dict(before)
        if len(state.get("scales", ())) == len(self._scales):
            self._scales = state["scales"]
        events = [_Event(step, places[place], value) for step, place, value in state["events"] if place in places]
        self._replay(events, saved.stages[-1].steps)

    def catch_up(self, epochs: int, steps: int) -> None:
        """As if they had been there from the start of a fit that has come so far."""
        if steps and self._is_in_charge():
            self._replay([_Event(0, _EPOCH_END, None)] * epochs, steps)

    def forget_scores(self) -> None:
        for index, link in enumerate(self._links):
            if link.monitor:
                self._forget(index)

    def _forget(self, index: int) -> None:
        self._events.append(_Event(self._counts["step"], index, None))
        forget_best(self._links[index].scheduler)

    def _is_in_charge(self) -> bool:
        if not self._links:
            return False
        configs = self._trainer.lr_scheduler_configs
        if all(each.is_intact and any(each is config for config in configs) for each in self._shown):
            return True
        self._withdraw()
        return False

    def _withdraw(self) -> None:
        """Leave the rates to a callback's own scheduler, such as SWA's, for the rest of the stage."""
        configs = self._trainer.lr_scheduler_configs
        configs[:] = [each for each in configs if not (isinstance(each, EngineScheduler) and each.is_intact)]
        self._links = []

    def _replay(self, events: list[_Event], steps: int) -> None:
        with without_added_groups(self._optimizer, len(self._base)):  # Those keep the rates that were saved.
            self._apply()
            repeats = [([each.step], partial(self._repeat, each)) for each in events]
            play([partial(self._advance, "step")], [steps], repeats)

    def _repeat(self, event: _Event) -> None:
        if event.link == _EPOCH_END:
            self._events.append(event)
            self._advance("epoch")
        elif event.value is None:
            self._forget(event.link)
        else:
            self._watch(event.link, event.value)

    def _window(self, keys: SchedulerKeys, interval: Interval, length: Length) -> tuple[int, int | None]:
        """`begin` and `end` in intervals. A share is rounded up, as Hugging Face's warm-up is."""
        whole, place = length.steps if interval == "step" else length.epochs, ("schedulers", len(self._links))

        def counted(moment: int | str, key: str) -> int:
            if isinstance(moment, int):
                return moment
            if whole is None:
                limit = "max_steps" if interval == "step" else "max_epochs"
                raise self._stage.error(f"a share needs the stage's length in {interval}s. Set {limit}.", *place, key)
            return math.ceil(Fraction(moment.removesuffix("%")) * whole / 100)

        begin, end = counted(keys.begin, "begin"), None if keys.end is None else counted(keys.end, "end")
        if whole is not None and begin >= whole:
            message = f"this scheduler would never act: the stage has only {whole} {interval}s."
            message += " If begin counts steps, set interval: step." if interval == "epoch" else ""
            raise self._stage.error(message, *place, "begin")
        if end is not None and end <= begin:
            message = f"this is {interval} {end}, and begin is {interval} {begin}. It should be greater."
            raise self._stage.error(message, *place, "end")
        return begin, end

    def _build(self, link: _Link, slot: Slot, length: Length) -> None:
        keys, index = link.keys, len(self._links)
        whole = length.steps if link.interval == "step" else length.epochs

        def total_steps() -> int | None:
            end = link.end or whole
            link.total = end and math.ceil((end - link.begin) / keys.frequency)
            return link.total

        multipliers = multipliers_for(slot, self._optimizer, self._lr_scale)
        with unscaled(self._optimizer, multipliers):
            link.scheduler = build(
                slot,
                self._roots,
                run=lambda: self._run,
                optimizer=lambda: self._optimizer,
                total_steps=total_steps,
                steps_per_epoch=lambda: length.steps_per_epoch,
            )
        if multipliers:
            keep_in_proportion(link.scheduler, multipliers)
            link.derived["multipliers"] = multipliers
        origin = self._stage.tree.nearest("schedulers", index, "monitor").origin
        if isinstance(link.scheduler, lr_scheduler.ReduceLROnPlateau):
            is_given = slot.args.get("mode") is not None or link.scheduler.mode != "min"
            mode: Any = link.scheduler.mode if is_given else None
            takes_mode = "mode" in Signature.of(slot.load()).named
            fallback: Any = None if takes_mode else link.scheduler.mode  # A class with no `mode` argument sets it.
            link.monitor = Monitor(keys.monitor or "val/loss", mode, owner=origin.place, fallback=fallback)
        elif keys.monitor:
            raise origin.error(f"{slot.name} watches no metric. Remove monitor.")

    def _advance(self, interval: Interval) -> None:
        count = self._counts[interval] = self._counts[interval] + 1
        for link in self._links:
            is_due = link.interval == interval and (count - link.begin) % link.keys.frequency == 0
            if is_due and link.monitor is None and link.is_active(count):
                self._step(link, None)
            elif link.interval == interval and count == link.begin:
                with self._added_groups_following():
                    self._note_changes_by_callbacks()
                    self._apply()

    def _read_monitors(self, read: Callable[[Monitor, Trainer], float | None]) -> None:
        for index, link in enumerate(self._links):
            if link.monitor and (value := read(link.monitor, self._trainer)) is not None:
                self._watch(index, value)

    def _watch(self, index: int, value: float) -> None:
        link = self._links[index]
        self._events.append(_Event(self._counts["step"], index, value))
        if link.monitor and link.scheduler.mode != link.monitor.mode:  # The metric's first value has settled the mode.
            link.scheduler.mode, link.scheduler.best = link.monitor.mode, -link.scheduler.best
        # A validation comes after its step has been counted, but before its epoch has.
        if link.is_active(self._counts["epoch"] + 1 if link.interval == "epoch" else self._counts["step"]):
            link.values_seen += 1
            if link.values_seen % link.keys.frequency == 0:
                self._step(link, value)

    def _step(self, link: _Link, value: float | None) -> None:
        if link.left_at in (None, getattr(link.scheduler, "last_epoch", None)):
            with self._added_groups_following():
                if len(self._links) == 1 and not link.begin:  # A lone scheduler sets the rates itself, as in torch.
                    self._call(link.scheduler, value)
                else:
                    self._note_changes_by_callbacks()
                    with self._own_rates(link):
                        self._call(link.scheduler, value)
                    self._apply()
        link.left_at = getattr(link.scheduler, "last_epoch", None)

    def _call(self, scheduler: Any, value: float | None) -> None:
        if self._has_step_hook:
            self._trainer.lightning_module.lr_scheduler_step(scheduler, value)
        elif value is None:
            scheduler.step()
        else:
            scheduler.step(value)

    @cached_property
    def _has_step_hook(self) -> bool:
        return is_overridden("lr_scheduler_step", self._trainer.lightning_module)

    @contextmanager
    def _added_groups_following(self) -> Iterator[None]:
        """Hides the groups that a callback has added, and then moves their rates by the same factor as the first."""
        before = float(self._optimizer.param_groups[0]["lr"])
        with without_added_groups(self._optimizer, len(self._base)) as added:
            yield
        for group in added if before else ():
            group["lr"] = group["lr"] * (float(self._optimizer.param_groups[0]["lr"]) / before)

    @contextmanager
    def _own_rates(self, link: _Link) -> Iterator[None]:
        """Give the groups this scheduler's view of the rates. `_apply` then sets those of the whole chain."""
        groups = self._optimizer.param_groups
        for group, rates in zip(groups, link.rates, strict=False):
            for key in RATES:
                group.pop(key, None)
            group.update(rates)
        yield
        link.rates = [{key: group[key] for key in RATES if key in group} for group in groups]

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self._optimizer.param_groups[: len(self._base)]]

    def _note_changes_by_callbacks(self) -> None:
        for index, (now, applied) in enumerate(zip(self._rates(), self._applied, strict=True)):
            if now != applied and applied:
                self._scales[index] *= now / applied

    def _apply(self) -> None:
        begun = [link for link in self._links if self._counts[link.interval] >= link.begin]
        for index, (group, base) in enumerate(zip(self._optimizer.param_groups, self._base, strict=False)):
            rate = base
            for link in begun:
                own = link.rates[index]["lr"]
                rate = own if rate == base else rate * (own / base if base else 1.0)
            rate, tensor = rate * self._scales[index], self._rate_tensors.get(index)
            group["lr"] = rate if tensor is None else tensor.fill_(rate)
        self._applied = self._rates()


def _as_config(link: _Link) -> EngineScheduler:
    if link.monitor:
        return EngineScheduler(link.scheduler, reduce_on_plateau=True, monitor=link.monitor.name)
    return EngineScheduler(link.scheduler, interval=link.interval, frequency=link.keys.frequency)
