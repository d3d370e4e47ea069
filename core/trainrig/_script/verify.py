"""`engine verify SCRIPT`: runs a script's first fit briefly, unbroken and interrupted, and compares the two."""

import os
import pickle
import secrets
import shutil
import signal
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path

from trainrig._base.errors import ConfigError, NotExact, RunFailed
from trainrig._base.terminal import say
from trainrig._folder.history import read_history
from trainrig._folder.scratch import scratch_folder
from trainrig._script.program import CommandLine
from trainrig._script.rehearsal import Rehearsal
from trainrig._stages.verification.compare import Difference, differences, does_not_repeat
from trainrig._stages.verification.trace import BATCH, Trace, places_to_stop

_STOPPED, _REFUSED = 128 + signal.SIGTERM, 2
_LINES_SHOWN = 30


def verify(line: CommandLine) -> None:
    if line.resume:
        raise ConfigError("verify starts afresh and keeps nothing, so it does not go with --resume.")
    with scratch_folder() as folder:
        runs = _ShortRuns(line, folder)
        say(f"Verifying the first fit of {line.program}")
        whole = runs.train(())
        if not (stops := places_to_stop(whole[0].boundaries)):
            raise ConfigError("the fit takes a single step, so there is nowhere to interrupt it.")
        say(f"  unbroken:    {whole[0].step} steps")
        say(f"  interrupted: {'; '.join(f'after step {step}, {where}' for step, where in stops.items())}")
        resumed = runs.train(stops)
        if _first_difference(whole, resumed):
            control = runs.train(())
            noise = [each for pair in zip(whole, control, strict=True) for each in differences(*pair)]
            if first := next((each for each in noise if each.is_in_training and each.facts != [BATCH]), None):
                raise NotExact(does_not_repeat(first))
            if difference := _first_difference(whole, resumed, {fact for each in noise for fact in each.facts}):
                raise NotExact(
                    f"The resume is not exact. The first to differ is {difference}.\nLook for state in a global "
                    "variable, a class, a closure or a file. Move it to an attribute of the model, a callback or a "
                    "data set, which is saved."
                )
    say("The resume is exact: every batch, loss, weight and metric is the same.")


def _first_difference(one: list[Trace], other: list[Trace], ignored: Collection[str] = ()) -> Difference | None:
    found = (next(differences(a, b, ignored), None) for a, b in zip(one, other, strict=True))
    return min(filter(None, found), key=lambda each: each.step, default=None)


class _ShortRuns:
    """Each start is a process of its own, as it is after a real interruption."""

    def __init__(self, line: CommandLine, folder: Path) -> None:
        self._line, self._folder, self._seed = line, folder / "attempt", secrets.randbelow(2**31)

    def train(self, stops: Collection[int]) -> list[Trace]:
        """Each rank's trace."""
        self._folder.mkdir()
        rehearsal = Rehearsal(folder=self._folder, seed=self._seed, stops=list(stops))
        for start in range(len(stops) + 1):
            if self._finishes(rehearsal, is_resume=start > 0):
                break
        files = sorted(self._folder.glob("rank*.trace"))
        if not files:
            raise ConfigError(f"{self._line.program} has ended without a call of Trainer.fit, so nothing was verified.")
        traces: list[Trace] = [pickle.loads(each.read_bytes()) for each in files]
        traces[0].history = read_history(self._folder / "run" / "v")
        shutil.rmtree(self._folder)
        return traces

    def _finishes(self, rehearsal: Rehearsal, *, is_resume: bool) -> bool:
        line = self._line
        words = ["--resume", *line.overrides, *(["-m"] if line.is_module else ["--"]), line.program, *line.arguments]
        done = subprocess.run(
            [sys.executable, "-m", "trainrig", "run", *words],
            env={"PYTHONHASHSEED": str(self._seed), **os.environ, **rehearsal.variables()},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            check=False,
        )
        if done.returncode in (0, _STOPPED):
            return done.returncode == 0
        ending = "\n".join(done.stderr.splitlines()[-_LINES_SHOWN:])
        if is_resume:
            raise NotExact(f"The resume fails, where the unbroken run does not:\n{ending}")
        raise (ConfigError if done.returncode == _REFUSED else RunFailed)(f"{line.program} has ended with:\n{ending}")
