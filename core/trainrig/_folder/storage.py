"""Runs at a URL. Each has a local folder, which a plugin's `Mirror` looks after. For other paths, all this is idle."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainrig._base.errors import ConfigError, RunFailed
from trainrig._base.terminal import notice
from trainrig._folder.atomic import contents, write_text
from trainrig._registry.mirrors import Hold, Mirror

if TYPE_CHECKING:
    from trainrig._registry.registry import Registry

Place = str | os.PathLike[str]

_MARKER = ".trainrig-url"
"""At the top of a mirror's folder. It tells any process which URL that stands for."""
_URL = re.compile(r"([A-Za-z][\w+.:-]+):/(/?)(.*)", re.DOTALL)

_registry: "Registry | None" = None
_sections: Mapping[str, Any] = {}
_mirrors: dict[Path, tuple[str, Mirror]] = {}
_holds: dict[Path, tuple[int, Hold]] = {}


def as_url(place: Place) -> str | None:
    """The URL that a text or a `Path` spells, or None for a local path. A `Path` has made one slash of the two."""
    match = _URL.fullmatch(os.fspath(place))
    return f"{match[1]}://{match[3].rstrip('/')}" if match and (match[2] or not os.path.isdir(f"{match[1]}:")) else None


def refuse_url(place: Place, what: str) -> None:
    """Raise if an output, which `what` names, is a URL."""
    if as_url(place):
        raise ConfigError(f"{what}: this is a URL, and only a run can be written to one. Give a local path.")


def split_url(url: str) -> tuple[str, str, list[str]]:
    """The scheme, the bucket and the folders. The errors never show the URL, which may have a key in it."""
    scheme, _, rest = url.partition("://")
    bucket, *parts = [each for each in rest.split("/") if each] or [""]
    if "@" in rest or "?" in rest:
        raise ConfigError("a URL with @ or ? could put a key into the run's files. Give keys in the environment.")
    if not re.fullmatch(r"\w[\w.-]*", bucket) or {".", ".."} & set(parts):
        raise ConfigError(f"this URL should be like {scheme}://BUCKET/FOLDER, with no . or .. in its path.")
    return scheme, bucket, parts


def open_urls_with(registry: "Registry", sections: Mapping[str, Any]) -> None:
    """The plugins and settings of the latest config that has a URL hold for any that this process opens."""
    global _registry, _sections
    _registry, _sections = registry, sections


def local_path(place: Place) -> Path:
    """Where a URL's files lie on this machine. Nothing is downloaded."""
    if (url := as_url(place)) is None:
        return Path(place)
    scheme, bucket, parts = split_url(url)
    top = f"{scheme}://{bucket}"
    mirror = _open(top, None)
    _mirrors[mirror.folder] = top, mirror
    if not (mirror.folder / _MARKER).is_file():
        try:
            mirror.folder.mkdir(parents=True, exist_ok=True)
            write_text(mirror.folder / _MARKER, top)
        except OSError as error:
            raise ConfigError(f"cannot keep the files of {top} in {mirror.folder}: {error.strerror}.") from error
    return mirror.folder.joinpath(*parts)


def refreshed(place: Place, *, has_weights: bool = False) -> Path:
    """The local path, with what the storage has there now."""
    path = local_path(place)
    if mirror := mirror_of(path):
        mirror.refresh(path := path.resolve(), has_weights=has_weights)
    return path


def fetched(path: Path) -> Path:
    """Call it before reading a checkpoint, or a folder of shards. Those of a run at a URL come when they are needed."""
    if mirror := mirror_of(path):
        mirror.fetch(path.resolve())
    return path


def wait_for_release(run: Path) -> None:
    """Before a resume. The machine that this one replaces may still be saving."""
    if mirror := mirror_of(run):
        mirror.wait_for_release(run.resolve())


def mirror_of(path: Path) -> Mirror | None:
    """The mirror of the URL that a local path belongs to, if any."""
    return found[1] if (found := _find(path)) else None


def address_of(path: Path) -> str:
    """What to show and record: the URL that a path belongs to, or else the path."""
    if (found := _find(path)) is None:
        return str(path)
    return "/".join([found[0], *path.resolve().relative_to(found[1].folder).parts])


def _find(path: Path) -> tuple[str, Mirror] | None:
    folder, inner = os.path.realpath(path), None
    while folder != inner:
        if os.path.isfile(marker := os.path.join(folder, _MARKER)):
            if (top := Path(folder)) not in _mirrors:
                if os.name == "posix" and os.stat(marker).st_uid != os.geteuid():  # Nobody else may send our runs away.
                    return None
                url = (contents(Path(marker)) or b"").decode(errors="replace")
                _mirrors[top] = url, _open(url, top)
            return _mirrors[top]
        folder, inner = os.path.dirname(folder), folder
    return None


def _open(url: str, folder: Path | None) -> Mirror:
    from trainrig._registry.imports import load
    from trainrig._registry.registry import Registry

    storage = (_registry or Registry()).storage(url.partition("://")[0])
    mirror: Mirror = load(storage.target)(url, _sections, folder)
    return mirror


@contextmanager
def held(folder: Path, *, may_delete: bool) -> Iterator[None]:
    """The storage's part of a run's lock."""
    if (mirror := mirror_of(folder)) is None:
        yield
        return
    hold = mirror.hold(path := folder.resolve())
    _holds[path] = os.getpid(), hold

    def release() -> None:
        if _holds.pop(path)[0] == os.getpid():  # A fork may leave the block too.
            hold.release(may_delete=may_delete)

    try:
        yield
    except BaseException as error:
        try:
            release()
        except RunFailed as trouble:  # The first error matters more.
            if str(trouble) != str(error):
                notice(f"The last upload has failed: {trouble}")
        raise
    release()


def _hold_on(folder: Path) -> Hold | None:
    owner, hold = _holds.get(folder.resolve(), (0, None)) if _holds else (0, None)
    return hold if owner == os.getpid() else None


def upload_failure(folder: Path) -> RunFailed | None:
    return RunFailed(failure) if (hold := _hold_on(folder)) and (failure := hold.failure) else None


def upload(folder: Path, *, is_patient: bool = True) -> None:
    """In the process that holds the run: wait until the storage has all of it."""
    if hold := _hold_on(folder):
        hold.flush(is_patient=is_patient)


def wait_if_behind(folder: Path) -> None:
    """Before a save, on the training thread."""
    if (hold := _hold_on(folder)) and hold.is_behind:
        notice(f"Training waits until {address_of(folder)} can be reached: its newest checkpoints are only here.")
        upload(folder)
