"""Which files of a run can go. Each needs a proof that trainrig wrote it and that nothing needs it."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

from trainrig import Run, mirror_of

_DRAFT = re.compile(r"\.([0-9a-f]{32}|new|.+\.ckpt)\.partial")
_LEFTOVERS = {
    "": (_DRAFT, "a write that was cut off"),
    "checkpoints": (_DRAFT, "a write that was cut off"),
    "requests": (re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}\.json"), "a request to an attempt that has ended"),
    "answers": (re.compile(r"[0-9a-f]{32}\.json"), "an answer of engine control"),
}
_LAST, _DAMAGED_LAST = "last.ckpt", "last.ckpt.damaged"
_ALWAYS_KEPT = (_LAST, "previous.ckpt", "best.ckpt")
_NAMING_FILES = ("*.json", "*.yaml", "job/job.sh", "job/frozen/**/*", "source/**/*", "trials/*")
"""Those of a run or a sweep that may name a checkpoint."""


class References:
    """The checkpoints that the runs, jobs and sweeps of one work_dir name or link to."""

    def __init__(self, work_dir: Path) -> None:
        self._mentions: dict[str, Path] = {}
        """For each word that ends in .ckpt, a file that has it."""
        self._unread: Path | None = None
        if mirror := mirror_of(work_dir):
            mirror.refresh(work_dir)
        entries = [work_dir, *work_dir.glob("*"), *work_dir.glob("*/*")]
        for folder in filter(os.path.isdir, entries):
            if not os.access(folder, os.R_OK | os.X_OK):
                self._unread = self._unread if folder.name == "lost+found" else folder
                continue
            for file in {each for pattern in _NAMING_FILES for each in folder.glob(pattern)}:
                self._read(file)
            links = filter(os.path.islink, (*folder.iterdir(), *folder.glob("checkpoints/*")))
            self._mentions |= {os.path.realpath(link): link for link in links}

    def _read(self, file: Path) -> None:
        try:
            text = file.read_text(errors="replace") if file.is_file() else ""
        except FileNotFoundError:
            return
        except OSError:
            self._unread = file
            return
        words = re.split(r"""[\s"'=,\[\]{}]""", text) if ".ckpt" in text else ()
        self._mentions |= {word: file for word in words if ".ckpt" in word}

    def reason_to_keep(self, file: Path) -> str | None:
        """What refers to the file, if anything. A path that no longer exists protects every file of its step."""
        ending = file.name[file.name.rfind("-") + 1 :]  # A stage's name may have been escaped, or cut at a space.
        for word, place in self._mentions.items():
            is_another = os.path.isabs(word) and os.path.exists(word) and not file.samefile(word)
            if ending in word and not is_another:
                return f"{place} names it"
        return f"{self._unread} cannot be read, and may name it" if self._unread else None


@dataclass
class Verdict:
    spare: dict[Path, str] = field(default_factory=dict)
    """Why each can go."""
    remarks: list[str] = field(default_factory=list)
    """Why more is kept than one would expect."""


def may_have_spare_files(run: Run) -> bool:
    """A quick test that reads no checkpoint. `judge` decides."""
    return any(_leftovers(run)) or _may_have_spare_checkpoints(run)


def judge(run: Run, references: References) -> Verdict:
    verdict = Verdict(dict(_leftovers(run)))
    if _may_have_spare_checkpoints(run):
        _judge_checkpoints(run, references, verdict)
    return verdict


def _leftovers(run: Run) -> Iterator[tuple[Path, str]]:
    for folder, (pattern, reason) in _LEFTOVERS.items():
        yield from ((file, reason) for file in _plain_files(run.folder / folder) if pattern.fullmatch(file.name))


def _plain_files(folder: Path) -> list[Path]:
    """No link is followed, and none is listed."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if not folder.is_symlink():
            return sorted(each for each in folder.iterdir() if each.is_file() and not each.is_symlink())
    return []


def _ranked_files(run: Run) -> dict[str, list[Path]]:
    files = _plain_files(run.folder / "checkpoints")
    patterns = {each["name"]: re.escape(each["name"]) + r"-step\d+\.ckpt" for each in run.record["stages"]}
    return {stage: [file for file in files if re.fullmatch(pattern, file.name)] for stage, pattern in patterns.items()}


def _may_have_spare_checkpoints(run: Run) -> bool:
    has_damaged = any(file.name == _DAMAGED_LAST for file in _plain_files(run.folder / "checkpoints"))
    return has_damaged or any(len(files) > 1 for files in _ranked_files(run).values())


def _judge_checkpoints(run: Run, references: References, verdict: Verdict) -> None:
    folder, record, ranked = run.folder / "checkpoints", run.record, _ranked_files(run)
    own = {each.file.name: each for each in run.checkpoints()}
    by_rank = {file.name for files in ranked.values() for file in files}

    def keep_all(name: str, problem: str) -> None:
        verdict.remarks.append(f"All its checkpoints are kept, since {name} {problem}.")

    for name in sorted({_LAST, *by_rank, *(name for name in _ALWAYS_KEPT if os.path.lexists(folder / name))}):
        if name not in own or (name in by_rank and name != f"{own[name].stage}-step{own[name].step}.ckpt"):
            return keep_all(name, "is missing, sharded, or not known to be as this run wrote it")
    if own[_LAST].step < record["saved_step"]:
        return keep_all(_LAST, "is older than run.json says")
    kept = own.keys() - by_rank
    for files in filter(None, ranked.values()):
        newest = max((own[file.name] for file in files), key=lambda each: each.step)
        if missing := [name for name in newest.best_files[:1] if name not in own]:
            return keep_all(missing[0], "was the best of its stage, and is gone")
        kept |= set(newest.best_files or [newest.file.name])
    reasons = {name: reason for name in by_rank - kept if (reason := references.reason_to_keep(folder / name))}
    ends = set(accumulate(each["steps"] for each in record["stages"]))
    kept = (kept | reasons.keys() | {name for name in by_rank if own[name].step in ends}) & own.keys()
    kept |= {name for each in kept for name in own[each].best_files if name in own}
    steps = {own[name].step for name in kept}  # A second file of a step is the spare if one gets damaged.
    spare = sorted((name for name in by_rank if own[name].step not in steps), key=lambda name: own[name].step)
    has_damaged = folder / _DAMAGED_LAST in _plain_files(folder)
    for name in sorted(kept) if spare or has_damaged else ():
        if damage := own[name].damage:
            return keep_all(name, f"is damaged: {damage}")
    verdict.remarks += [f"{name} is kept, since {reason}." for name, reason in sorted(reasons.items())]
    verdict.spare |= {folder / name: "neither the best nor the last of its stage" for name in spare}
    if has_damaged and not references.reason_to_keep(folder / _DAMAGED_LAST):
        verdict.spare[folder / _DAMAGED_LAST] = "damaged, and a resume has replaced it"
