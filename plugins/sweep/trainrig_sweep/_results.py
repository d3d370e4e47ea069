"""What a sweep has found."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from trainrig import ConfigError, Run, notice
from trainrig_sweep._design import Design
from trainrig_sweep._folder import Objective, SweepFolder, Trial, Winner, as_yaml

Status = Literal["finished", "pruned", "failed", "unfinished"]


@dataclass(frozen=True)
class TrialResult:
    """One point of a sweep. Its `status` is finished, pruned, failed or unfinished."""

    number: int
    settings: dict[str, Any]
    status: Status
    scores: list[float]
    """One for each repeat that has one."""
    runs: list[Run]
    """Those that have a score, or finished with none to rank them by."""
    error: str | None

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.scores) if self.scores else None

    @property
    def spread(self) -> float | None:
        """The sample standard deviation over the repeats."""
        return statistics.stdev(self.scores) if len(self.scores) > 1 else None


@dataclass(frozen=True)
class SweepResult:
    """What `sweep` returns."""

    folder: Path
    status: Literal["finished", "interrupted", "running"]
    """`interrupted`: a run has stopped with work left. `running`: other processes have the last runs."""
    metric: str | None
    mode: Literal["min", "max"]
    trials: list[TrialResult]
    """By number."""
    best: TrialResult | None
    """Among those whose repeats have all finished."""
    config: Path | None
    """A file that repeats the best trial's first run. None where that had live objects."""


def result_of(trial: Trial, design: Design, folder: Path) -> TrialResult:
    outcomes = {label: trial.outcomes[label] for label in design.repeats_by_label if label in trial.outcomes}
    errors = [each.error for each in outcomes.values() if each.status == "failed"]
    status: Status = "failed" if errors else "finished"
    if trial.has("pruned"):
        status = "pruned"
    elif len(outcomes) < len(design.repeats_by_label):
        status = "unfinished"
    return TrialResult(
        trial.number,
        trial.settings,
        status,
        [each.score for each in outcomes.values() if each.score is not None],
        [Run(folder / trial.version(label)) for label, each in outcomes.items() if each.status != "failed"],
        next(iter(errors), None),
    )


def ranked(results: Iterable[TrialResult], objective: Objective | None) -> list[TrialResult]:
    sign = -1 if objective and objective.mode == "max" else 1
    order = ["finished", "unfinished", "pruned", "failed"]
    return sorted(results, key=lambda each: (order.index(each.status), each.mean is None, sign * (each.mean or 0)))


def conclude(design: Design, folder: SweepFolder, *, has_set_aside: bool) -> SweepResult:
    with folder.locked():
        header = folder.header()
        objective = header.objective or Objective(metric=None, mode="min")
        trials = folder.trials()
        results = [result_of(trial, design, folder.path) for trial in trials]
        best = next((each for each in ranked(results, objective) if each.status == "finished" and each.scores), None)
        is_done = all(each.status != "unfinished" for each in results)
        winner = config = None
        if best:
            trial, label = trials[best.number], design.first_label
            winner = Winner(version=trial.version(label), id=trial.outcomes[label].run_id)
            config = _write_best(design, folder, winner, is_written=winner == header.best)
        if header.best != (named := winner if is_done else None):
            folder.write_header(header.model_copy(update={"best": named}))
    _mention_edits([run for each in results for run in each.runs])
    if unsent := sum(folder.has_unsent(run.folder.name) for each in results for run in each.runs):
        notice(f"A logger's service lacks a part of {unsent} of the runs. To send the rest later, add --resume.")
    longest = max((max(trial.curve) for trial in trials if trial.curve), default=None)
    if design.options.prune and longest and not any(trial.has("pruned") for trial in trials):
        first = design.options.prune_after or 1
        if longest <= first:
            notice(f"No trial could be pruned: that begins at validation {first}, and the runs end at {longest}.")
    status: Any = "finished" if is_done else "interrupted" if has_set_aside else "running"
    return SweepResult(folder.path, status, objective.metric, objective.mode, results, best, config)


def _write_best(design: Design, folder: SweepFolder, winner: Winner, *, is_written: bool) -> Path | None:
    """Write best.yaml from the winner's config.yaml, which has absolute paths, and variables for secrets."""
    yaml, run = YAML(), Run(folder.path / winner.version)
    yaml.preserve_quotes, yaml.width = True, 4096
    yaml.indent(sequence=4, offset=2)
    try:
        config, record = yaml.load(run.folder / "config.yaml"), run.record
        del config["version"], config["sweep"]
        if winner.id not in (None, record["id"], *record["former_ids"]):
            raise ConfigError(f"{run.folder} now holds another run.")
    except (OSError, YAMLError, KeyError, TypeError, ConfigError) as error:
        notice(f"best.yaml is not written again, because the best run has lost its config: {error}")
        if not is_written:  # It may be that of an earlier winner.
            (folder.path / "best.yaml").unlink(missing_ok=True)
        return None
    if record["live_objects"]:  # No file could repeat it.
        return None
    config["name"] = design.config["name"]
    folder.write("best.yaml", as_yaml(config, yaml))
    return folder.path / "best.yaml"


def _mention_edits(runs: Sequence[Run]) -> None:
    first: dict[tuple[str, str], tuple[str, Run]] = {}
    for run in (run for run in runs if (run.folder / "run.json").exists()):
        record = run.record
        for file, checksum in record["source_checksums"].items():
            earlier, other = first.setdefault((record["source_root"], file), (checksum, run))
            if earlier != checksum:
                notice(f"{file} was edited during the sweep: {other.folder.name} and {run.folder.name} ran other code.")
                return
