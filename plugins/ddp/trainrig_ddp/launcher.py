"""Starts the ranks and watches over them, or joins those that torchrun or SLURM has started."""

import inspect
import math
import os
import pickle
import re
import signal
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import cloudpickle
import psutil

from trainrig import (
    STOP_SIGNALS,
    ChildProcess,
    ConfigError,
    Interrupted,
    Job,
    RunFailed,
    handle_stop_signals,
    kill_process_group,
    notice,
    scratch_folder,
)
from trainrig_ddp import LaunchOptions
from trainrig_ddp.rank import SHOW_STACK, run_joined, usable_cores

_GRACE_SECONDS = 5
"""After one rank fails, how long the others get to report and to finish a checkpoint."""
_LAST_CALL_SECONDS = 65
"""After a second signal the ranks end by themselves, within a minute if they are saving. This is for the rest."""


def launch(job: Job) -> None:
    options = found if isinstance(found := job.options, LaunchOptions) else LaunchOptions()
    if options.backend == "nccl" and job.device_type != "cuda":
        raise ConfigError(f"strategy.args.backend: nccl needs CUDA, and this run is on {job.device_type}. Use gloo.")
    if job.rank is not None:
        if options.max_restarts:
            raise ConfigError(
                "strategy.args.max_restarts: only whoever starts the ranks can restart them. "
                "Remove it, and use torchrun --max-restarts or SLURM's requeue, with --resume."
            )
        return run_joined(job, options)

    try:
        orders = cloudpickle.dumps((job, options))
    except (TypeError, pickle.PicklingError) as error:
        raise ConfigError(f"the config's live objects cannot be sent to other processes: {error}.") from error
    with closing(_Standby(job.processes)) as standby:
        for restarts in range(options.max_restarts + 1):
            may_restart = restarts < options.max_restarts
            try:
                return _Group(standby, may_restart=may_restart).run(orders)
            except RunFailed as failure:
                if not may_restart:
                    raise
                notice(f"{failure}\nRestarting from the last checkpoint ({restarts + 1} of {options.max_restarts}).")


class _Standby:
    """Ranks that import the libraries and then wait for orders, so that a restart need not wait for the imports."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._ranks: list[ChildProcess] = []

    def start(self) -> None:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        defaults = {"OMP_NUM_THREADS": max(usable_cores() // self._size, 1), "GLOO_SOCKET_IFNAME": loopback}
        for rank in range(len(self._ranks), self._size):
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": self._size, "LOCAL_WORLD_SIZE": self._size}
            environment = {name: str(value) for name, value in (defaults | dict(os.environ) | place).items()}
            self._ranks.append(ChildProcess("trainrig_ddp.rank", env=environment))

    def take(self) -> list[ChildProcess]:
        if any(rank.poll() is not None for rank in self._ranks):
            self.close()
        self.start()
        ranks, self._ranks = self._ranks, []
        return ranks

    def close(self) -> None:
        while self._ranks:
            self._ranks.pop().close()


class _Group:
    def __init__(self, standby: _Standby, *, may_restart: bool) -> None:
        self._standby, self._may_restart = standby, may_restart
        self._ranks: list[ChildProcess] = []
        self._signal = self._signal_count = 0
        self._on_ctrl_c = signal.getsignal(signal.SIGINT)
        self._deadline = math.inf
        """When the ranks that are left get killed."""
        self._stopped: set[int] = set()

    def run(self, orders: bytes) -> None:
        with scratch_folder() as folder, handle_stop_signals(self._forward):
            (folder / "orders").write_bytes(orders)
            try:
                self._ranks = self._standby.take()
                for process in self._ranks:
                    with suppress(ConnectionError):  # It has died already, which its exit status shows.
                        process.connection.send(folder)
                if self._signal:
                    raise Interrupted(self._signal)
                statuses = self._wait()
                if any(status != 0 for status in statuses):
                    raise self._first_cause(statuses, folder)
            finally:
                for process in self._ranks:
                    process.close()

    def _wait(self) -> list[int | None]:
        """The ranks' exit statuses. None for those that outlived a failure."""
        looked_at = time.monotonic()
        while True:
            statuses, now = [rank.poll() for rank in self._ranks], time.monotonic()
            running = {rank for rank, status in enumerate(statuses) if status is None}
            if not running or now > self._deadline:
                return statuses
            if now - looked_at > 1:
                looked_at = now
                self._look_for_stopped(running)
                if self._may_restart and all(rank.connection.poll() for rank in self._ranks):  # They have imported.
                    self._standby.start()
            is_ending = any(statuses) or self._deadline < math.inf
            if is_ending and running <= self._stopped:  # No grace would help them.
                return statuses
            if any(statuses):
                self._deadline = min(self._deadline, now + _GRACE_SECONDS)
            time.sleep(0.02)

    def _look_for_stopped(self, running: set[int]) -> None:
        stopped = {rank for rank in running if psutil.Process(self._ranks[rank].pid).status() == psutil.STATUS_STOPPED}
        for rank in sorted(stopped - self._stopped):
            notice(f"Rank {rank} is stopped, and holds up the run. To go on: kill -CONT {self._ranks[rank].pid}")
        self._stopped = stopped

    def _first_cause(self, statuses: list[int | None], folder: Path) -> BaseException:
        """The other ranks' errors are only about the connection that the first one broke."""
        reports = {int(file.stem): pickle.loads(file.read_bytes()) for file in folder.glob("*.error")}
        for rank, status in enumerate(statuses):
            if status and rank not in reports:
                if -status in STOP_SIGNALS:  # It came before training, when there was nothing to save.
                    return Interrupted(-status)
                how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
                return Interrupted(self._signal) if self._signal else RunFailed(f"rank {rank} {how}.")
        if not reports:  # The deadline after a second signal has passed.
            return Interrupted(self._signal)
        first: BaseException = min(reports.values(), key=lambda report: report[0])[1]
        silent = [rank for rank, status in enumerate(statuses) if status is None and rank not in reports]
        if not (silent and re.search(r"(?i)timed out|timeout|stalled", str(first))):
            return first
        # The rank that gave up waiting is the healthy one.
        states = [f"rank {rank} is {'stopped' if rank in self._stopped else 'stuck'}" for rank in silent]
        for rank in sorted(set(silent) - self._stopped):
            notice(f"Rank {rank} is stuck:")
            self._ranks[rank].send_signal(SHOW_STACK)
            time.sleep(0.2)
        return RunFailed(f"{', '.join(states)}. Meanwhile {first}")

    def _forward(self, number: int, is_echo: bool) -> None:
        if number == self._signal == signal.SIGINT:
            for rank in self._ranks:
                kill_process_group(rank.pid)
            earlier = self._on_ctrl_c if callable(self._on_ctrl_c) else signal.default_int_handler
            earlier(number, inspect.currentframe())
        elif not is_echo:
            self._signal, self._signal_count = self._signal or number, self._signal_count + 1
            if self._signal_count > 1:
                is_urgent = self._signal_count > 2 or number == signal.SIGINT
                self._deadline = min(self._deadline, time.monotonic() + (0 if is_urgent else _LAST_CALL_SECONDS))
            elif number == signal.SIGINT:
                with suppress(OSError):  # The same Ctrl-C has ended the reader of a pipe.
                    os.write(2, b"\nSaving at the end of this step. Press Ctrl-C again to exit at once.\n")
            for rank in self._ranks:
                rank.send_signal(number)
