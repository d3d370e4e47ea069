"""How large a config may be. Readers count as they go, so that nothing past a limit is ever built."""

from dataclasses import dataclass, replace

from trainrig._base.errors import ConfigError
from trainrig._config.tree import Node, Origin

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 50_000
MAX_TEXT = 4_000_000
MAX_KEY = 1_000
MAX_STAGE_VALUES = 200_000
MAX_EXTENDED_FILES = 32
MAX_BYTES_IN_ALL = 4 * MAX_BYTES
MAX_VALUES_IN_ALL = 2 * MAX_VALUES
MAX_INTERPOLATED = 50_000
MAX_REFERENCE_CHAIN = 20

_FIX = "Keep data in files of its own."


class PastLimit(ConfigError):
    """A config is too large. Readers that would try another parser, or gather more problems, stop at this."""


@dataclass
class Budget:
    """What one file, mapping or override may hold, and what it has used."""

    max_values: int = MAX_VALUES
    max_text: int = MAX_TEXT
    max_depth: int = MAX_DEPTH
    max_key: int = MAX_KEY
    values: int = 0
    text: int = 0
    interpolated: int = 0

    @classmethod
    def for_recorded(cls, size: int) -> "Budget":
        """A recorded config has its aliases, layers and slots written out, so it may hold whatever fills its size."""
        return cls(MAX_VALUES + size, MAX_TEXT + size, 4 * MAX_DEPTH, MAX_KEY + size)

    def add_value(self, origin: Origin, depth: int) -> None:
        self.values += 1
        self.check_values(origin, self.values)
        self.check_depth(origin, depth)
        if len(origin.key) > self.max_key:
            raise _refusal(origin, f"a key may have at most {self.max_key:,} characters with those above it. {_FIX}")

    def add_text(self, origin: Origin, text: object) -> None:
        self.text += len(text) if isinstance(text, str) else 0
        if self.text > self.max_text:
            limit = f"{self.max_text:,} characters once its aliases and variables are expanded"
            raise _refusal(origin, f"a config may hold at most {limit}. {_FIX}")

    def add_interpolation(self, origin: Origin, text: str) -> None:
        """OmegaConf's parser takes about 20 microseconds for a character."""
        self.interpolated += len(text)
        if self.interpolated > MAX_INTERPOLATED:
            limit = f"at most {MAX_INTERPOLATED:,} characters in all"
            raise _refusal(origin, f"the values with OmegaConf's references may have {limit}. {_FIX}")

    def check_values(self, origin: Origin, count: int) -> None:
        if count > self.max_values:
            limit = f"{self.max_values:,} values once its aliases are expanded"
            raise _refusal(origin, f"a config may hold at most {limit}. {_FIX}")

    def check_depth(self, origin: Origin, depth: int) -> None:
        if depth > self.max_depth:
            raise _refusal(origin, f"a config may nest at most {self.max_depth} levels deep.")


def check_bytes(origin: Origin, size: int) -> None:
    if size > MAX_BYTES:
        raise _refusal(origin, f"a config may be at most {MAX_BYTES // 1024} KiB. {_FIX}")


class Total:
    """What all the files and mappings of a config hold together. A run's own config.yaml does not count."""

    def __init__(self) -> None:
        self._budget, self._bytes = Budget(max_values=MAX_VALUES_IN_ALL), 0

    def add(self, layer: Node, size: int) -> None:
        if layer.origin.is_recorded:
            return
        self._bytes += size
        if self._bytes > MAX_BYTES_IN_ALL:
            raise _refusal(layer.origin, f"a config's files may have {MAX_BYTES_IN_ALL // 1024:,} KiB in all. {_FIX}")
        for _, node in layer.walk():
            self._budget.add_value(layer.origin, 0)
            self._budget.add_text(layer.origin, node.value)


def check_stages(tree: Node) -> None:
    """Each stage is checked with all that it inherits, so the work is the product of the two."""
    stages = tree.get("stages")
    if stages is None or stages.origin.is_recorded:
        return
    count = len(stages.children())
    inherited = sum(_size(node) for key, node in tree.value.items() if key != "stages")
    if count > 1 and count * inherited > MAX_STAGE_VALUES:
        raise stages.origin.error(
            f"these {count:,} stages each inherit {inherited:,} values, and together they may inherit at most "
            f"{MAX_STAGE_VALUES:,}. Use fewer stages, or keep data in files of its own."
        )


def _size(node: Node) -> int:
    if not isinstance(node.value, dict | list):
        return 1
    return 1 + sum(map(_size, node.children().values()))


def _refusal(origin: Origin, message: str) -> ConfigError:
    return PastLimit(replace(origin, key="").problem(message))
