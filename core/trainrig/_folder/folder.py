"""Creates and finds run folders."""

import os
import re
import shutil
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from datetime import datetime, timedelta
from pathlib import Path

from pydantic import BaseModel, ValidationError

from trainrig._base.errors import ConfigError, RunFailed, listed
from trainrig._base.terminal import notice, say
from trainrig._folder.atomic import contents
from trainrig._folder.attempts import read_attempts
from trainrig._folder.history import latest_metrics, read_history
from trainrig._folder.jobs import has_job_folder, is_reserved
from trainrig._folder.locks import LEASE, LOCK, is_locked, lock_held_here, locked
from trainrig._folder.record import (
    FILE,
    SPARE,
    RunRecord,
    error_summary,
    is_closed,
    is_record_sound,
    is_run,
    read_record,
    record_if_any,
)
from trainrig._folder.scratch import scratch_folder
from trainrig._folder.storage import address_of, mirror_of, refreshed, upload_failure

RANKING = "sweep.json"
"""A folder with this file holds rivals, not versions. It stands for the run that the file names as `best`."""


class _Winner(BaseModel):
    version: str
    id: str | None


class _Ranking(BaseModel):
    best: _Winner


def runs_in(parent: Path) -> list[Path]:
    """The versions of one run name."""
    return _each_once(folder for folder in _children(parent) if is_run(folder) or is_closed(folder))


def runs_under(folder: Path) -> list[Path]:
    """The runs of a work_dir or of one name, or a run itself."""
    if is_run(folder) or is_closed(folder):
        return [folder]
    children = _children(folder)
    return _each_once(
        run for each in children for run in ([each] if is_run(each) or is_closed(each) else runs_in(each))
    )


def _children(folder: Path) -> list[Path]:
    return sorted(each for each in folder.glob("*") if not each.name.endswith(".new"))


def _each_once(folders: Iterable[Path]) -> list[Path]:
    """A link counts only if what it leads to is not there under its own name."""
    found: dict[object, Path] = {}
    for folder in sorted(folders, key=lambda each: (os.path.islink(each.parent), os.path.islink(each))):
        with suppress(FileNotFoundError):  # It has just been deleted.
            status = folder.stat()
            found.setdefault((status.st_dev, status.st_ino) if status.st_ino else folder, folder)
    return sorted(found.values())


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
        raise ConfigError(f"there is no folder {address_of(folder)}. Give the work_dir of the runs.")
    found = []
    for path in runs_under(folder):
        try:
            found.append((path, current_record(path)))
        except ConfigError as error:
            notice(str(error))
    return sorted(found, key=lambda run: (run[0].parent, run[1].order))


def run_at(path: Path) -> Path:
    """`work_dir/name/version`, the newest version in `work_dir/name`, or the best run of a sweep."""
    if mirror_of(path) and not path.exists():
        raise ConfigError(f"there is no run at {address_of(path)}. See: engine runs {address_of(path.parent)}")
    folder = path if is_run(path) else _best_in(path) if is_sweep(path) else newest(path) or path
    read_record(folder)
    return folder


def is_sweep(folder: Path) -> bool:
    return os.path.isfile(folder / RANKING)


def _best_in(sweep: Path) -> Path:
    way = f"Give one of its runs. To compare them: engine runs {sweep}"
    try:
        best = _Ranking.model_validate_json(contents(sweep / RANKING) or b"").best
    except ValidationError:
        live = listed(run.name for run in runs_in(sweep) if is_locked(run))
        state = f"Training now: {live}." if live else "No trial is training. If it has stopped, continue with --resume."
        raise ConfigError(f"{sweep} is a sweep, and has a best run only once it has finished. {state} {way}") from None
    for folder in (sweep / best.version, *runs_in(sweep)):
        if (record := record_if_any(folder)) and best.id in (None, *record.ids):
            return folder
        if best.id is None:
            break
    raise ConfigError(f"the best run of {sweep} was {best.version}, which is gone. {way}")


def newest(parent: Path, wanted: Callable[[Path], bool] = lambda folder: True) -> Path | None:
    """A damaged neighbour does not stand in the way, and a damaged run is not taken for none."""
    ranks: dict[Path, tuple[object, ...]] = {}
    unreadable: list[Path] = []
    for folder in filter(wanted, runs := runs_in(parent)):
        if record := record_if_any(folder):
            # A copy is as old as its original, and gives way to it unless it has come further.
            is_original = record.inode == folder.stat().st_ino
            ranks[folder] = (
                record.order,
                is_record_sound(folder),
                record.saved_step,
                is_original,
                _number(folder) >= 0,
            )
        else:
            unreadable.append(folder)
    found = max(ranks, key=ranks.__getitem__, default=None)
    highest = max(unreadable, key=_number, default=None)
    if found is None or (highest and 0 <= _number(found) < _number(highest)):
        found = highest
    for folder in runs:
        if folder != found and not is_record_sound(folder):
            problem = "cannot be read" if is_closed(folder) else "is damaged or missing"
            notice(f"{folder / 'run.json'} {problem}. That run is passed over, as {found} seems newer.")
    return found


def place_after_others(record: RunRecord, parent: Path) -> None:
    """A new run is the newest of its name, whatever this machine's clock says."""
    records = [] if is_sweep(parent) else map(_readable_record, runs_in(parent))
    if (latest := max((each.order for each in records if each), default="")) >= record.created:
        with suppress(ValueError, OverflowError):  # That run's record is damaged.
            later = datetime.fromisoformat(latest) + timedelta(microseconds=1)
            record.ordered_as = later.isoformat(timespec="microseconds")


def _number(folder: Path) -> int:
    return int(folder.name[1:]) if re.fullmatch(r"v[0-9]+", folder.name) else -1


def with_id(parent: Path, run_id: str) -> Path | None:
    return next((each for each in runs_in(parent) if id_of(each) == run_id), None)


def id_of(folder: Path) -> str | None:
    return record.id if (record := _readable_record(folder)) else None


def _readable_record(folder: Path) -> RunRecord | None:
    with suppress(ConfigError):  # It is of a later format, so this process is not training it.
        return record_if_any(folder)
    return None


def original_of(folder: Path, record: RunRecord, last_work_dir: Path | None) -> Path | None:
    """The run that this folder is a copy of, if that still exists. Otherwise the folder is the run, and has moved."""
    if record.inode == folder.stat().st_ino:
        return None
    places = dict.fromkeys(filter(None, (folder.parents[1], last_work_dir)))
    twins = (each for place in places for each in runs_under(place) if id_of(each) == record.id)
    return next((each for each in twins if not each.samefile(folder)), None)


def settle_identity(folder: Path, record: RunRecord, new_id: str, last_work_dir: Path | None) -> None:
    """A copy that is trained on is another run from then on, also for loggers. A folder that has moved is the same."""
    if original := original_of(folder, record, last_work_dir):
        say(f"It is a copy of {original}, and goes on as a run of its own.")
        for each in filter(None, (record, on_disk := record_if_any(folder))):
            each.former_ids, each.id, each.inode = each.ids, new_id, folder.stat().st_ino
        if on_disk:  # The rest of it stays as it is until the resume's checks have passed.
            on_disk.write(folder)


def check_is_own(folder: Path, record: RunRecord) -> None:
    """Before a write. Another run may have taken the folder's name, or another process the run."""
    if failure := upload_failure(folder):
        raise failure
    found = record_if_any(folder)
    if found and not record.is_same_run(found.identity()):
        raise RunFailed(f"{folder} now holds another run, which is left alone. This run's folder was deleted or moved.")
    if not found and not (folder / "config.yaml").exists():
        raise RunFailed(f"{folder} was deleted or moved during training. If it was moved, resume it where it is now.")
    if (lock := lock_held_here(folder)) and lock.is_lost:
        raise RunFailed(
            f"{folder} is no longer this process's, and is left alone. It was replaced, or another process took it "
            "over while this one stood still. If nothing is training it, resume it."
        )


def refuse_existing(folder: Path) -> None:
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
        raise _exists(folder)


def _exists(folder: Path) -> ConfigError:
    advice = "Add --resume, or choose another version."
    return ConfigError(f"{address_of(folder)} exists, and a run is never overwritten. {advice}")


def create(parent: Path, version: str | None, fill: Callable[[Path], None]) -> Path:
    """Fill a folder under another name and rename it, so that a run folder is whole or absent."""
    with ExitStack() as held:
        try:
            parent.mkdir(parents=True, exist_ok=True)
            draft = held.enter_context(scratch_folder(parent))
        except OSError as error:
            raise ConfigError(f"cannot create {parent}: {error.strerror}. Choose another work_dir.") from error
        fill(draft)
        if version and is_reserved(parent / version):
            return _move_in(draft, parent / version)
        while True:
            folder = parent / (version or next_version(parent))
            while (mirror := mirror_of(parent)) and not mirror.reserve(folder):  # Another machine has just made it.
                if version:
                    raise _exists(folder)
                folder = parent / f"v{_number(folder) + 1}"
            try:
                return draft.rename(folder)
            except OSError:
                if version:
                    refuse_existing(folder)
                if version or not folder.exists():  # Otherwise another run took this number just now.
                    raise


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
    for entry in folder.iterdir():
        if entry.name not in (LOCK, LEASE):
            shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
    if lock := lock_held_here(folder):
        lock.release()  # Neither Windows nor NFS removes a folder in which a file is open.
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


def caught_up(folder: Path, record: RunRecord) -> RunRecord:
    """With the step and the metrics since run.json was last written, which is at a save."""
    if record.status == "finished":
        return record
    rows = [row for row in read_history(folder) if row["step"] > record.step]
    live = [each.step for each in read_attempts(folder) if each.status == "running"]
    step = max([record.step, *live, *(row["step"] for row in rows)])
    return record.model_copy(update={"step": step, "metrics": record.metrics | latest_metrics(rows)})


def mark_failed(folder: Path, run_id: str, error: Exception) -> None:
    """Record why a run has failed, in case its rank 0 died before it could."""
    if (found := _readable_record(folder)) is None or run_id not in found.ids:  # It is gone, or another has its name.
        return
    if found.status not in ("running", "failed"):  # This attempt never got as far as training.
        return
    starts = [each.started for each in read_attempts(folder)]
    try:
        if mirror_of(folder) and found.status == "failed" and read_record(refreshed(folder)).status == "failed":
            return  # Rank 0 has recorded and uploaded it.
        with locked(folder):  # At a URL, this replaces the folder with what was uploaded, which may be older or newer.
            record, attempts = read_record(folder), read_attempts(folder)
            has_successor = any(each.started not in starts for each in attempts)
            has_own_end = any(each.started in starts[-1:] and each.status != "running" for each in attempts)
            if not has_successor and (record.status in ("running", "failed") or not has_own_end):
                record.status, record.error = "failed", error_summary(error)
                record.write(folder)
    except (ConfigError, RunFailed, OSError) as trouble:
        error.add_note(f"The run could not be marked as failed: {trouble}")
