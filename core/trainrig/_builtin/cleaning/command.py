"""Shows what can go, and deletes it when told to."""

import os
from collections import Counter
from contextlib import nullcontext
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from trainrig import ConfigError, Run, local_path, say
from trainrig._builtin.cleaning.spare_files import References, Verdict, judge, may_have_spare_files


def clean(
    work_dir: Annotated[str, typer.Argument(help="Or the folder of one name, or one run.")] = "runs",
    yes: Annotated[bool, typer.Option("--yes", help="Delete them. Without it, nothing is changed.")] = False,
) -> None:
    """Show which files of the runs can go, why, and how much room that frees."""
    runs, base, references_in = Run.find(work_dir), local_path(work_dir).resolve(), cache(References)
    files: list[os.stat_result] = []
    failures = 0
    for run in runs:
        name = run.folder.relative_to(base) if run.folder != base else run.folder.name
        if run.folder.resolve() != run.folder:
            say(f"{name} is behind a link, and is left alone.")
        elif run.is_live:
            say(f"{name} is live, and is left alone.")
        elif may_have_spare_files(run):
            try:
                with run.locked() if yes else nullcontext():
                    verdict = judge(run, references_in(run.folder.parents[1]))
                    found = {file: file.lstat() for file in verdict.spare}
                    _show(str(name), run.folder, verdict, found)
                    for file, status in found.items():
                        if yes:
                            status = file.lstat()
                            file.unlink()
                        files.append(status)
            except (ConfigError, OSError) as error:
                say(f"{name} could not be cleaned: {error}", stderr=True)
                failures += 1
    if not files:
        say(f"Nothing can go from {work_dir}." if runs else f"There are no runs in {work_dir}.")
    elif yes:
        room = sum(each.st_size for each in files if each.st_nlink == 1)
        say(f"Deleted {_counted(len(files))}, which has freed {decimal(room)}.")
    else:
        say(f"{_counted(len(files))} can go, which frees {decimal(_room(files))}. To delete them, add --yes.")
    if failures:
        raise typer.Exit(1)


def _show(name: str, folder: Path, verdict: Verdict, found: dict[Path, os.stat_result]) -> None:
    if found or verdict.remarks:
        say(name)
    for reason, group in groupby(found, verdict.spare.__getitem__):
        files = list(group)
        room = _room([found[file] for file in files])
        is_shared = any(found[file].st_nlink > 1 for file in files)
        say(f"  {_counted(len(files))}, {decimal(room)}{' without hard links' if is_shared else ''}: {reason}")
        are_small = room < 10**4 and len(files) > 3
        for file in files[:3] if are_small else files:
            say(f"    {file.relative_to(folder)}")
        if are_small:
            say(f"    and {len(files) - 3} more")
    for remark in verdict.remarks:
        say(f"  {remark}")


def _room(files: list[os.stat_result]) -> int:
    """The bytes that deleting these frees. A file with hard links counts only if all of them go."""
    names = Counter((each.st_dev, each.st_ino) for each in files)
    sizes = {key: each.st_size for each in files if names[key := (each.st_dev, each.st_ino)] >= each.st_nlink}
    return sum(sizes.values())


def _counted(count: int) -> str:
    return f"{count} file{'' if count == 1 else 's'}"
