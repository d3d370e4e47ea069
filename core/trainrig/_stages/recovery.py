"""Makes up for what a run's records have lost, from its checkpoint and from each other."""

import re
import uuid
from datetime import UTC, datetime
from pathlib import Path

from trainrig._base.errors import ConfigError
from trainrig._base.terminal import notice
from trainrig._checkpoints.state import StageState
from trainrig._config.plan.plan import Plan
from trainrig._config.record import live_keys
from trainrig._config.runs.config_file import read_config
from trainrig._config.runs.source import Source
from trainrig._folder.record import RunRecord


def rebuilt_record(plan: Plan, folder: Path, saved: StageState | None) -> RunRecord:
    """For a run with no readable run.json, and no spare copy of it."""
    file = folder / "run.json"
    if saved is None:
        raise ConfigError(
            f"{file} is damaged or missing, and no checkpoint is left to rebuild it from. Start a new run."
        )
    notice(f"{file} is damaged or missing, and is rebuilt from the checkpoint.")
    identity = saved.run
    if identity is None:  # The checkpoints of trainrig 0.1 have none.
        remains = file.read_text(errors="replace") if file.is_file() else ""
        identity = {"id": uuid.uuid4().hex[:12], "created": datetime.now(UTC).isoformat(timespec="microseconds")}
        identity |= dict(re.findall(r'^  "(id|created)": "([\w:.+-]+)"', remains, re.MULTILINE))
        identity |= {"seed": read_config(folder).plain()["seed"]}
    root = Source(plan).root
    return RunRecord(
        name=plan.keys.name,
        status="interrupted",
        hardware=saved.hardware,
        source_root=str(root) if root else None,
        live_objects=live_keys(plan.tree),
        **identity,
    )


def trust_checkpoint(record: RunRecord, checkpoint: Path, saved: StageState, plan: Plan) -> None:
    """Unlike run.json, the checkpoint has passed a checksum. `newest_resumable` has seen that it is this run's."""
    folder = checkpoint.parents[1]
    if saved.run is None:  # config.yaml has the seed too, and a config that differs from that is refused.
        seed = plan.keys.seed
        if 0 <= seed != record.seed and read_config(folder).plain()["seed"] == seed:
            record.correct({"seed": seed}, folder)
    else:
        record.correct(saved.run, folder)
