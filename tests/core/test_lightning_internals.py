"""Fails when Lightning changes a private name that we rely on. Run this file with Python to record new digests."""

import ast
import hashlib
import importlib
import inspect
import json
from pathlib import Path

import pytest

REPO = Path(__file__).parents[2]
OURS = sorted((REPO / "core" / "trainrig" / "_lightning").glob("*.py"))
DIGESTS = Path(__file__).with_name("lightning_digests.json")
# Private names of torch and torchmetrics, and a field of namedtuple.
OF_OTHERS = {"_shutdown_workers", "_workers", "_sync_dist", "_reductions", "_computed", "_update_count"}
OF_OTHERS |= {"_foreach_lerp_", "_metadata", "_fields", "_exit"}


def nodes(files, kind):
    return [node for file in files for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, kind)]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def lightnings_classes():
    modules = [importlib.import_module(f"trainrig._lightning.{file.stem}") for file in OURS if file.stem != "__init__"]
    found = {base for m in modules for thing in vars(m).values() if isinstance(thing, type) for base in thing.__mro__}
    return [each for each in found if each.__module__.startswith("lightning.")]


def digests():
    """Each private member of Lightning's, or member of a private class, that our module names."""
    named = {node.attr for node in nodes(OURS, ast.Attribute)} | {node.name for node in nodes(OURS, ast.FunctionDef)}
    found = {}
    for kind in lightnings_classes():
        for name, member in vars(kind).items():
            member = inspect.unwrap(getattr(member, "fget", None) or getattr(member, "__func__", member))
            is_ours_to_watch = name in named | {"advance", "run"} and is_private(kind.__name__) | is_private(name)
            if is_ours_to_watch and inspect.isfunction(member) and member.__code__.co_filename.endswith(".py"):
                source = " ".join(inspect.getsource(member).split())
                found[f"{kind.__name__}.{name}"] = hashlib.sha256(source.encode()).hexdigest()[:10]
    return dict(sorted(found.items()))


def test_what_we_override_or_call_is_as_it_was_when_we_read_it():
    assert digests() == json.loads(DIGESTS.read_text())


@pytest.mark.parametrize("name", sorted({node.attr for node in nodes(OURS, ast.Attribute) if is_private(node.attr)}))
def test_a_private_attribute_that_we_use_is_lightnings_or_our_own(name):
    own = {node.name for node in nodes(OURS, ast.FunctionDef)} | {"_observer", "_trainer"} | OF_OTHERS
    own |= {node.id for node in nodes(OURS, ast.Name) if isinstance(node.ctx, ast.Store)}
    sources = {Path(inspect.getfile(kind)).read_text() for kind in lightnings_classes()}
    assert name in own or any(name in source for source in sources)


def test_no_other_source_reaches_for_a_private_name():
    files = [file for top in ("core", "plugins") for file in (REPO / top).rglob("*.py") if file not in OURS]
    ours = {
        node.attr
        for node in nodes(files, ast.Attribute)
        if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
    }
    ours |= {node.name for node in nodes(files, ast.FunctionDef)} | {node.id for node in nodes(files, ast.Name)}
    assert {node.attr for node in nodes(files, ast.Attribute) if is_private(node.attr)} - ours <= OF_OTHERS
    for node in nodes(files, ast.ImportFrom):
        if (node.module or "").startswith("lightning"):
            assert not any(map(is_private, [*node.module.split("."), *(each.name for each in node.names)]))


if __name__ == "__main__":
    DIGESTS.write_text(json.dumps(digests(), indent=1) + "\n")
