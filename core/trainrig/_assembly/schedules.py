"""Drives the config's schedulers."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch.optim import lr_scheduler

from trainrig._assembly.construct import build, target_of
from trainrig._assembly.monitor import Monitor, mode_for
from trainrig._config.schema import SchedulerKeys
from trainrig._plan.plan import StagePlan
from trainrig._plan.slots import Slot
from trainrig._registry.contracts import RunInfo
from trainrig._terminal import notice

_RATES = ("lr", "initial_lr", "max_lr", "min_lr")


@dataclass(frozen=True)
class Length:
    """How long a stage is. None where the data have no length and the config gives none."""

    steps: int | None
    epochs: int | None
    steps_per_epoch: int | None


@dataclass
class _Link:
    keys: SchedulerKeys
    interval: str
    rates: list[dict[str, Any]]
    """This scheduler's own view of each parameter group's rates."""
    scheduler: Any = None
    monitor: Monitor | None = None
    total: int | None = None
    values_seen: int = 0

    def is_active(self, count: int) -> bool:
        """Whether it acts once `count` of its intervals are complete."""
        return self.keys.begin < count <= (self.keys.end or count)


class Schedules(Callback):
    """Each scheduler works on its own copy of the learning rate, and their ratios to the base rate multiply.

    So any of them chain: one counts as 1 before its `begin`, and keeps its last ratio after its `end`.
    It is a callback so that other callbacks can find it; the stage calls it at its boundaries.
    """

    def __init__(self, stage: StagePlan, run: RunInfo, roots: Sequence[Path]) -> None:
        self._stage, self._run, self._roots = stage, run, roots
        self._links: list[_Link] = []
        self._base: list[float] = []
        self._counts = {"step": 0, "epoch": 0}
        self._events: list[tuple[int, int, float | None]] = []
        """(step, link or -1 for an epoch's end, value): enough to play the schedule again at another length."""

    @property
    def validation_plateaus(self) -> list[Any]:
        return [link.scheduler for link in self._links if link.monitor and not link.monitor.per_epoch]

    def attach(self, optimizer: torch.optim.Optimizer, base: list[float], length: Length) -> None:
        self._optimizer, self._base = optimizer, base
        for slot, keys in zip(self._stage.schedulers, self._stage.keys.schedulers, strict=True):
            link = _Link(keys, _interval(slot, keys), [{"lr": rate} for rate in base])
            others = [dict(group) for group in optimizer.param_groups]
            with self._own_rates(link):
                self._build(link, slot, length)
            for group, before in zip(optimizer.param_groups, others, strict=True) if keys.begin else ():
                group.update({key: before[key] for key in ("momentum", "betas") if key in before})
            self._links.append(link)
        self._apply()

    def step(self) -> None:
        self._advance("step")

    def end_epoch(self, trainer: Trainer) -> None:
        self._watch([link.monitor.after_epoch(trainer) if link.monitor else None for link in self._links])
        self._events.append((self._counts["step"], -1, None))
        self._advance("epoch")

    def end_validation(self, trainer: Trainer) -> None:
        self._watch([link.monitor.after_validation(trainer) if link.monitor else None for link in self._links])

    def state(self) -> dict[str, Any]:
        links = [
            {
                "scheduler": link.scheduler.state_dict(),
                "rates": link.rates,
                "total": link.total,
                "values_seen": link.values_seen,
                "per_epoch": link.monitor is not None and link.monitor.per_epoch,
            }
            for link in self._links
        ]
        return {"links": links, "counts": self._counts, "events": self._events}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Call it after the optimizer's own state is loaded."""
        pairs = list(zip(self._links, state["links"], strict=True))
        for link, saved in pairs:
            if link.monitor:
                link.monitor.per_epoch = saved["per_epoch"]
        if any(link.total != saved["total"] for link, saved in pairs):
            notice("The stage's length has changed, so the schedulers go on as if it had always been the new one.")
            return self._replay(state)
        self._counts, self._events = dict(state["counts"]), list(state["events"])
        for link, saved in pairs:
            link.scheduler.load_state_dict(saved["scheduler"])
            link.rates, link.values_seen = saved["rates"], saved["values_seen"]

    def _replay(self, state: Mapping[str, Any]) -> None:
        self._apply()
        with replaying():
            for step, index, value in [*state["events"], (state["counts"]["step"], -2, None)]:
                while self._counts["step"] < step:
                    self._advance("step")
                if index == -1:
                    self._events.append((step, -1, None))
                    self._advance("epoch")
                else:
                    self._watch([value if position == index else None for position in range(len(self._links))])

    def _build(self, link: _Link, slot: Slot, length: Length) -> None:
        keys, index = link.keys, len(self._links)
        whole = length.steps if link.interval == "step" else length.epochs
        if whole is not None and keys.begin >= whole:
            message = f"this scheduler would never act: the stage has only {whole} {link.interval}s."
            raise self._stage.error(message, "schedulers", index, "begin")

        def total_steps() -> int | None:
            end = keys.end or whole
            link.total = end and math.ceil((end - keys.begin) / keys.frequency)
            return link.total

        link.scheduler = build(
            slot,
            self._roots,
            run=lambda: self._run,
            optimizer=lambda: self._optimizer,
            total_steps=total_steps,
            steps_per_epoch=lambda: length.steps_per_epoch,
        )
        place = self._stage.tree.nearest("schedulers", index, "monitor").origin
        if isinstance(link.scheduler, lr_scheduler.ReduceLROnPlateau):
            link.monitor = Monitor(keys.monitor or "val/loss", place.problem(""))
            if slot.args.get("mode") is None and getattr(link.scheduler, "mode", None) == "min":
                link.scheduler.mode = mode_for(link.monitor.name, None)
                link.scheduler.best = math.inf if link.scheduler.mode == "min" else -math.inf
        elif keys.monitor:
            raise place.error(f"{slot.name} watches no metric. Remove monitor.")

    def _advance(self, interval: str) -> None:
        count = self._counts[interval] = self._counts[interval] + 1
        for link in self._links:
            is_due = link.interval == interval and (count - link.keys.begin) % link.keys.frequency == 0
            if is_due and link.monitor is None and link.is_active(count):
                self._step(link)
            elif link.interval == interval and count == link.keys.begin:
                self._apply()

    def _watch(self, values: list[float | None]) -> None:
        for index, (link, value) in enumerate(zip(self._links, values, strict=True)):
            if value is None:
                continue
            self._events.append((self._counts["step"], index, value))
            # A validation lies at the end of a step, but within an epoch.
            if link.is_active(self._counts[link.interval] + (link.interval == "epoch")):
                link.values_seen += 1
                if link.values_seen % link.keys.frequency == 0:
                    self._step(link, value)

    def _step(self, link: _Link, *value: float) -> None:
        if len(self._links) == 1 and not link.keys.begin:  # Alone, it has the optimizer as it would in torch.
            link.scheduler.step(*value)
            return
        with self._own_rates(link):
            link.scheduler.step(*value)
        self._apply()

    @contextmanager
    def _own_rates(self, link: _Link) -> Iterator[None]:
        groups = self._optimizer.param_groups
        for group, rates in zip(groups, link.rates, strict=False):
            for key in _RATES:
                group.pop(key, None)
            group.update(rates)
        yield
        link.rates = [{key: group[key] for key in _RATES if key in group} for group in groups]

    def _apply(self) -> None:
        begun = [link for link in self._links if self._counts[link.interval] >= link.keys.begin]
        for index, (group, base) in enumerate(zip(self._optimizer.param_groups, self._base, strict=False)):
            rate = base
            for link in begun:
                own = link.rates[index]["lr"]
                rate = own if rate == base else rate * (own / base if base else 1.0)
            group["lr"] = rate


@contextmanager
def replaying() -> Iterator[None]:
    """Step schedulers with no optimizer step before, which torch takes for a mistake."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        yield


def _interval(slot: Slot, keys: SchedulerKeys) -> str:
    if keys.interval or slot.component:
        return keys.interval or (slot.component.interval if slot.component else "epoch")
    return "step" if target_of(slot) in (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR) else "epoch"
