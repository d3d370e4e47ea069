"""Which point comes next."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice

from trainrig_sweep._design import Design
from trainrig_sweep._folder import Objective, Trial
from trainrig_sweep._options import MAX_RUNS, identity
from trainrig_sweep._space import Point

_TPE_ATTEMPTS = 5


class Search:
    """No point is given twice. A grid does not import Optuna, whose own grid may repeat a point."""

    def __init__(self, design: Design) -> None:
        self._design, self._tried, self._seen = design, set[str](), 0
        points = design.parameters.grid() if design.method == "grid" else self._random()
        self._planned = list(islice(points, design.trials))
        self._left = iter(self._planned)

    def points_to_check(self) -> list[Point]:
        return self._design.parameters.corners() if self._design.method == "tpe" else self._planned

    def next(self, trials: Sequence[Trial], objective: Objective | None) -> Point | None:
        self._tried.update(identity(trial.settings) for trial in trials[self._seen :])
        self._seen = len(trials)
        if len(trials) >= self._design.trials:
            return None
        candidates = self._left
        if self._design.method == "tpe":
            from trainrig_sweep._optuna import tpe_points

            candidates = chain(islice(tpe_points(self._design, trials, objective), _TPE_ATTEMPTS), candidates)
        return next((point for point in candidates if identity(point) not in self._tried), None)

    def _random(self) -> Iterator[Point]:
        """A small space is finished off in order, since chance takes long to find its last points."""
        from trainrig_sweep._optuna import random_points

        space, seen = self._design.parameters, set()
        drawn = islice(random_points(self._design), 4 * self._design.trials + 100)
        for point in chain(drawn, space.grid() if space.size <= 100 * MAX_RUNS else ()):
            if identity(point) not in seen:
                seen.add(identity(point))
                yield point
