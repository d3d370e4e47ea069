"""What a run records of the software and the place that train it."""

import platform
from functools import cache
from pathlib import Path

from importlib_metadata import version

from trainrig._config.plan.plan import Plan
from trainrig._config.runs.freezing import git_commit
from trainrig._folder.jobs import current_job
from trainrig._folder.record import RunRecord


def note_provenance(plan: Plan, record: RunRecord, folder: Path) -> None:
    record.versions = dict(_versions())
    record.plugins = {plugin.name: plugin.version for plugin in plan.registry.plugins if plugin.status == "ok"}
    record.git_commit = git_commit(plan)
    record.job = current_job()
    record.inode = folder.stat().st_ino


@cache
def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("trainrig", "torch", "lightning", "torchmetrics", "numpy")}
    return libraries | {"python": platform.python_version()}
