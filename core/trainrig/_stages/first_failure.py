"""When one rank raises, the others fail on the broken connection. A file takes the real cause to rank 0."""

import re
from contextlib import suppress
from pathlib import Path

from trainrig._base.errors import ConfigError, RunFailed
from trainrig._folder.record import error_summary
from trainrig._ranks.world import World

_FILE = ".failure"
_BROKEN_CONNECTION = re.compile(r"(?i)connection (closed|reset)|broken pipe|nccl.*(error|abort|timeout)")


def exchange(folder: Path, world: World, error: BaseException) -> RunFailed | None:
    """On rank 0, the error of another rank from which this one only follows."""
    is_consequence = isinstance(error, RuntimeError) and _BROKEN_CONNECTION.search(str(error))
    cause = None
    with suppress(OSError):  # Such as that another rank has come first, or none has.
        if world.is_rank_zero and is_consequence:
            cause = RunFailed((folder / _FILE).read_text(encoding="utf-8"))
        elif not world.is_rank_zero and not is_consequence and not isinstance(error, ConfigError):
            with (folder / _FILE).open("x", encoding="utf-8") as file:
                file.write(f"rank {world.rank} raised {error_summary(error)}")
    if world.is_rank_zero:
        forget(folder)
    return cause


def forget(folder: Path) -> None:
    with suppress(OSError):
        (folder / _FILE).unlink()
