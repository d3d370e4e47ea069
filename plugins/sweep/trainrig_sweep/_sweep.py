"""A whole sweep, from its arguments to its result."""

import os

from trainrig import ConfigError, Interrupted, RunFailed, notices_once
from trainrig_sweep._arguments import Source, read_arguments
from trainrig_sweep._coordinator import Coordinator
from trainrig_sweep._design import Design
from trainrig_sweep._display import Display
from trainrig_sweep._results import SweepResult, conclude
from trainrig_sweep._resuming import check_folder, open_folder, reopen
from trainrig_sweep._schedule import Schedule
from trainrig_sweep._search import Search
from trainrig_sweep._workers import workers_for


def sweep(config: Source, *overrides: Source, resume: bool = False, retry_failed: bool = False) -> SweepResult:
    """Do what `engine sweep` does. An override such as `optimizer.args.lr=0.1,0.01` lists values to try.

    Raises `ConfigError` for bad settings, `Interrupted` after a signal, and `RunFailed` if every trial has failed.
    """
    resume = resume or retry_failed
    if not resume and _is_one_of_several_tasks():
        raise ConfigError("several tasks run this command, and each would start its own sweep. Add --resume.")
    with notices_once():  # A hint about the config would come again for each point.
        design = Design(read_arguments([config, *overrides]))
        check_folder(design, resume=resume)
        first_run = design.overrides(design.parameters.first, design.repeats.first, seed=0)
        with workers_for(design, first_run) as workers:  # It imports torch while the configs are checked here.
            search = Search(design)
            points = search.points_to_check()
            workers.check(design.checked_runs(points))
            folder = open_folder(design, points[0], resume=resume)
            reopen(folder, retry_failed=retry_failed)
            schedule = Schedule(design, search, folder)
            display = Display(design, folder.path, schedule)
            try:
                with display.live():
                    Coordinator(design, folder, schedule, workers, display).run()
                result = conclude(design, folder, has_set_aside=bool(schedule.set_aside))
            except Interrupted:
                display.say("To continue the sweep, run the same command with --resume.")
                raise
            except OSError as error:
                raise RunFailed(f"cannot write to {folder.path}: {error.strerror}. Mend that, then resume.") from error
        display.conclude(result)
    if all(trial.status == "failed" for trial in result.trials):
        raise RunFailed(f"every trial has failed, the first with: {result.trials[0].error}")
    return result


def _is_one_of_several_tasks() -> bool:
    in_step = ["SLURM_STEP_NUM_TASKS"] if "SLURM_STEP_ID" in os.environ else []
    return any(os.environ.get(name, "1") != "1" for name in ("WORLD_SIZE", *in_step))
