"""One rank: joins the process group, does its part, and reports a failure to the launcher."""

import atexit
import faulthandler
import os
import pickle
import re
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import FunctionType
from typing import Any, NoReturn

import cloudpickle
import psutil

from trainrig import ConfigError, Interrupted, Job, RunBusy, RunFailed, connect_to_parent, import_training_libraries
from trainrig_ddp import LaunchOptions
from trainrig_ddp.meeting import meet

SHOW_STACK = signal.SIGQUIT
_is_out_of_step = threading.Event()


def usable_cores() -> int:
    physical = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    return min(physical, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else physical


def join(job: Job, options: LaunchOptions, meeting: Path | None) -> None:
    """Bring torch's default group up. It stays up until the process ends, for a later job to use too."""
    import torch
    import torch.distributed as dist

    if dist.is_initialized():
        return
    size, timeout = job.processes * job.nodes, timedelta(seconds=options.timeout)
    rank = int(os.environ["RANK"]) if job.rank is None else job.rank
    if "RANK" not in os.environ and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(int(os.environ.get("SLURM_CPUS_PER_TASK", max(usable_cores() // job.processes, 1))))
    store: dist.Store
    if meeting is None:
        store = meet(rank, size, timeout, has_several_nodes=job.nodes > 1)
    else:
        store = dist.FileStore(str(meeting), size)
        store.set_timeout(timeout)
    backend = options.backend or ("nccl" if job.device_type == "cuda" else "gloo")
    dist.init_process_group(backend, store=store, timeout=timeout, world_size=size, rank=rank)
    atexit.register(_leave_group)


def run_joined(job: Job, options: LaunchOptions) -> None:
    """As one of the ranks that torchrun or SLURM has started."""
    join(job, options, None)
    _is_out_of_step.set()
    try:
        job.run()
    except Interrupted as stop:
        if type(stop) is Interrupted:  # All ranks have saved and stopped together.
            _is_out_of_step.clear()
        raise
    _is_out_of_step.clear()


def _leave_group() -> None:
    """NCCL's farewell waits for the others, which may be waiting for a rank that has failed. That rank just exits."""
    import torch.distributed as dist

    has_script_failed = hasattr(sys, "last_value")
    if dist.is_initialized() and not _is_out_of_step.is_set() and not has_script_failed:
        dist.destroy_process_group()


def _main() -> None:
    launcher = connect_to_parent()
    if sys.stderr:
        faulthandler.register(SHOW_STACK, all_threads=False)
    import_training_libraries()
    launcher.send("imported")
    folder: Path = launcher.recv()
    # The engine reports there when it has to end a rank whose training thread is stuck.
    sys.excepthook = lambda kind, error, trace: _fail(folder, error)
    try:
        job, options = pickle.loads((folder / "orders").read_bytes())
        join(job, options, folder / "meeting")
        job.run()
    except BaseException as error:
        _fail(folder, error)


def _fail(folder: Path, error: BaseException) -> NoReturn:
    rank = int(os.environ["RANK"])
    draft = folder / f"{rank}.draft"
    draft.write_bytes(pickle.dumps((time.monotonic(), _as_report(error, rank))))
    draft.rename(folder / f"{rank}.error")
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):  # The report has gone by file.
            stream.flush()
    os._exit(1)  # Closing a broken group in the usual way can block.


def _as_report(error: BaseException, rank: int) -> BaseException:
    if isinstance(error, KeyboardInterrupt):
        return Interrupted(signal.SIGINT)
    if isinstance(error, ConfigError):
        kind = RunBusy if isinstance(error, RunBusy) else ConfigError
        return kind(*error.problems)  # A plugin's subclass may not unpickle in the launcher.
    if isinstance(error, Interrupted):
        return error
    if isinstance(error, RunFailed):
        names_a_rank = re.search(r"\branks? \d", str(error))
        return RunFailed(str(error) if names_a_rank else f"rank {rank}: {error}")
    return RunFailed(f"rank {rank} raised:\n{''.join(traceback.format_exception(error)).rstrip()}")


def _by_value(pickler: object, thing: object) -> Any:
    """What a script or a notebook defines came here by value. A spawned loader worker cannot import it either."""
    if isinstance(thing, type | FunctionType) and thing.__module__ == "__main__" and thing.__name__ not in globals():
        return pickle.loads, (cloudpickle.dumps(thing),)
    return NotImplemented


if __name__ in ("__main__", "__mp_main__"):  # The latter in such a worker, whose batches may hold those classes.
    ForkingPickler.reducer_override = _by_value  # type: ignore[method-assign]
if __name__ == "__main__":
    _main()
