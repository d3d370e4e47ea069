"""The `prepare` step: sets the budget, searches on all ranks in step, and reports."""

import math

import psutil
from lightning.pytorch import Callback
from rich.table import Table

from trainrig import ConfigError, Stage, StageChanges, console, say
from trainrig_batchsize_finder import FinderOptions
from trainrig_batchsize_finder.search import Outcome, Search
from trainrig_batchsize_finder.trials import Report, Trials

_MARGIN = 0.98
"""Allocators do not repeat themselves exactly over a long run."""
_STREAM_CAP = 2**16


def idle_callback(**options: object) -> Callback:
    """All the work is done before the stage, so the Trainer gets a callback that does nothing."""
    return Callback()


def prepare(stage: Stage, options: FinderOptions) -> StageChanges:
    if stage.device.name == "mps":
        raise ConfigError("batchsize_finder forks its trials, and a fork cannot use an Apple GPU. Set data.batch_size.")
    with Trials(stage, options.steps_per_trial, options.trial_timeout) as trials:
        finder, changes = _Finder(stage, options, trials), None
        try:
            changes = finder.find()
            return changes
        finally:
            if stage.rank == 0 and finder.outcomes:
                _show(stage.name, finder.outcomes, finder.budget, changes)


class _Finder:
    def __init__(self, stage: Stage, options: FinderOptions, trials: Trials) -> None:
        self._stage, self._options, self._trials = stage, options, trials
        self.outcomes: list[Outcome] = []
        is_cpu = stage.device.name == "cpu"
        free = stage.device.free_memory(stage.device_index) // (stage.local_processes if is_cpu else 1)
        share = options.memory_fraction
        if options.memory_limit:
            share = share if "memory_fraction" in options.model_fields_set else 1.0
            budget = min(options.memory_limit * share, free * 0.95)
        else:
            budget = free * share
        limit = min(stage.gather(int(budget)))
        self.budget = int(limit * _MARGIN)
        host = psutil.virtual_memory().available * 0.95 / stage.local_processes
        self._host_limit = limit if is_cpu else int(host)

    def find(self) -> StageChanges:
        options, accumulate = self._options, self._stage.accumulate
        reports = self._first_reports()
        if not all(report.has_started for report in reports):
            why = next(report.failure for report in reports if not report.has_started)
            raise ConfigError(
                f"batchsize_finder: nothing fits in {_in_mb(self.budget)}: the model and its data are too large "
                f"before any batch is loaded ({why}). Raise the limit, or use a smaller model."
            )
        if (configured := reports[0].size) is None:
            raise ConfigError(
                "batchsize_finder: a batch sampler or a custom loader fixes the size of the training batches. "
                "Remove the finder, or set the size in the sampler's own options."
            )
        limits = [options.max_batch_size, *(report.largest for report in reports)]
        limits += [configured] if options.mode == "safe" else []
        limits += [configured * accumulate] if options.keep_effective_batch else []
        cap = min(filter(None, limits), default=max(_STREAM_CAP, configured))

        search = Search(lambda size: self._outcome(size, self._stage.gather(self._run(size))), self.budget, cap)
        if configured <= cap:
            search.outcomes[configured] = self._outcome(configured, reports)
        start = min(configured, cap)
        search.fits(start)
        size = search.fastest(start) if options.mode == "throughput" else search.largest()
        if size is None:
            raise ConfigError(
                f"batchsize_finder: not even a batch of 1 fits in {_in_mb(self.budget)} "
                f"({search.outcomes[1].failure}). Raise the limit, or use a smaller model or a lower precision."
            )

        effective, windows = configured * accumulate, accumulate
        if options.keep_effective_batch and size != configured:
            divisor = next((each for each in range(size, size // 2, -1) if effective % each == 0), None)
            even = divisor or math.ceil(effective / math.ceil(effective / size))
            size = even if search.fits(even) else size
            windows = round(effective / size)
        ratio = size * windows / effective
        scale = {"none": 1.0, "sqrt": math.sqrt(ratio), "linear": ratio}[options.lr_scaling]
        return StageChanges(batch_size=size, accumulate=windows, lr_scale=scale)

    def _first_reports(self) -> list[Report]:
        """Rank 0 goes first, because this may download the data."""
        report = self._run(None) if self._stage.rank == 0 else None
        self._stage.gather(None)
        return self._stage.gather(report or self._run(None))

    def _run(self, size: int | None) -> Report:
        return self._trials.run(size, self._options.max_batch_size, self._host_limit)

    def _outcome(self, size: int, reports: list[Report]) -> Outcome:
        trials = [report.trial for report in reports if report.trial and not report.failure]
        if len(trials) < len(reports):
            outcome = Outcome(size, None, failure=next((each.failure for each in reports if each.failure), "failed"))
        else:
            buckets = trials[0].gradient_bytes if self._stage.world_size > 1 else 0  # DDP's copy of the gradients.
            memory = max(report.memory for report in reports) + buckets
            speed = min(trial.samples_per_second for trial in trials)
            outcome = Outcome(size, memory, speed, "over the budget" if memory > self.budget else "")
        self.outcomes.append(outcome)
        return outcome


def _show(stage: str, outcomes: list[Outcome], budget: int, changes: StageChanges | None) -> None:
    table = Table("batch size", "peak memory", "samples a second", "result", box=None, pad_edge=False)
    for each in outcomes:
        figures = ("", "") if each.memory is None else (_in_mb(each.memory), f"{each.speed:,.0f}")
        table.add_row(str(each.size), *figures, each.failure or "fits")
    say(f"Batch sizes tried for stage {stage}, within {_in_mb(budget)}:")
    console().print(table)
    if changes:
        rate = f", learning rate x {changes.lr_scale:.3g}" if changes.lr_scale != 1 else ""
        say(f"Chosen: batch size {changes.batch_size}, accumulate {changes.accumulate}{rate}")


def _in_mb(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"
