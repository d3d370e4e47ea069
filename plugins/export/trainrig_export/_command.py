"""`engine export`."""

import errno
import importlib.util
import os
from contextlib import ExitStack
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated

import typer

from trainrig import ConfigError, Run, refuse_url, scratch_folder
from trainrig_export import FORMATS

_OTHER_FORMATS = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".h5", ".gguf", ".zip")


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN")],
    output: Annotated[
        Path,
        typer.Option("--output", metavar="PATH", help=".safetensors, .pt2, .onnx, or a folder for save_pretrained."),
    ],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE...]")] = None,
    checkpoint: Annotated[
        str | None, typer.Option("--checkpoint", help="best, last or a file. Default: the best, or else the last.")
    ] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Fold a peft adapter into the base weights.")] = False,
    tokenizer: Annotated[
        str | None,
        typer.Option(
            "--tokenizer",
            metavar="PATH|none",
            help="Where a folder's tokenizer or processor comes from. Default: the run's code, or else the base model.",
        ),
    ] = None,
) -> None:
    """Write a run's model for use elsewhere. It is read back, and must give the same outputs on a real batch."""
    refuse_url(output, "--output")
    output = output.expanduser().absolute()
    _check(output)
    if tokenizer and output.suffix in FORMATS:
        raise ConfigError(f"--tokenizer: only a folder has one, and no {output.suffix} file. Leave it out.")
    opened = Run.open(run)
    from trainrig_export._export import write_checked

    with ExitStack() as held:
        try:
            output.parent.mkdir(parents=True, exist_ok=True)
            draft = held.enter_context(scratch_folder(output.parent)) / output.name
        except OSError as error:
            raise ConfigError(f"--output: cannot write to {output.parent}: {error.strerror}.") from error
        report = write_checked(opened, overrides or [], checkpoint, draft, merge=merge, tokenizer=tokenizer)
        _publish(draft, output)
    print(f"Wrote {str(output)!r}: {report}")


def _publish(draft: Path, output: Path) -> None:
    """Nothing is replaced, also if it has appeared meanwhile. ONNX keeps large weights in a second file."""
    mode = draft.parent.stat().st_mode & 0o666  # That of a new file. safetensors makes its own for their owner alone.
    for file in filter(Path.is_file, draft.parent.rglob("*")):
        file.chmod(mode)
    with ExitStack() as undo:
        for each in sorted(draft.parent.iterdir(), key=draft.__eq__):
            target = output.with_name(each.name)
            try:
                if each.is_file():
                    target.touch(exist_ok=False)
                    undo.callback(target.unlink)
                os.replace(each, target)  # A folder replaces only an empty one.
            except OSError as error:
                if error.errno not in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR):
                    raise
                raise _taken(target) from None
        undo.pop_all()


def _taken(output: Path) -> ConfigError:
    return ConfigError(f"--output: {output} exists, and is left as it is. Remove it, or give another path.")


def _check(output: Path) -> None:
    is_mistyped = output.suffix not in FORMATS and get_close_matches(output.suffix.lower(), FORMATS, cutoff=0.75)
    if output.suffix in _OTHER_FORMATS or is_mistyped:
        raise ConfigError(f"--output: there is no format {output.suffix}. Use {', '.join(FORMATS)} or a folder.")
    is_empty_folder = output.is_dir() and output.suffix not in FORMATS and not any(output.iterdir())
    if output.exists() and not is_empty_folder:
        raise _taken(output)
    needed = ("onnx", "onnxruntime", "onnxscript") if output.suffix == ".onnx" else ()
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        raise ConfigError(f"--output: writing and checking ONNX needs more packages: pip install {' '.join(missing)}")
