"""Which run a call of `train` is about. It is settled before any rank starts, so that a restart finds it again."""

import uuid
from dataclasses import dataclass, field
from pathlib import Path

from trainrig._plan.plan import Plan
from trainrig._runs import folder as folders


@dataclass(frozen=True, kw_only=True)
class RunRequest:
    parent: Path
    """work_dir/name."""
    resumed: Path | None = None
    new_id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    """The id that the run gets if it is a new one."""
    is_check: bool = False
    profiles: bool = False

    def folder(self) -> Path | None:
        """The run's folder, if it exists by now."""
        return self.resumed or folders.with_id(self.parent, self.new_id)


def request_run(plan: Plan, *, resume: bool = False, is_check: bool = False, profiles: bool = False) -> RunRequest:
    parent, resumed = Path(plan.keys.work_dir) / plan.keys.name, None
    if plan.keys.version is None:
        resumed = folders.newest(parent) if resume else None
    elif resume and (parent / plan.keys.version / "run.json").is_file():
        resumed = parent / plan.keys.version
    elif not is_check:
        folders.refuse_existing(parent / plan.keys.version)
    return RunRequest(parent=parent, resumed=resumed, is_check=is_check, profiles=profiles)
