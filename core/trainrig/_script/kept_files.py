"""The files of a script's own ModelCheckpoints. A resumed run must end with those of an unbroken one."""

import json
import os
import zlib
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from trainrig._folder.atomic import contents, write_text
from trainrig._lightning import model_checkpoints
from trainrig._script.session import Session

_JOURNAL = "model_checkpoints.json"
"""For each fit, the files that it has made, in their order. Each is noted before it is written."""
_SPARED = "earlier_fits"
"""In checkpoints/: what an earlier fit had kept and a later one has deleted. The script may read it between the two."""


class KeptFiles:
    def __init__(self, session: Session, index: int, trainer: Trainer) -> None:
        self._session, self._index, self._trainer = session, index, trainer
        self._paths, self._writes = session.run.paths, session.world.is_rank_zero
        self._journal: list[list[str]] = json.loads(contents(session.folder / _JOURNAL) or b"[]")
        self._journal += [[] for _ in range(len(self._journal), index + 1)]

    @property
    def count(self) -> int:
        """Of the files that this fit has made."""
        return len(self._journal[self._index])

    def watching(self) -> AbstractContextManager[None]:
        return model_checkpoints.watching_files(self._trainer, self._note, self._spare)

    def follow_moves(self, checkpoint: Mapping[str, Any], progress: Mapping[str, dict[str, Any]]) -> None:
        states = checkpoint.get("callbacks", {})
        for old, new in model_checkpoints.move_to_new_folders(self._trainer, states, progress).items():
            if self._writes and os.path.isfile(old) and not os.path.lexists(new):
                Path(new).parent.mkdir(parents=True, exist_ok=True)
                self._session.store.copy(Path(old), Path(new))

    def remove_those_of_lost_steps(self, count: int, *, with_later_fits: bool) -> None:
        """A ModelCheckpoint would otherwise find its names taken, and add -v1 to them."""
        own, later = self._journal[self._index], self._journal[self._index + 1 :] if with_later_fits else []
        lost = {*own[count:], *(path for fit in later for path in fit)}
        revived = {path for path in self._of_earlier_fits() if self._spare_of(path).exists()}
        for path in (lost | revived) - self.kept():
            self._trainer.strategy.remove_checkpoint(self._paths.found(path))
        if lost:
            del own[count:], self._journal[len(self._journal) - len(later) :]
            self._write()

    def revive(self) -> None:
        """For a fit that only gives the script its result again."""
        for path in self.kept() if self._writes else ():
            if self._spare_of(path).exists() and not os.path.exists(file := self._paths.found(path)):
                self._session.store.link(self._spare_of(path), Path(file))

    def kept(self) -> set[str]:
        return set(map(self._paths.recorded, model_checkpoints.kept_files(self._trainer)))

    def _note(self, path: str) -> None:
        self._journal[self._index].append(self._paths.recorded(path))
        self._write()

    def _spare(self, path: str) -> None:
        recorded = self._paths.recorded(path)
        if self._writes and recorded in self._of_earlier_fits() and os.path.isfile(path):
            self._spare_of(recorded).parent.mkdir(exist_ok=True)
            self._session.store.link(Path(path), self._spare_of(recorded))

    def _of_earlier_fits(self) -> set[str]:
        return {path for fit in self._session.run.notes.fits[: self._index] for path in fit.kept_files}

    def _spare_of(self, recorded: str) -> Path:
        return self._session.checkpoints / _SPARED / f"{zlib.crc32(os.fsencode(recorded)):08x}-{Path(recorded).name}"

    def _write(self) -> None:
        if self._writes:
            write_text(self._session.folder / _JOURNAL, json.dumps(self._journal))
