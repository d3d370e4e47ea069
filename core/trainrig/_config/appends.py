"""Overrides for a list that no layer has written in that place: `KEY+=ITEM`, and a stage's `KEY.0=ITEM`."""

from trainrig._base.errors import dotted, suggest
from trainrig._config.merge import appended, merge
from trainrig._config.read import Append, Patch
from trainrig._config.tree import SLOT_LISTS, KeyPath, Node

_EMPTY_UNLESS_SET = [
    "freeze",
    "recompute",
    "plugins",
    "required_plugins",
    "python_path",
    "imports",
    "trainer.plugins",
    "optimizer.groups",
    "checkpoint.attributes",
]


def settle_appends(tree: Node) -> None:
    """Turn them into lists, in place. The top level goes first, since a stage starts from the list that it inherits."""
    found = [(path, node) for path, node in tree.walk() if isinstance(node.value, Append | Patch)]
    for path, node in sorted(found, key=lambda each: len(each[0])):
        is_in_stage = path[0] == "stages" and len(path) > 2
        own = path[2:] if is_in_stage else path
        inherited = tree.get(*own) if is_in_stage else None
        if isinstance(node.value, Patch):
            if inherited and type(inherited.value) is list:
                node.value = merge(inherited.copy(), node, path).value
        elif inherited:
            node.value = appended(inherited.copy(), node, path).value
        elif path == ("stages",):  # A config without stages has one.
            node.value = [Node({"name": Node("main", node.origin)}, node.origin), *_items(node, path)]
        elif dotted(own) in _EMPTY_UNLESS_SET:
            node.value = _items(node, path)
        elif len(own) == 1 and own[0] in SLOT_LISTS:  # It adds to the defaults, once the plugins are known.
            node.value = Append(_items(node, path))
        else:
            hint = suggest(dotted(own), [*SLOT_LISTS, *_EMPTY_UNLESS_SET, "stages"])
            fix = hint if hint.startswith("Did") and len(own) == 1 else f"Give all of it: {node.origin.key}=[...]"
            raise node.origin.error(f"the config has no list here to add to. {fix}")


def _items(node: Node, path: KeyPath) -> list[Node]:
    items: list[Node] = appended(Node([], node.origin), node, path).value
    return items
