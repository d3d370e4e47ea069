"""`extends`: the files that a config is laid over."""

from dataclasses import replace
from pathlib import Path

from trainrig._base.errors import ConfigError
from trainrig._config.key_references import mark_references
from trainrig._config.limits import MAX_EXTENDED_FILES, Budget, Total
from trainrig._config.presets import SCHEME, preset_file
from trainrig._config.read import read_file
from trainrig._config.resolve import interpolate
from trainrig._config.tree import Node
from trainrig._registry.frozen import frozen

KEY = "extends"


class Extender:
    """Reads each extended file once, so that a base which two files share does not undo the first one's settings."""

    def __init__(self) -> None:
        self._seen: set[Path] = set()
        self._count, self._total = 0, Total()

    def layers(self, config: Node, file: Path | None, above: tuple[Path, ...] = ()) -> list[Node]:
        """The files that `config` extends, from the bottom up, and then itself. `file` is None for a mapping."""
        self._total.add(config, frozen(file).stat().st_size if file else 0)
        chain = (*above, file.resolve()) if file else above
        self._seen.update(chain)
        layers = []
        for node in _named_files(config):
            base = _path(node)
            if base in chain:
                circle = " extends ".join(each.name for each in (*chain[chain.index(base) :], base))
                raise node.origin.error(f"this makes a cycle: {circle}. Remove one of these links.")
            if base not in self._seen:
                self._count += 1
                if self._count > MAX_EXTENDED_FILES:
                    raise node.origin.error(f"a config may extend at most {MAX_EXTENDED_FILES} files in all.")
                layers += self.layers(read_file(_as_shown(base), may_be_frozen=True), base, chain)
        return [*layers, replace(config, value={key: node for key, node in config.value.items() if key != KEY})]


def _named_files(config: Node) -> list[Node]:
    named = config.get(KEY)
    if named is None or mark_references(named).value is None:
        return []
    files: list[Node] = named.value if isinstance(named.value, list) else [named]
    for node in files:
        if not isinstance(node.value, str) or "\0" in node.value:
            raise node.origin.error("should be a file, or a list of files.")
        if "${config:" in node.value:
            raise node.origin.error("files are read before ${config:...} has a value. Write the path out.")
    return files


def _path(node: Node) -> Path:
    interpolate(node, Budget())
    if node.value.startswith(SCHEME):
        try:
            return preset_file(node.value)
        except ConfigError as error:
            raise node.origin.error(str(error)) from None
    path = node.anchor_path()
    if not frozen(path).is_file():
        raise node.origin.error(f"there is no file {path}. Paths start at the config's folder.")
    return path


def _as_shown(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
