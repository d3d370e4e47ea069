"""Asks Optuna's samplers and pruners.

The trials' files are the only state. A study is built from them in memory for each question, so a kill leaves no
torn journal, no stale lock and no trial that runs for ever.
"""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.pruners import BasePruner, HyperbandPruner, MedianPruner, NopPruner
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState, create_trial

from trainrig_sweep._design import Design
from trainrig_sweep._folder import Objective, Trial
from trainrig_sweep._options import SweepOptions
from trainrig_sweep._scores import mean_score
from trainrig_sweep._space import Listed, Point, Ranged, Space


def random_points(design: Design) -> Iterator[Point]:
    sampler = RandomSampler(_seed(design.options.seed or 0))
    while True:
        yield _ask(_study("min", sampler=sampler), design.parameters)


def tpe_points(design: Design, trials: Sequence[Trial], objective: Objective | None) -> Iterator[Point]:
    mode = objective.mode if objective else "min"
    history = [_for_sampler(trial, design, worst=math.inf if mode == "min" else -math.inf) for trial in trials]
    for attempt in count():
        # One seed for all would give each worker, and each resume, the same first point.
        sampler = TPESampler(seed=_seed(design.options.seed or 0, len(trials), attempt), constant_liar=True)
        study = _study(mode, sampler=sampler)
        study.add_trials(history)
        yield _ask(study, design.parameters)


def should_prune(
    options: SweepOptions, mode: str, trials: Sequence[Trial], own: Trial, curve: dict[int, float]
) -> bool:
    """It updates `own.rungs`. Hyperband picks a trial's bracket by its number, so all are added, and in order."""
    pruner: BasePruner = MedianPruner(n_warmup_steps=options.prune_after or 1)
    if options.prune == "hyperband":
        pruner = HyperbandPruner(min_resource=options.prune_after or 1)
    study = _study(mode, pruner=pruner)
    study.add_trials(_for_pruner(own, curve) if each.number == own.number else _for_pruner(each) for each in trials)
    verdict = pruner.prune(study, study.get_trials(deepcopy=False)[own.number])
    own.rungs = dict(study.get_trials(deepcopy=False)[own.number].system_attrs)
    return verdict


def _for_sampler(trial: Trial, design: Design, worst: float) -> FrozenTrial:
    """A failed trial counts as the worst. Optuna would forget it, and so keep trying where training diverges."""
    score = worst if trial.has("failed") else mean_score(trial.outcomes, design.repeats_by_label)
    state = TrialState.PRUNED if trial.has("pruned") else TrialState.RUNNING if score is None else TrialState.COMPLETE
    dimensions = design.parameters.dimensions
    return create_trial(
        state=state,
        value=score if state == TrialState.COMPLETE else None,
        params={
            key: each.index(trial.settings[key]) if isinstance(each, Listed) else trial.settings[key]
            for key, each in dimensions.items()
        },
        distributions=_distributions(dimensions),
        intermediate_values=trial.curve,
    )


def _for_pruner(trial: Trial, own_curve: dict[int, float] | None = None) -> FrozenTrial:
    """Only first repeats are compared, so a trial is complete once that one has reached its end."""
    is_complete = bool(trial.curve) and not trial.has("pruned") and own_curve is None
    return create_trial(
        state=TrialState.COMPLETE if is_complete else TrialState.RUNNING,
        value=0.0 if is_complete else None,
        intermediate_values=own_curve or trial.curve,
        system_attrs=trial.rungs,
    )


def _ask(study: optuna.Study, space: Space) -> Point:
    drawn: dict[str, Any] = study.ask(_distributions(space.dimensions)).params
    return {
        key: each.values()[drawn[key]] if isinstance(each, Listed) else each.nearest(drawn[key])
        for key, each in space.dimensions.items()
    }


def _distributions(dimensions: Mapping[str, Listed | Ranged]) -> dict[str, BaseDistribution]:
    found: dict[str, BaseDistribution] = {}
    for key, each in dimensions.items():
        if isinstance(each, Listed):
            found[key] = CategoricalDistribution(range(each.size))
        elif (given := each.given).is_whole:
            found[key] = IntDistribution(int(given.low), int(given.high), given.log, int(given.step or 1))
        else:
            found[key] = FloatDistribution(given.low, given.high, given.log, given.step)
    return found


def _study(mode: str, sampler: BaseSampler | None = None, pruner: BasePruner | None = None) -> optuna.Study:
    with _quiet():
        return optuna.create_study(
            study_name="sweep",
            direction="minimize" if mode == "min" else "maximize",
            sampler=sampler or RandomSampler(0),
            pruner=pruner or NopPruner(),
        )


@contextmanager
def _quiet() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)


def _seed(*numbers: int) -> int:
    return zlib.crc32(repr(numbers).encode())
