"""What a run folder knows of the batch job that trains it."""

import os
from pathlib import Path

from trainrig._folder.record import Job, is_run, record_if_any

FOLDER = "job"
"""What a scheduler's plugin keeps with a run. It may come before the run, and then holds its version for it."""


def has_job_folder(folder: Path) -> bool:
    return os.path.isdir(folder / FOLDER / "frozen")


def is_reserved(folder: Path) -> bool:
    return has_job_folder(folder) and not is_run(folder)


def job_requeues_itself() -> bool:
    """Its batch script does, when the run has stopped with work left."""
    return bool(os.environ.get("TRAINRIG_JOB_REQUEUES"))


def job_of_requeues() -> str | None:
    """The id that all turns of this job share, and all tasks of its array."""
    return os.environ.get("SLURM_ARRAY_JOB_ID") or os.environ.get("SLURM_JOB_ID")


def stays_stopped(folder: Path) -> bool:
    """Whether the run was asked to stop in this very job, and no person but a requeue or a sweep would resume it."""
    if not (job_requeues_itself() or os.environ.get("SLURM_RESTART_COUNT", "0") != "0"):
        return False
    stop = record.requested_stop if (record := record_if_any(folder)) else None
    return stop is not None and stop.job is not None and stop.job == job_of_requeues()


def current_job() -> Job | None:
    env = os.environ
    if task := env.get("SLURM_ARRAY_TASK_ID"):
        return Job(id=f"{env.get('SLURM_ARRAY_JOB_ID', '')}_{task}", array_task=task)
    return Job(id=env["SLURM_JOB_ID"]) if "SLURM_JOB_ID" in env else None
