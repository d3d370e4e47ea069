"""Runs one trial after another in the fork server, and stops any that takes too long or too much."""

import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Any

import cloudpickle
import psutil

from trainrig import ChildProcess, ConfigError, RunFailed, Stage, Trial, kill_process_group

_POLL_SECONDS = 0.005
_ESSENTIAL = ["lightning.pytorch"]


@dataclass
class Report:
    """Of one rank's trial. `size` is the configured batch size, and `largest` the most that its data allow."""

    has_started: bool = False
    size: int | None = None
    largest: int | None = None
    trial: Trial | None = None
    memory: int = 0
    failure: str = ""


class Trials:
    def __init__(self, stage: Stage, steps: int, timeout: float) -> None:
        self._stage, self._steps, self._timeout = stage, steps, timeout
        self._child: int | None = None

    def __enter__(self) -> "Trials":
        for libraries in (_ESSENTIAL + _libraries_in_use(), _ESSENTIAL):
            self._server = ChildProcess("trainrig_batchsize_finder.server", stdout=subprocess.DEVNULL)
            self._channel = self._server.connection
            try:
                self._channel.send((libraries, cloudpickle.dumps(self._stage)))
                self._channel.recv()
            except EOFError:
                self.__exit__()
            except BaseException:
                self.__exit__()
                raise
            else:
                return self
        raise RunFailed("batchsize_finder could not start the process for its trials.")

    def __exit__(self, *_: object) -> None:
        self._kill_child()
        self._server.close()

    def run(self, size: int | None, most: int | None, host_limit: int) -> Report:
        """Try a size, or with None the configured one unless it is above `most`."""
        self._channel.send((size, self._steps, most))
        _, self._child, unmapped = self._channel.recv()
        report, watch, deadline = Report(), _Watch(self._child), time.monotonic() + self._timeout
        error: Exception | None = None
        while True:
            if not self._channel.poll(_POLL_SECONDS):
                if not report.failure and watch.memory() + unmapped > host_limit:
                    report.failure = "stopped at the limit"
                elif not report.failure and time.monotonic() > deadline:
                    report.failure = f"stopped after {self._timeout:g} s"
                if report.failure:
                    self._kill_child()
                continue
            message: Any = self._channel.recv()
            match message:
                case ("started", configured, largest):
                    report.has_started, report.size, report.largest = True, configured, largest
                case ("done", trial, peak):
                    extra = unmapped + watch.workers + trial.checkpoint_bytes
                    report.trial, report.memory = trial, peak + (extra if self._stage.device.name == "cpu" else 0)
                case ("too large", why):
                    report.failure = why
                case ("refused", problems):
                    error = ConfigError(*problems)
                case ("raised", trace):
                    what = f"batch size {size or report.size}" if size or report.size else "the configured size"
                    error = RunFailed(f"the trial of {what} failed, and not for lack of memory:\n{trace}")
                case ("ended", status):
                    break
        self._kill_child()
        self._child = None
        if status == -signal.SIGKILL and not report.trial:
            report.failure = report.failure or "killed"
        elif status and not report.failure and not report.trial:
            error = RunFailed(f"the trial of batch size {size or report.size} crashed with status {status}.")
        if error:
            raise error
        return report

    def _kill_child(self) -> None:
        if self._child is not None:
            kill_process_group(self._child)


class _Watch:
    """The host memory of a trial and its loader workers."""

    def __init__(self, pid: int) -> None:
        self._pid, self._looks = pid, 0
        self.workers = 0
        """The most that the workers have held beyond what they share."""

    def memory(self) -> int:
        self._looks += 1
        try:
            process = psutil.Process(self._pid)
            if self._looks % 20 == 0:  # Counting private pages is slow.
                own = sum(child.memory_full_info().uss for child in process.children(recursive=True))
                self.workers = max(self.workers, own)
            return int(process.memory_info().rss) + self.workers
        except (psutil.NoSuchProcess, psutil.AccessDenied):  # It is just ending.
            return 0


def _libraries_in_use() -> list[str]:
    """The installed modules of this process. With them, a trial starts quickly and is as large as the real run."""
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    return [
        name
        for name, file in files.items()
        if isinstance(file, str) and "-packages" in file and not name.endswith("__main__")
    ]
