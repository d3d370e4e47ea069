"""The config's `sweep` section. Every command imports this module, so it stays light."""

import json
import math
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from trainrig import Options

MAX_RUNS = 10_000
PRUNED_RUN = "TRAINRIG_SWEEP_PRUNED_RUN"
"""The variable that names the run which may be pruned. Its rank 0 may be another process than its worker."""

KEY = r"[\w-]+(?:\.[^.=\[\]]+|\[\d+\])*"
_OF_THE_SWEEP = ("name", "version", "work_dir", "sweep", "extends")


def identity(value: Any) -> str:
    """The same for a value before and after its way through a JSON file."""
    return json.dumps(json.loads(json.dumps(value)), sort_keys=True)


class Range(Options):
    low: int | float = Field(description="With two whole numbers, only whole numbers are tried")
    high: int | float
    log: bool = Field(False, description="Give each order of magnitude the same weight")
    step: int | float | None = Field(None, gt=0, description="Try only low, low + step, and so on")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low should be less than high")
        if self.log and self.low <= 0:
            raise ValueError("with log, low should be above 0")
        if self.log and self.step:
            raise ValueError("log and step do not go together. Remove one, or list the values")
        if self.is_whole and (self.low, self.high) == (0, 1):
            raise ValueError("this would try only 0 and 1. Write high: 1.0 for all between, or [0, 1] for those two")
        steps = (self.high - self.low) / (self.step or 1)
        if not steps < 2**53:
            raise ValueError("this range has too many values")
        if self.step and not math.isclose(steps, round(steps)):
            raise ValueError("high should be a whole number of steps above low")
        return self

    @property
    def is_whole(self) -> bool:
        return all(isinstance(each, int) for each in (self.low, self.high, self.step or 1))


def _listed(values: Any) -> Any:
    if not isinstance(values, list) or not values:
        raise ValueError("should be a list of the values to try, such as [1, 2]")
    if len(values) > MAX_RUNS:
        raise ValueError(f"a sweep has at most {MAX_RUNS:,} runs, and this lists {len(values):,} values")
    try:
        distinct = set(map(identity, values))
    except TypeError:
        raise ValueError("a live object cannot be recorded, and so not swept. Give its import path") from None
    if len(distinct) < len(values):
        raise ValueError("lists a value twice. Keep one")
    return values


def _leaves(mapping: dict[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        is_range = isinstance(value, dict) and any(
            name in Range.model_fields and not isinstance(item, list | dict) for name, item in value.items()
        )
        if isinstance(value, dict) and value and not is_range:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield same_spelling(f"{prefix}{key}"), value


def same_spelling(key: str) -> str:
    return re.sub(r"\.(\d+)(?=[.\[]|$)", r"[\1]", key)


def _by_dotted_key(given: Any) -> Any:
    """An override nests what a file writes with dots. The later one wins, and null takes a key out."""
    if not isinstance(given, dict):
        return given
    found: dict[str, Any] = {}
    for key, value in _leaves(given, ""):
        if isinstance(value, dict):
            earlier = found[key] if isinstance(found.get(key), dict) else {}
            value = {name: item for name, item in (earlier | value).items() if item is not None}
        found[key] = value
    return {key: value for key, value in found.items() if value is not None}


def _sweepable(key: str) -> str:
    if not re.fullmatch(KEY, key):
        raise ValueError("this is no key of a config. Write it as in an override, such as optimizer.args.lr")
    if re.split(r"[.\[]", key)[0] in _OF_THE_SWEEP:
        raise ValueError("this holds for the whole sweep, so it cannot be swept")
    return key


Key = Annotated[str, AfterValidator(_sweepable)]
Choices = Annotated[list[Any], BeforeValidator(_listed)]
Values = Annotated[
    Annotated[Range, Tag("a range")] | Annotated[Choices, Tag("a list")],
    Discriminator(lambda value: "a range" if isinstance(value, dict | Range) else "a list"),
]


class TrialLabel(Options):
    sweep: str
    number: int
    settings: dict[str, Any] = Field({})


class SweepOptions(Options):
    parameters: Annotated[dict[Key, Values], BeforeValidator(_by_dotted_key)] = Field(
        {}, description="For each key, a list of values or a range: {low, high, log, step}"
    )
    repeats: Annotated[dict[Key, Choices], BeforeValidator(_by_dotted_key)] = Field(
        {}, description="Seeds or folds: for each key, a list of values. A trial's score is the mean over them"
    )
    method: Literal["grid", "random", "tpe"] | None = Field(None, description="Default: tpe with trials, else grid")
    trials: int | None = Field(None, gt=0, description="How many points random and tpe try")
    seed: int | None = Field(None, ge=0, description="For the search, not for training. Default: 0")
    prune: Literal["median", "hyperband"] | None = Field(None, description="End hopeless trials early")
    prune_after: int | None = Field(None, gt=0, description="Validations before a trial may be pruned. Default: 1")
    workers: int = Field(1, gt=0, le=256, description="Runs that train side by side")
    metric: str | None = Field(None, description="Default: checkpoint.monitor, or else the validation loss")
    mode: Literal["min", "max"] | None = Field(None, description="Default: as in the runs, or else by the name")
    trial: TrialLabel | None = Field(None, description="Written by the sweep into the config of each of its runs")
