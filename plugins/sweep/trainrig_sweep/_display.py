"""The table of trials: live in a terminal, and once at the end. A log gets a line for each run."""

import shlex
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.cells import cell_len
from rich.console import Console
from rich.live import Live
from rich.text import Text

from trainrig import ConfigError, Run, printable
from trainrig_sweep._design import Design
from trainrig_sweep._folder import Objective, Outcome
from trainrig_sweep._results import SweepResult, TrialResult, ranked, result_of
from trainrig_sweep._schedule import Claim, Schedule
from trainrig_sweep._space import described, short_keys, shown

_MOST_ROWS = 10
_SECONDS_BETWEEN_FRAMES = 0.5
_STYLES = {"failed": "red", "pruned": "dim", "running": "cyan"}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A reader that has gone does not end the sweep."""
        self.quiet = True


class Display:
    def __init__(self, design: Design, folder: Path, schedule: Schedule) -> None:
        self._design, self._folder, self._schedule = design, folder, schedule
        self._console = _Console(markup=False, emoji=False, highlight=False)
        self._live: Live | None = None
        self._drawn_at = 0.0

    def say(self, text: str, style: str = "") -> None:
        with self._forgiving():
            self._console.print(Text(_one_line(text), style), soft_wrap=True)

    @contextmanager
    def live(self) -> Iterator[None]:
        design = self._design
        repeats = f" of {len(design.repeats_by_label)} runs each" if design.repeats.dimensions else ""
        how = ", ".join(filter(None, [design.method, design.options.prune and f"{design.options.prune} pruning"]))
        trials = "1 trial" if design.trials == 1 else f"{design.trials} trials"
        self.say(f"Sweeping {_typed(self._folder)}: {trials}{repeats} ({how})")
        if self._console.is_terminal and not self._console.is_dumb_terminal:
            self._live = Live(console=self._console, auto_refresh=False, transient=True)
            self._live.start()
        try:
            yield
        finally:
            if self._live:
                with self._forgiving():
                    self._live.stop()

    def run_ended(self, claim: Claim, outcome: Outcome) -> None:
        if self._live and outcome.status != "failed":
            return
        objective = self._schedule.objective
        score = f"{objective.metric} {outcome.score:.4g}" if objective and outcome.score is not None else ""
        parts = [claim.version, outcome.status, score, described(claim.trial.settings)]
        self.say("  ".join(filter(None, parts)), _STYLES.get(outcome.status, ""))
        if outcome.error:
            self.say(f"  {outcome.error}")

    def update(self, running: Iterable[Claim]) -> None:
        if self._live is None or time.monotonic() - self._drawn_at < _SECONDS_BETWEEN_FRAMES:
            return
        self._drawn_at = time.monotonic()
        progress: dict[int, list[str]] = {}
        for claim in running:
            progress.setdefault(claim.trial.number, []).append(_progress(self._folder / claim.version))
        objective = self._schedule.objective
        results = ranked((result_of(each, self._design, self._folder) for each in self._schedule.trials), objective)
        ours, others = ([each for each in results if (each.number in progress) == wanted] for wanted in (True, False))
        room = max(self._console.height - 4, 2)
        rows = [*others[: max(min(room - len(ours), _MOST_ROWS), 0)], *ours][:room]
        table = self._table(rows, objective, {number: " ".join(each) for number, each in progress.items()})
        with self._forgiving():
            self._live.update(table + Text(f"\n{self._counts(results)}"), refresh=True)

    def conclude(self, result: SweepResult) -> None:
        objective = Objective(metric=result.metric, mode=result.mode)
        with self._forgiving():
            self._console.print(self._table(ranked(result.trials, objective)[:_MOST_ROWS], objective), soft_wrap=True)
        if len(result.trials) > _MOST_ROWS:
            self.say(f"... and {len(result.trials) - _MOST_ROWS} more")
        self.say(self._counts(result.trials))
        if any(each.error for each in result.trials):
            self.say(f"What failed is in {_typed(self._folder / 'logs')}. To run it again, add --retry-failed.")
        if result.status == "running":
            self.say("Other processes are training the last runs.")
        elif result.status == "interrupted":
            self.say("Some runs have work left. To continue, run the same command with --resume.")
        if best := result.best:
            over = f" over {len(best.scores)} runs" if len(best.scores) > 1 else ""
            which = "Lowest" if result.mode == "min" else "Highest"
            if result.status != "finished":
                which += " so far"
            self.say(f"{which} {result.metric}: {_score(best)}{over}, in trial {best.number}", "bold")
            for key, value in best.settings.items():
                self.say(f"  {key}={shown(value)}")
        if result.config:
            self.say(f"Train it again: engine train {_typed(result.config)}")
        flags = [f"--mean-over {shlex.quote(key)}" for key in self._design.repeats.dimensions]
        flags += [f"--sort {shlex.quote(result.metric)}"] if result.metric else []
        self.say(" ".join([f"Compare all: engine runs {_typed(self._folder)}", *flags]))

    def _table(
        self, results: Sequence[TrialResult], objective: Objective | None, progress: Mapping[int, str] = {}
    ) -> Text:
        """One line for each trial. What does not fit a terminal is cut, from the widest setting first."""
        keys, repeats = short_keys(list(self._design.parameters.dimensions)), len(self._design.repeats_by_label)
        lines = [["trial", "status", "runs", (objective and objective.metric) or "", *keys.values()]]
        for each in results:
            status = f"running {progress[each.number]}" if each.number in progress else each.status
            runs = f"{len(each.runs)}/{repeats}" if repeats > 1 else ""
            lines.append([str(each.number), status, runs, _score(each), *(shown(each.settings[key]) for key in keys)])
        columns = [[_one_line(cell) for cell in column] for column in zip(*lines, strict=True)]
        columns = [*(each for each in columns[:4] if any(each[1:])), *columns[4:]]
        widths = [max(map(cell_len, column)) for column in columns]
        settings = range(len(widths) - len(keys), len(widths))
        while keys and self._console.is_terminal and sum(widths) + 2 * len(widths) - 2 > self._console.width:
            if widths[widest := max(settings, key=widths.__getitem__)] <= 5:
                break
            widths[widest] -= 1
        table = []
        for index, cells in enumerate(zip(*columns, strict=True)):
            line = Text("  ").join(_fitted(cell, width) for cell, width in zip(cells, widths, strict=True))
            line.rstrip()
            if self._console.is_terminal:
                line.truncate(self._console.width, overflow="ellipsis")
            line.stylize(_STYLES.get(lines[index][1].split()[0], "") if index else "bold")
            table.append(line)
        return Text("\n").join(table)

    def _counts(self, results: Sequence[TrialResult]) -> str:
        counts = Counter[str](each.status for each in results)
        counts["to come"] = self._design.trials - len(results)
        return "Trials: " + ", ".join(f"{count} {status}" for status, count in sorted(counts.items()) if count > 0)

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except OSError:  # The terminal has closed, or the log's disk is full. The results are in the folder.
            self._console.quiet = True


def _score(result: TrialResult) -> str:
    if result.mean is None:
        return ""
    return f"{result.mean:.4g}" + ("" if result.spread is None else f" ± {result.spread:.2g}")


def _progress(folder: Path) -> str:
    with suppress(ConfigError):  # It has no folder yet.
        record = Run(folder).record
        if all(totals := [stage["total_steps"] for stage in record["stages"]]):
            return f"{record['step'] / sum(totals):.0%}"
        return f"step {record['step']}"
    return "0%"


def _one_line(text: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in printable(text))


def _fitted(cell: str, width: int) -> Text:
    text = Text(cell)
    text.truncate(width, overflow="ellipsis", pad=True)
    return text


def _typed(path: Path) -> str:
    return shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))
