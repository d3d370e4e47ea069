"""Reads one file, mapping or override into a tree."""

import datetime
import json
import os
import re
import sys
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainrig._base.errors import ConfigError, dotted
from trainrig._config.limits import MAX_BYTES, MAX_DEPTH, Budget, check_bytes
from trainrig._config.live import settings_of
from trainrig._config.tree import KeyPath, Live, Node, Origin, key_parts, slot_kind
from trainrig._config.yaml_reader import read_yaml, scalar
from trainrig._folder.record import FILE, SPARE, record_if_any
from trainrig._folder.storage import as_url
from trainrig._registry.frozen import frozen

_SCALARS = (str, int, float, bool, type(None))
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|[][{},:\n]|[^][{},:\s"]+')
_TOML_KEY = r"""(?:[\w-]+|"[^"]*"|'[^']*')"""
_TOML_LINE = re.compile(rf"\s*+(\[{{0,2}})\s*+({_TOML_KEY}(?:\s*\.\s*{_TOML_KEY}){{0,{MAX_DEPTH}}})\s*[]=]")
_TOML_TEXT = re.compile(
    r'"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}|"(?:[^"\\\n]|\\.)*+"?' r"|'{3}(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?|#[^\n]*+",
    re.DOTALL,
)
_TOML_DEEP_KEY = re.compile(rf"(?:\.[ \t]*+[\w-]++[ \t]*+){{{MAX_DEPTH}}}")
OVERRIDE = re.compile(r"([\w-]+(?:\.[^.=\[\]]+?|\[\d+\])*)(\+?)=(.*)", re.DOTALL)
HYDRAS_OVERRIDE = re.compile(r"(\+\+?(?=.*=)|~)([\w.\[\]@-]+)(=.*)?", re.DOTALL)


class Patch(dict[Any, Node]):
    """A level of an override's key path. Unlike other mappings, it can address the items of a list."""


class Append(list[Node]):
    """What `KEY+=ITEM` adds to a list."""


class Reference(str):
    """A value that is `${config:KEY}` and nothing else, or one that OmegaConf has to evaluate."""

    written_at: KeyPath | None = None
    """Set only for OmegaConf's, whose keys may be relative to this place."""
    layers: tuple[Node, ...] = ()
    """Later files and overrides for this key. They are merged over the reference's value once that is known."""

    @property
    def key(self) -> str:
        return self.removeprefix("${config:").removesuffix("}")

    def under(self, layer: Node) -> "Reference":
        reference = Reference(self)
        reference.written_at, reference.layers = self.written_at, (*self.layers, layer)
        return reference


def read_file(path: Path, *, may_be_frozen: bool = False) -> Node:
    if as_url(path):
        raise ConfigError("a config cannot be read from a URL. Download it, or start from its run with --from.")
    folder = path.resolve().parent
    is_in_run = is_run_folder(folder)
    is_recorded = is_in_run and path.resolve().name == "config.yaml"
    # A run records its Path arguments as absolute ones. Any that is still relative never meant the run's folder.
    origin = Origin(str(path), folder, paths_from_cwd=is_in_run, is_recorded=is_recorded)
    try:
        with (frozen(path) if may_be_frozen else path).open("rb") as file:
            data = file.read(None if is_recorded else MAX_BYTES + 1)
    except OSError as error:
        raise origin.error(f"cannot read this config: {error.strerror}.") from None
    if not is_recorded:
        check_bytes(origin, len(data))
    budget = Budget.for_recorded(len(data)) if is_recorded else Budget()
    reader: dict[str, Callable[[str, Origin, Budget], Node]]
    reader = {".yaml": read_yaml, ".yml": read_yaml, ".toml": _read_toml, ".json": _read_json}
    if path.suffix == ".py":
        raise origin.error("this is a script, which builds its own Trainer, and a config is needed. Use engine run.")
    if path.suffix.lower() not in reader:
        raise origin.error("a config's name ends in .yaml, .yml, .toml or .json.")
    tree = reader[path.suffix.lower()](_decode(data, origin), origin, budget)
    if tree.value is None:
        return Node({}, origin)
    if not isinstance(tree.value, dict):
        raise origin.error("a config is a mapping of keys to values, such as 'max_epochs: 10'.")
    return tree


def is_run_folder(folder: Path) -> bool:
    """A run.json alone does not tell, since a user may give that name to a config or to any other file."""
    has_record, has_spare, has_history = (os.path.isfile(folder / x) for x in (FILE, SPARE, "metrics.jsonl"))
    return has_spare or (has_record and (has_history or record_if_any(folder) is not None))


def read_override(text: str) -> Node:
    if hydras := HYDRAS_OVERRIDE.fullmatch(text):
        fix = f"To remove it, write {hydras[2]}=null." if hydras[1] == "~" else "Leave it out: a new key needs none."
        raise ConfigError(f"override: {hydras[1]}{hydras[2]}: the prefix {hydras[1]} is Hydra's. {fix}")
    match = OVERRIDE.fullmatch(text)
    if not match:
        raise ConfigError(f"{text!r} is no override. Write key.path=value, such as optimizer.args.lr=1e-3.")
    origin = Origin("override", Path.cwd(), key=match[1], is_override=True)
    word, keys = match[3].strip(), key_parts(match[1])
    check_bytes(origin, len(text))
    Budget().add_value(origin, len(keys))
    if word[:1] in ("{", '"', "'") or (word[:1] == "[" and (word[-1] == "]" or "]" not in word)):
        node = read_yaml(word, origin, depth=len(keys), lines=False)
    else:  # A shell word has no comments, anchors or block syntax: `name=a #1` is text.
        node = Node(scalar(match[3]), origin, match[3])
    if match[2]:
        node = Node(Append([node]), origin)
    while keys:
        key = keys.pop()
        node = Node(Patch({key: node}), replace(origin, key=dotted(keys)))
    return node


def read_mapping(mapping: Mapping[str, Any], *, is_recorded: bool = False) -> Node:
    budget = Budget.for_recorded(sys.maxsize) if is_recorded else Budget()
    return _from_python(mapping, Origin("mapping", Path.cwd()), (), {}, budget)


def from_python(value: Any, origin: Origin, budget: Budget) -> Node:
    return _from_python(value, origin, ("x-",), {}, budget)


def _decode(data: bytes, origin: Origin) -> str:
    try:
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        here = replace(origin, line=data.count(b"\n", 0, error.start) + 1)
        raise here.error("this is neither UTF-8 nor UTF-16 text. Save the file as UTF-8.") from None


def _from_python(value: Any, origin: Origin, path: KeyPath, lines: Mapping[KeyPath, int], budget: Budget) -> Node:
    budget.add_value(origin, len(path))

    def child(key: Any, item: Any, index: bool) -> Node:
        place = origin.child(key, lines.get((*path, key)), index=index)
        budget.add_text(place, key)
        return _from_python(item, place, (*path, key), lines, budget)

    value = _without_numpy(value)
    if isinstance(value, os.PathLike | datetime.date | datetime.time):
        value = str(value)
    if type(value) in _SCALARS:
        budget.add_text(origin, value)
        return Node(value, origin)
    if isinstance(value, Mapping):
        items = {_without_numpy(key): item for key, item in value.items()}
        if not path or all(type(key) in _SCALARS for key in items):  # config.yaml can hold no other keys.
            return Node({key: child(key, item, False) for key, item in items.items()}, origin)
    is_samples = origin.source == "mapping" and slot_kind(path) == "dataset"
    if type(value) in (list, tuple) and not is_samples:
        return Node([child(index, item, True) for index, item in enumerate(value)], origin)
    is_compared = path[:1] not in (("loggers",), ("strategy",))  # A resume may change these, and they hold keys.
    return Node(Live(value, settings_of(value) if is_compared else {}), origin)


def _without_numpy(value: Any) -> Any:
    return value.item() if type(value).__module__ == "numpy" and getattr(value, "ndim", 1) == 0 else value


def _read_json(text: str, origin: Origin, budget: Budget) -> Node:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise _json_error(error, origin) from None
    except (RecursionError, ValueError):
        raise origin.error("this JSON nests too deep, or has too long a number.") from None
    return _from_python(value, origin, (), _json_lines(text, origin, budget), budget)


def _json_error(error: json.JSONDecodeError, origin: Origin) -> ConfigError:
    """The json module says what it expected. For the two commonest mistakes, say what it found."""
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    line, cause = error.lineno, f"{error.msg}."
    if rest.startswith(("//", "/*", "#")):
        cause = "JSON has no comments. Remove this one, or write the config in YAML or TOML."
    elif re.match(r",\s*[]}]", rest) or (before.endswith(",") and rest.startswith(("]", "}"))):
        cause = "JSON allows no trailing comma after the last item. Remove it."
        if before.endswith(","):  # Python before 3.13 points at the bracket.
            line = before.count("\n") + 1
    return replace(origin, line=line).error(f"this is not valid JSON: {cause}")


def _json_lines(text: str, origin: Origin, budget: Budget) -> dict[KeyPath, int]:
    """Where each key and item of valid JSON starts. The json module keeps no places, and hides duplicates."""
    lines: dict[KeyPath, int] = {}
    path: list[Any] = []
    line, previous = 1, ""
    for token in _JSON_TOKEN.findall(text):
        if token == "\n":
            line += 1
            continue
        if token in "]}":
            path.pop()
        elif previous in ("{", "[", ","):
            path[-1] = path[-1] + 1 if isinstance(path[-1], int) else json.loads(token)
            if (key := tuple(path)) in lines:
                here = replace(origin, line=line, key=dotted(key))
                raise here.error(f"duplicate key (first on line {lines[key]}). Keep one.")
            lines[key] = line
            budget.check_values(origin, len(lines))
        if token in "[{":
            path.append(-1 if token == "[" else "")
            budget.check_depth(replace(origin, line=line), len(path))
        previous = token
    return lines


def _read_toml(text: str, origin: Origin, budget: Budget) -> Node:
    _check_toml_size(text, origin, budget)
    try:
        value = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        line = re.search(r"at line (\d+)", str(error))
        here = replace(origin, line=int(line[1]) if line else text.count("\n") + 1)
        raise here.error(f"this is not valid TOML: {error}.") from None
    except (RecursionError, ValueError):
        raise origin.error("this TOML nests too deep, or has too long a number.") from None
    return _from_python(value, origin, (), _toml_lines(text), budget)


def _check_toml_size(text: str, origin: Origin, budget: Budget) -> None:
    """tomllib is slow, and quadratic in a dotted key. So it never gets what is surely past a limit."""
    bare = _TOML_TEXT.sub(lambda match: "s" + "\n" * match[0].count("\n"), text)
    if deep := _TOML_DEEP_KEY.search(bare):
        budget.check_depth(replace(origin, line=bare.count("\n", 0, deep.start()) + 1), MAX_DEPTH + 1)
    budget.check_values(origin, max(bare.count(","), bare.count("="), len(_toml_lines(bare))))


def _toml_lines(text: str) -> dict[KeyPath, int]:
    """Where each table and key of valid TOML starts. Values inside an inline table get its line."""
    lines: dict[KeyPath, int] = {}
    arrays: dict[KeyPath, int] = {}
    table: KeyPath = ()
    for number, line in enumerate(text.split("\n"), 1):
        if not (match := _TOML_LINE.match(line)):
            continue
        path = () if match[1] else table
        keys = [key.strip("\"'") for key in re.findall(_TOML_KEY, match[2])]
        for position, key in enumerate(keys, 1):
            path = (*path, key)
            lines.setdefault(path, number)
            if match[1] == "[[" and position == len(keys):
                arrays[path] = arrays.get(path, -1) + 1
            if path in arrays:
                path = (*path, arrays[path])
                lines.setdefault(path, number)
        if match[1]:
            table = path
    return lines


def override_value(key: str, text: str) -> Any:
    """What `key=text` on a command line stands for. `key` is one word."""
    return read_override(f"{key}={text}").plain()[key]
