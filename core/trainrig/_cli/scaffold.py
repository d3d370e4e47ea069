"""`engine init` and `engine new-plugin`."""

import re
import shlex
from importlib.util import find_spec
from pathlib import Path
from string import Template

from trainrig._cli.listing import known_kind
from trainrig._errors import ConfigError
from trainrig._registry.hooks import HOOKS
from trainrig._registry.registry import Registry
from trainrig._terminal import say

_TEMPLATES = Path(__file__).parent / "templates"

# For each kind: what the example component does, and its one option.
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
}


def write_starter(folder: Path) -> None:
    _write(folder, {name: (_TEMPLATES / "starter" / name).read_text() for name in ("config.yaml", "model.py")})
    say(f"Wrote config.yaml and model.py in {folder}. Train them with:")
    if find_spec("sklearn") is None:
        say("  pip install scikit-learn")
    say(f"  engine train {shlex.quote(str(folder / 'config.yaml'))}")


def write_plugin(place: str, kind: str) -> None:
    folder, kind = Path(place), known_kind(kind)
    name = folder.name
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([_-][A-Za-z0-9]+)*", name):
        raise ConfigError(f"{name!r} cannot name a plugin. Use letters, digits, _ and -, starting with a letter.")
    registry = Registry()
    if registry.matching(kind, name) or any(plugin.name == name for plugin in registry.plugins):
        raise ConfigError(f"an installed plugin or {kind} is called {name!r} already. Choose another name.")
    package, title = f"trainrig_{name.replace('-', '_').lower()}", re.sub(r"[_-]", "", name.title())
    summary, option = _EXAMPLES[kind]
    is_list = kind in ("logger", "scheduler", "callback")
    words = {
        "name": name,
        "kind": kind,
        "package": package,
        "distribution": package.replace("_", "-"),
        "Class": f"{title}{kind.title()}",
        "hook": HOOKS[kind],
        "summary": summary,
        "option": option,
        "extra": ',\n            interval="step"' if kind == "scheduler" else "",
        "snippet": f'{kind}s: ["{name}"]' if is_list else f'{kind}: "{name}"',
        "setting": f'{{"{kind}s": ["{name}"]}}' if is_list else f'{{"{kind}": "{name}"}}',
    }
    templates = {
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        f"{package}/__init__.py": "entry.py",
        f"{package}/{kind}.py": f"{kind}.py",
        f"tests/test_{package}.py": "test.py",
    }
    files = {
        file: Template((_TEMPLATES / "plugin" / f"{template}.in").read_text()).substitute(words)
        for file, template in templates.items()
    }
    if (own_test := _TEMPLATES / "plugin" / f"test_{kind}.py.in").is_file():
        files[f"tests/test_{package}.py"] += Template(own_test.read_text()).substitute(words)
    _write(folder, files | {f"{package}/py.typed": ""})
    path = shlex.quote(str(folder) if folder.is_absolute() else f"./{folder}")
    say(f"Wrote the plugin {name}. Install it and run its tests with:\n  pip install -e {path} pytest\n  pytest {path}")


def _write(folder: Path, files: dict[str, str]) -> None:
    if taken := [str(folder / name) for name in files if (folder / name).exists()]:
        raise ConfigError(f"{taken[0]} exists, and is never overwritten. Choose another folder.")
    try:
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write in {folder}: {error.strerror}.") from None
