"""`--where` and `--sort`, and the keys that they name."""

import math
import operator
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from trainrig import ConfigError, ListedRun, listed, mode_by_name, override_value, suggest
from trainrig._builtin.comparing.entries import STATUSES, Entry, is_core_key

_CONDITION = re.compile(r"(.+?)(!=|<=|>=|==?|<|>)(.*)", re.DOTALL)
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_FACTS: dict[str, Callable[[ListedRun], Any]] = {
    "name": lambda run: run.folder.parent.name,
    "version": lambda run: run.folder.name,
    "status": lambda run: run.record.status,
    "step": lambda run: run.record.step,
}


class Keys:
    """The settings and metrics that any of the runs has."""

    def __init__(self, runs: Sequence[ListedRun]) -> None:
        self._runs = runs
        self.settings = dict.fromkeys(key for run in runs for key in run.settings)
        self.metrics = dict.fromkeys(name for run in runs for name in run.record.metrics)
        self.metrics |= dict.fromkeys(run.record.best.monitor for run in runs if run.record.best)

    def find(self, word: str, flag: str, *among: Collection[str]) -> str:
        """A key may be written as in an override, as a slot for its name, or by an ending that tells its value."""
        known = [key for each in among for key in each]
        if word == "lr" and any(each.endswith(".lr") for each in known):
            known = [each for each in known if each != "lr"]  # Every run logs a metric of that name: its latest rate.
        key = re.sub(r"\.(\d+)(?=\.|$)", r"[\1]", word).replace(".init_args.", ".args.")
        for spelling in (word, key, f"{key}.name"):
            if spelling in known:
                return spelling
        endings = [each for each in known if each.endswith(f".{key}")]
        endings = [each for each in endings if is_core_key(each)] or endings
        values = {repr([run.settings.get(each) for run in self._runs]) for each in endings}
        if len(values) == 1:
            return endings[0]
        if endings:
            raise ConfigError(f"{flag}: {word} may be any of {listed(endings)}. Write one out.")
        raise ConfigError(f"{flag}: no run has {word!r}. {suggest(word, known)}")


def where(runs: Iterable[ListedRun], condition: str, keys: Keys) -> list[ListedRun]:
    if not (match := _CONDITION.fullmatch(condition)):
        raise ConfigError(f"--where: {condition!r} is no condition. Write KEY=VALUE, or use !=, <, <=, > or >=.")
    word, relation, text = match.groups()
    key = keys.find(word.strip(), "--where", _FACTS, keys.settings, keys.metrics)
    wanted = override_value("where", text.strip())
    if relation in _ORDERS and not _is_number(wanted):
        raise ConfigError(f"--where: {relation} compares numbers, and {text!r} is none.")
    if key == "status" and wanted not in STATUSES:
        raise ConfigError(f"--where: there is no status {text!r}. {suggest(text, STATUSES)}")

    def holds(run: ListedRun) -> bool:
        value: Any = (
            _FACTS[key](run) if key in _FACTS else run.settings.get(key) if key in keys.settings else run.score(key)
        )
        if relation in _ORDERS:
            return _is_number(value) and bool(_ORDERS[relation](value, wanted))
        # A run records its paths as absolute ones.
        is_equal = value in (wanted, text) or (
            isinstance(value, str) and value.startswith("/") and value.endswith(f"/{text}")
        )
        return is_equal == (relation != "!=")

    return list(filter(holds, runs))


def split_mode(word: str) -> tuple[str, str | None]:
    """`val/hits:max` is a key and its mode."""
    key, _, mode = word.rpartition(":")
    return (key, mode) if key and mode in ("min", "max") else (word, None)


def by_metric(entries: Sequence[Entry], metric: str, mode: str | None) -> list[Entry]:
    """The best first, and those without a value last."""
    recorded = (run.record.mode_of(metric) for entry in entries for run in entry.runs)
    mode = mode or next(filter(None, recorded), None) or mode_by_name(metric)
    if mode is None and len(entries) > 1:
        raise ConfigError(
            f"--sort: nothing says whether a higher or a lower {metric} is better. Write {metric}:max or {metric}:min."
        )
    sign = -1 if mode == "max" else 1

    def rank(entry: Entry) -> float:
        score = entry.score(metric)
        return math.inf if score is None or math.isnan(score.value) else sign * score.value

    return sorted(entries, key=rank)


def by_setting(entries: Sequence[Entry], key: str, mode: str | None) -> list[Entry]:
    """Numbers first, then other values by their text, and last the runs that lack the setting."""

    def rank(entry: Entry) -> tuple[int, Any]:
        value = entry.settings.get(key)
        return (0, value) if _is_number(value) else (2 if value is None else 1, str(value))

    by_value = sorted(entries, key=rank, reverse=mode == "max")
    return sorted(by_value, key=lambda entry: rank(entry)[0])


def _is_number(value: object) -> bool:
    return type(value) in (int, float)
