"""`engine init` and `engine new-plugin`."""

import json
import re
import shlex
from collections.abc import Callable, Collection, Sequence
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from string import Template

from trainrig._base.errors import ConfigError
from trainrig._base.terminal import say
from trainrig._cli.listing import known_kind
from trainrig._config.plan.sections import is_reserved
from trainrig._registry.kinds import KINDS
from trainrig._registry.registry import Registry

_TEMPLATES = Path(__file__).parent / "templates"
_DISTRIBUTED = "distributed"
"""A strategy for several processes. It is a kind only here."""
_VERSION_LINE = "API_VERSION = 1\n"

# For each kind: what the example does, and its options.
_EXAMPLES = {
    "callback": (
        "Logs the norm of the gradients",
        'norm: float = Field(2.0, gt=0, description="The norm\'s order")',
    ),
    "logger": (
        "Writes metrics as lines of text",
        'digits: int = Field(6, ge=1, description="Significant digits")',
    ),
    "optimizer": (
        "Steps by the sign of the gradient",
        'lr: float = Field(1e-3, gt=0, description="Learning rate")',
    ),
    "sampler": (
        "A random share of the data in each epoch",
        'share: float = Field(0.5, gt=0, le=1, description="Of the samples")',
    ),
    "scheduler": (
        "A straight line down to a floor",
        'floor: float = Field(0.1, ge=0, description="The last rate over the first")',
    ),
    "strategy": (
        "One device that adds noise to the gradients",
        'noise: float = Field(1e-3, ge=0, description="Its standard deviation")',
    ),
    "distributed": (
        "Ranks that vote on the sign of each gradient",
        'momentum: float = Field(0.5, ge=0, lt=1, description="Of the average by which a rank votes")',
    ),
    "model": (
        "A perceptron with one hidden layer",
        'inputs: int = Field(8, ge=1, description="Features of a sample")\n'
        '    hidden: int = Field(32, ge=1, description="Units in the hidden layer")\n'
        '    classes: int = Field(8, ge=2, description="Outputs")',
    ),
    "loss": (
        "Cross-entropy that attends to the hard samples",
        'gamma: float = Field(2.0, ge=0, description="0 gives the plain cross-entropy")',
    ),
    "metric": (
        "The share of samples whose class is among the top k",
        'k: int = Field(2, ge=1, description="How many guesses count")',
    ),
    "dataset": (
        "Noisy points around the corners of a simplex",
        'samples: int = Field(64, ge=1, description="How many there are")\n'
        '    seed: int = Field(0, description="Give each split its own")',
    ),
    "command": ("Prints the latest metrics of a run", ""),
    "section": (
        "Leaves a note in the run folder",
        'text: str = Field("", description="What the run is for")',
    ),
    "listener": ("Keeps a diary in the run folder", ""),
}


def write_starter(folder: Path) -> None:
    _write(folder, {name: (_TEMPLATES / "starter" / name).read_text() for name in ("config.yaml", "model.py")})
    say(f"Wrote config.yaml and model.py in {folder}. Train them with:")
    if find_spec("sklearn") is None:
        say("  pip install scikit-learn")
    say(f"  engine train {shlex.quote(str(folder / 'config.yaml'))}")


def write_plugin(place: str, kinds: Sequence[str], own_commands: Collection[str]) -> None:
    """Write a plugin with one example of each kind. All the examples get the plugin's name."""
    folder, kinds = Path(place), list(dict.fromkeys(x if x == _DISTRIBUTED else known_kind(x) for x in kinds))
    name, is_distributed = folder.name, _DISTRIBUTED in kinds
    if is_distributed and "strategy" in kinds:
        raise ConfigError(f"--kind: strategy and distributed would both give a strategy called {name!r}. Choose one.")
    for kind in kinds:
        _require_free(name, "strategy" if kind == _DISTRIBUTED else kind, own_commands)
    package = f"trainrig_{name.replace('-', '_').lower()}"
    words = {
        "name": name,
        "package": package,
        "distribution": package.replace("_", "-"),
        "summary": _EXAMPLES[kinds[0]][0] if len(kinds) == 1 else "Plugins for trainrig",
        "dependencies": json.dumps(["trainrig>=0.3,<1", *["trainrig-ddp>=0.3,<1"] * is_distributed]),
        "needs": "trainrig and its plugin ddp" if is_distributed else "trainrig",
    }
    examples = {kind: _example(kind, words) for kind in kinds}
    words["usage"] = "\n".join(each("usage.md") for each in examples.values())
    files = {each: _filled(Path(each), words) for each in ("pyproject.toml", "README.md")}
    files[f"{package}/__init__.py"] = _joined([each("entry.py") for each in examples.values()], words["summary"])
    for kind, filled in examples.items():
        tests = f"tests/test_{package}{f'_{kind}' if kinds[1:] else ''}.py"
        files[tests] = filled("test.py") + filled(f"test_{kind}.py")
        if implementation := filled(f"{kind}.py"):
            files[f"{package}/{kind}.py"] = implementation
    _write(folder, files | {f"{package}/py.typed": ""})
    path = shlex.quote(str(folder) if folder.is_absolute() else f"./{folder}")
    say(f"Wrote the plugin {name}. Install it and run its tests with:\n  pip install -e {path} pytest\n  pytest {path}")


def _example(kind: str, common: dict[str, str]) -> Callable[[str], str]:
    """A function that fills in one of this kind's templates, given its file name."""
    name, (summary, option) = common["name"], _EXAMPLES[kind]
    title = re.sub(r"[_-]", "", name.title()) + ("Strategy" if kind == _DISTRIBUTED else kind.title())
    words = common | {"kind": kind, "Class": title, "summary": summary, "option": option}
    if kind in KINDS:
        words |= {
            "hook": KINDS[kind].hook,
            "extra": ',\n            interval="step"' if kind == "scheduler" else "",
            "snippet": KINDS[kind].snippet(f'"{name}"', f'"{name}"'),
            "setting": json.dumps(KINDS[kind].setting(name, name)),
        }
    return lambda file: _filled(Path(file) if kind in KINDS else Path(kind, file), words)


def _filled(template: Path, words: dict[str, str]) -> str:
    """A template that a kind does not have gives nothing."""
    file = _TEMPLATES / "plugin" / f"{template}.in"
    return Template(file.read_text()).substitute(words) if file.is_file() else ""


def _joined(entries: Sequence[str], summary: str) -> str:
    """Merge the kinds' entry modules into one. Each consists of imports, then API_VERSION, then hooks."""
    heads, bodies = zip(*(each.split(_VERSION_LINE) for each in entries), strict=True)
    imported: dict[str, set[str]] = {}
    for module, names in re.findall(r"^from (\S+) import (.*)", "".join(heads), re.MULTILINE):
        imported.setdefault(module, set()).update(names.split(", "))
    lines = [f"from {module} import {', '.join(sorted(imported[module]))}\n" for module in sorted(imported)]
    groups = ("".join(group) for _, group in groupby(lines, lambda line: re.split(r"[ _]", line)[1]))
    docstring = f'"""{summary}.\n\nEvery `engine` command imports this module, so keep torch out of it.\n"""\n'
    return "\n".join([docstring, *groups, _VERSION_LINE]) + "".join(bodies)


def _require_free(name: str, kind: str, own_commands: Collection[str]) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([_-][A-Za-z0-9]+)*", name):
        raise ConfigError(f"{name!r} cannot name a plugin. Use letters, digits, _ and -, starting with a letter.")
    if (kind == "command" and name in own_commands) or (kind == "section" and is_reserved(name)):
        raise ConfigError(f"the engine has {name!r} already, so a {kind} cannot be called that. Choose another name.")
    registry = Registry()
    if name in registry.names(kind) or any(plugin.name == name for plugin in registry.plugins):
        raise ConfigError(f"an installed plugin or {kind} is called {name!r} already. Choose another name.")


def _write(folder: Path, files: dict[str, str]) -> None:
    if taken := [str(folder / name) for name in files if (folder / name).exists()]:
        raise ConfigError(f"{taken[0]} exists, and is never overwritten. Choose another folder.")
    try:
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write in {folder}: {error.strerror}.") from None
