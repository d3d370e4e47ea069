"""Starts the `_launcher` process, and talks to it. That in turn starts a `_worker` for each run."""

import os
import pickle
import re
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection

import cloudpickle

from trainrig import ChildProcess, ConfigError, RunFailed
from trainrig_sweep._design import Design
from trainrig_sweep._messages import Check, Ended, Setup, Train
from trainrig_sweep._options import identity
from trainrig_sweep._shares import threads_for_each

# With these, a run would take the sweep's other processes for its ranks.
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "SLURM_NTASKS", "SLURM_PROCID")
_IMPORT_PATH = re.compile(r'"[^"]*\.py(:[\w.]+)?"|"[A-Za-z_]\w*([.:][A-Za-z_]\w*)+"')


class Workers:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def send(self, message: Check | Train | signal.Signals) -> None:
        with suppress(ConnectionError):  # `wait` reports it.
            self._connection.send(message)

    def wait(self, seconds: float | None) -> Ended | None:
        try:
            return self._connection.recv() if self._connection.poll(seconds) else None
        except (EOFError, ConnectionError):
            raise RunFailed("the process that starts the runs has died. To go on, add --resume.") from None

    def check(self, runs: list[tuple[str, list[str]]]) -> None:
        """Import the runs' targets, and check their arguments and the hardware."""
        self.send(Check(runs))
        ended = self.wait(None)
        assert ended is not None
        if ended.status != "finished":
            raise ConfigError(*ended.problems or [f"the check of the points was {ended.status}."])


@contextmanager
def workers_for(design: Design, first_run: list[str]) -> Iterator[Workers]:
    """When it ends, in whatever way, so do the workers."""
    try:
        engine = cloudpickle.dumps(design.engine)
    except (TypeError, pickle.PicklingError) as error:
        raise ConfigError(f"the config's live objects cannot be sent to other processes: {error}.") from error
    threads = threads_for_each(design.workers)
    environment = {name: value for name, value in os.environ.items() if name not in _RANK_VARIABLES}
    environment.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # Otherwise counting GPUs spoils CUDA for a fork.
    if threads:
        environment["OMP_NUM_THREADS"] = str(threads)
    launcher = ChildProcess("trainrig_sweep._launcher", env=environment)
    try:
        preloaded = None if _sweeps_code(design) else first_run
        launcher.connection.send(Setup(engine, preloaded, bool(design.options.prune), design.workers, threads))
        yield Workers(launcher.connection)
        launcher.connection.close()
        with suppress(subprocess.TimeoutExpired):  # It cleans up what imports have made, such as temporary folders.
            launcher.wait(5)
    finally:
        launcher.close(with_group=False)  # multiprocessing's resource tracker is in it, and has yet to clean up.


def _sweeps_code(design: Design) -> bool:
    """Whether the trials may import different code. Then none is preloaded, since it could affect the others."""
    dimensions = design.parameters.dimensions | design.repeats.dimensions
    return any(
        key.startswith(("imports", "plugins", "python_path")) or _IMPORT_PATH.search(identity(each.corners))
        for key, each in dimensions.items()
    )
