"""Holds all trials to the same weights for each `start_from`, whatever happens at its path meanwhile."""

import json
import os
from pathlib import Path

from trainrig import ConfigError, Engine, Run
from trainrig_sweep._folder import Header, Start, SweepFolder


def pinned_starts(engine: Engine, folder: SweepFolder) -> list[str]:
    """The overrides that give a run the version which a name stood for when the sweep first used it."""
    overrides = []
    for key, (path, newest, fingerprint) in engine.start_files().items():
        version = os.path.relpath(newest, path) if newest != path else ""
        now = Start(
            path=path, path_from_sweep=os.path.relpath(path, folder.path), version=version, fingerprint=fingerprint
        )
        first = _first_use(now, folder)
        if first.version:
            place = str(Path(path, first.version))
            overrides.append(f"{key}={json.dumps(place, ensure_ascii=False)}")
            fingerprint = engine.with_overrides(overrides[-1]).start_files()[key][2]
        if fingerprint != first.fingerprint:
            raise ConfigError(
                f"{Path(path, first.version)} no longer has the weights that the earlier trials started from, so later "
                "ones could not be compared with them. Put those back and add --resume, or start a new sweep."
            )
    return overrides


def refuse_other_start(run: Run, header: Header) -> None:
    known = {None, *(start.fingerprint for start in header.starts)}
    if header.starts and any(stage["start_from"] not in known for stage in run.record["stages"]):
        raise ConfigError(
            f"{run.folder} started from other weights than the other trials, as its start_from changed just then. "
            "Put the earlier ones back, delete that run and add --resume, or start a new sweep."
        )


def _first_use(now: Start, folder: SweepFolder) -> Start:
    """The recorded start for this path, or else `now`, which is then recorded. The sweep may have moved since."""
    with folder.locked():
        header = folder.header()
        for start in header.starts:
            if now.path == start.path or now.path_from_sweep == start.path_from_sweep:
                return start
        if now.fingerprint:  # Otherwise there are no weights, and the trial fails with the reason.
            header.starts.append(now)
            folder.write_header(header)
    return now
