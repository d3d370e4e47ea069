"""The files of a script's own ModelCheckpoints. A resumed run must end with those of an unbroken one.

The script may read a fit's files once that has ended, and a resume does so again. By then a later fit may have deleted
or overwritten them, or the script itself. So the run keeps spares, as hard links where it can. A run at a URL
keeps them from each save on, since it outlives the disk that has the files.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from trainrig._checkpoints.users_files import spare_of
from trainrig._folder.atomic import contents, write_text
from trainrig._folder.storage import mirror_of
from trainrig._lightning import model_checkpoints
from trainrig._script.session import Session, stage_name

_JOURNAL = "model_checkpoints.json"


@dataclass
class _Journal:
    """Each change is noted before it is made."""

    made: list[list[str]] = field(default_factory=list)
    """For each fit, its new files in their order."""
    writers: dict[str, int] = field(default_factory=dict)
    """The fit whose contents a file has now."""
    deleted: list[str] = field(default_factory=list)
    """Those that one fit had kept, and a later one has deleted."""


class KeptFiles:
    def __init__(self, session: Session, index: int, trainer: Trainer) -> None:
        self._session, self._index, self._trainer = session, index, trainer
        self._paths, self._writes = session.run.paths, session.world.is_rank_zero
        self._journal = _Journal(**json.loads(contents(session.folder / _JOURNAL) or b"{}"))
        self._journal.made += [[] for _ in range(len(self._journal.made), index + 1)]
        self._is_at_url = mirror_of(session.folder) is not None

    @property
    def count(self) -> int:
        """How many files this fit has made."""
        return len(self._journal.made[self._index])

    @contextmanager
    def watching(self) -> Iterator[None]:
        try:
            with model_checkpoints.watching_files(self._trainer, self._making, self._writing, self._deleting):
                yield
        finally:
            for path in model_checkpoints.best_files(self._trainer) if self._writes else ():
                if self._journal.writers.get(recorded := self._paths.recorded(path)) == self._index:
                    self._keep_spare(recorded, self._index, may_link=True)

    def before_saving(self) -> None:
        """At a URL, a checkpoint is uploaded with spares of all the files that it names."""
        for path in self.kept() if self._is_at_url else ():
            file, spare = Path(self._paths.found(path)), self._spare_of(path, self._index)
            is_own = self._journal.writers.get(path) == self._index and file.is_file()
            if is_own and not (spare.exists() and spare.stat().st_mtime_ns >= file.stat().st_mtime_ns):
                self._keep_spare(path, self._index, may_link=True)

    def follow_moves(self, checkpoint: Mapping[str, Any], progress: Mapping[str, dict[str, Any]]) -> None:
        states = checkpoint.get("callbacks", {})
        for old, new in model_checkpoints.move_to_new_folders(self._trainer, states, progress).items():
            source = self._spare_to_use(self._paths.recorded(old)) or Path(old)
            if self._writes and source.is_file() and not os.path.lexists(new):
                self._put(source, self._paths.recorded(new))

    def remove_those_of_lost_steps(self, count: int, *, with_later_fits: bool) -> None:
        """A ModelCheckpoint would otherwise find its names taken, and add -v1 to them."""
        made = self._journal.made
        own, later = made[self._index], made[self._index + 1 :] if with_later_fits else []
        lost = {*own[count:], *(path for fit in later for path in fit)}
        earlier = {path for fit in self._session.run.notes.fits[: self._index] for path in fit.kept_files}
        for path in (lost | earlier.intersection(self._journal.deleted)) - self.kept():
            self._trainer.strategy.remove_checkpoint(self._paths.found(path))
        if lost:
            del own[count:], made[len(made) - len(later) :]
            self._write()

    def revive(self) -> None:
        """Gives the files that this fit has kept their own contents back."""
        for path in self.kept() if self._writes else ():
            if spare := self._spare_to_use(path):
                self._put(spare, path)

    def kept(self) -> set[str]:
        return set(map(self._paths.recorded, model_checkpoints.kept_files(self._trainer)))

    def _making(self, path: str) -> None:
        self._journal.made[self._index].append(recorded := self._paths.recorded(path))
        self._journal.writers[recorded] = self._index
        self._write()

    def _writing(self, path: str) -> None:
        recorded = self._paths.recorded(path)
        self._vacate(recorded)
        if self._journal.writers.get(recorded) != self._index:
            self._journal.writers[recorded] = self._index
            self._write()

    def _deleting(self, path: str) -> None:
        self._vacate(recorded := self._paths.recorded(path))
        if self._journal.writers.get(recorded, self._index) == self._index:
            self._journal.writers.pop(recorded, None)
        else:
            self._journal.deleted.append(recorded)
            self._write()

    def _vacate(self, recorded: str) -> None:
        """Lightning may write into the file itself, so another fit's spare cannot stay a link to it."""
        if not self._writes or (writer := self._journal.writers.get(recorded)) is None:
            return
        if writer == self._index:
            self._spare_of(recorded, writer).unlink(missing_ok=True)
        else:
            self._keep_spare(recorded, writer, may_link=False)

    def _put(self, source: Path, recorded: str) -> None:
        """Copies `source` over a file. Meanwhile the journal names no writer, so after a kill the spares count."""
        writer = self._journal.writers.pop(recorded, self._index)
        if writer != self._index:
            self._keep_spare(recorded, writer, may_link=True)
        self._write()
        (file := Path(self._paths.found(recorded))).parent.mkdir(parents=True, exist_ok=True)
        self._session.store.copy(source, file)
        self._journal.writers[recorded] = self._index
        self._write()

    def _keep_spare(self, recorded: str, fit: int, *, may_link: bool) -> None:
        if (file := Path(self._paths.found(recorded))).is_file():
            (spare := self._spare_of(recorded, fit)).parent.mkdir(exist_ok=True)
            (self._session.store.link if may_link else self._session.store.copy)(file.resolve(), spare)

    def _spare_to_use(self, recorded: str) -> Path | None:
        is_there = self._journal.writers.get(recorded) == self._index and os.path.isfile(self._paths.found(recorded))
        return spare if not is_there and (spare := self._spare_of(recorded, self._index)).exists() else None

    def _spare_of(self, recorded: str, fit: int) -> Path:
        return spare_of(recorded, stage_name(fit), self._session.checkpoints)

    def _write(self) -> None:
        if self._writes:
            write_text(self._session.folder / _JOURNAL, json.dumps(vars(self._journal)))
