"""Records each stage's global batch, which a resume on another number of processes keeps."""

from trainrig._base.terminal import notice
from trainrig._build.setup import StageSetup
from trainrig._folder.record import StageRecord


def record_global_batch(setup: StageSetup, records: list[StageRecord]) -> None:
    record, cut = records[setup.stage.index], setup.data.cut
    record.batch_size, record.accumulate = setup.batch_size, setup.accumulate
    record.global_batch_size = cut.global_batch_size if cut else None
    record.first_processes = setup.global_batch.first_processes
    if cut and cut.span and not setup.turns:
        what = f"{cut.global_batch_size} samples" if cut.batch_size else "kept"
        size = f" of {cut.batch_size}" if cut.batch_size else ""
        notice(f"The global batch is {what}: {cut.accumulate} batch(es){size} on {setup.world.size} process(es).")
