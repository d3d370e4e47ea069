"""The commands. Each imports what it needs, so that help and listings start quickly."""

import atexit
import codecs
import json
import signal
import sys
import threading
import traceback
from bdb import BdbQuit
from pathlib import Path
from typing import Annotated

import typer

from trainrig._base.errors import ConfigError, Interrupted, NotExact, RunFailed, explained
from trainrig._base.exit import exit_at_once, skip_last_collection
from trainrig._base.secrets import hide_secrets
from trainrig._base.stdout import release_stdout, reserve_stdout
from trainrig._base.stopwatch import note_command
from trainrig._base.terminal import forgive_output_errors, open_closed_streams, say, show_table
from trainrig._registry.kinds import ALL_KINDS

_WORK_LEFT = 75
"""sysexits.h's status for "try again later"."""
_READ_BY_PROGRAMS = ("config", "control", "list-plugins", "runs", "status")


def _new_app() -> typer.Typer:
    return typer.Typer(
        help="Train models from a script, or from a config and the installed plugins.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


app = _new_app()

Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE...]")]
RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="Such as runs/NAME/v0, or runs/NAME for the newest.")]
Checkpoint = Annotated[str | None, typer.Option(help="best, last or a path. Default: best if there is one.")]
Kind = Annotated[str | None, typer.Option(help=f"One of: {', '.join(ALL_KINDS)}.")]


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write a starter project. Its config.yaml and model.py train as they are, with scikit-learn installed."""
    from trainrig._cli.scaffold import write_starter

    write_starter(folder)


@app.command()
def train(
    sources: Annotated[
        list[str] | None, typer.Argument(metavar="CONFIG... [KEY=VALUE...]", help="Later ones win.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the newest run, if there is one.")] = False,
    check: Annotated[
        bool,
        typer.Option("--check", help="Run three steps and a short validation of every stage. Log and keep nothing."),
    ] = False,
    profile: Annotated[bool, typer.Option("--profile", help="Show where a step's time goes.")] = False,
    parent: Annotated[
        Path | None,
        typer.Option(
            "--from",
            metavar="RUN_OR_CHECKPOINT",
            help="Start a new run from all the state of another, whose config is the default, or of a stock Trainer.",
        ),
    ] = None,
) -> None:
    """Train a model."""
    from trainrig._cli.engine import Engine
    from trainrig._config.sources import is_override, read_layers

    if check and (resume or profile or parent):
        raise ConfigError(
            "--check starts afresh and keeps nothing, so it goes with neither --resume nor --profile nor --from."
        )
    sources = sources or []
    has_parents_config = bool(parent) and all(map(is_override, sources))
    if parent and has_parents_config:
        sources = [*Engine.sources_of_branch(parent, resume=resume), *sources]
    forgive_output_errors()  # Up to the exit, where Python fails a process whose output it cannot flush.
    try:
        engine = Engine(read_layers(sources))
    except ConfigError as error:
        if has_parents_config and "there is no file" in str(error):
            error.args += ("That is the parent's config. If the project has moved, give its config too.",)
        raise
    if check:
        engine.check()
        return
    record = engine.train(resume, profile=profile, parent=parent).record
    if record["status"] == "interrupted" and not record["requested_stop"]:  # A supervisor would start that again.
        raise typer.Exit(_WORK_LEFT)


@app.command()
def run(
    words: Annotated[list[str], typer.Argument(metavar="[KEY=VALUE...] SCRIPT|-m MODULE [ARGS...]")],
    resume: Annotated[bool, typer.Option("--resume", help="Continue the newest run, if there is one.")] = False,
) -> None:
    """Run a Lightning script, unedited, so that it can be resumed exactly.

    The keys are name, work_dir, version, checkpoint, stall_seconds, callbacks, loggers, strategy, sampler, schedulers,
    plugins, required_plugins and plugins' sections.
    """
    # This only gives the help. `main` hands the words on unparsed, since most of them are the script's.


@app.command()
def verify(
    sources: Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGS...] | CONFIG... [KEY=VALUE...]")],
) -> None:
    """Prove that your script or config resumes exactly. It trains a few steps, and keeps nothing."""
    from trainrig._cli.engine import Engine

    Engine.from_config(*sources).verify()


@app.command()
def config(
    sources: Annotated[list[str] | None, typer.Argument(metavar="CONFIG... [KEY=VALUE...]")] = None,
    schema: Annotated[bool, typer.Option("--schema", help="Print a JSON Schema for editors instead.")] = False,
) -> None:
    """Validate a config, and print it resolved."""
    from trainrig._cli.inspection import show_config, show_schema

    (show_schema if schema else show_config)(sources or [])


@app.command()
def validate(
    target: Annotated[Path, typer.Argument(metavar="RUN|CONFIG", help="A config measures the starting weights.")],
    more: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE...]")] = None,
    checkpoint: Checkpoint = None,
) -> None:
    """Measure a run's weights on the validation sets."""
    from trainrig._cli.engine import Engine
    from trainrig._cli.run import Run

    if not target.is_file():
        _show_metrics(Run.open(target).validate(*more or (), checkpoint=checkpoint))
    elif checkpoint:
        raise ConfigError(f"--checkpoint goes with a run. With a config, write start_from={checkpoint}.")
    else:
        _show_metrics(Engine.from_config(target, *more or ()).validate())


@app.command()
def test(run: RunFolder, overrides: Overrides = None, checkpoint: Checkpoint = None) -> None:
    """Measure a run's weights on the test set."""
    from trainrig._cli.run import Run

    _show_metrics(Run.open(run).test(*overrides or (), checkpoint=checkpoint))


@app.command()
def predict(
    run: RunFolder,
    output: Annotated[Path, typer.Option(metavar="FILE", help="A .parquet, .csv, .jsonl, .json, .npy or .pt file.")],
    overrides: Overrides = None,
    checkpoint: Checkpoint = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Copy this key of the batch into each row.")
    ] = None,
    probabilities: Annotated[bool, typer.Option("--probabilities", help="Write those in place of logits.")] = False,
    activation: Annotated[
        str | None, typer.Option(metavar="softmax|sigmoid", help="Gives the probabilities where no loss tells how.")
    ] = None,
) -> None:
    """Write a run's predictions, one for each sample."""
    from trainrig._cli.run import Run

    Run.open(run).predict(
        *overrides or (),
        checkpoint=checkpoint,
        output=output,
        keep=keep or (),
        probabilities=activation or probabilities,
    )


@app.command("list-plugins")
def list_plugins(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    kind: Kind = None,
    check: Annotated[bool, typer.Option("--check", help="Import every target too.")] = False,
    run: Annotated[
        Path | None, typer.Option("--run", metavar="RUN", help="Show what a run has used, and what differs here.")
    ] = None,
) -> None:
    """List the plugins, with their status and what they give."""
    from trainrig._cli.listing import plugin_rows, show_plugins

    if run:
        from trainrig._cli.run_plugins import show_run

        if check:
            raise ConfigError("--check is for the installed plugins, and does not go with --run. Use one.")
        return show_run(run, kind, as_json)
    rows = plugin_rows(kind, check, _own_commands())
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        show_plugins(rows)
    if check and any(row["status"] in ("broken", "incompatible") for row in rows):
        raise typer.Exit(1)


@app.command()
def describe(
    name: Annotated[str, typer.Argument(help="A component, command or section, or an import path.")], kind: Kind = None
) -> None:
    """Show a component's options. It also gives their defaults, and how to name it in a config."""
    from trainrig._cli.describe import describe

    describe(name, kind, _own_commands())


@app.command("new-plugin")
def new_plugin(
    name: str,
    kind: Annotated[
        list[str],
        typer.Option(help=f"Any number of: {', '.join(ALL_KINDS)}, distributed (a strategy)."),
    ],
) -> None:
    """Write an installable plugin. The folder NAME gets a working example of each kind, and its tests."""
    from trainrig._cli.scaffold import write_plugin

    write_plugin(name, kind, _own_commands())


def main() -> None:
    if sys.argv[1:] == ["run", "-h"]:
        sys.argv[2] = "--help"
    if sys.argv[1:2] == ["run"] and sys.argv[2:] != ["--help"]:
        from trainrig._script.program import run_program

        run_program(sys.argv[2:])  # A script gets the process as Python would give it, with nothing of what follows.
    note_command()
    open_closed_streams()
    if sys.argv[1:] and sys.argv[1] in _READ_BY_PROGRAMS:
        reserve_stdout()
    forgive_output_errors(in_run=False)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            # An ASCII locale is one that was never set, and a printed config must keep its accents.
            is_ascii = codecs.lookup(stream.encoding).name == "ascii"
            stream.reconfigure(encoding="utf-8" if is_ascii else None, errors="backslashreplace")
    sys.excepthook = lambda kind, error, trace: say(_error_report(error), stderr=True)
    threading.excepthook = _report_from_thread
    atexit.register(skip_last_collection)
    # Training puts its own handlers over these, and calls this one on a second Ctrl-C.
    signal.signal(signal.SIGINT, lambda number, frame: exit_at_once(128 + number))
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        _run_command()
    except ConfigError as error:
        _exit(error.exit_status, str(error), is_own=error.errno is not None)
    except NotExact as error:
        _exit(1, str(error))
    except RunFailed as error:
        _exit(1, _error_report(error))
    except BdbQuit:
        _exit(1, "The debugger has ended the run.")
    except Interrupted as error:
        _exit(128 + error.signum, str(error))
    except Exception as error:
        if hide_secrets(words := _error_report(error)) != words:  # wandb's excepthook would print it as it is.
            _exit(1, words)
        raise
    finally:
        release_stdout()


def _run_command() -> None:
    try:
        try:
            if sys.argv[1:2] == ["verify"] and _verify_if_script(sys.argv[2:]):
                sys.exit(0)
            # Calling the app itself would put typer's excepthook over ours.
            typer.main.get_command(_app_for(sys.argv[1] if sys.argv[1:] else ""))(prog_name="engine")
        finally:
            if not sys.stdout.closed:
                sys.stdout.flush()
    except Exception as error:
        if (short := explained(error, of_users_code=True)) is None:
            raise
        _exit(2 if isinstance(short, ConfigError) else 1, str(short), is_own=True)


def _verify_if_script(words: list[str]) -> bool:
    """Verify a script, and say whether there was one. Its arguments must not pass through our parser."""
    from trainrig._script.program import CommandLine, names_script

    if is_script := names_script(words):
        line = CommandLine.parse(words)
        from trainrig._script.verify import verify

        verify(line)
    return is_script


def _report_from_thread(failure: threading.ExceptHookArgs) -> None:
    """Give one line, not a traceback, when a logger's or torch's thread meets trouble such as a full disk."""
    if isinstance(failure.exc_value, Exception) and (short := explained(failure.exc_value, of_users_code=True)):
        say(f"A background thread has failed: {short}", stderr=True)
    else:
        threading.__excepthook__(failure)


def _error_report(error: BaseException) -> str:
    if isinstance(error, RunFailed):
        return "\n".join([f"The run failed: {error}", *getattr(error, "__notes__", ())])
    return str(error) if isinstance(error, Interrupted) else "".join(traceback.format_exception(error)).rstrip()


def _commands_of_app() -> list[str]:
    return [each.name or each.callback.__name__ for each in app.registered_commands if each.callback]


def _built_in_commands() -> dict[str, str]:
    """The import path, by name, of each command in `_builtin`."""
    from trainrig._registry.imports import load

    return {each.name: each.target for each in load("trainrig._builtin:trainrig_commands")()}


def _own_commands() -> list[str]:
    return [*_commands_of_app(), *_built_in_commands()]


def _app_for(word: str) -> typer.Typer:
    """An app that has the command `word`. Plugins are loaded only if it is none of the engine's own."""
    if word in _commands_of_app():
        return app
    from trainrig._cli.plugin_commands import PluginCommands
    from trainrig._registry.imports import load
    from trainrig._registry.registry import Registry

    extended = _new_app()
    extended.add_typer(app)
    if target := _built_in_commands().get(word):
        extended.command(word)(load(target))
    else:
        PluginCommands(Registry(), _own_commands()).add_to(extended, word)
    return extended


def _show_metrics(metrics: dict[str, float]) -> None:
    if _is_rank_zero():
        show_table(("metric", "value"), [(name, f"{value:.6g}") for name, value in metrics.items()])


def _exit(status: int, message: str, *, is_own: bool = False) -> None:
    """Only rank 0 prints a reason that all ranks share. `is_own` marks one that only this rank may have."""
    forgive_output_errors()  # The status must get out, even if the message cannot.
    if status == 1 or is_own or _is_rank_zero():  # The ranks share any other reason to stop.
        say(message, stderr=True)
    sys.exit(status)


def _is_rank_zero() -> bool:
    from trainrig._ranks.world import existing_world

    try:
        world = existing_world()
    except ConfigError:  # Then the ranks are not known, and that is what each of them has to say.
        return True
    return world is None or world.is_rank_zero
