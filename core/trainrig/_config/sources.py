"""From files, mappings and overrides to one tree."""

import difflib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from trainrig._base.errors import ConfigError, Problems, dotted, suggest
from trainrig._config import extends, hydra, lightning_cli
from trainrig._config.appends import settle_appends
from trainrig._config.interpolations import Dialect
from trainrig._config.key_references import (
    as_written,
    fill_before_merging,
    fill_references,
    has_references,
    literal_references,
    mark_references,
    no_value,
)
from trainrig._config.limits import Budget, check_stages
from trainrig._config.merge import MISSING, merge
from trainrig._config.read import HYDRAS_OVERRIDE, OVERRIDE, Patch, read_file, read_mapping, read_override
from trainrig._config.schema import RECORDS
from trainrig._config.secrets import mark_secrets
from trainrig._config.tree import SLOT_LISTS, Live, Node, Origin, key_parts
from trainrig._registry.frozen import frozen, require_copies

Source = str | os.PathLike[str] | Mapping[str, Any]

X_KEY_OF_RUN = (
    "a run's config has its references filled in, so this has no effect. Set the keys that took their value from it."
)

_MOST_MERGES, _MOST_SUSPECTS, _MOST_SIBLINGS = 4, 20, 1000


@dataclass(frozen=True)
class Layers:
    """The files, mappings and overrides of a config, each read into a tree of its own and not yet merged."""

    origin: Origin
    """The first config's, where errors about the whole config are placed."""
    default_name: str
    configs: tuple[Node, ...]
    overrides: tuple[Node, ...]

    def under(self, overrides: Sequence[str]) -> "Layers":
        return replace(self, overrides=(*self.overrides, *_read_overrides(overrides)))

    def without(self, keys: Sequence[str]) -> "Layers":
        configs, overrides = ([layer.copy() for layer in each] for each in (self.configs, self.overrides))
        for layer, key in product((*configs, *overrides), keys):
            _remove(layer, key_parts(key))
        return replace(self, configs=tuple(configs), overrides=tuple(each for each in overrides if each.value))


@dataclass(frozen=True)
class Merged:
    tree: Node
    hints: list[str]
    """Notices about what is allowed but likely a mistake, such as a `${a.b}` that stays text."""


def read_layers(sources: Sequence[Source]) -> Layers:
    require_copies()
    configs = [source for source in sources if not is_override(source)]
    if not configs:
        raise ConfigError("no config was given. Write a starter with: engine init DIR")
    problems, extender = Problems(), extends.Extender()
    layers: list[list[Node]] = []
    for source in configs:
        with problems.gathering():
            if isinstance(source, Mapping):
                layers.append(extender.layers(read_mapping(source), None))
            else:
                layers.append(extender.layers(read_file(Path(source), may_be_frozen=True), Path(source)))
    with problems.gathering():
        overrides = _read_overrides([str(source) for source in sources if is_override(source)])
    problems.raise_any()
    name = "run" if isinstance(configs[0], Mapping) else Path(configs[0]).stem
    return Layers(layers[0][-1].origin, name, tuple(layer for each in layers for layer in each), overrides)


def merged(layers: Layers) -> Merged:
    """Merge the files and mappings in their order, then the overrides. Other tools' forms become ours."""
    _refuse_misspelt_x_keys(layers)
    dialect = _dialect(layers)
    configs, overrides = _copies(layers, dialect)
    is_lightning_cli = lightning_cli.is_lightning_cli(configs, overrides)
    written = as_written([*configs, *overrides])
    may_differ = written or (len(configs) + len(overrides) > 1 and any(map(has_references, (*configs, *overrides))))
    tree = _laid_over_each_other(layers.origin, configs, overrides, is_lightning_cli)
    if may_differ:
        tree = _merged_until_references_settle(layers, tree, dialect, is_lightning_cli)
    if not tree.get("name"):
        tree.value["name"] = Node(layers.default_name, tree.origin)
    fill_references(tree, written)
    _require_values(tree)
    hydra.list_named_entries(tree)
    hydra.note_conversions(tree)
    settle_appends(tree)
    lightning_cli.finish_scheduler(tree)
    if is_lightning_cli:
        lightning_cli.require_classes(tree)
    _require_optimizer_name(tree, overrides)
    settings = Node({key: node for key, node in tree.value.items() if not _is_ignored(key)}, tree.origin)
    check_stages(settings)
    unused = Node({key: node for key, node in tree.value.items() if _is_ignored(key)}, tree.origin)
    mark_secrets(settings, unused, (*layers.configs, *layers.overrides))
    return Merged(settings, list(literal_references(settings, tree)) if dialect == Dialect() else [])


def read_sources(sources: Sequence[Source]) -> Node:
    return merged(read_layers(sources)).tree


def is_override(source: Source) -> bool:
    if not isinstance(source, str) or not (OVERRIDE.fullmatch(source) or HYDRAS_OVERRIDE.fullmatch(source)):
        return False
    return not os.path.isfile(frozen(Path(source)))


def _merged_until_references_settle(layers: Layers, tree: Node, dialect: Dialect, is_lightning_cli: bool) -> Node:
    """How a reference merges depends on its value, which only a merge gives. So merge again until nothing changes."""
    for _ in range(_MOST_MERGES):
        before, (configs, overrides) = _leaves(tree), _copies(layers, dialect)
        if not fill_before_merging([*configs, *overrides], tree.copy(), as_written([*configs, *overrides])):
            break
        tree = _laid_over_each_other(layers.origin, configs, overrides, is_lightning_cli)
        if _leaves(tree) == before:
            break
    return tree


def _dialect(layers: Layers) -> Dialect:
    is_hydras = any(layer.get(section, "_target_") for layer in layers.configs for section in ("model", "data"))
    if is_hydras or lightning_cli.is_lightning_cli(layers.configs, layers.overrides):
        return Dialect(is_foreign=True)
    if lightning_cli.has_class_path_sections(layers.configs):
        keys = {str(key) for layer in (*layers.configs, *layers.overrides) for key in layer.children()}
        return Dialect(sections=frozenset({*keys, *(key.removeprefix("x-") for key in keys)}))
    return Dialect()


def _remove(node: Node, parts: list[str]) -> None:
    """Delete a key in place, and each mapping that this leaves empty. A key may have dots in it."""
    for key, child in list(node.value.items()) if isinstance(node.value, dict) else ():
        if (own := key_parts(key)) == parts[: len(own)] and (own == parts or child.children()):
            _remove(child, parts[len(own) :])
            if own == parts or not child.children():
                del node.value[key]


def _require_values(tree: Node) -> None:
    """Refuse each `???` that no layer has replaced. With a backslash before it, it becomes plain text, in place."""
    problems = Problems()
    for path, node in tree.walk():
        if path and isinstance(node.value, str) and not (node.origin.is_recorded or _is_ignored(path[0])):
            if node.value == MISSING:
                problems.add(no_value(node))
            elif node.value == f"\\{MISSING}":
                node.value = MISSING
    problems.raise_any()


def _copies(layers: Layers, dialect: Dialect) -> tuple[list[Node], list[Node]]:
    budget = Budget()
    marked = [mark_references(each.copy(), dialect, budget) for each in (*layers.configs, *layers.overrides)]
    return marked[: len(layers.configs)], marked[len(layers.configs) :]


def _leaves(tree: Node) -> list[object]:
    return [(path, None if isinstance(node.value, dict | list | Live) else node.value) for path, node in tree.walk()]


def _read_overrides(texts: Sequence[str]) -> tuple[Node, ...]:
    problems, overrides = Problems(), []
    for text in texts:
        with problems.gathering():
            overrides.append(read_override(text))
            if node := overrides[-1].child(extends.KEY):
                raise node.origin.error("only a file can extend another. Name that file before the others instead.")
    problems.raise_any()
    return tuple(overrides)


def _laid_over_each_other(origin: Origin, files: list[Node], overrides: list[Node], is_lightning_cli: bool) -> Node:
    translates_overrides = is_lightning_cli or lightning_cli.has_class_path_sections(files)
    if is_lightning_cli:
        files = [layer for file in files for layer in lightning_cli.fit_layers(file)]
    tree = Node({}, replace(origin, paths_from_cwd=True) if is_lightning_cli else origin)
    for layers, translates in ((files, is_lightning_cli), (overrides, translates_overrides)):
        for layer in layers:
            if translates:
                layer = lightning_cli.translate(layer, tree, arguments_first=is_lightning_cli)
            if layer.origin.is_override:
                _refuse_misspelt_names(layer, tree)
            tree = merge(tree, hydra.with_siblings_as_arguments(layer, tree))
    return tree


def _refuse_misspelt_names(override: Node, base: Node) -> None:
    """`metrics.acuracy=null` would remove nothing, and no schema can tell, since users choose those names."""
    for section in (*SLOT_LISTS, "metrics", "data"):
        given, entries = override.get(section), base.get(section)
        if not (given and entries and isinstance(given.value, dict) and isinstance(entries.value, dict)):
            continue
        for name, node in given.value.items():
            is_named = section != "data" or (str(name).startswith("val_") and not entries.get("module"))
            is_in_stage = any(stage.get(section, name) for stage in base.items_at("stages"))
            if is_named and node.value is None and name not in entries.value and not is_in_stage:
                raise node.origin.error(f"there is no such entry to remove. {suggest(name, map(str, entries.value))}")


def _refuse_misspelt_x_keys(layers: Layers) -> None:
    """An override may add an `x-` key. If nothing refers to it and a file has a similar one, it is a typo."""

    def x_keys(among: Sequence[Node]) -> dict[str, Node]:
        sections = [(key, node) for layer in among for key, node in layer.children().items() if _is_ignored(key)]
        return {dotted(path): node for key, section in sections for path, node in section.walk((key,))}

    given = x_keys(layers.overrides)
    written = x_keys(layers.configs) if given else {}
    is_recorded = all(layer.origin.is_recorded for layer in layers.configs)
    if not ((written or is_recorded) and (new := given.keys() - written.keys())):
        return
    texts = [node.value for layer in (*layers.configs, *layers.overrides) for _, node in layer.walk()]
    references = " ".join(each for each in texts if isinstance(each, str) and "${" in each)
    mentioned = set(re.findall(r"[\w-]+", references))
    for key in sorted(new, key=len)[:_MOST_SUSPECTS]:
        parent, _, name = key.rpartition(".")
        if not {name, name.removeprefix("x-")} & mentioned:
            if is_recorded and not parent:
                raise given[key].origin.error(X_KEY_OF_RUN)
            siblings = [each.rpartition(".")[2] for each in written if each.rpartition(".")[0] == parent]
            lowered = {each.lower(): each for each in siblings[:_MOST_SIBLINGS]}
            if close := difflib.get_close_matches(name.lower(), lowered, n=1, cutoff=0.75):
                raise given[key].origin.error(
                    f"no file has this key, and nothing refers to it. Did you mean {lowered[close[0]]!r}?"
                )


def _require_optimizer_name(tree: Node, overrides: list[Node]) -> None:
    """`optimizer.args.lr=0.1` adjusts the default optimizer. `optimizer={...}` gives a whole one, which has a name."""
    if tree.get("optimizer", "name") or tree.get("optimizer", "ref"):
        return
    for override in overrides:
        slot = override.get("optimizer")
        if slot and isinstance(slot.value, dict) and not isinstance(slot.value, Patch):
            fix = "Write {name: NAME, args: {...}}, or optimizer.args.KEY=VALUE for the default one."
            raise slot.origin.error(f"this optimizer has no name. {fix}")


def _is_ignored(key: object) -> bool:
    """Users' keys that start with x- only hold YAML anchors, and $schema is for editors."""
    return str(key).startswith(("x-", "$schema")) and key not in RECORDS
