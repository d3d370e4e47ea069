"""Which components are the defaults depends on what is installed. So a config records those that it relies on."""

from pydantic import TypeAdapter, ValidationError

from trainrig._base.errors import Problems
from trainrig._base.terminal import notice
from trainrig._config.read import Append
from trainrig._config.schema import DEFAULTS
from trainrig._config.tree import Node
from trainrig._registry.registry import Registry

# Not the strategy: it follows from the hardware, which may differ from one job to the next.
_KEYS = {
    "logger": "loggers",
    "callback": "callbacks",
    "scheduler": "schedulers",
    "sampler": "sampler",
    "optimizer": "optimizer",
}
_ADDED = "the default"


def defaults_in_use(stages: list[Node], registry: Registry) -> dict[str, list[str]]:
    """For each kind that some stage leaves to the engine, the `plugin/name` of its defaults."""
    return {
        kind: [entry.full_name for entry in registry.usable(kind) if entry.component.default]
        for kind in _KEYS
        if any(_leaves_open(stage, kind) for stage in stages)
    }


def append_to_defaults(tree: Node, registry: Registry) -> None:
    """For `loggers+=csv` where no list of loggers is written. In place."""
    for path, node in [(path, node) for path, node in tree.walk() if isinstance(node.value, Append)]:
        defaults = [entry for entry in registry.usable(path[-1].removesuffix("s")) if entry.component.default]
        added = [name.value for item in node.value if (name := item.get("name"))]
        names = [name for name in map(registry.unique_name, defaults) if name not in added]
        origin = node.origin.child(_ADDED)
        node.value = [*(Node({"name": Node(name, origin)}, origin) for name in names), *node.value]
    for path, node in list(tree.walk()) if tree.origin.run else ():
        if isinstance(node.value, list) and path[-1] in _KEYS.values():
            kind = path[-1].removesuffix("s")
            node.value = [item for item in node.value if not _is_new_default(kind, item, registry)]


def _is_new_default(kind: str, item: Node, registry: Registry) -> bool:
    if not (item.origin.key.endswith(_ADDED) and (name := item.get("name"))):
        return False
    if is_new := all(entry.earlier is None for entry in registry.matching(kind, name.value)):
        notice(f"The default {kind} {name.value} is left out, because the run began without it.")
    return is_new


def apply_recorded_defaults(tree: Node, stages: list[Node], registry: Registry, problems: Problems) -> None:
    """Make the defaults that a run's config has recorded the registry's, in place of those installed now."""
    node = tree.get(DEFAULTS)
    if node is None:
        return
    try:
        recorded = TypeAdapter(dict[str, list[str]]).validate_python(node.plain())
    except ValidationError:
        problems.add(node.origin.problem("the engine keeps a run's default components here. Rename or remove this."))
        return
    for kind in defaults_in_use(stages, registry):
        if kind not in recorded:
            continue
        usable = registry.usable(kind)
        installed = {name: x for name in recorded[kind] for x in registry.matching(kind, name) if x in usable}
        for name in (name for name in recorded[kind] if name not in installed):
            version = tree.origin.run.plugins.get(name.rpartition("/")[0]) if tree.origin.run else None
            cause = f"the run began with the default {kind} {name}, which is not available now."
            that = f"that plugin ({version} has trained the run)" if version else "that plugin"
            if kind == "logger":
                notice(node.origin.problem(f"{cause} It goes on without."))
            else:
                problems.add(node.origin.problem(f"{cause} Install {that}, or set {_KEYS[kind]}."))
        registry.set_defaults(kind, [entry.full_name for entry in installed.values()])


def _leaves_open(stage: Node, kind: str) -> bool:
    if kind == "optimizer":
        return not (stage.get(kind, "name") or stage.get(kind, "ref"))
    if kind == "sampler" and stage.get("data", "shuffle"):
        return False
    return stage.get(_KEYS[kind]) is None
