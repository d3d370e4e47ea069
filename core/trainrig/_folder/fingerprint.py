"""Tells files of weights apart by their content, wherever they lie."""

import hashlib
import zipfile
from functools import lru_cache
from pathlib import Path

_WEIGHTS = (".safetensors", ".bin")
_INDEX = ".index.json"


def fingerprint(path: Path) -> str:
    """Of a file, or of the weights in a folder that `save_pretrained` wrote."""
    files = [path]
    if path.is_dir() or path.name.endswith(_INDEX):
        folder = path if path.is_dir() else path.parent
        own, adapters = ([each for each in sorted(folder.glob(p)) if each.suffix in _WEIGHTS] for p in ("*", "*/*"))
        files = own or adapters
    parts = [_of_file(each, (status := each.stat()).st_ino, status.st_size, status.st_ctime_ns) for each in files]
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:32]


@lru_cache(maxsize=256)
def _of_file(file: Path, *version: int) -> str:
    """torch's archives list a checksum for each tensor, so those need not be read."""
    try:
        with zipfile.ZipFile(file) as archive:
            entries = [(each.filename.partition("/")[2], each.file_size, each.CRC) for each in archive.infolist()]
        if any(checksum for _, _, checksum in entries):
            return repr(entries)
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        pass  # It is of another format, or damaged, which whoever loads it reports.
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
