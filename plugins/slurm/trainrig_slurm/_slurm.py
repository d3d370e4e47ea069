"""SLURM's commands."""

import os
import re
import shutil
import subprocess
from collections.abc import Collection, Sequence
from pathlib import Path

from trainrig import ConfigError

_SECONDS_FOR_A_LOOK = 5
_OF_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


class NoAnswer(Exception):
    """SLURM is not installed here, or its controller is out of reach."""


def require_sbatch() -> None:
    if shutil.which("sbatch") is None:
        raise ConfigError(
            "there is no sbatch on PATH. Submit from a login node of the cluster, or see the script with --dry-run."
        )


def sbatch(script: Path, options: Sequence[str]) -> str:
    """The job's id. The script has the options too, but there a variable such as SBATCH_PARTITION would win."""
    environment = dict(os.environ)
    if "SLURM_JOB_ID" in environment:  # The new job would take this allocation's memory and tasks for its own.
        inherited = [name for name in environment if name.startswith("SLURM_") and name not in _OF_THE_CLUSTER]
        environment = {name: value for name, value in environment.items() if name not in inherited}
    command = ["sbatch", "--parsable", *options, str(script)]
    answer = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)
    job = re.search(r"^([0-9]+)(;.*)?$", answer.stdout, re.MULTILINE)
    if answer.returncode or not job:
        said = (answer.stderr or answer.stdout).strip()
        raise ConfigError(f"SLURM has refused the job, and nothing was kept. Mend the config's slurm section.\n{said}")
    return job[1]


def queued(jobs: Collection[str]) -> dict[str, list[tuple[str, str]]]:
    """The state and the reason of each job that has not ended, or of each such task of an array."""
    lines = _ask("squeue", "--noheader", "--array", f"--jobs={','.join(jobs)}", "--format=%F|%T|%r")
    found: dict[str, list[tuple[str, str]]] = {}
    for job, state, reason in (line.split("|", 2) for line in lines if line.count("|") >= 2):
        found.setdefault(job, []).append((state.lower(), reason))
    return found


def has_gpus(partition: str | None) -> bool:
    """Whether the named partitions, or else the default one, have any."""
    names = (partition or os.environ.get("SBATCH_PARTITION", "")).split(",")
    for name, _, resources in (line.partition("|") for line in _ask("sinfo", "--noheader", "--all", "--format=%P|%G")):
        is_meant = name.endswith("*") if names == [""] else name.removesuffix("*") in names
        if is_meant and re.search(r"(^|,)gpu\b", resources):
            return True
    return False


def _ask(*command: str) -> list[str]:
    """The user's defaults for these commands, such as SQUEUE_STATES, would filter the answer."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SINFO_"))}
    try:
        answer = subprocess.run(
            command, env=environment, capture_output=True, text=True, errors="replace", timeout=_SECONDS_FOR_A_LOOK
        )
    except FileNotFoundError:
        raise NoAnswer(f"there is no {command[0]} on PATH") from None
    except subprocess.TimeoutExpired:
        raise NoAnswer(f"{command[0]} gives no answer") from None
    if answer.returncode and "Invalid job id" not in answer.stderr:  # SLURM forgets a job minutes after its end.
        raise NoAnswer(answer.stderr.strip())
    return answer.stdout.splitlines()
