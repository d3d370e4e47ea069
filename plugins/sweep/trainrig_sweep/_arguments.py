"""Reads `KEY=A,B` among the configs and overrides."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainrig import ConfigError, Engine
from trainrig_sweep._options import KEY, MAX_RUNS, SweepOptions, same_spelling
from trainrig_sweep._space import is_long_list

Source = str | os.PathLike[str] | Mapping[str, Any]

_OVERRIDE = re.compile(rf"({KEY}?)(\+?)=(.*)", re.DOTALL)
# A quote opens a text only where a value begins, so that an apostrophe in a word is none.
_TOKEN = re.compile(r"""(?:^|(?<=[,\[{: ]))(?:"(?:[^"\\]|\\.)*+"|'[^']*+')|[][{}(),]""", re.DOTALL)


@dataclass(frozen=True)
class Arguments:
    engine: Engine
    """With all that is not swept, and with the command line's grid in its `sweep` section. It lacks long lists."""
    config: dict[str, Any]
    fixed: list[tuple[str, str]]
    """The key and the whole text of each override that sets one value."""


def read_arguments(sources: Sequence[Source]) -> Arguments:
    plain: list[Source] = []
    fixed, grid = [], {}
    for source in sources:
        match = _OVERRIDE.fullmatch(source) if isinstance(source, str) and not os.path.isfile(source) else None
        if match and len(values := _split(match[3])) > 1:
            _check_values(match[1], values, is_append=bool(match[2]))
            grid[same_spelling(match[1])] = values
            continue
        plain.append(source)
        if match and not match[2]:
            fixed.append((same_spelling(match[1]), match[0]))
    if not plain:
        raise ConfigError("no config was given. Write: engine sweep CONFIG KEY=A,B")
    engine = _engine(plain, grid)
    try:
        whole = engine.with_overrides(*_as_section(grid, engine)) if grid else engine
        return Arguments(_without_long_lists(whole, grid), whole.config, fixed)
    except ConfigError as error:
        keys = list(grid)
        named = (re.sub(r"x-sweep\.key(\d+)\.value\d+", lambda at: keys[int(at[1])], each) for each in error.problems)
        raise ConfigError(*named) from None


def _without_long_lists(engine: Engine, grid: dict[str, list[str]]) -> Engine:
    options = SweepOptions.model_validate(engine.config.get("sweep", {}))
    lists: dict[str, dict[str, Any]] = {"parameters": options.parameters, "repeats": options.repeats}
    places = {
        f"sweep.{part}.{key}": key for part in lists for key, values in lists[part].items() if is_long_list(values)
    }
    given = [f"x-sweep.key{number}" for number, key in enumerate(grid) if key in places or key in places.values()]
    return engine.without(*places, *given) if places else engine


def _split(text: str) -> list[str]:
    """At the commas that are in neither brackets nor quotes."""
    values, depth, start = [], 0, 0
    for token in _TOKEN.finditer(text):
        if token[0] in ("[", "{", "("):
            depth += 1
        elif token[0] in ("]", "}", ")"):
            depth -= 1
        elif token[0] == "," and depth == 0:
            values.append(text[start : token.start()].strip())
            start = token.end()
    return [*values, text[start:].strip()]


def _check_values(key: str, values: list[str], *, is_append: bool) -> None:
    if is_append:
        raise ConfigError(f"{key}+=: what is appended cannot be swept. Sweep whole lists: {key}=[a],[a,b]")
    if "" in values:
        raise ConfigError(f"{key}: a value before or after a comma is empty. Write {key}=A,B with no spaces.")
    if len(values) > MAX_RUNS:
        raise ConfigError(f"{key}: a sweep has at most {MAX_RUNS:,} runs, and this lists {len(values):,} values.")


def _engine(plain: list[Source], grid: dict[str, list[str]]) -> Engine:
    """The base config. If it is incomplete without the swept keys, their first values fill it in."""
    try:
        return Engine.from_config(*plain)
    except ConfigError as error:
        firsts = [f"{key}={each[0]}" for key, each in grid.items() if each[0][0] != "{" and key[:6] != "sweep."]
        if not firsts:
            raise
        try:
            return Engine.from_config(*plain, *firsts)
        except ConfigError:
            raise error from None


def _as_section(grid: dict[str, list[str]], engine: Engine) -> list[str]:
    """Overrides that put the command line's grid into `sweep`. Each value is read as `engine train` would read it."""
    repeats = SweepOptions.model_validate(engine.config.get("sweep", {})).repeats
    overrides = []
    for number, (key, values) in enumerate(grid.items()):
        part = "repeats" if key in repeats else "parameters"
        if named := re.fullmatch(r"sweep\.(repeats|parameters)\.(.+)", key):
            part, key = named.groups()
        places = [f"x-sweep.key{number}.value{index}" for index in range(len(values))]
        overrides += [f"{place}={value}" for place, value in zip(places, values, strict=True)]
        listing = {key: [f"${{config:{place}}}" for place in places]}
        overrides.append(f"sweep.{part}={json.dumps(listing, ensure_ascii=False)}")
    return overrides
