"""`engine submit`."""

import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from trainrig import ConfigError, notices_once, scratch_folder
from trainrig_slurm._job_folder import JobFolder
from trainrig_slurm._options import SlurmOptions
from trainrig_slurm._resources import resources_for
from trainrig_slurm._script import script_for
from trainrig_slurm._slurm import require_sbatch, sbatch
from trainrig_slurm._work import Work, running, sweeping, training

_KEYS_FOR_SLURM = ("name", "slurm", "accelerator", "devices", "num_nodes", "data", "stages", "strategy")


def submit(
    command: Annotated[str, typer.Argument(metavar="train|run|sweep")],
    sources: Annotated[
        list[str] | None, typer.Argument(metavar="CONFIG... [KEY=VALUE...] | [KEY=VALUE...] SCRIPT [ARGS...]")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check, and print the script. Keep nothing.")] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the newest run or sweep, if any.")] = False,
    parent: Annotated[
        Path | None, typer.Option("--from", metavar="RUN_OR_CHECKPOINT", help="As for engine train.")
    ] = None,
    profile: Annotated[bool, typer.Option("--profile", help="As for engine train.")] = False,
    retry_failed: Annotated[bool, typer.Option("--retry-failed", help="As for engine sweep.")] = False,
) -> None:
    """Run train, run or sweep as a SLURM job that requeues itself until it is done. See: engine describe slurm"""
    if command not in ("train", "run", "sweep"):
        raise ConfigError(
            f"what is submitted is train, run or sweep, not {command!r}. Write: engine submit train CONFIG"
        )
    if (command != "sweep" and retry_failed) or (command != "train" and (parent or profile)):
        raise ConfigError("--retry-failed goes with sweep, and --from and --profile go with train.")
    if not dry_run:
        require_sbatch()

    def planned() -> Work:
        if command == "train":
            return training(sources or [], resume=resume, profile=profile, parent=parent)
        if command == "run":
            return running(sources or [], resume=resume)
        return sweeping(sources or [], resume=resume, retry_failed=retry_failed)

    with notices_once(), scratch_folder() as frozen:
        configs, work = [], planned()
        for engine in work.engines():
            engine.freeze(frozen)
            configs.append({key: each for key, each in engine.config.items() if key in _KEYS_FOR_SLURM} | work.hardware)
        # The imports took seconds, in which another command may have taken the version.
        _submit(planned(), frozen, configs, dry_run=dry_run)


def _submit(work: Work, frozen: Path, configs: list[dict[str, Any]], *, dry_run: bool) -> None:
    for key in ("slurm", "accelerator", "devices", "num_nodes"):
        if any(each.get(key) != configs[0].get(key) for each in configs):
            raise ConfigError(f"{key} is swept, and all tasks of an array are alike. Submit a sweep for each value.")
    options = SlurmOptions.model_validate(configs[0].get("slurm", {}))
    resources = resources_for(configs, options)
    if work.workers and resources.nodes > 1:
        raise ConfigError("num_nodes: a run of a sweep stays on one node. For more nodes, raise sweep.workers.")
    script = script_for(work, configs[0], resources, options)
    if dry_run:
        return print(script.text, end="")
    if work.is_done:
        return print(f"{work.folder} has already finished, so nothing is submitted. To go on, raise its length.")

    folder = JobFolder(work.folder)
    folder.refuse_if_queued()
    with _created(work), folder.filled(frozen, script.text):
        job = sbatch(folder.script, script.options)
    folder.note_id(job)
    workers = f"{work.workers} worker{'s' if work.workers > 1 else ''} with " if work.workers else ""
    print(f"Submitted job {job} for {work.folder}: {workers}{resources}")
    print(f"  log:    {folder.path / 'worker*.log' if work.workers else folder.log}")
    print(f"  state:  engine runs {shlex.quote(str(work.folder))}")
    print(f"  cancel: scancel {job}")


@contextmanager
def _created(work: Work) -> Iterator[None]:
    """If the block raises, the folders that were made for it go."""
    new = [each for each in (work.folder, *work.folder.parents) if not each.exists()]
    try:
        work.create()
    except FileExistsError:
        raise ConfigError(f"another command has just taken {work.folder}. Submit again.") from None
    except OSError as error:
        raise ConfigError(f"cannot create {work.folder}: {error.strerror}. Choose another work_dir.") from None
    try:
        yield
    except BaseException as error:
        if new:
            shutil.rmtree(work.folder, ignore_errors=True)
        with suppress(OSError):  # They hold other runs by now.
            for each in new[1:]:
                each.rmdir()
        if isinstance(error, OSError):
            raise ConfigError(f"cannot write to {work.folder}: {error}. Nothing was submitted.") from error
        raise
