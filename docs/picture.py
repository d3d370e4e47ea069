"""Draws the README's picture from real commands on a real terminal: make picture."""

import os
import pty
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from html import escape
from itertools import groupby
from pathlib import Path

import pyte

COLUMNS, CELL_WIDTH, LINE_HEIGHT, MARGIN = 110, 8, 18, 14
COLOURS = {"green": "#5fd38d"}
TRAIN = "engine train config.yaml max_epochs=200 --resume"
ENGINE = [sys.executable, "-m", "trainrig"]


def type_in(screen: pyte.Screen, command: str, folder: Path, interrupt_at: str | None = None) -> None:
    stream, (terminal, other_end) = pyte.ByteStream(screen), pty.openpty()
    stream.feed(f"\x1b[1m$ {command}\x1b[0m\r\n".encode())
    variables = os.environ | {"COLUMNS": str(COLUMNS), "TERM": "xterm"}
    arguments = [*ENGINE, *shlex.split(command)[1:]]
    with subprocess.Popen(arguments, cwd=folder, env=variables, stdout=other_end, stderr=other_end) as process:
        os.close(other_end)
        with suppress(OSError):  # That is how a terminal tells of its end.
            while output := os.read(terminal, 4096):
                stream.feed(output)
                if interrupt_at and re.search(interrupt_at, screen.display[screen.cursor.y]):
                    process.send_signal(signal.SIGINT)
                    interrupt_at = None
    os.close(terminal)


def as_svg(screen: pyte.Screen) -> str:
    width, height = COLUMNS * CELL_WIDTH + 2 * MARGIN, screen.cursor.y * LINE_HEIGHT + 2 * MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="monospace" '
        f'font-size="13.3"><rect width="{width}" height="{height}" rx="8" fill="#1d1f24"/>'
    ]
    for row in range(screen.cursor.y):
        cells = [(column, screen.buffer[row][column]) for column in range(COLUMNS)]
        for (colour, is_bold), run in groupby(cells, lambda each: (each[1].fg, each[1].bold)):
            if drawn := [(column, cell.data) for column, cell in run if cell.data != " "]:
                places = " ".join(str(MARGIN + column * CELL_WIDTH) for column, _ in drawn)
                style = f'fill="{COLOURS.get(colour, "#e3e5ea")}"' + (' font-weight="bold"' if is_bold else "")
                text = escape("".join(char for _, char in drawn))
                parts.append(f'<text x="{places}" y="{MARGIN + row * LINE_HEIGHT + 13}" {style}>{text}</text>')
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    shown = pyte.Screen(COLUMNS, 60)
    project = Path(tempfile.gettempdir()) / "my-project"  # The picture shows this path.
    project.mkdir()
    try:
        subprocess.run([*ENGINE, "init", project], check=True)
        type_in(shown, TRAIN, project, interrupt_at=r" [12]\d{3}/4000")
        type_in(shown, TRAIN, project)
        type_in(shown, "engine test runs/digits", project)
    finally:
        shutil.rmtree(project)
    print("\n".join(shown.display).rstrip())
    Path(__file__).with_name("run.svg").write_text(as_svg(shown), encoding="utf-8")
