"""What a resume may not change: the script's arguments, and how a fit is set up. Only its length may differ."""

import json
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import zip_longest
from typing import Any, NamedTuple

from trainrig._base.errors import ConfigError
from trainrig._base.secrets import hide_secrets, remember, secrets_within
from trainrig._config.runs.same_slots import is_same_slot
from trainrig._registry.registry import Registry

Lengths = Collection[tuple[int | None, int | None]]
"""For each of the Trainer's limits that has changed, the old and the new one."""

_OPTION = re.compile(r"(--?[^\W\d][^=]*)(?:=(.*))?|\+*([\w.@/-]+)=(.*)", re.DOTALL)
_LEAVE_OUT = "If a hyperparameter does not matter, leave it out, as in checkpoint.attributes=['!hparams.NAME']."


class Change(NamedTuple):
    name: str
    old: Any
    new: Any

    def __str__(self) -> str:
        old, new = ("not given" if each is None else each for each in (self.old, self.new))
        return f"{self.name} was {old}, and is {new}"

    @property
    def may_be_length(self) -> bool:
        return all(each is None or _whole_number(each) is not None for each in (self.old, self.new))

    def is_among(self, lengths: Lengths) -> bool:
        """Whether it has a changed limit's two values. An argument that is not given matches any, as a default may."""
        pairs = (zip((self.old, self.new), length, strict=True) for length in lengths)
        return any(all(own is None or _whole_number(own) == limit for own, limit in pair) for pair in pairs)


def without_secrets(arguments: Sequence[str]) -> list[str]:
    """Secrets are neither recorded nor compared, so a key may be renewed before a resume."""
    remember(secret for text in (shlex.join(arguments), *arguments) for secret in secrets_within(text))
    return [hide_secrets(each).encode(errors="backslashreplace").decode() for each in arguments]


def changed_arguments(before: Sequence[str], now: Sequence[str]) -> list[Change]:
    """Each begins with the script. The options may come in another order, and with or without `=`."""
    old, new = _by_option(before[1:]), _by_option(now[1:])
    changes = [Change("the script", before[0], now[0])] if before[0] != now[0] else []
    for name in old | new:
        pairs = zip_longest(old.get(name, ()), new.get(name, ()))
        changes += [Change(name or "an argument", *pair) for pair in pairs if pair[0] != pair[1]]
    return changes


def changed_settings(
    before: Mapping[str, Any], now: Mapping[str, Any], patterns: Sequence[str], year: str
) -> Iterator[Change]:
    """`patterns` are those of `checkpoint.attributes`, and `year` is the one in which the run began."""
    for name in before.keys() & now.keys():
        old, new = before[name], now[name]
        is_left_out = any(each.startswith("!") and fnmatchcase(name, each[1:]) for each in patterns)
        if old != new and not is_left_out and not _are_timestamps(old, new, year):
            yield Change(name, old, new)


def is_respelled(change: Change, registry: Registry) -> bool:
    """Whether a setting has the same components with the same options, such as under their new names."""
    if (key := change.name.removeprefix("the setting ")) == change.name:
        return False
    old, new = (each if isinstance(each, list) else [each] for each in map(json.loads, (change.old, change.new)))
    unnamed = {"name": None, "args": None}
    return len(old) == len(new) and all(
        was == now or (is_same_slot(key.removesuffix("s"), was, now, registry) and was | unnamed == now | unnamed)
        for was, now in zip(old, new, strict=True)
    )


def refusal(what: str, changes: Collection[Change]) -> ConfigError:
    advice = f" {_LEAVE_OUT}" if any("hparams." in each.name for each in changes) else ""
    return ConfigError(
        f"{what} cannot be resumed with other settings: {'; '.join(sorted(map(str, changes)))}. Put that back, or "
        f"start a new run. Only max_epochs and max_steps may change.{advice}"
    )


def _by_option(arguments: Sequence[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    option = ""
    for word in arguments:
        if (match := _OPTION.fullmatch(word)) is None:
            found.setdefault(option, []).append(word)
        elif match[1] and match[2] is None:
            found.setdefault(option := match[1], [])
        else:
            found.setdefault(match[1] or match[3], []).append(match[2] if match[1] else match[4])
            option = ""
    return {name: values or ["given"] for name, values in found.items()}


def _whole_number(text: object) -> int | None:
    return int(str(text)) if re.fullmatch(r"-?\d{1,18}", str(text)) else None


def _are_timestamps(old: str, new: str, year: str) -> bool:
    """As in the name of a folder that the script makes anew at each start."""
    is_dated = re.search(rf"{year}\D?\d\d\D?\d\d", old) and not re.fullmatch(r"[\d.]+|[\d-]{,10}", old)
    return bool(is_dated) and re.sub(r"\d", "", old) == re.sub(r"\d", "", new) and len(old) == len(new)
