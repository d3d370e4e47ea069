"""Requests to a live run, and its answers. They are files, so any machine that sees the folder can ask.

Each request names the attempt that it is for. One that a dead attempt has left is therefore never carried out.
"""

import json
import os
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError

from trainrig._base.errors import ConfigError, RunFailed
from trainrig._base.terminal import notice
from trainrig._folder.atomic import contents, write_text
from trainrig._folder.locks import is_locked
from trainrig._folder.storage import address_of, mirror_of, refreshed

REQUESTS, ANSWERS = "requests", "answers"
LISTENING = ".listening"
"""Has the id of the attempt that takes requests now."""
Action = Literal["save", "validate", "stop", "profile"]
PROFILED_STEPS = 20
_POLL_SECONDS = 0.25

_training_threads: dict[str, int] = {}
"""By attempt, for those of this process."""


class Request(BaseModel):
    model_config = ConfigDict(defer_build=True)

    id: str
    attempt: str
    action: Action
    steps: PositiveInt = PROFILED_STEPS


class Inbox:
    """The run's side. A thread polls, so a step pays only for reading `waiting`. On other ranks it stays empty."""

    def __init__(self) -> None:
        self.waiting: list[Request] = []
        self.refusal: str | None = None
        """If it is set, it is the answer to every request."""
        self._folder: Path | None = None
        self._seen: set[str] = set()

    @contextmanager
    def listening(self, folder: Path) -> Iterator[None]:
        """On the training thread of rank 0, which has the run's lock."""
        attempt, done = uuid.uuid4().hex, threading.Event()
        (folder / REQUESTS).mkdir(exist_ok=True)  # NFS remembers for up to a minute that a folder was missing.
        _training_threads[attempt], self._folder = threading.get_ident(), folder
        write_text(folder / LISTENING, attempt)
        thread = threading.Thread(target=self._poll, args=(folder, attempt, done), name="requests", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join(1)
            del _training_threads[attempt]
            with suppress(OSError):  # The folder is gone, or has a request that came too late.
                if _attempt_at(folder) == attempt:
                    (folder / LISTENING).unlink()
                    (folder / REQUESTS).rmdir()

    def take(self) -> list[Request]:
        return [self.waiting.pop(0) for _ in range(len(self.waiting))]

    def answer(self, request: Request, answer: Mapping[str, Any]) -> None:
        if self._folder is None:
            return
        try:
            (self._folder / ANSWERS).mkdir(exist_ok=True)
            write_text(_answer_to(request.id, self._folder), json.dumps({"action": request.action, **answer}))
        except OSError as error:
            notice(f"The request to {request.action} cannot be answered: {error.strerror}.")

    def _poll(self, folder: Path, attempt: str, done: threading.Event) -> None:
        while not done.wait(_POLL_SECONDS):
            with suppress(OSError):  # The folder is out of reach, which the next save reports.
                for name in sorted(set(os.listdir(folder / REQUESTS)) - self._seen):
                    if name.endswith(".json"):
                        self._receive(folder / REQUESTS / name, attempt)
            for request in self.take() if self.refusal else ():
                self.answer(request, {"error": self.refusal})

    def _receive(self, file: Path, attempt: str) -> None:
        text = file.read_bytes()
        self._seen.add(file.name)
        try:
            request = Request.model_validate_json(text)
        except ValidationError:
            return notice(f"{file} is no request that this trainrig knows, and is passed over.")
        if request.attempt == attempt:
            self.waiting.append(request)
        file.unlink()


def ask(folder: Path, action: Action, steps: int, timeout: float | None) -> dict[str, Any]:
    """Waits for the answer. If the run goes on in another attempt meanwhile, as a script's next fit, that is asked."""
    own_id, began = uuid.uuid4().hex, time.monotonic()
    asked: str | None = None
    was_live = False
    pause = _POLL_SECONDS * (2 if mirror_of(folder) else 0.2)
    while True:
        refreshed(folder)
        is_live, attempt = is_locked(folder), _attempt_at(folder)  # First, since a run answers before it ends.
        if text := contents(_answer_to(own_id, folder)):
            answer: dict[str, Any] = json.loads(text)
            if "error" in answer:
                raise RunFailed(f"{folder} could not {action}: {answer['error']}")
            if action != "stop" or not is_live or attempt not in (None, asked):
                return answer
        elif not is_live and was_live:
            raise RunFailed(f"{folder} ended before it could {action}. The request is void.")
        elif not is_live:
            raise ConfigError(
                f"{address_of(folder)} is not training, so it cannot be asked to {action}. See: engine runs"
            )
        elif attempt and attempt != asked:
            _send(folder, Request(id=own_id, attempt=(asked := attempt), action=action, steps=steps))
        was_live = True
        if timeout is not None and time.monotonic() - began > timeout:
            state = "has the request, and acts on it between steps" if asked else "is outside a fit, and was not asked"
            raise RunFailed(f"{folder} has not answered within {timeout:g} s. It {state}.")
        time.sleep(pause)


def _send(folder: Path, request: Request) -> None:
    if _training_threads.get(request.attempt) == threading.get_ident():
        raise ConfigError(f"this is the thread that trains {folder}, so it would wait for itself. Ask from another.")
    file, text = folder / REQUESTS / f"{request.id}-{request.attempt}.json", request.model_dump_json()
    if mirror := mirror_of(folder):
        return mirror.post(file, text.encode())
    try:
        write_text(file, text)
    except FileNotFoundError:  # That attempt has just ended.
        return
    except OSError as error:
        raise ConfigError(f"cannot write to {folder / REQUESTS}: {error.strerror}. Ask as the run's owner.") from error


def _attempt_at(folder: Path) -> str | None:
    return (contents(folder / LISTENING) or b"").decode(errors="replace") or None


def _answer_to(request_id: str, folder: Path) -> Path:
    return folder / ANSWERS / f"{Path(request_id).name}.json"
