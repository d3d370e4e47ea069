"""`engine run`: runs a script as Python would, with every Trainer attached. It imports no torch: the script does."""

import builtins
import linecache
import os
import pkgutil
import random
import re
import runpy
import secrets
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source
from pathlib import Path
from types import CodeType, ModuleType, TracebackType
from typing import TYPE_CHECKING, NoReturn

from trainrig._base.errors import ConfigError, Interrupted, RunFailed
from trainrig._base.import_hooks import collection_paused, when_imported
from trainrig._base.stopwatch import note_command
from trainrig._registry.frozen import frozen, frozen_root, live, require_copies
from trainrig._script.ranks import launched_rank, parent

if TYPE_CHECKING:
    from trainrig._script.run import ScriptRun

_HASH_SEED = "PYTHONHASHSEED"
_SETTING = re.compile(r"[\w-]+[\w.\[\]-]*\+?=.*", re.DOTALL)
_USAGE = "Usage: engine run [--resume] [KEY=VALUE...] SCRIPT [ARGS...], or -m MODULE in place of SCRIPT."


@dataclass(frozen=True)
class CommandLine:
    resume: bool
    overrides: list[str]
    program: str
    is_module: bool
    arguments: list[str]

    @classmethod
    def parse(cls, words: Sequence[str]) -> "CommandLine":
        rest, resume, overrides = list(words), False, []
        while rest and (rest[0] == "--resume" or (_SETTING.fullmatch(rest[0]) and not os.path.isfile(rest[0]))):
            resume |= rest[0] == "--resume"
            overrides += [word for word in [rest.pop(0)] if word != "--resume"]
        is_module = rest[:1] == ["-m"]
        if rest[:1] in (["-m"], ["--"]):
            del rest[0]
        elif rest and rest[0].startswith("-"):
            raise ConfigError(f"engine run has no option {rest[0]}. The script's own come after it. {_USAGE}")
        if not rest:
            raise ConfigError(f"no script was given. {_USAGE}")
        if not is_module:
            _check_script(rest[0])
        return cls(resume, overrides, rest[0], is_module, rest[1:])

    @property
    def name(self) -> str:
        """The run's, by default."""
        if self.is_module:
            return self.program.removesuffix(".__main__").rpartition(".")[2]
        return Path(self.program).resolve().stem

    @property
    def own_words(self) -> list[str]:
        """Those between `engine run` and the script."""
        return [*(["--resume"] if self.resume else []), *self.overrides]


def names_script(words: Sequence[str]) -> bool:
    """For a command that takes a script or configs."""
    first = next((word for word in words if word != "--resume" and not _SETTING.fullmatch(word)), "")
    return first == "-m" or first.endswith(".py")


def _check_script(script: str) -> None:
    if Path(script).name.startswith("python") and not script.endswith(".py"):
        raise ConfigError(f"engine run takes the place of python, so leave {script} out. {_USAGE}")
    if not os.path.exists(file := frozen(Path(script))):
        raise ConfigError(f"there is no file {script}. {_USAGE}")
    if script.endswith((".yaml", ".yml", ".json", ".toml")):
        raise ConfigError(f"{script} is no Python script. For a config, use: engine train {script}")
    if script.endswith(".ipynb"):
        raise ConfigError(f"{script} is a notebook. Put this in its first cell: trainrig.enable(resume=True)")
    if not os.access(file, os.R_OK):
        raise ConfigError(f"{script} cannot be read: Permission denied.")


def run_program(words: Sequence[str]) -> NoReturn:
    note_command()
    try:
        _run(words)
    except ConfigError as error:
        _leave(error.exit_status, str(error))
    except RunFailed as error:
        _leave(1, f"The run failed: {error}")
    except Interrupted as error:
        if isinstance(error, SystemExit):  # It has said so itself.
            raise
        _leave(128 + error.signum, str(error))
    except Exception as error:
        trace = _scripts_part(error.__traceback__) or error.__traceback__
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        sys.exit(1)
    sys.exit(0)


def _run(words: Sequence[str]) -> None:
    require_copies()
    line = CommandLine.parse(words)
    if _own_hash_seed() is None and not line.resume:  # Before the imports, which the new process would repeat.
        _start_again(words, _new_seed())

    with collection_paused():
        from trainrig._script.attaching import Enabled, fits_so_far
        from trainrig._script.differences import without_secrets
        from trainrig._script.notes import Seeds
        from trainrig._script.rehearsal import Rehearsal
        from trainrig._script.run import ScriptRun
        from trainrig._script.settings import Settings

        name, rehearsal = line.name, Rehearsal.of_this_process()
        settings = Settings(line.resume or None, [*line.overrides, *(rehearsal.overrides() if rehearsal else ())])
        run = ScriptRun(settings.plan(name), resume=line.resume)
    if not parent():  # Lightning gives the children of a Hydra program further arguments.
        run.note_arguments(without_secrets([name, *line.arguments]))
    hashes = _own_hash_seed()
    new = Seeds(
        generators=rehearsal.seed + launched_rank() if rehearsal else _new_seed(),
        hashes=_new_seed() if hashes is None else hashes,
    )
    seeds = run.seeds[launched_rank()] = run.notes.seeds.get(launched_rank(), new)
    if seeds.hashes != hashes:
        _start_again(words, seeds.hashes)
    _seed(seeds.generators)
    with Enabled(run, settings, command_line_name=name, words=["-m", "trainrig", "run", *line.own_words]):
        try:
            _execute(line)
        except SystemExit as end:
            if end.code not in (0, None) or isinstance(end, Interrupted):
                raise
        if launched_rank() == 0:
            _check_end(run, line, fits_so_far())


def _check_end(run: "ScriptRun", line: CommandLine, fits: int) -> None:
    if run.refusal:  # The script has caught it.
        raise run.refusal
    if run.has_checkpoints and max(run.fits, fits) < len(run.notes.fits):
        run.refusal = ConfigError(
            f"{line.program} has ended after {run.fits} of the {len(run.notes.fits)} fits that {run.resumed} has "
            "begun, so the run was not resumed. It must take the same path as before: look for code that skips a fit "
            "whose files exist. Or start a new run."
        )
        raise run.refusal
    if not fits:
        _say(
            f"{line.program} has ended without a call of Trainer.fit, so there is no run to resume. engine run saves "
            "the fits of Lightning's Trainer, but not those with fast_dev_run or barebones, nor a loop of your own."
        )


def _own_hash_seed() -> int | None:
    text = os.environ.get(_HASH_SEED, "")
    return int(text) if text.isdecimal() else None


def _new_seed() -> int:
    return secrets.randbelow(2**31)


def _start_again(words: Sequence[str], hash_seed: int) -> NoReturn:
    """Python takes the seed of its hashes, and with it the order of every set of texts, only as it starts."""
    command = [sys.executable, *vars(subprocess)["_args_from_interpreter_flags"](), "-m", "trainrig", "run", *words]
    os.environ[_HASH_SEED] = str(hash_seed)
    if os.name == "nt":  # There, `exec` would return to the shell at once.
        sys.exit(subprocess.call(command))
    os.execv(sys.executable, command)


def _seed(seed: int) -> None:
    """Each generator as if it had drawn this seed from the system. A script's own seed takes its place."""
    random.seed(seed)
    when_imported("numpy.random", lambda: sys.modules["numpy.random"].seed(seed))
    when_imported("torch", lambda: sys.modules["torch"].manual_seed(seed))


def _execute(line: CommandLine) -> None:
    """`runpy.run_path` would take the script's `__main__` away as it ends, from threads and `atexit` handlers too."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update({"__annotations__": {}} if sys.version_info < (3, 14) else {}, __builtins__=builtins)
    cached = {"__cached__": None} if sys.version_info < (3, 15) else {}
    sys.argv = ["-m" if line.is_module else line.program, *line.arguments]
    file, run_module = os.path.abspath(line.program), vars(runpy)["_run_module_as_main"]
    is_folder = not line.is_module and pkgutil.get_importer(file) is not None  # Or a zip file.
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if line.is_module else file if is_folder else os.path.dirname(os.path.realpath(file))
    if line.is_module and frozen_root():
        _, spec, _ = vars(runpy)["_get_module_details"](line.program)
        file = sys.argv[0] = str(live(Path(spec.origin)))
        vars(main).update(cached, __file__=file, __loader__=spec.loader, __spec__=spec, __package__=spec.parent)
        exec(_code_of(file), vars(main))
    elif line.is_module:
        run_module(line.program)
    elif is_folder:
        run_module("__main__", alter_argv=False)
    else:
        vars(main).update(cached, __file__=file, __loader__=SourceFileLoader("__main__", file))
        exec(_code_of(file), vars(main))


def _code_of(file: str) -> CodeType:
    """A job's copy goes by the live file's name, from which Hydra finds its configs."""
    source = (copy := frozen(Path(file))).read_bytes()
    if copy != Path(file):  # Tracebacks and `inspect` would show the live file's lines.
        linecache.cache[file] = (len(source), None, decode_source(source).splitlines(keepends=True), file)
    return compile(source, file, "exec", dont_inherit=True)


def _scripts_part(trace: TracebackType | None) -> TracebackType | None:
    while trace and trace.tb_frame.f_code is not _execute.__code__:
        trace = trace.tb_next
    return trace.tb_next if trace else None


def _say(message: str) -> None:
    from trainrig._base.terminal import say

    say(message, stderr=True)


def _leave(status: int, message: str) -> NoReturn:
    if status == 1 or launched_rank() == 0:  # The ranks share any other reason to stop.
        _say(message)
    sys.exit(status)
