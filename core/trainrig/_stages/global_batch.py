"""Records each stage's global batch, and reads it back for a resume on another number of processes."""

from trainrig._base.terminal import notice
from trainrig._build.setup import StageSetup
from trainrig._checkpoints.state import StageState
from trainrig._config.plan.plan import Plan, StagePlan
from trainrig._folder.record import StageRecord

_SIZES = ("batch_size", "accumulate")


def record_global_batch(setup: StageSetup, records: list[StageRecord]) -> None:
    record, cut = records[setup.stage.index], setup.data.cut
    record.batch_size, record.accumulate = setup.batch_size, setup.accumulate
    record.global_batch_size = cut.global_batch_size if cut else None
    record.first_processes = setup.global_batch.first_processes
    if cut and cut.span and not setup.turns:
        what = f"{cut.global_batch_size} samples" if cut.batch_size else "kept"
        size = f" of {cut.batch_size}" if cut.batch_size else ""
        notice(f"The global batch is {what}: {cut.accumulate} batch(es){size} on {setup.world.size} process(es).")


def first_processes(records: list[StageRecord]) -> int | None:
    """How many the config's `batch_size` and `accumulate` are meant for. None means those that the run has now."""
    return next((each for each in reversed(records) if each.steps), records[0]).first_processes


def first_batch_size(plan: Plan, stage: StagePlan, records: list[StageRecord], saved: StageState | None) -> int | None:
    """What the stage's loader had on the processes that the run began on, as far as stages with its data have shown."""
    if saved and saved.branch and saved.branch.restarts_data:
        return None
    if stage.keys.trainer.get("reload_dataloaders_every_n_epochs") and not (saved and saved.position):
        return None  # The next epoch's loader may have another size on purpose.
    for each, record in reversed(list(zip(plan.stages[: stage.index + 1], records, strict=False))):
        is_own_size = not each.keys.global_batch_size and not any((record.changes or {}).get(x) for x in _SIZES)
        is_alike = is_own_size and repr(each.keys.data) == repr(stage.keys.data)
        if is_alike and record.global_batch_size and record.first_processes:
            return record.global_batch_size // (each.keys.accumulate * record.first_processes)
    return None
