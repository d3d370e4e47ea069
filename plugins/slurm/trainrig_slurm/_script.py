"""The sbatch script. Every value in it is quoted, but for the lines of `slurm.setup`, which are bash."""

import re
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainrig import ConfigError
from trainrig_slurm._job_folder import JobFolder
from trainrig_slurm._options import SlurmOptions
from trainrig_slurm._resources import Resources
from trainrig_slurm._work import Work

_BINDINGS = {"gpu-bind", "tres-bind"}
_BODY = """\
#!/bin/bash
{directives}

trap 'echo "The setup has failed at: $BASH_COMMAND"; exit 1' ERR
cd {cwd}
{setup}cd {cwd}
trap - ERR

folder={folder}
job={job}
export TRAINRIG_FROZEN=$folder/job/frozen  # The config and the code, as they were when this was submitted.
export TRAINRIG_JOB_REQUEUES=1  # Lightning must leave that to this script.
export OMP_NUM_THREADS=${{OMP_NUM_THREADS:-{threads}}} PYTHONUNBUFFERED=1
began=$folder/job/.began-$job
touch "$began"
echo "Job $job, turn $((${{SLURM_RESTART_COUNT:-0}} + 1)), on $SLURM_JOB_NODELIST: $(date)"

job_has() {{ scontrol show job "$job" | grep -qE "(^| )$1"; }}
requeue() {{
    [ -n "$is_requeued" ] && return
    echo "Job $job requeues itself, and will resume without your help."
    scontrol requeue "$job"
    is_requeued=yes
}}
requeue_after_progress() {{
    if [ -n "$(find "$folder/" -name last.ckpt -newer "$began" -print -quit)" ]; then
        requeue
    else
        echo "Job $job is not requeued: it has saved nothing in this turn. Raise slurm.time or slurm.warning_seconds."
    fi
}}
# SLURM sends TERM at the time limit, on preemption and for scancel. Only the last must end the job for good.
on_term() {{
    if job_has 'PreemptTime=[0-9]'; then requeue; elif job_has Reason=TimeLimit; then requeue_after_progress; fi
}}
is_requeued=
trap on_term TERM
trap '' USR1

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --export=ALL --kill-on-bad-exit=0 --wait=120{binding} \\
    {command} &
srun=$!
while wait $srun; status=$?; kill -0 $srun 2>/dev/null; do :; done

# 138: it has saved, after SLURM's warning. 75: trainer.max_time is up.
if [ $status != 0 ] && job_has JobState=RUNNING; then
    if job_has 'PreemptTime=[0-9]'; then
        requeue
    elif [ $status = 138 ] || [ $status = 75 ]; then
        requeue_after_progress
    fi
fi
rm -f "$began"
exit $status
"""


@dataclass(frozen=True)
class Script:
    options: list[str]
    """As sbatch takes them on its command line."""
    text: str


def script_for(work: Work, config: Mapping[str, Any], resources: Resources, options: SlurmOptions) -> Script:
    directives, arguments = _directives(work, config["name"], resources, options), list(work.arguments)
    chooses_gpus = resources.has_gpus and not work.is_script  # A script's own Trainer does.
    if chooses_gpus and config["accelerator"] == "auto":  # A node whose GPU is broken must not use its CPU.
        arguments.append("accelerator=gpu")
    if chooses_gpus and config["devices"] in ("auto", -1):  # Some clusters show a job all of a node's GPUs.
        arguments.append(f"devices={resources.processes}")
    restarts = ((config.get("strategy") or {}).get("args") or {}).get("max_restarts")
    if restarts and not work.workers and resources.nodes * resources.processes > 1:
        raise ConfigError("strategy.args.max_restarts: SLURM starts the ranks, so they cannot restart. Remove it.")
    ranks_in_task = resources.processes if work.workers else 1
    text = _BODY.format(
        directives="\n".join(f"#SBATCH {_option(key, value, quoted=True)}" for key, value in directives.items()),
        cwd=shlex.quote(str(Path.cwd())),
        # A config shows a secret as the variable that it came from, and the job has that variable too.
        setup="".join(re.sub(r"\$\{env:(\w+)\}", r"${\1}", line) + "\n" for line in options.setup),
        threads=f"$(((SLURM_CPUS_PER_TASK - 1) / {ranks_in_task} + 1))"
        if ranks_in_task > 1
        else "$SLURM_CPUS_PER_TASK",
        # With gpus-per-task, cgroups may hide the other tasks' GPUs from each, and NCCL then fails to reach them.
        binding=" --gpu-bind=none" if "gpus-per-task" in directives and not _BINDINGS & set(directives) else "",
        folder=shlex.quote(str(work.folder)),
        job="${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID" if work.workers else "$SLURM_JOB_ID",
        # With -P, a script could not import the modules beside it.
        command=shlex.join([sys.executable, *([] if work.is_script else ["-P"]), "-m", "trainrig", *arguments]),
    )
    return Script([_option(key, value, quoted=False) for key, value in directives.items()], text)


def _directives(work: Work, name: str, resources: Resources, options: SlurmOptions) -> dict[str, object]:
    job = JobFolder(work.folder)
    if not str(job.path).isprintable() or "\\" in str(job.path):
        raise ConfigError(f"SLURM cannot write a log to {str(job.path)!r}. Choose a plainer work_dir or name.")
    if work.is_script and options.options.get("job-name", name) in ("bash", "interactive"):
        raise ConfigError("Lightning takes the tasks of a job of this name for no ranks. Set slurm.options.job-name.")
    tasks = 1 if work.workers else resources.processes  # A sweep starts the ranks of its runs itself.
    defaults = {
        "job-name": name,
        "partition": options.partition,
        "time": options.time,
        "nodes": resources.nodes,
        "ntasks-per-node": tasks,
        "cpus-per-task": resources.cores * resources.processes // tasks,
        "gres": f"gpu:{resources.processes}" if resources.asks_for_gpus else None,
        "array": f"0-{work.workers - 1}" if work.workers else None,
        "export": "ALL",
    }
    given = dict(options.options)
    if defaults["gres"] and "gres" in given:  # It asks for something else, such as a local disk.
        given["gres"] = f"{defaults['gres']},{given['gres']}"
    if "gpus-per-task" in given:  # The option means one for each rank, and a sweep's task holds all ranks of a run.
        given["gpus-per-task"] = re.sub(r"[0-9]+$", str(resources.processes // tasks), str(given["gpus-per-task"]))
    if (cores := given.pop("cpus-per-gpu", None)) is not None:  # sbatch refuses it beside cpus-per-task.
        if "cpus-per-task" in given:
            raise ConfigError("slurm.options has both cpus-per-gpu and cpus-per-task. Remove one.")
        if not resources.has_gpus:
            raise ConfigError("slurm.options.cpus-per-gpu: the job has no GPUs. Use cpus-per-task.")
        if not str(cores).isdecimal() or not int(cores):
            raise ConfigError(f"slurm.options.cpus-per-gpu should be a number of cores. It is {cores!r}.")
        given["cpus-per-task"] = str(int(cores) * resources.processes // tasks)
    fixed = {
        "output": f"{str(job.path).replace('%', '%%')}/{'worker%a.log' if work.workers else job.log.name}",
        "open-mode": "append",
        "signal": f"USR1@{options.warning_seconds}",
        "requeue": True,
    }
    return {key: value for key, value in (defaults | given | fixed).items() if value is not None}


def _option(key: str, value: object, *, quoted: bool) -> str:
    """In a directive, a backslash escapes the next character between quotes too, unlike in a shell."""
    text = str(value)
    if quoted and not re.fullmatch(r"[\w@%+=:,./-]+", text):
        text = '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'
    return f"--{key}" if value is True else f"--{key}={text}"
