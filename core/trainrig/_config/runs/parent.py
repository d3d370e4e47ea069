"""The run that `--from` takes a branch's whole state from."""

import json
import os
import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainrig._base.errors import ConfigError
from trainrig._config.runs.config_file import config_if_any, intact_file
from trainrig._folder import folder as folders
from trainrig._folder.fingerprint import fingerprint
from trainrig._folder.record import is_run, record_if_any
from trainrig._folder.storage import address_of, as_url, local_path, refreshed


@dataclass(frozen=True)
class BranchSource:
    folder: Path | None
    """None for a checkpoint that has been copied out of its run, or that the stock Trainer wrote."""
    checkpoint: Path | None = None
    """None for the run's newest."""


def branch_source(given: str | os.PathLike[str]) -> BranchSource:
    path = refreshed(given, has_weights=True).expanduser().resolve()
    if path.is_file():
        return BranchSource(next(filter(is_run, path.parents[:3]), None), path)
    if not path.is_dir():
        raise ConfigError(f"--from: there is no run or checkpoint {address_of(path)}. See: engine runs")
    return BranchSource(folders.run_at(path))


def is_branch_of(folder: Path, given: str | os.PathLike[str]) -> bool:
    """Whether the run began from `--from GIVEN`. That is told by id or fingerprint, and by path if GIVEN is gone."""
    record, path = record_if_any(folder), refreshed(given).expanduser().resolve()
    if record is None or (parent := record.parent) is None:
        return False
    was, checkpoint = local_path(parent.folder), local_path(parent.checkpoint)
    if is_run(path):
        return folders.id_of(path) == parent.id
    if path.is_dir() and (runs := folders.runs_in(path)):
        # The newest run of a name is another one once a branch has joined it, so any of them will do.
        has_only_branches = all((each := record_if_any(run)) and each.parent for run in runs)
        return bool(folders.with_id(path, parent.id) or (has_only_branches and path.name == was.parent.name))
    holder = next(filter(is_run, path.parents[:3]), None)
    if holder and folders.id_of(holder) == parent.id and path.name == checkpoint.name:
        return True  # The parent may have trained on, and replaced the file or deleted it.
    if path.is_file() and record.parent_fingerprint:
        return fingerprint(path) == record.parent_fingerprint
    return holder is None and path in (was, was.parent, checkpoint)


def parent_of(folder: Path) -> Path | None:
    """The run that this one is a branch of, if that is where it was, or in this one's work_dir."""
    if (record := record_if_any(folder)) is None or (parent := record.parent) is None:
        return None
    was, work_dir = local_path(parent.folder), folder.parents[1]
    for place in (work_dir / was.parent.name / was.name, was):
        if folders.id_of(refreshed(place)) == parent.id:
            return place
    return next((each for each in folders.runs_under(work_dir) if folders.id_of(each) == parent.id), None)


def sources_of(given: str | os.PathLike[str], *, resume: bool) -> list[str]:
    """The config and overrides for a branch that names none."""
    folder = branch_source(given).folder
    if folder is None:
        raise ConfigError(
            f"{given} lies in no run folder, so its config is not known. Give one that builds the same model and "
            f"optimizer: engine train CONFIG --from {shlex.quote(str(given))}"
        )
    if resume and is_branch_of(folder, given):
        folder = parent_of(folder) or folder
    sources = [str(intact_file(folder)), "version=null"]
    if (last := last_place(folder)) and not any(map(folder.samefile, folders.runs_in(last))):
        _refuse_copied_project(folder, last)
        place = {"work_dir": address_of(folder.parents[1]), "name": folder.parent.name}  # The branch goes beside it.
        sources += [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in place.items()]
    return sources


def _refuse_copied_project(folder: Path, last: Path) -> None:
    """A run's config names the project that trained it, also where the run now lies in a copy of that project."""
    if (record := record_if_any(folder)) is None or not record.source_root:
        return
    for file in (Path(record.source_root, name) for name in record.source_checksums):
        with suppress(ValueError):  # On Windows, they are on two drives.
            copy = (folder.parent / os.path.relpath(file, last.resolve())).resolve()
            if os.path.isfile(file) and os.path.isfile(copy) and not copy.samefile(file):
                raise ConfigError(
                    f"--from: {folder} now lies in the project that has {copy}, but its config names {file}. Give "
                    f"the config of the project that is meant: engine train CONFIG --from {shlex.quote(str(folder))}"
                )


def last_place(folder: Path) -> Path | None:
    """The `work_dir/name` in which a run was last trained."""
    config = config_if_any(folder)
    parts = [config.get(key) if config else None for key in ("work_dir", "name")]
    texts = [part.value for part in parts if part and isinstance(part.value, str)]
    if len(texts) == 2 and as_url(texts[0]):
        return folder.parent if address_of(folder.parent) == "/".join(texts) else Path(*texts)
    return Path(*texts) if len(texts) == 2 and os.path.isabs(texts[0]) else None
