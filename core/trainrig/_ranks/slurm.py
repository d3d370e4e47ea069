"""Reads SLURM's variables. A batch script and an allocation's shell have most of them too, but are no tasks."""

import os
import re
from pathlib import Path

import psutil

from trainrig._base.errors import ConfigError

_FIRST_SPECIAL_STEP = 0xFFFFFFF0
"""The step of salloc's shell has such a number."""
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "fish", "csh", "tcsh")


def is_task_among_several() -> bool:
    """The job's name tells nothing, since every step that a shell starts inherits it."""
    env = os.environ
    if int(env.get("SLURM_NTASKS", 1)) == 1 or "SLURM_PROCID" not in env:
        return False
    if "SLURM_STEP_ID" not in env:
        return env.get("ENVIRONMENT") != "BATCH" and env.get("SLURM_JOB_NAME") not in ("bash", "interactive")
    return int(env["SLURM_STEP_ID"]) < _FIRST_SPECIAL_STEP and not _is_typed_into_a_shell()


def tasks_on_each_node(size: int) -> int:
    env = os.environ
    layout = env.get("SLURM_STEP_TASKS_PER_NODE", "")  # Such as 4(x2),3.
    nodes = int(env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES") or 1)
    if size % nodes or len(set(re.findall(r"(?:^|,)(\d+)", layout))) > 1:
        raise ConfigError(
            f"SLURM has spread {size} tasks unevenly over {nodes} nodes{f' ({layout})' if layout else ''}, and each "
            "node needs as many as the others. Give srun --nodes and --ntasks-per-node."
        )
    return size // nodes


def binds_gpus_to_tasks() -> bool:
    env = os.environ
    names = ("SLURM_GPUS_PER_TASK", "SLURM_NTASKS_PER_GPU", "SLURM_GPU_BIND", "SLURM_TRES_BIND")
    return any(env.get(name) for name in names) or "gpu" in env.get("SLURM_TRES_PER_TASK", "")


def _is_typed_into_a_shell() -> bool:
    """Under `srun --ntasks=4 --pty bash`, the task is the shell, and the other three never run this command."""
    if "SLURM_PTY_PORT" not in os.environ or "SLURM_TASK_PID" not in os.environ:
        return False
    try:
        program, *arguments = psutil.Process(int(os.environ["SLURM_TASK_PID"])).cmdline() or [""]
    except psutil.Error:  # A container hides the processes outside it.
        return os.environ.get("SLURM_JOB_NAME") in _SHELLS
    return Path(program).name.lstrip("-") in _SHELLS and all(each.startswith("-") for each in arguments)
