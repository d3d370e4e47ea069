"""Another tool's `${...}` passes untouched in text. In a path it would become a folder of that name."""

import re
from collections.abc import Iterator

from trainrig._base.secrets import VARIABLE
from trainrig._config.tree import Node

_ANY = re.compile(r"\$\{[^{}]*\}")
_OMEGACONF = re.compile(r"\$\{[^{}]*[.:][^{}]*\}")
_NAMES_A_PATH = re.compile(r"(.*_)?(dir|dirpath|directory|folder|path|root)")


def unfilled_paths(tree: Node) -> Iterator[str]:
    """Checks what is plainly a path: the parts of the run's folder, and arguments that are named like paths."""
    for path, node in tree.walk():
        if path in (("work_dir",), ("name",), ("version",)):
            problem = unfilled(node)
        elif path and _NAMES_A_PATH.fullmatch(str(path[-1])):
            problem = unfilled(node, _OMEGACONF)  # The code that gets it may well expand a shell's ${HOME}.
            problem = problem or _under_none(node)
        else:
            continue
        if problem:
            yield problem


def _under_none(node: Node) -> str | None:
    if not (isinstance(node.value, str) and node.value.startswith("None/")) or node.origin.is_recorded:
        return None
    return node.origin.problem(
        "this starts with None, which Hydra prints for its output folder, and all runs would share a folder of that "
        "name. Set a dirpath to null, which puts it into the run's own folder, and give any other folder a name."
    )


def unfilled(node: Node, pattern: re.Pattern[str] = _ANY) -> str | None:
    """The problem with a value that is known to be a path. A run that has such a folder already keeps it."""
    if not isinstance(node.value, str) or node.origin.is_recorded:
        return None
    found = next((each for each in pattern.findall(node.value) if not VARIABLE.fullmatch(each)), None)
    if found is None:
        return None
    return node.origin.problem(
        f"the engine does not fill in {found}, so that would be a folder's name. Write the path out, or use "
        "${config:KEY}, ${env:NAME} or ${config_dir}."
    )
