"""From files, mappings and overrides to one tree."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainrig._config import extends, hydra, lightning_cli
from trainrig._config.appends import settle_appends
from trainrig._config.key_references import (
    fill_before_merging,
    fill_references,
    has_references,
    literal_references,
    mark_references,
)
from trainrig._config.limits import check_stages
from trainrig._config.merge import merge
from trainrig._config.read import OVERRIDE, Patch, read_file, read_mapping, read_override
from trainrig._config.schema import DEFAULTS
from trainrig._config.tree import Live, Node, Origin
from trainrig._errors import ConfigError, Problems
from trainrig._frozen import frozen, require_copies

Source = str | os.PathLike[str] | Mapping[str, Any]

_MOST_MERGES = 4


@dataclass(frozen=True)
class Layers:
    """What the sources held when they were read."""

    origin: Origin
    """That of the first config."""
    default_name: str
    configs: tuple[Node, ...]
    overrides: tuple[Node, ...]

    def under(self, overrides: Sequence[str]) -> "Layers":
        return Layers(self.origin, self.default_name, self.configs, (*self.overrides, *_read_overrides(overrides)))


@dataclass(frozen=True)
class Merged:
    tree: Node
    hints: list[str]
    """About what is allowed, but is likely a mistake."""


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
    """The files and mappings in their order, then the overrides."""
    configs, overrides = _copies(layers)
    is_lightning_cli = lightning_cli.is_lightning_cli(configs, overrides)
    may_differ = len(configs) + len(overrides) > 1 and any(map(has_references, (*configs, *overrides)))
    tree = _laid_over_each_other(layers.origin, configs, overrides, is_lightning_cli)
    if may_differ:
        tree = _merged_until_references_settle(layers, tree, is_lightning_cli)
    if not tree.get("name"):
        tree.value["name"] = Node(layers.default_name, tree.origin)
    fill_references(tree)
    hydra.list_named_entries(tree)
    settle_appends(tree)
    lightning_cli.finish_scheduler(tree)
    if is_lightning_cli:
        lightning_cli.require_classes(tree)
    _require_optimizer_name(tree, overrides)
    settings = Node({key: node for key, node in tree.value.items() if not _is_ignored(key)}, tree.origin)
    check_stages(settings)
    return Merged(settings, list(literal_references(settings, tree)))


def read_sources(sources: Sequence[Source]) -> Node:
    return merged(read_layers(sources)).tree


def is_override(source: Source) -> bool:
    return isinstance(source, str) and bool(OVERRIDE.fullmatch(source)) and not os.path.isfile(frozen(Path(source)))


def _merged_until_references_settle(layers: Layers, tree: Node, is_lightning_cli: bool) -> Node:
    """A reference merges as its value would, and that value is known only from a merge."""
    for _ in range(_MOST_MERGES):
        before, (configs, overrides) = _leaves(tree), _copies(layers)
        if not fill_before_merging([*configs, *overrides], tree.copy()):
            break
        tree = _laid_over_each_other(layers.origin, configs, overrides, is_lightning_cli)
        if _leaves(tree) == before:
            break
    return tree


def _copies(layers: Layers) -> tuple[list[Node], list[Node]]:
    marked = [mark_references(each.copy()) for each in (*layers.configs, *layers.overrides)]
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
            tree = merge(tree, hydra.with_siblings_as_arguments(layer, tree))
    return tree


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
    return str(key).startswith(("x-", "$schema")) and key != DEFAULTS
