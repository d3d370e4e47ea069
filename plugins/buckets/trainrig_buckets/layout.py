"""What a run consists of in a bucket, and in the cache.

In the bucket, each file is a whole object under a name that is never used twice. The manifest says which objects are
the run. It is also the lease, and changes only by compare-and-swap, so a machine that has lost the run commits nothing.

In the cache, a run is an ordinary folder. A large file that has not been downloaded yet is a "stand-in": a sparse file
of the right size, whose first line names its object.
"""

import hashlib
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Annotated, BinaryIO

from pydantic import AfterValidator, BaseModel, ValidationError

from trainrig import Lock, replacing

MANIFEST, OBJECTS, REQUESTS = "trainrig-manifest.json", "_objects", "requests"
NOTES = ".mirror"
RECORD, LOCK, CHECKPOINTS, LAST = "run.json", ".lock", "checkpoints", "checkpoints/last.ckpt"
HEADER_BYTES = 4096
"""The most that a stand-in's first line may take."""

_STAND_IN = b"trainrig has not downloaded this file: "
_LOCAL_ONLY = (LOCK, ".lease", NOTES, OBJECTS)
_UNDECODABLE = re.compile("[\ud800-\udfff]")
"""In a name that is not UTF-8, which a manifest cannot hold."""


def _within_run(name: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts or path.parts[0] in (LOCK, NOTES):
        raise ValueError("this is no file of the run")
    return name


Name = Annotated[str, AfterValidator(_within_run)]


class Entry(BaseModel, frozen=True):
    object: Name
    """Its key, from the run's URL on."""
    size: int
    sha256: str
    mtime_ns: int


class Manifest(BaseModel):
    format: int = 1
    turn: int = 0
    """How many times the run has been taken."""
    writer: str = ""
    """Drawn anew for each turn."""
    write: int = 0
    """Counts the writes. An object's tag is a hash of its content, which must therefore never repeat."""
    lease_seconds: float = 0
    """0 once the writer has let go."""
    files: dict[Name, Entry] = {}
    links: dict[Name, Name] = {}
    """Symbolic links within the run."""


class Notes(BaseModel):
    """What the cache knows of one of its runs. Losing them only costs time."""

    digests: dict[str, str] = {}
    """By `signature`."""
    names: list[str] | None = None
    """The files that came from the bucket. None once a holder has written here, which leaves all of them in doubt."""
    live_until: float = 0

    @classmethod
    def of(cls, run: Path) -> "Notes":
        with suppress(OSError, ValidationError):
            return cls.model_validate_json((run / NOTES).read_bytes())
        return cls()

    def write(self, run: Path) -> None:
        with replacing(run / NOTES) as file:
            file.write(self.model_dump_json().encode())


def is_held_here(run: Path) -> bool:
    """Whether a process that sees this disk holds the run. The folder is then newer than the bucket."""
    return run.is_dir() and Lock(run / LOCK).is_held


def signature(status: os.stat_result) -> str:
    """Identifies a file's content without reading it. A file keeps it when it is renamed or linked."""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"


def is_settled(status: os.stat_result) -> bool:
    """Whether a further change would give the file another time. Some file systems count whole seconds."""
    return time.time() - status.st_mtime > (0.05 if status.st_mtime_ns % 10**9 else 2)


def files_in(run: Path, within: str = "") -> dict[str, os.stat_result]:
    """The run's files and links, without locks and drafts."""
    found: dict[str, os.stat_result] = {}
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(run / within) as entries:
        for entry in entries:
            name = within + entry.name
            if name in _LOCAL_ONLY or (entry.name.startswith(".") and entry.name.endswith((".partial", ".new"))):
                continue
            if entry.is_dir(follow_symlinks=False):
                found |= files_in(run, f"{name}/")
            elif (entry.is_file() or entry.is_symlink()) and not _UNDECODABLE.search(name):
                with suppress(FileNotFoundError):
                    found[name] = entry.stat(follow_symlinks=False)
    return found


def chunks_of(file: BinaryIO, size: int) -> Iterator[bytes]:
    """The first `size` bytes. Whatever has been appended since is left for the next commit."""
    for offset in range(0, size, step := 2**20):
        if len(chunk := os.pread(file.fileno(), min(step, size - offset), offset)) < min(step, size - offset):
            raise EOFError(f"{file.name} has become shorter")
        yield chunk


def digest_of(file: BinaryIO, size: int) -> str:
    digest = hashlib.sha256()
    for chunk in chunks_of(file, size):
        digest.update(chunk)
    return digest.hexdigest()


def stands_for(file: BinaryIO) -> Entry | None:
    """The entry that a stand-in stands for, or None for a real file."""
    header = os.pread(file.fileno(), HEADER_BYTES, 0)
    if not header.startswith(_STAND_IN):
        return None
    return Entry.model_validate_json(header.removeprefix(_STAND_IN).partition(b"\n")[0])


def write_stand_in(file: BinaryIO, entry: Entry) -> None:
    file.write(_STAND_IN + entry.model_dump_json().encode() + b"\n")
    file.truncate(entry.size)


def stand_ins(path: Path) -> list[Path]:
    """The stand-ins at or under a path."""
    found = []
    for each in [path / name for name in files_in(path)] or [path]:
        with suppress(FileNotFoundError, IsADirectoryError), each.open("rb") as file:
            found += [each] if stands_for(file) else []
    return found
