"""The closing lines of a run."""

from datetime import timedelta
from pathlib import Path

from trainrig._base.terminal import say, say_items
from trainrig._folder.record import RunRecord
from trainrig._folder.storage import address_of
from trainrig._stages.reporting.progress import described


def summarise(record: RunRecord, folder: Path | None, seconds: float) -> None:
    """`folder` is None after a check, which keeps nothing."""
    if folder is None:
        say(
            f"The check passed: {len(record.stages)} stage(s) ran a few batches. Nothing was kept.",
            style="bold",
        )
        return
    early = [
        stage.name if stage.ended_by == "early stop" else f"{stage.name}, {stage.ended_by}"
        for stage in record.stages
        if stage.ended_by and not stage.has_reached_length
    ]
    how = f" (stopped early: {', '.join(early)})" if early else ""
    say(f"Finished at step {record.step} after {timedelta(seconds=round(seconds))}{how}", style="bold")
    say_items("  last:    ", described(record.metrics, most=12).split("  "), gap="  ")
    if best := record.best:
        say(f"  best:    {best.monitor} {best.value:.4g} ({best.mode}) at step {best.step}, in checkpoints/best.ckpt")
    say(f"  results: {address_of(folder)}")
