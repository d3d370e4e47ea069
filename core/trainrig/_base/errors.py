"""The exceptions that the library raises, the wording they share, and the few lines for a machine's trouble."""

import difflib
import errno
import os
import re
import signal
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, cast

from trainrig._base.libraries import is_library_file
from trainrig._base.secrets import hide_secrets

_FREE_SPACE = "Free some space there, or choose another work_dir, output or TMPDIR."
_FEWER_FILES = "Raise the limit with ulimit -n, or lower data.num_workers."
MORE_SHARED_MEMORY = "Lower data.num_workers or data.batch_size, or enlarge it, as with docker run --shm-size."
SHORTAGES = {
    errno.ENOSPC: _FREE_SPACE,
    errno.EDQUOT: _FREE_SPACE,
    errno.EFBIG: "Raise the limit with ulimit -f, or write to another file system.",
    errno.EMFILE: _FEWER_FILES,
    errno.ENFILE: "End other programs, or lower data.num_workers.",
    errno.ENOMEM: "Lower data.batch_size or data.num_workers, or give the job more memory.",
}
"""What a machine can run out of, in anybody's code, and the remedy."""
_REFUSALS = {
    errno.EACCES: "Ask its owner for access, or use another folder.",
    errno.EPERM: "Ask its owner for access, or use another folder.",
    errno.EROFS: "Use a folder that can be written.",
}
_REMEDIES = SHORTAGES | _REFUSALS

_SPELLINGS = {
    **{os.strerror(number): number for number in _REMEDIES},
    "items of ancdata": errno.EMFILE,  # multiprocessing had no descriptor left for a tensor that it was sent.
    "file write failed": errno.ENOSPC,  # torch.save with a path drops the system's error.
    "iostream error": errno.ENOSPC,
    "No usable temporary directory": errno.ENOSPC,
    "database or disk is full": errno.ENOSPC,
}
"""For errors without a number: those of C++ and Rust libraries, and those that another process has sent as text."""
_FRAME = re.compile(r'^ +File "(.+)", line (\d+), in (.+)$', re.MULTILINE)
_DEAD_WORKER = re.compile(r"DataLoader worker \(pid.*?\) (is killed by signal: [\w ]+|exited unexpectedly)")


class _Explained(Exception):
    """Its message is all that the user needs, so it is shown without a traceback."""

    @property
    def errno(self) -> int | None:
        """The system's number, such as `errno.ENOSPC`, where the machine has run out of something or refused access."""
        trouble = trouble_in(self)
        return trouble.errno if trouble else None


class ConfigError(_Explained):
    """Bad config or usage. Each argument is one problem, with its place and its fix."""

    exit_status = 2

    @property
    def problems(self) -> list[str]:
        return list(dict.fromkeys(hide_secrets(str(each)) for each in self.args))

    def __str__(self) -> str:
        return "\n".join(self.problems)


class RunBusy(ConfigError):
    """Another process has the run. The same command may well succeed later."""

    exit_status = 75


class RunFailed(_Explained):
    """The run cannot go on, for a reason that the message gives in full.

    For example: a NaN loss, a failed write, a stall, or another rank's failure with its traceback.
    """

    def __str__(self) -> str:
        return hide_secrets(super().__str__())


class NotExact(RunFailed):
    """`verify` has found that a resumed run differs from the unbroken one."""


class Interrupted(BaseException):
    """A signal stopped the run, and every step taken is in a checkpoint. It has `signum`, `folder` and `step`.

    Like KeyboardInterrupt it is no Exception, so that a sweep's `except Exception` does not carry on. A second signal
    raises it without saving, and a second Ctrl-C raises KeyboardInterrupt.
    """

    def __init__(self, signum: int, folder: str | None = None, step: int = 0) -> None:
        super().__init__(signum, folder, step)
        self.signum, self.folder, self.step = signum, folder, step

    def __str__(self) -> str:
        if self.folder is None:
            return f"Stopped by {signal.Signals(self.signum).name}."
        return (
            f"Stopped by {signal.Signals(self.signum).name} at step {self.step} of {self.folder}. "
            "Nothing is lost: to continue, run the same command with --resume."
        )


class GaveUp(Interrupted):
    """A second signal ended the run before it could save."""

    def __str__(self) -> str:
        return (
            f"Ended by a second signal, {signal.Signals(self.signum).name}, without saving. "
            "To continue from the last checkpoint, run the same command with --resume."
        )


class OutOfTime(Interrupted):
    """`trainer.max_time` is up. It unwinds the Trainer as a signal does, and then `train` returns."""

    def __str__(self) -> str:
        return (
            f"trainer.max_time is up at step {self.step} of {self.folder}. "
            "Nothing is lost: to continue, run the same command with --resume."
        )


class StoppedOnRequest(Interrupted):
    """By `engine control`, so its `signum` is 0. It unwinds the Trainer as a signal does, and then `train` returns."""

    def __str__(self) -> str:
        return f"Stopped on request at step {self.step} of {self.folder}. To continue, run the command with --resume."


def without_secrets(error: BaseException) -> BaseException:
    """The error itself, or else a stand-in of the same name and kind, with the text hidden and without its causes."""
    whole = "".join([repr(error), repr(vars(error)), *traceback.format_exception(error)])
    if hide_secrets(whole) == whole:
        return error
    kind, text = type(error), hide_secrets(str(error))
    plain = {name: getattr(BaseException, name) for name in ("__init__", "__str__", "__repr__")}
    for base in kind.__mro__:
        try:
            stand_in = type(kind.__name__, (base,), plain | {"__module__": kind.__module__})(text)
        except TypeError:  # Such a class cannot be extended, or not be made from a text.
            continue
        if isinstance(stand_in, BaseException):
            break
    harmless = {name: value for name, value in vars(error).items() if hide_secrets(repr(value)) == repr(value)}
    vars(stand_in).update(harmless)
    return cast(BaseException, stand_in).with_traceback(error.__traceback__)


class Problems:
    """Gathers problems, so that the user sees them all at once."""

    def __init__(self) -> None:
        self._found: list[str] = []

    def add(self, problem: str) -> None:
        self._found.append(problem)

    @contextmanager
    def gathering(self) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            self._found.extend(error.problems)

    def raise_any(self) -> None:
        if self._found:
            raise ConfigError(*sorted(self._found, key=_place))


def _place(problem: str) -> tuple[str, int]:
    match = re.match(r"(.*?):(\d+): ", problem)
    return (match[1], int(match[2])) if match else ("", 0)


def suggest(wrong: object, choices: Iterable[str]) -> str:
    """A sentence that names the closest choice, or else lists them."""
    known = sorted(set(choices))
    word = str(wrong).lower()
    close = difflib.get_close_matches(word, known, n=1, cutoff=0.75)
    close = close or [choice for choice in known if len(word) > 2 and choice.startswith(word)]
    close = close or difflib.get_close_matches(word, known, n=1, cutoff=0.6)
    if close:
        return f"Did you mean {close[0]!r}?"
    return f"The choices are: {listed(known, 30)}." if known else "There is nothing to choose from."


def never_logged(name: str, logged: Iterable[str]) -> str:
    names = sorted(logged)
    hint = suggest(name, names)
    hint = f" {hint}" if hint.startswith("Did") else ""
    return f"the metric {name!r} is never logged.{hint} These are: {listed(names, 30) or 'none'}."


def dotted(path: Iterable[object]) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).removeprefix(".")


def listed(names: Iterable[object], most: int = 8) -> str:
    """The names for a message, cut short after `most`."""
    words = [str(name) for name in names]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


class Trouble(NamedTuple):
    """A shortage or a refusal of access. As text, it gives the cause and the remedy."""

    errno: int
    cause: str
    place: str | None
    """Where the user's own code stood, if it was running."""

    def __str__(self) -> str:
        place = f"\nYour code was at {self.place}." if self.place else ""
        if self.errno == errno.ENOSPC and "</torch_" in self.cause:  # torch's name for a tensor's file there.
            return f"No space left in /dev/shm, the shared memory. {MORE_SHARED_MEMORY}{place}"
        return f"{self.cause.rstrip('.')}. {_REMEDIES[self.errno]}{place}"


def trouble_in(error: BaseException) -> Trouble | None:
    """The shortage or refusal of access behind an error, if it or one of its causes shows one."""
    chain = list(_chain(error))
    for each in chain:
        if isinstance(each, OSError) and each.errno in _REMEDIES:
            file = f"{os.fsdecode(each.filename)}: " if isinstance(each.filename, str | bytes | os.PathLike) else ""
            return Trouble(each.errno, f"{file}{os.strerror(each.errno)}", _users_place(chain))
    for each in chain:
        if isinstance(each, MemoryError):
            return Trouble(errno.ENOMEM, str(each) or os.strerror(errno.ENOMEM), _users_place(chain))
        for line in str(each).splitlines():
            number = next((number for words, number in _SPELLINGS.items() if words in line), None)
            if number and not line.startswith("    "):  # That would be a line of code in a traceback.
                cause = line if os.strerror(number) in line else f"{os.strerror(number)}, it seems ({line})"
                return Trouble(number, cause, _users_place(chain))
    return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _users_place(chain: list[BaseException]) -> str | None:
    """The innermost frame that is neither a library's nor ours, also in a traceback that another process has sent."""
    ours = [module for name, module in list(sys.modules.items()) if re.fullmatch(r"trainrig(_\w+)?", name)]
    folders = [folder for module in ours for folder in getattr(module, "__path__", ())]
    others = ("<frozen", *(os.path.join(folder, "") for folder in folders))
    for each in reversed(chain):
        walked = traceback.walk_tb(each.__traceback__)
        frames = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in walked]
        for file, line, name in reversed(frames + _FRAME.findall(str(each))):
            if not file.startswith(others) and not is_library_file(file):
                return f"{file}:{line}, in {name}"
    return None


def explained(error: Exception, *, of_users_code: bool) -> ConfigError | RunFailed | None:
    """A few lines in place of an error that the machine has caused. None leaves the error as it is.

    `of_users_code` extends this to the user's code running out of space or memory, which a script may want to catch.
    A refusal there is about the user's own files, and always keeps its traceback.
    """
    if dead := _DEAD_WORKER.search(str(error)):  # Of a loader that the engine does not run itself.
        return RunFailed(f"{dead[0]}. If memory or /dev/shm has run out, lower its num_workers or batch size.")
    if (trouble := trouble_in(error)) is None:
        return None
    lacks_descriptors = trouble.errno in (errno.EMFILE, errno.ENFILE)
    if isinstance(error, _Explained) and "Traceback (most recent call last)" not in str(error):
        if lacks_descriptors and SHORTAGES[trouble.errno] not in str(error):  # Its text blames the file.
            error.args = (*error.args[:-1], f"{error.args[-1]} {SHORTAGES[trouble.errno]}")
        return None
    if trouble.errno in _REFUSALS:
        return None if trouble.place else ConfigError(str(trouble))
    if trouble.place and not (of_users_code or lacks_descriptors or isinstance(error, _Explained)):
        return None
    rank = re.match(r"rank \d+", str(error)) if isinstance(error, RunFailed) else None
    return RunFailed(f"{rank[0]}: {trouble}" if rank else str(trouble))


@contextmanager
def machine_trouble_explained(*, of_users_code: bool = False) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (short := explained(error, of_users_code=of_users_code)) is None:
            raise
        raise short from error
