"""What a sweep is to try, and the config of each of its runs."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from trainrig import ConfigError, notice
from trainrig_sweep._arguments import Arguments
from trainrig_sweep._options import MAX_RUNS, SweepOptions, identity
from trainrig_sweep._space import Point, Space, described, label

MOST_PROBLEMS = 10
_NO_EFFECT = "a swept key has no effect, or only on a secret, which no run records: two points have one config."


class Design:
    def __init__(self, arguments: Arguments) -> None:
        self.engine, self.config = arguments.engine, arguments.config
        self.options = options = SweepOptions.model_validate(self.config.get("sweep", {}))
        self._fixed = arguments.fixed
        self.parameters = Space("sweep.parameters", self._not_fixed(options.parameters))
        self.repeats = Space("sweep.repeats", self._not_fixed(options.repeats))
        self.method = options.method or ("tpe" if options.trials else "grid")
        if problems := list(self._problems()):
            raise ConfigError(*problems)
        self.trials = int(min(options.trials or math.inf, self.parameters.size))
        if self.trials * self.repeats.size > MAX_RUNS:
            raise ConfigError(
                f"a sweep has at most {MAX_RUNS:,} runs, and this one has {self.trials * self.repeats.size:,}. "
                "List fewer values, or search among them with sweep.trials."
            )
        if options.trials and options.trials > self.trials:
            notice(f"sweep.trials is {options.trials}, but there are only {self.trials} points. Each is tried once.")
        self.repeats_by_label = {label(repeat): repeat for repeat in self.repeats.grid()}
        self.first_label = next(iter(self.repeats_by_label))
        self.workers = min(options.workers, self.trials * len(self.repeats_by_label))
        self.has_start = "start_from" in repr(self.config)

    def overrides(self, settings: Point, repeat: Point, seed: int) -> list[str]:
        """One run's overrides. A config with no seed gets `seed`, so that trials differ only in their settings."""
        texts = self.parameters.texts(settings) | self.repeats.texts(repeat)
        swept = [(_reach(key), f"{key}={text}") for key, text in texts.items()]
        # A slot that changes its name drops its arguments, but those on the command line are meant for every trial.
        beneath = [(_reach(key), text) for key, text in self._fixed if any(_is_beneath(key, each) for each, _ in swept)]
        drawn = [f"seed={seed}"] if self.config["seed"] < 0 else []
        return [*drawn, *(text for _, text in sorted([*swept, *beneath], key=lambda each: _depth(each[0])))]

    def labels(self, name: str, version: str, number: int, settings: Point, repeat: Point) -> list[str]:
        """The overrides that give a run its folder, and its place in the sweep."""
        texts = self.parameters.texts(settings) | self.repeats.texts(repeat)
        values = {key: text if text[0] == "$" else (settings | repeat)[key] for key, text in texts.items()}
        keys = {"name": name, "version": version, "sweep.trial": {"sweep": name, "number": number, "settings": values}}
        return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in keys.items()]

    def checked_runs(self, points: Sequence[Point]) -> list[tuple[str, list[str]]]:
        """A description and the overrides of each point and each repeat. Raises `ConfigError` if any is wrong."""
        first, *others = self.repeats_by_label.values()
        runs: list[tuple[str, list[str]]] = []
        problems: dict[str, str] = {}
        by_config: dict[int, str] = {}
        for settings, repeat in [*((each, first) for each in points), *((points[0], each) for each in others)]:
            name, overrides = described(settings | repeat), self.overrides(settings, repeat, seed=0)
            runs.append((name, overrides))
            try:
                config = self.engine.with_overrides(*overrides).config
            except ConfigError as error:
                problems = dict.fromkeys(error.problems, name) | problems
            else:
                twin = by_config.setdefault(hash(identity(config | {"sweep": None})), name)
                if twin != name:
                    problems.setdefault(_NO_EFFECT, f"{twin}, and {name}")
            if len(problems) >= MOST_PROBLEMS:
                break
        if problems:
            raise ConfigError(*(f"{problem}\n  With {name}" for problem, name in reversed(problems.items())))
        return runs

    def _not_fixed(self, swept: dict[str, Any]) -> dict[str, Any]:
        fixed = swept.keys() & dict(self._fixed).keys()
        for key in fixed:
            notice(f"{key} is not swept, because an override gives it one value.")
        return {key: values for key, values in swept.items() if key not in fixed}

    def _problems(self) -> Iterator[str]:
        options, dimensions = self.options, self.parameters.dimensions
        if options.trial:
            yield f"this is the config of one run of {options.trial.sweep}. Give the config that the sweep began with."
        if not (options.parameters or options.repeats):
            yield "there is nothing to sweep. Add KEY=A,B to the command, or sweep.parameters to the config."
        for key in dimensions.keys() & self.repeats.dimensions.keys():
            yield f"{key} is in both sweep.parameters and sweep.repeats. Keep one."
        if self.method != "grid" and not options.trials:
            yield f"sweep.method: {self.method} needs sweep.trials, the number of points to try."
        if self.method == "grid":
            for key in (key for key in ("trials", "seed") if getattr(options, key) is not None):
                yield f"sweep.{key} has no effect on a grid, which tries every point. Remove it, or set sweep.method."
            for key in (key for key, each in dimensions.items() if each.size == math.inf):
                yield f"a grid cannot try every number in the range of {key}. Give it a step, or set sweep.trials."
        if options.prune_after and not options.prune:
            yield "sweep.prune_after has no effect without sweep.prune. Set that to median or hyperband."


def _reach(key: str) -> str:
    """The part of the config that an override of this key changes. For a slot's name, that is the whole slot."""
    return re.sub(r"\.(name|ref|class_path|_target_)$", "", key)


def _is_beneath(key: str, other: str) -> bool:
    return key.startswith((f"{other}.", f"{other}["))


def _depth(key: str) -> int:
    return len(re.findall(r"[.\[]", key))
