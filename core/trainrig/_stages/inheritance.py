"""The files that a branch's folder starts with. With those in place, it trains and resumes as any run does."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainrig._checkpoints.store import CheckpointStore, Destination
from trainrig._folder import history


@dataclass(frozen=True)
class Inheritance:
    parent: Path | None
    """None if it is no run, and so has no history."""
    step: int
    mark: history.Mark | None
    checkpoints: list[tuple[dict[str, Any], Destination]]
    """They are read already, as a parent that is still training replaces its files."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Inheritance, (self.parent, self.step, self.mark, [])  # Only rank 0 writes.

    def write(self, store: CheckpointStore, folder: Path) -> dict[str, float]:
        """Returns the latest value of each metric."""
        while self.checkpoints:
            checkpoint, destination = self.checkpoints.pop()
            store.write(checkpoint, folder / "checkpoints", destination)
        return history.latest_metrics(history.rewind_history(folder, self.step, self.mark, source=self.parent))
