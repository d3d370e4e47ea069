"""The config's `slurm` section. Every command imports this module, so it stays light."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, field_validator, model_validator

from trainrig import Options

_FOLLOWS_FROM_DEVICES = "follows from devices and num_nodes. Set those"
_OURS = {
    "partition": "has a key of its own: slurm.partition",
    "time": "has a key of its own: slurm.time",
    "signal": "follows from slurm.warning_seconds. Set that",
    "array": "is for a sweep, where it follows from sweep.workers",
    **dict.fromkeys(("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "tasks-per-node"), _FOLLOWS_FROM_DEVICES),
    **dict.fromkeys(("output", "error", "open-mode", "chdir"), "cannot be set, because the log goes with its run"),
    **dict.fromkeys(("requeue", "no-requeue"), "is not for a job that requeues itself"),
    **dict.fromkeys(("clusters",), "would hide the job from squeue. Set the variable SLURM_CLUSTERS instead"),
    **dict.fromkeys(("wrap", "wait", "parsable", "test-only", "quiet"), "changes what sbatch does for engine submit"),
}


def seconds_in(time: str) -> int | None:
    """The seconds in one of SLURM's time limits, or None for no limit."""
    if time.lower() in ("unlimited", "infinite"):
        return None
    match = re.fullmatch(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})", time)
    if not match:
        raise ValueError('should be minutes, "MM:SS", "HH:MM:SS" or "DAYS-HH:MM:SS"')
    parts = list(map(int, match[2].split(":")))
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False)) or None


def _time(time: str) -> str:
    seconds_in(time)
    return time


def _one_line(text: str) -> str:
    if not text.isprintable() or not text:
        raise ValueError("should be one line of text")
    return text


def _listed(lines: Any) -> Any:
    return [lines] if isinstance(lines, str) else lines


Line = Annotated[str, AfterValidator(_one_line)]


class SlurmOptions(Options):
    partition: Line | None = Field(None, description="Default: the cluster's")
    time: Annotated[str, AfterValidator(_time)] | None = Field(
        None, description="The limit of one turn, such as 04:00:00. Default: the partition's"
    )
    warning_seconds: int = Field(
        120,
        ge=1,
        le=65535,
        description="How long before the limit the run is told to save. Allow for a step, a validation and a save. "
        "SLURM may warn a minute sooner",
    )
    setup: Annotated[list[str], BeforeValidator(_listed)] = Field(
        [],
        description="Lines of bash to run first, on the first node, such as: module load cuda. "
        "One that fails ends the job, and a cd lasts until their end",
    )
    options: dict[str, StrictBool | Line | None] = Field(
        {}, description="Any other of sbatch's long options, such as {qos: high, mem: 64G, exclusive: true}"
    )

    @field_validator("options")
    @classmethod
    def _as_sbatch_spells_them(cls, options: dict[str, Any]) -> dict[str, Any]:
        spelt = {}
        for key, value in options.items():
            name = key.removeprefix("--").replace("_", "-")
            if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
                raise ValueError(f"should have sbatch's long options, such as mem or account, and has {key!r}")
            # sbatch takes the beginning of a name for the name.
            if ours := name if name in _OURS else next((each for each in _OURS if each.startswith(name)), None):
                raise ValueError(f"{ours} {_OURS[ours]}")
            spelt[name] = value
        return {name: value for name, value in spelt.items() if value not in (None, False)}

    @model_validator(mode="after")
    def _leaves_time_to_train(self) -> Self:
        limit = seconds_in(self.time) if self.time else None
        if limit and limit < self.warning_seconds + 60:  # SLURM may warn up to a minute early.
            raise ValueError(
                f"time is {limit} s and the warning comes {self.warning_seconds} s or more before its end, which "
                "leaves no time to train. Raise time, or lower warning_seconds"
            )
        return self
