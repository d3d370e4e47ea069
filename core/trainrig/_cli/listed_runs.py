"""The runs in a folder, each read once, for commands that show many."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainrig._base.errors import ConfigError
from trainrig._base.secrets import VARIABLE
from trainrig._base.terminal import notice
from trainrig._config.record import flattened
from trainrig._config.runs.config_file import read_config
from trainrig._config.schema import DIGESTS, RECORDS
from trainrig._folder.folder import caught_up, id_of, readable_runs, reserved_under
from trainrig._folder.heartbeat import last_progress
from trainrig._folder.history import read_history
from trainrig._folder.jobs import has_job_folder
from trainrig._folder.record import RunRecord
from trainrig._folder.storage import refreshed
from trainrig._registry.hooks import JOB_STATES
from trainrig._script.notes import ScriptNotes

_NOT_SETTINGS = ("name", "version", "work_dir", "python_path", *RECORDS)
_SUBMITTED = "submitted"


@dataclass(frozen=True)
class ListedRun:
    """A run as `engine runs` sees it."""

    folder: Path
    record: RunRecord
    """run.json, with its keys as attributes. Its `step` and `metrics` are the newest, also between two saves."""
    settings: dict[str, Any]
    """The config by dotted key. A branch has its `parent` here too, which tells as much about it."""
    job: str | None = None
    """A few words on the batch job that trains it."""

    def score(self, metric: str) -> float | None:
        """The best value of a metric whose best weights are kept, and the latest of any other."""
        kept = self.record.kept_scores.get(metric)
        return kept.value if kept else self.record.metrics.get(metric)

    def history(self) -> list[dict[str, Any]]:
        return read_history(self.folder)

    def last_progress(self) -> float | None:
        """When a live run last moved, as `time.time()` counts."""
        return last_progress(self.folder)


def listed_runs(work_dir: str | Path = "runs") -> list[ListedRun]:
    """The runs in a folder, with those that wait in a queue."""
    work_dir = refreshed(work_dir).resolve()
    found, records = [], dict(readable_runs(work_dir))
    records |= {each: _record_of_submitted(each) for each in reserved_under(work_dir)}
    by_id = {record.id: folder for folder, record in reversed(records.items())}
    states = _job_states([folder for folder, record in records.items() if record.status != "finished"])
    for folder, record in sorted(records.items(), key=lambda run: run[0].parent):
        job = states.get(folder) or (f"job {record.job.id}" if record.job else None)
        try:
            if record.of_script is not None:
                config = ScriptNotes.of(record).settings()
            else:
                config = {} if record.status == _SUBMITTED else read_config(folder).plain()
        except ConfigError as error:
            notice(str(error))
            config = {}
        settings = {key: value for key, value in config.items() if key not in _NOT_SETTINGS}
        if parent := record.parent:
            path = by_id.get(parent.id, Path(parent.folder))
            is_plain = path.parent.name == folder.parent.name or path.suffix == ".ckpt"
            name = path.name if is_plain else f"{path.parent.name}/{path.name}"
            if parent.id not in by_id and id_of(path) not in (None, parent.id):  # Another run has its place.
                name = parent.id
            settings = {"parent": f"{name}@{parent.step}"} | settings
        found.append(
            ListedRun(folder, caught_up(folder, record), _comparable_settings(settings, config.get(DIGESTS)), job)
        )
    return found


def _comparable_settings(settings: dict[str, Any], digests: object) -> dict[str, Any]:
    """The settings by dotted key. A `${env:NAME}` gets its value's digest, so that runs with other values differ."""

    def marked(match: re.Match[str]) -> str:
        digest = digests.get(match[1]) if isinstance(digests, dict) else None
        return f"{match[0]}#{str(digest)[-6:]}" if digest else match[0]

    found = flattened(settings) if settings else {}
    return {
        key: VARIABLE.sub(marked, value) if digests and isinstance(value, str) else value
        for key, value in found.items()
    }


def _record_of_submitted(folder: Path) -> RunRecord:
    """A placeholder for a run that waits in a queue, and has no run.json yet."""
    return RunRecord(name=folder.parent.name, id=str(folder), created="", seed=0).model_copy(
        update={"status": _SUBMITTED}
    )


def _job_states(folders: list[Path]) -> dict[Path, str]:
    """Ask the plugins about the runs' batch jobs. They are loaded only if a run has one, since that takes time."""
    if not (submitted := list(filter(has_job_folder, folders))):
        return {}
    from trainrig._registry.registry import Registry

    answers = Registry().manager.fire(JOB_STATES, folders=submitted)
    return {folder: state for answer in filter(None, answers) for folder, state in answer.items()}
