"""The fork server. It pays for the imports once, touches no device, and forks a process for each trial."""

import os
import pickle
import re
import sys
import traceback
import warnings
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from trainrig import ConfigError, Stage, connect_to_parent, end_with_parent, forks_can_use_devices
from trainrig_batchsize_finder.search import KERNEL_LIMIT

_WORKERS_LACK_MEMORY = re.compile(r"worker.*killed by (SIGKILL|signal: Killed)|worker.*/dev/shm, the shared memory")
_KERNEL_LIMIT = re.compile(
    r"(?i)invalid configuration argument|ErrorInvalidConfiguration|CUBLAS_STATUS_NOT_SUPPORTED"
    r"|canUse32BitIndexMath|32-bit index\w*|\bINT_MAX\b|numeric_limits<int(32_t)?>::max|(exceeds|than|<=?) \(?65535"
)
"""What a GPU's kernels say to a batch that exceeds their grid, or whose elements a 32-bit index cannot count."""


def _serve(channel: Connection) -> None:
    libraries, stage = channel.recv()
    _preload(libraries)
    channel.send(("ready",))
    while True:
        request, resident = channel.recv(), psutil.Process().memory_info().rss
        if (child := os.fork()) == 0:
            try:
                _try(channel, stage, resident, *request)
            finally:
                os._exit(0)
        channel.send(("ended", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))


def _preload(libraries: list[str]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The user has seen them.
        for name in libraries:
            with suppress(Exception):  # A trial that needs it imports it again, and reports the error.
                import_module(name)
    if not forks_can_use_devices():
        sys.exit(1)  # The finder tries again without the user's libraries.


def _try(channel: Connection, pickled: bytes, resident: int, size: int | None, steps: int, most: int | None) -> None:
    os.setpgid(0, 0)  # So that it can be killed together with its loader workers.
    # A fork starts without the pages of shared libraries that an ordinary process holds.
    unmapped = max(resident - psutil.Process().memory_info().rss, 0)
    channel.send(("forked", os.getpid(), unmapped))
    end_with_parent()
    with suppress(OSError):  # Linux only: if the host runs short after all, this process goes first.
        Path("/proc/self/oom_score_adj").write_text("1000")

    def on_start(configured: int | None, largest: int | None) -> None:
        channel.send(("started", configured, largest))
        if configured is None or any(limit is not None and configured > limit for limit in (largest, most)):
            os._exit(0)

    stage: Stage | None = None
    message: tuple[Any, ...]
    try:
        stage = pickle.loads(pickled)
        assert stage is not None
        message = ("done", stage.trial(size, steps, on_start), stage.device.peak_memory(stage.device_index))
    except ConfigError as error:
        message = ("refused", error.problems)
    except BaseException as error:
        chain = [each for each in (error, error.__cause__, error.__context__) if each]
        is_too_large = stage is not None and any(map(stage.device.is_out_of_memory, chain))
        if is_too_large or _WORKERS_LACK_MEMORY.search(str(error)):
            message = ("too large", "out of memory")
        elif limit := next(filter(None, (_KERNEL_LIMIT.search(str(each)) for each in chain)), None):
            message = ("too large", f"{KERNEL_LIMIT}: {limit[0]}")
        else:
            message = ("raised", "".join(traceback.format_exception(error)).rstrip())
    channel.send(message)


if __name__ == "__main__":
    # The thread that watches our parent holds no lock.
    warnings.filterwarnings("ignore", ".*is multi-threaded, use of fork")
    with suppress(EOFError):
        _serve(connect_to_parent())
