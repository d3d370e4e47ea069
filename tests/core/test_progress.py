"""The bar, as a terminal emulator shows it."""

import builtins
import io
import pdb
import re
import sys

import pyte
import pytest
from lightning.pytorch.callbacks import LambdaCallback

from support import PLAIN, train


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def lines(self, columns):
        screen = pyte.Screen(columns, 60)
        pyte.Stream(screen).feed(self.getvalue().replace("\n", "\r\n"))
        return [line.rstrip() for line in screen.display if line.strip()]


@pytest.fixture
def screens(monkeypatch):
    """Trains on a terminal, and gives what it shows in the fourth batch and at the end."""

    def run(columns, *sources, then=lambda: None, terminal=None):
        terminal, during = terminal or Terminal(), []

        def look(trainer, *_):
            if trainer.global_step == 3:
                then()
                during.extend(terminal.lines(columns))

        with monkeypatch.context() as patch:
            patch.setenv("TERM", "xterm")
            patch.setenv("COLUMNS", str(columns))
            patch.setattr("trainrig._stages.reporting.progress._SECONDS_BETWEEN_DRAWS", 0)
            patch.setattr(sys, "stdout", terminal)
            patch.setattr(sys, "stderr", terminal)
            train(PLAIN, {"callbacks": [LambdaCallback(on_train_batch_start=look)]}, *sources)
        assert "write" not in vars(terminal)
        return during, terminal.lines(columns)

    return run


@pytest.mark.parametrize("columns", [30, 80, 140])
def test_the_bar_is_one_line_that_keeps_the_step_and_the_time_left(screens, columns):
    during, after = screens(columns, {"stages": [{"name": "[b]old-" + "long" * 12}]})
    assert re.match(r"\[b\]old.* 3/10  0:00:0\d left", during[-1])
    (last,) = [line for line in after if "/10 " in line]
    assert "10/10" in last
    assert ("━" in last, "val/accuracy" in last) == (columns > 30, columns == 140)


def test_what_the_users_code_prints_stays_whole(screens):
    _, after = screens(80, then=lambda: (print("a note", file=sys.stderr), print("half a line", end="")))
    place = after.index("a note")
    assert (after[place + 1], "10/10" in after[place + 2]) == ("half a line", True)


def test_the_bar_yields_to_pdb(screens):
    def debug():
        debugger = pdb.Pdb(stdin=io.StringIO("p 6 * 7\ncontinue\n"), stdout=sys.stdout, nosigint=True, readrc=False)
        debugger.run("pass")

    during, _ = screens(80, then=debug)
    assert during[-2:] == ["(Pdb) 42", "(Pdb)"]
    assert not any("/10" in line for line in during)


def test_a_notebook_gets_the_bar_too(screens, monkeypatch):
    class Cell(Terminal):
        def isatty(self):
            return False

    monkeypatch.setattr(builtins, "get_ipython", type("ZMQInteractiveShell", (), {}), raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")  # As ipykernel does.
    assert re.match(r"main ━+─+  3/10  0:00:0\d left", screens(120, terminal=Cell())[0][-1])
    _, after = screens(120, terminal=Cell(), then=lambda: print("a note"))
    assert "a note" in after and after[-1].startswith("  results: ")


def test_the_monitored_metric_is_the_first_score(screens):
    _, after = screens(80, "checkpoint.monitor=val/accuracy")
    assert any("10/10" in line and "val/accuracy" in line for line in after)


@pytest.mark.parametrize("job", ["validate", "test", "predict"])
def test_a_long_evaluation_has_a_bar(monkeypatch, job):
    run = train(PLAIN)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("trainrig._stages.evaluation.watcher._SECONDS_BEFORE_BAR", 0)
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    getattr(run, job)()
    assert re.match(rf"{job} ━+ (\d)/\1 ", terminal.lines(200)[-1])
