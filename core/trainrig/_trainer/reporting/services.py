"""Loggers for a service that may be down. A thread sends it the rows of metrics.jsonl, so training never waits."""

import math
import numbers
import threading
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from lightning.pytorch.loggers import Logger

from trainrig._base.errors import ConfigError
from trainrig._base.secrets import hide_secrets, without_logins
from trainrig._base.terminal import notice
from trainrig._checkpoints.store import BEST
from trainrig._folder import heartbeat, history
from trainrig._folder.folder import current_record
from trainrig._folder.record import read_record
from trainrig._folder.storage import fetched
from trainrig._registry.contracts import RunInfo

UNSENT = ".unsent"
"""In the folder of a run of which a service may lack a part."""

_SHORTEST_REST, _LONGEST_REST = 2.0, 30.0
_SECONDS_WITHOUT_PROGRESS = 15.0
_SECONDS_OF_TRIES_AT_END = 0.6
_ROWS_AT_ONCE = 200

Call = tuple[int, dict[str, float]]
"""The step and the numbers of one call of `log_metrics`."""


@dataclass(frozen=True)
class ServiceRow:
    """A row of metrics.jsonl. It comes again if the engine adds values to it."""

    step: int
    values: dict[str, float]
    """In the file's order, with `epoch`."""
    time: float
    """When it was logged. For a row of an earlier process, when it was read."""
    at_other_steps: list[Call] = field(default_factory=list)
    """Those of its values that this process logged with a step of their own."""


class ServiceLogger(Logger):
    """The base of a logger whose service cannot take a value back, and may be out of reach.

    The engine calls `check`, `connect`, `send` and `close` on a thread of their own, and tries again if one raises.
    A ConfigError from the first two stops the run before it trains. Any other error counts as an outage.
    """

    service = "The service"
    """Its name in messages."""
    seconds_to_answer = 4.0

    def __init__(self, run: RunInfo, *, live: bool = False, **for_other_bases: Any) -> None:
        """Rows are sent once a checkpoint covers them, so that no resume drops one. With `live` they do not wait."""
        super().__init__(**for_other_bases)
        self.run = run
        self.is_training = False
        """Or else it serves an evaluation, which logs no rows."""
        self.in_no_row: list[Call] = []
        """What was logged since the last row."""
        self._sender = _Sender(self, live=live)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of the Trainer, or of what refers to it, logs through the same thread."""
        return self

    @abstractmethod
    def check(self) -> None:
        """Raise unless the service answers within `seconds_to_answer`. Two threads may call it at once."""

    @abstractmethod
    def connect(self) -> None:
        """Open the service's run, and find out how far it has come. It is called again after each failure."""

    @abstractmethod
    def send(self, rows: list[ServiceRow]) -> None:
        """Send what the service lacks of these. Each process offers the whole history, in order."""

    @abstractmethod
    def close(self, status: str, error: BaseException | None) -> None:
        """Record the run's status: finished, interrupted or failed. Return once the service has everything."""

    def release(self) -> None:
        """The last call, on the engine's thread, also if `close` is stuck. Leave nothing that would block the exit."""

    def log_other(self, values: dict[str, Any], step: int) -> None:
        """What `log_metrics` was given beside numbers."""
        raise TypeError(f"{self.service} takes only numbers, unlike {', '.join(values)}")

    def start(self) -> None:
        """Connect, unless that has been tried. Call it before your users get at the service's own objects."""
        self._sender.start()

    def best_files(self) -> dict[str, Path]:
        """best.ckpt, and the shards that have its weights if it has any, by their paths within checkpoints/."""
        folder, best = self.run.folder / "checkpoints", read_record(self.run.folder).best
        files = [folder / BEST, *(sorted(folder.glob(f"shards/step{best.step}-*/*")) if best else ())]
        return {file.relative_to(folder).as_posix(): fetched(file) for file in files if file.is_file()}

    def send_soon(self) -> None:
        """Have `send` called, even if there are no rows."""
        self._sender.has_work.set()

    @contextmanager
    def taking_long(self) -> Iterator[None]:
        """For work such as an upload, which the run's start and end wait for as long as `check` passes."""
        self._sender.gives_up_at = math.inf
        try:
            yield
        finally:
            self._sender.note_progress()

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        step = self.run.resumed_step if step is None else step
        if scalars := {name: float(value) for name, value in metrics.items() if is_scalar(value)}:
            self.in_no_row.append((step, scalars))
        if len(scalars) < len(metrics):
            self.log_other({name: value for name, value in metrics.items() if name not in scalars}, step)

    def finalize(self, status: str) -> None:
        """This ends an evaluation, whose status is not the run's."""
        if self._sender.has_started and not self.is_training:
            self._sender.end(current_record(self.run.folder).status, None)
            if trouble := self._sender.wait_for_end():
                notice(f"{self.service} may lack these results: {trouble}. To send them, run the command again later.")


class _Sender:
    def __init__(self, logger: ServiceLogger, *, live: bool) -> None:
        self.has_started = False
        self.has_work = threading.Event()
        self.gives_up_at = math.inf
        self._logger, self._is_live = logger, live
        self._rows: deque[ServiceRow] = deque()
        self._covered: float = -1
        self._ending: tuple[str, BaseException | None] | None = None
        self._failure: Exception | None = None
        self._is_connected = self._is_abandoned = self._has_complained = False
        self._has_tried, self._is_ending, self._is_done = threading.Event(), threading.Event(), threading.Event()

    def start(self) -> None:
        if self.has_started:
            return
        self.has_started, run = True, self._logger.run
        self._rows.extend(_as_row(row, []) for row in history.read_history(run.folder))
        if self._logger.is_training:
            self._covered = math.inf if self._is_live else run.resumed_step
        threading.Thread(target=self._work, name=self._logger.service, daemon=True).start()
        try:
            self._wait_for(self._has_tried)
            if isinstance(self._failure, ConfigError):
                raise ConfigError(self._trouble())
        except BaseException:
            self._abandon()
            raise
        if not self._is_connected:
            self._complain()

    def add(self, row: Mapping[str, Any]) -> None:
        calls, self._logger.in_no_row = self._logger.in_no_row, []
        self._rows.append(_as_row(row, [each for each in calls if each[0] != row["step"]]))
        if self._is_live:
            self.has_work.set()

    def cover(self, step: float) -> None:
        self._covered = max(self._covered, step)
        self.has_work.set()

    def end(self, status: str, error: BaseException | None) -> None:
        if status == "finished":
            self._covered = math.inf
        self._ending = status, error
        self._is_ending.set()
        self.has_work.set()

    def wait_for_end(self) -> str | None:
        """Why the service may lack something."""
        try:
            self._wait_for(self._is_done)
            return None if self._is_done.is_set() and self._failure is None else self._trouble()
        finally:
            self._abandon()

    def note_progress(self) -> None:
        self.gives_up_at = time.monotonic() + _SECONDS_WITHOUT_PROGRESS

    def _work(self) -> None:
        rest = _SHORTEST_REST
        while not self._is_ending.is_set():
            self.has_work.clear()
            has_succeeded = self._try(None)
            rest = _SHORTEST_REST if has_succeeded else min(1.5 * rest, _LONGEST_REST)
            if not self._is_ending.wait(rest) and has_succeeded:
                self.has_work.wait()
        last_try = time.monotonic() + _SECONDS_OF_TRIES_AT_END
        while not (self._is_abandoned or self._try(self._ending)) and time.monotonic() < last_try:
            time.sleep(_SECONDS_OF_TRIES_AT_END / 3)
        self._is_done.set()

    def _try(self, ending: tuple[str, BaseException | None] | None) -> bool:
        try:
            self._attempt(ending)
        except Exception as error:
            self._failure, self._is_connected = error, False
            if self._has_tried.is_set() and not self._is_ending.is_set():
                self._complain()
        self._has_tried.set()
        return self._failure is None

    def _attempt(self, ending: tuple[str, BaseException | None] | None) -> None:
        self.note_progress()
        if not self._is_connected:
            self._logger.check()
            if self._is_abandoned:
                return
            self._logger.connect()
            self._failure, self._is_connected = None, True
            self._has_tried.set()
        while not self._is_abandoned:
            # By index, because the training thread appends.
            oldest = (self._rows[index] for index in range(min(len(self._rows), _ROWS_AT_ONCE)))
            covered = self._covered
            rows = [each for each in oldest if each.step <= covered]
            self.note_progress()
            self._logger.send(rows)
            for _ in rows:
                self._rows.popleft()
            if len(rows) < _ROWS_AT_ONCE:
                break
        if ending and not self._is_abandoned:
            self.note_progress()
            self._logger.close(*ending)

    def _wait_for(self, event: threading.Event) -> None:
        """For as long as the service answers and the work gets on."""
        answered_at = time.monotonic()
        with heartbeat.stall_timer_paused():
            while not event.wait(1) and time.monotonic() < self.gives_up_at:
                if self._is_answering():
                    answered_at = time.monotonic()
                    heartbeat.beat()
                elif time.monotonic() - answered_at > self._logger.seconds_to_answer:
                    return

    def _is_answering(self) -> bool:
        answered = threading.Event()

        def ask() -> None:
            with suppress(Exception):  # The sending thread meets the same error, and reports it.
                self._logger.check()
                answered.set()

        thread = threading.Thread(target=ask, daemon=True)
        thread.start()
        thread.join(self._logger.seconds_to_answer)
        return answered.is_set()

    def _abandon(self) -> None:
        if not self._is_abandoned:
            self._is_abandoned = True
            self._is_ending.set()
            self.has_work.set()
            try:
                self._logger.release()
            except Exception as error:
                notice(f"The logger for {self._logger.service} failed as it ended: {type(error).__name__}: {error}")

    def _complain(self) -> None:
        if self._logger.is_training and not self._has_complained:
            self._has_complained = True
            service = self._logger.service
            notice(f"{service} takes nothing for now: {self._trouble()}. Training goes on, and {service} catches up.")

    def _trouble(self) -> str:
        """An outage is told by its first cause, such as a refused connection, and not by the client's wrappers."""
        error: BaseException | None = self._failure
        while error and not isinstance(error, ConfigError) and (cause := error.__cause__ or error.__context__):
            error = cause
        text = hide_secrets((str(error) or type(error).__name__) if error else "it does not answer").strip()
        text = without_logins(text)
        return text if isinstance(self._failure, ConfigError) else text.partition("\n")[0][:300].rstrip(".")


class Services:
    """A run's service loggers while it trains."""

    _by_folder: ClassVar[dict[Path, "Services"]] = {}

    def __init__(self, run: RunInfo, loggers: Iterable[Logger]) -> None:
        self._run, self._loggers = run, [each for each in loggers if isinstance(each, ServiceLogger)]
        self._started: list[ServiceLogger] = []

    def start(self) -> None:
        for logger in self._loggers:
            logger.is_training = True
            logger.start()
            self._started.append(logger)
            self._by_folder[self._run.folder] = self
        if self._started:
            (self._run.folder / UNSENT).touch()  # Already now, because a kill may come at any time.

    def row_logged(self, row: Mapping[str, Any]) -> None:
        for logger in self._started:
            logger._sender.add(row)

    def checkpoint_saved(self, step: int) -> None:
        for logger in self._started:
            logger._sender.cover(step)

    @classmethod
    def end(cls, run: RunInfo, status: str, error: BaseException | None) -> None:
        """Later than the other loggers end, since only then is the run's status known."""
        if (services := cls._by_folder.pop(run.folder, None)) is None:
            return
        for logger in services._started:
            logger._sender.end(status, error)
        troubles = [(each, trouble) for each in services._started if (trouble := each._sender.wait_for_end())]
        for logger, trouble in troubles:
            notice(
                f"{logger.service} may lack a part of {run.folder}: {trouble}. No row is lost. To send the rest later, "
                f"run the same command with version={run.version} --resume."
            )
        if not troubles:
            with suppress(OSError):  # It would only make a resume look for more to send.
                (run.folder / UNSENT).unlink()


def is_scalar(value: object) -> bool:
    return isinstance(value, numbers.Real) or (isinstance(value, torch.Tensor) and value.numel() == 1)


def _as_row(row: Mapping[str, Any], at_other_steps: list[Call]) -> ServiceRow:
    values = {"epoch": row["epoch"]} | history.latest_metrics([row])
    return ServiceRow(row["step"], values, time.time(), at_other_steps)
