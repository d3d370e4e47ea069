"""`engine submit`: a run or a sweep as a SLURM job."""

from pathlib import Path

from trainrig import Command, Section, hookimpl
from trainrig_slurm._options import SlurmOptions

API_VERSION = 1


@hookimpl
def trainrig_commands() -> list[Command]:
    return [
        Command(
            "submit", "trainrig_slurm._command:submit", "Run train, run or sweep as a SLURM job.", takes_script=True
        )
    ]


@hookimpl
def trainrig_sections() -> list[Section]:
    return [Section("slurm", SlurmOptions, "What engine submit asks SLURM for")]


@hookimpl
def trainrig_job_states(folders: list[Path]) -> dict[Path, str]:
    from trainrig_slurm._job_folder import job_states

    return job_states(folders)
