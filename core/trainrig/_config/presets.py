"""Config files inside installed packages, which `extends` names as `pkg://package/folder/file.yaml`."""

import sys
from importlib.util import find_spec
from pathlib import Path

from trainrig._base.errors import ConfigError, suggest
from trainrig._registry.discovery import Plugin
from trainrig._registry.frozen import frozen, live

SCHEME = "pkg://"
_SUFFIXES = (".yaml", ".yml", ".toml", ".json")


def preset_file(address: str) -> Path:
    """The package is not imported. As in Hydra, dots may stand between its subpackages."""
    package, _, rest = address.removeprefix(SCHEME).partition("/")
    top, *inner = package.split(".")
    if not (rest and all(part.isidentifier() for part in (top, *inner))) or {"..", ""} & set(rest.split("/")):
        raise ConfigError(f"should be {SCHEME}PACKAGE/FILE, such as {SCHEME}team/presets/base.yaml. It is {address!r}.")
    if not (folders := _folders(top)):
        raise ConfigError(f"no package called {top} is installed. Install it, or give the name that Python imports.")
    files = [folder.joinpath(*inner, rest) for folder in folders]
    if file := next((each for each in files if frozen(each).is_file()), None):
        return file.resolve()
    known = [name for folder in folders for name in _configs_in(folder, top)]
    hint = suggest(address, known) if known else "It has no config files: were they left out of its wheel?"
    raise ConfigError(f"the package {top} has no file {'/'.join([*inner, rest])}. {hint}")


def presets_of(plugin: Plugin) -> list[str]:
    """Those in the folder `presets` of its package."""
    package = plugin.module.rpartition(".")[0] or plugin.module
    names = dict.fromkeys((plugin.module, package)) if plugin.distribution and plugin.module else {}
    places = [(folder, top, inner) for top, *inner in (x.split(".") for x in names) for folder in _folders(top)]
    return [x for folder, top, inner in places for x in _configs_in(folder, top, Path(*inner, "presets"))]


def _folders(package: str) -> list[Path]:
    if module := sys.modules.get(package):
        return [live(Path(each)) for each in getattr(module, "__path__", ())]
    spec = find_spec(package)
    return [live(Path(each)) for each in (spec.submodule_search_locations or () if spec else ())]


def _configs_in(folder: Path, package: str, within: Path = Path()) -> list[str]:
    files = sorted(each for each in (folder / within).rglob("*") if each.suffix in _SUFFIXES)
    return [f"{SCHEME}{package}/{each.relative_to(folder).as_posix()}" for each in files]
