"""Creates, finds and locks run folders."""

import re
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trainrig._errors import ConfigError, RunFailed
from trainrig._runs.jobs import has_job_folder, is_reserved
from trainrig._runs.locks import is_locked, lock_held_here, locked
from trainrig._runs.record import (
    FILE,
    SPARE,
    RunRecord,
    error_summary,
    is_record_sound,
    is_run,
    read_record,
    record_if_any,
)
from trainrig._terminal import notice


def runs_in(parent: Path) -> list[Path]:
    """The versions of one run name."""
    return sorted(folder for folder in parent.glob("*") if not folder.name.endswith(".new") and is_run(folder))


def runs_under(folder: Path) -> list[Path]:
    """The runs of a work_dir or of one name, or a run itself."""
    if is_run(folder):
        return [folder]
    found = []
    for child in sorted(each for each in folder.glob("*") if each.is_dir() and not each.name.endswith(".new")):
        found += [child] if is_run(child) else runs_in(child)
    return found


def reserved_under(folder: Path) -> list[Path]:
    """The versions and sweeps that have been submitted, and have no run yet."""
    if is_reserved(folder) and not runs_in(folder):
        return [folder]
    children = sorted(folder.glob("*"))
    places = [*children, *(each for child in children if not is_run(child) for each in sorted(child.glob("*")))]
    return [each for each in places if is_reserved(each) and not runs_in(each)]


def readable_runs(folder: Path) -> list[tuple[Path, RunRecord]]:
    """By name, and then from old to new. Any other run gets a notice."""
    if not folder.is_dir():
        raise ConfigError(f"there is no folder {folder}. Give the work_dir of the runs.")
    found = []
    for path in runs_under(folder):
        try:
            found.append((path, current_record(path)))
        except ConfigError as error:
            notice(str(error))
    return sorted(found, key=lambda run: (run[0].parent, run[1].created))


def run_at(path: Path) -> Path:
    """`work_dir/name/version`, or the newest version in `work_dir/name`."""
    folder = path if is_run(path) else newest(path) or path
    read_record(folder)
    return folder


def newest(parent: Path, wanted: Callable[[Path], bool] = lambda folder: True) -> Path | None:
    """A damaged neighbour does not stand in the way, and a damaged run is not taken for none."""
    created: dict[Path, str] = {}
    unreadable: list[Path] = []
    for folder in filter(wanted, runs_in(parent)):
        if record := record_if_any(folder):
            created[folder] = record.created
        else:
            unreadable.append(folder)
    # A copy of a run is as old as the run.
    found = max(created, key=lambda folder: (created[folder], is_record_sound(folder)), default=None)
    highest = max(unreadable, key=_number, default=None)
    if found is None or (highest and 0 <= _number(found) < _number(highest)):
        found = highest
    for folder in runs_in(parent):
        if folder != found and not is_record_sound(folder):
            notice(f"{folder / 'run.json'} is damaged or missing. That run is passed over, as {found} seems newer.")
    return found


def _number(folder: Path) -> int:
    return int(folder.name[1:]) if re.fullmatch(r"v[0-9]+", folder.name) else -1


def with_id(parent: Path, run_id: str) -> Path | None:
    return next((each for each in runs_in(parent) if id_of(each) == run_id), None)


def id_of(folder: Path) -> str | None:
    with suppress(ConfigError):  # It is of a later format, so this process is not training it.
        if record := record_if_any(folder):
            return record.id
    return None


def check_is_own(folder: Path, record: RunRecord) -> None:
    """The lock cannot tell: it stays with a folder that is deleted or moved, and another run may take the name."""
    found = record_if_any(folder)
    if found and not record.is_same_run(found.identity()):
        raise RunFailed(f"{folder} now holds another run, which is left alone. This run's folder was deleted or moved.")
    if not found and not (folder / "config.yaml").exists():
        raise RunFailed(f"{folder} was deleted or moved during training. If it was moved, resume it where it is now.")


def refuse_existing(folder: Path) -> None:
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
        raise ConfigError(f"{folder} exists, and a run is never overwritten. Add --resume, or choose another version.")


def create(parent: Path, version: str | None, fill: Callable[[Path], None]) -> Path:
    """Fill a folder under another name and rename it, so that a run folder is whole or absent."""
    draft = parent / f".{uuid.uuid4().hex}.new"
    try:
        draft.mkdir(parents=True)
    except OSError as error:
        raise ConfigError(f"cannot create {parent}: {error.strerror}. Choose another work_dir.") from None
    try:
        fill(draft)
        if version and is_reserved(parent / version):
            return _move_in(draft, parent / version)
        while True:
            folder = parent / (version or next_version(parent))
            try:
                return draft.rename(folder)
            except OSError:
                if version:
                    refuse_existing(folder)
                if version or not folder.exists():  # Otherwise another run took this number just now.
                    raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def next_version(parent: Path) -> str:
    return f"v{max(map(_number, parent.glob('*')), default=-1) + 1}"


def _move_in(draft: Path, folder: Path) -> Path:
    """The job's log is open in there. The folder counts as a run once it has a record, and then it has the rest."""
    with locked(folder):
        if is_run(folder):
            refuse_existing(folder)
        for entry in sorted(draft.iterdir(), key=lambda each: (each.is_file(), each.name not in (FILE, SPARE))):
            if entry.is_dir():  # A job that was killed right here has left one.
                shutil.rmtree(folder / entry.name, ignore_errors=True)
            entry.replace(folder / entry.name)
    return folder


def discard(folder: Path, run_id: str, existed: Path) -> None:
    """Remove a run that never took a step, and the folders below `existed`, which were made for it."""
    if id_of(folder) != run_id or has_job_folder(folder):
        return
    shutil.rmtree(folder)
    if folder == existed:
        folder.mkdir()
    with suppress(OSError):  # They hold other runs.
        for parent in folder.parents:
            if existed in parent.parents:
                parent.rmdir()


def has_just_ended_here(folder: Path) -> bool:
    """Plugins hear of a run's end while its process still has the lock."""
    return lock_held_here(folder) is not None and read_record(folder).status != "running"


def current_record(folder: Path) -> RunRecord:
    """The record, in which a run that was killed shows as interrupted."""
    record = read_record(folder)
    if record.status == "running" and not is_locked(folder):
        record = read_record(folder)  # It may have finished meanwhile.
        if record.status == "running":
            record.status = "interrupted"
    return record


def mark_failed(folder: Path, run_id: str, error: Exception) -> None:
    if id_of(folder) != run_id:  # It is gone, or another run has its name.
        return
    try:
        with locked(folder):
            record = read_record(folder)
            if record.status in ("running", "failed"):  # Otherwise this attempt never got as far as training.
                record.status, record.error = "failed", error_summary(error)
                record.write(folder)
    except (ConfigError, OSError) as trouble:
        error.add_note(f"The run could not be marked as failed: {trouble}")
