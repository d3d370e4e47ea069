"""Which wandb run stands for a run folder, and how much of the history it has."""

import json
import subprocess
import sys
import uuid
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import BaseModel, ValidationError

from trainrig import ConfigError, Run, RunInfo, replacing

POSITION = "_trainrig_position"
"""Each row carries it, so wandb's summary tells which row arrived last. The underscore keeps it out of the charts."""


class Position(NamedTuple):
    """A place in metrics.jsonl. A row can grow, so its values are counted."""

    step: int = -1
    epoch: int = 0
    values: int = 0

    def as_text(self, run_id: str) -> str:
        return f"{run_id} {self.step} {self.epoch} {self.values}"

    @classmethod
    def from_text(cls, text: str | None, run_id: str) -> Self | None:
        """None unless that run wrote it."""
        owner, *numbers = (text or "").split(" ")
        return cls(*map(int, numbers)) if owner == run_id else None


class Progress(BaseModel):
    run: str
    """The trainrig run. A copy of the folder that trains on is another."""
    id: str
    given_id: str | None = None
    """What the user asked for, which `id` replaces once that run has been deleted or the folder copied."""
    offline: Position = Position()
    """How far the files reach that `wandb sync` will send."""
    online: Position = Position()
    """How far the server had come when a process last ended in order."""
    unfinished: str | None = None
    """An offline folder whose process did not end in order, so that `offline` does not count it yet."""

    @classmethod
    def load(cls, run: RunInfo, given_id: str | None) -> Self:
        file, id_file = run.folder / "wandb" / "progress.json", run.folder / "wandb" / "id"
        if file.is_file():
            try:
                found = cls.model_validate_json(file.read_bytes())
            except ValidationError:
                raise ConfigError(f"{file} is damaged. Delete it, and the run goes on in the same wandb run.") from None
        elif id_file.is_file() and (kept := id_file.read_text(encoding="utf-8")):
            # An earlier release wrote only the id, and sent each row at once.
            originals = [] if kept.startswith(run.id) else Run.open(run.folder).record["former_ids"]
            owner, sent = originals[0] if originals else run.id, Position(run.resumed_step + 1, -1)
            found = cls(run=owner, id=kept, given_id=kept, offline=sent)
        else:
            return cls(run=run.id, id=given_id or run.id, given_id=given_id)
        if given_id not in (None, found.given_id, found.id):
            return cls(run=run.id, id=given_id, given_id=given_id)
        return found if found.run == run.id else cls(run=run.id, id=run.id, given_id=found.given_id or given_id)

    def replacement(self) -> Self:
        """For a wandb run that was deleted, whose id cannot be used again."""
        return type(self)(run=self.run, id=f"{self.run}-{uuid.uuid4().hex[:6]}", given_id=self.given_id)

    def save(self, run: RunInfo) -> None:
        folder = run.folder / "wandb"
        folder.mkdir(exist_ok=True)
        for name, text in (("progress.json", self.model_dump_json()), ("id", self.id)):
            with replacing(folder / name) as file:
                file.write(text.encode())

    def count_unfinished(self, run: RunInfo) -> None:
        """A kill loses the end of wandb's file, so only the file can say how far it reaches."""
        for file in (run.folder / "wandb" / self.unfinished).glob("*.wandb") if self.unfinished else ():
            self.offline = max(self.offline, _last_position(file, run.id))
        self.unfinished = None


def _last_position(file: Path, run_id: str) -> Position:
    last, command = None, [sys.executable, "-P", "-m", "wandb", "leet", "inspect", "--json", str(file)]
    # It ends with an error where the file was cut off, after it has given the whole records.
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, encoding="utf-8") as reader:
        for line in reader.stdout or ():
            if POSITION in line:
                last = json.loads(line).get("history", {}).get("item", {}).get(POSITION, last)
    return Position.from_text(last, run_id) or Position()
