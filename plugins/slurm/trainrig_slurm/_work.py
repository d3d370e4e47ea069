"""What is submitted: a run or a sweep, with its folder settled."""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainrig import ConfigError, Engine, Run


@dataclass(frozen=True, kw_only=True)
class Work:
    folder: Path
    engines: Callable[[], Iterable[Engine]]
    arguments: list[str]
    """Those of `engine` in the job, which lead to that folder whenever they run."""
    create: Callable[[], None]
    """Makes the folder. It raises if another command has been quicker."""
    workers: int | None = None
    """The size of a sweep's array."""
    is_done: bool = False


def training(sources: Sequence[str], *, resume: bool, profile: bool, parent: Path | None) -> Work:
    flags = ["--resume", *(["--profile"] if profile else [])]
    if parent and all("=" in each and not os.path.isfile(each) for each in sources):
        sources = [*Engine.sources_of_branch(parent, resume=resume), *sources]
    if not sources:
        raise ConfigError("no config was given. Write: engine submit train CONFIG")
    engine = Engine.from_config(*sources)
    folder = engine.destination(resume, parent=parent)
    if parent:
        flags += ["--from", str(_pinned(parent, folder))]

    def create() -> None:
        folder.mkdir(parents=True, exist_ok=resume or engine.config["version"] is not None)

    arguments = ["train", *sources, _version(folder.name), *flags]
    is_done = (folder / "run.json").exists() and _is_done(Run.open(folder), engine)
    return Work(folder=folder, engines=lambda: [engine], arguments=arguments, create=create, is_done=is_done)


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
    """A resume allows no difference but in the length, and a seed that the run has drawn."""
    return run.status == "finished" and not engine.differences(run.config | {"seed": engine.config["seed"]})


def _version(version: str) -> str:
    """In quotes, unless it could only be read as text."""
    is_plain = version.isalnum() and version[-1].isdigit() and version[0].isalpha()
    return f"version={version if is_plain else json.dumps(version, ensure_ascii=False)}"


def _pinned(parent: Path, folder: Path) -> Path:
    """The newest version of a name may be another one by the time that the job starts."""
    if parent.is_file():
        return parent.resolve()
    if (folder / "run.json").exists() and (recorded := (run := Run.open(folder)).record["parent"]):
        return run.parent.folder if run.parent else Path(recorded["folder"])
    return Run.open(parent).folder
