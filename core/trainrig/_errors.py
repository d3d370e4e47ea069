"""The exceptions that the library raises, and the wording they share."""

import difflib
import re
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from trainrig._secrets import hide_secrets


class ConfigError(Exception):
    """Bad config or usage. Each argument is one problem, with its place and its fix."""

    @property
    def problems(self) -> list[str]:
        return list(dict.fromkeys(hide_secrets(str(each)) for each in self.args))

    def __str__(self) -> str:
        return "\n".join(self.problems)


class RunFailed(Exception):
    """The run cannot go on, for a reason that the message gives in full."""

    def __str__(self) -> str:
        return hide_secrets(super().__str__())


class NotExact(RunFailed):
    """What `verify` has found."""


class Interrupted(BaseException):
    """A signal stopped the run, and every step taken is in a checkpoint.

    Like KeyboardInterrupt it is no Exception, so that a sweep's `except Exception` does not carry on.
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


def listed(names: Iterable[object], most: int = 8) -> str:
    words = [str(name) for name in names]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest
