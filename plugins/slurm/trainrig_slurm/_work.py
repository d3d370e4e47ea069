"""What is submitted: a run, a script or a sweep, with its folder settled."""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

from trainrig import ConfigError, Engine, Run, Script, address_of, as_url, local_path

_HARDWARE: dict[str, Any] = {"accelerator": "auto", "devices": "auto", "num_nodes": 1}


@dataclass(frozen=True, kw_only=True)
class Work:
    folder: Path
    engines: Callable[[], Iterable[Engine | Script]]
    arguments: list[str]
    """Those of `engine` in the job, which lead to that folder whenever they run."""
    create: Callable[[], None]
    """Makes the folder. It raises if another command has been quicker."""
    workers: int | None = None
    """The size of a sweep's array."""
    is_done: bool = False
    is_script: bool = False
    hardware: dict[str, Any] = field(default_factory=dict)
    """For a script, which has no config to say what SLURM is asked for."""


def training(sources: Sequence[str], *, resume: bool, profile: bool, parent: Path | None) -> Work:
    flags = ["--resume", *(["--profile"] if profile else [])]
    if parent and all("=" in each and not os.path.isfile(each) for each in sources):
        sources = [*Engine.sources_of_branch(parent, resume=resume), *sources]
    if not sources:
        raise ConfigError("no config was given. Write: engine submit train CONFIG")
    engine = Engine.from_config(*sources)
    _refuse_url(engine.config)
    folder = engine.destination(resume, parent=parent)
    if parent:
        flags += ["--from", address_of(_pinned(local_path(parent), folder))]

    def create() -> None:
        folder.mkdir(parents=True, exist_ok=resume or engine.config["version"] is not None)

    arguments = ["train", *sources, _version(folder.name), *flags]
    is_done = (folder / "run.json").exists() and _is_done(Run.open(folder), engine)
    return Work(folder=folder, engines=lambda: [engine], arguments=arguments, create=create, is_done=is_done)


def running(words: Sequence[str], *, resume: bool) -> Work:
    if not words:
        raise ConfigError("no script was given. Write: engine submit run [KEY=VALUE...] SCRIPT [ARGS...]")
    settings = list(takewhile(lambda word: "=" in word and not os.path.isfile(word), words))
    program, asked = words[len(settings) :], [each for each in settings if each.partition("=")[0] in _HARDWARE]
    settings = [each for each in settings if each not in asked]
    script = Script(*settings, *program)
    _refuse_url(script.config)
    folder = script.destination(resume)

    def create() -> None:
        folder.mkdir(parents=True, exist_ok=resume or script.config["version"] is not None)

    # These win over any that the script gives to `enable` or `attach`.
    place = [f"{key}={json.dumps(script.config[key], ensure_ascii=False)}" for key in ("work_dir", "name")]
    return Work(
        folder=folder,
        engines=lambda: [script],
        arguments=["run", "--resume", *settings, *place, _version(folder.name), *program],
        create=create,
        is_script=True,
        hardware=_HARDWARE | dict(map(_hardware_setting, asked)),
    )


def _refuse_url(config: dict[str, Any]) -> None:
    if as_url(config["work_dir"]):
        raise ConfigError(
            "work_dir: a job cannot be submitted to a URL, because SLURM reads its script and writes its log in the "
            "run's folder. Give a folder that the nodes share, or call engine train --resume in a batch script."
        )


def _hardware_setting(word: str) -> tuple[str, str | int]:
    key, _, value = word.partition("=")
    if key == "accelerator" and value not in ("auto", "cpu", "gpu", "cuda"):
        raise ConfigError(f"{word}: this says whether SLURM is asked for GPUs, so it is gpu, cpu or auto.")
    if key != "accelerator" and not (value.isdecimal() and int(value)):
        raise ConfigError(f"{word}: this says what SLURM is asked for. Give the number that the script's Trainer has.")
    return key, value if key == "accelerator" else int(value)


def sweeping(sources: Sequence[str], *, resume: bool, retry_failed: bool) -> Work:
    try:
        from trainrig_sweep import SweepPlan
    except ImportError:
        raise ConfigError("this needs the plugin trainrig-sweep. To see how to install it, run: engine sweep") from None
    if not sources:
        raise ConfigError("no config was given. Write: engine submit sweep CONFIG KEY=A,B")
    plan = SweepPlan(*sources, resume=resume, retry_failed=retry_failed)
    arguments = ["sweep", *sources, _version(plan.version), "sweep.workers=1", "--resume"]
    return Work(folder=plan.folder, engines=plan.engines, arguments=arguments, create=plan.create, workers=plan.workers)


def _is_done(run: Run, engine: Engine) -> bool:
    """Whether the run has finished at the length that is asked for now. A seed that it has drawn is no difference."""
    return run.status == "finished" and not engine.differences(run.config | {"seed": engine.config["seed"]})


def _version(version: str) -> str:
    """The override for a version, which is quoted unless it could only be read as text."""
    is_plain = version.isalnum() and version[-1].isdigit() and version[0].isalpha()
    return f"version={version if is_plain else json.dumps(version, ensure_ascii=False)}"


def _pinned(parent: Path, folder: Path) -> Path:
    """The exact run or file that `--from` means now. A name's newest version may change before the job starts."""
    if parent.is_file():
        return parent.resolve()
    if (folder / "run.json").exists() and (recorded := (run := Run.open(folder)).record["parent"]):
        return run.parent.folder if run.parent else local_path(recorded["folder"])
    return Run.open(parent).folder
