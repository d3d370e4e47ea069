"""Checks the top-level keys that plugins add to a config."""

from typing import Any

from trainrig._base.errors import Problems
from trainrig._config.lightning_cli import TOP_LEVEL_KEYS
from trainrig._config.plan.slots import read_options
from trainrig._config.schema import RECORDS, ConfigKeys, StageKeys
from trainrig._config.tree import Node
from trainrig._config.validate import without_null_options
from trainrig._registry.component import Section
from trainrig._registry.discovery import DISABLE
from trainrig._registry.registry import Given, Registry

_RESERVED = frozenset((*ConfigKeys.model_fields, *StageKeys.model_fields, *TOP_LEVEL_KEYS))


def is_reserved(name: str) -> bool:
    return name in _RESERVED or name.startswith("x-")


def sections_by_name(registry: Registry) -> dict[str, list[Given[Section]]]:
    """The plugins that give each section; more than one is a clash. Names of the engine's own keys are left out."""
    found: dict[str, list[Given[Section]]] = {}
    for given in registry.sections:
        if not is_reserved(given.record.name):
            found.setdefault(given.record.name, []).append(given)
    return found


def section_trouble(given: Given[Section], registry: Registry) -> str | None:
    """Why a config cannot use this section."""
    name = given.record.name
    if is_reserved(name):
        return f"the section {name!r} is never read, because the engine has that key itself: rename it"
    if others := [each.plugin.name for each in sections_by_name(registry)[name] if each is not given]:
        # `plugin/name` is no way out here: each plugin looks for its settings under the bare name.
        return (
            f"the section {name!r} of {given.plugin.name} is also given by {' and '.join(others)}: "
            f"remove one, or set {DISABLE}={','.join(others)}"
        )
    return None


def check_sections(tree: Node, registry: Registry, problems: Problems) -> None:
    """Afterwards the sections' values have their types, their paths are absolute, and their nulls are gone."""
    for given in registry.sections:
        if given.plugin.distribution is None and is_reserved(given.record.name):
            problems.add(tree.nearest("plugins").origin.problem(f"{section_trouble(given, registry)}."))
    sections = sections_by_name(registry)
    for key, node in list(tree.value.items()):
        if node.value is None:
            if key in sections:
                del tree.value[key]
        elif key in sections:
            with problems.gathering():
                _check(sections[key][0], node, registry)
        elif key not in ConfigKeys.model_fields and key not in RECORDS:  # It is unknown. A plugin may be the reason.
            cause = registry.missing_plugin("section", str(key))
            for line in [cause] if cause else registry.suspects():
                problems.add(node.origin.problem(line))


def _check(given: Given[Section], node: Node, registry: Registry) -> None:
    if trouble := section_trouble(given, registry):
        raise node.origin.error(f"{trouble}.")
    read_options(given.record.options, node)
    _keep_only(node, without_null_options(node.plain(), given.record.options))


def _keep_only(node: Node, kept: Any) -> None:
    """A plugin reads the recorded section with its own options, for which null need not be a value."""
    if isinstance(node.value, dict):
        node.value = {key: child for key, child in node.value.items() if key in kept}
    for key, child in node.children().items():
        _keep_only(child, kept[key])
