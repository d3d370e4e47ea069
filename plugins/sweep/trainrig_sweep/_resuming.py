"""Opens the folder of a sweep, if what is asked for now continues what is in it."""

import uuid
from collections.abc import Iterator

from trainrig import ConfigError, as_url
from trainrig_sweep._design import Design
from trainrig_sweep._folder import Header, SweepFolder, Trial, taken
from trainrig_sweep._space import Point, Space, shown


def check_folder(design: Design, *, resume: bool) -> None:
    """What can be refused before anything is imported or written."""
    if as_url(design.config["work_dir"]):
        raise ConfigError(
            "work_dir: a sweep cannot be kept at a URL, because its workers share out the trials through file locks. "
            "Give a local or mounted folder."
        )
    folder = SweepFolder.existing(design.config)
    if folder and resume:
        _check_same_sweep(design, folder)
    elif folder and design.config["version"]:
        raise taken(folder.path)


def open_folder(design: Design, first: Point, *, resume: bool) -> SweepFolder:
    folder = SweepFolder.existing(design.config) if resume else None
    if folder is None:
        seed = design.engine.new_seed()
        header = Header(id=uuid.uuid4().hex[:12], seed=seed, first_settings=first, first_repeat=design.repeats.first)
        config = design.engine.with_overrides(*design.overrides(first, header.first_repeat, header.seed)).config
        folder = SweepFolder.create(design.config, header, config, join=resume)
    if resume:
        _check_same_sweep(design, folder)
    return folder


def reopen(folder: SweepFolder, *, retry_failed: bool) -> None:
    """Drop the outcomes of runs that are to be trained again. For a finished one, that only sends unsent logs."""

    def is_due(trial: Trial, label: str) -> bool:
        if trial.outcomes[label].status == "failed":
            return retry_failed
        return folder.has_unsent(trial.version(label))

    with folder.locked():
        for trial in folder.trials():
            if due := [label for label in trial.outcomes if is_due(trial, label)]:
                trial.outcomes = {label: each for label, each in trial.outcomes.items() if label not in due}
                folder.write_trial(trial)


def _check_same_sweep(design: Design, folder: SweepFolder) -> None:
    folder.check_is_own()
    header = folder.header()
    points = [header.first_settings, *(trial.settings for trial in folder.trials())]
    changes = [*_lost_values(design.parameters, points), *_lost_values(design.repeats, [header.first_repeat])]
    if not changes:
        overrides = design.overrides(header.first_settings, header.first_repeat, header.seed)
        changes = design.engine.with_overrides(*overrides).differences(folder.first_config())
    for key, was in header.objective.model_dump(include={"metric", "mode"}).items() if header.objective else ():
        if getattr(design.options, key) not in (None, was):
            changes.append(f"sweep.{key}: {was} -> {getattr(design.options, key)}")
    if changes:
        raise ConfigError(
            f"{folder.path} was begun with other settings, so its trials could not be compared with new ones:\n"
            + "".join(f"  {change}\n" for change in list(dict.fromkeys(changes))[:10])
            + "Undo that, or leave --resume out to start a new sweep. Lists, ranges and sweep.trials may grow."
        )


def _lost_values(space: Space, points: list[Point]) -> Iterator[str]:
    for key in sorted(space.dimensions.keys() ^ points[0].keys()):
        yield f"{key}: {'swept -> not swept' if key in points[0] else 'not swept -> swept'}"
    for key, dimension in space.dimensions.items():
        for point in points:
            if key in point and point[key] not in dimension:
                yield f"{key}: {shown(point[key])} has been tried, and is no longer among its values"
