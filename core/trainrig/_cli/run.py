"""A run folder, opened for use."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any, get_args

from trainrig._base.errors import ConfigError, RunFailed, suggest
from trainrig._base.terminal import notice
from trainrig._checkpoints.inventory import SavedCheckpoint, own_checkpoint
from trainrig._config.runs.config_file import read_config
from trainrig._config.runs.evaluation_plan import Job, Override, evaluation_plan
from trainrig._config.runs.parent import parent_of
from trainrig._config.tree import Node
from trainrig._folder.atomic import nearest_folder
from trainrig._folder.attempts import read_attempts
from trainrig._folder.checkpoint_choice import CheckpointName, choose_checkpoint
from trainrig._folder.folder import caught_up, current_record, has_just_ended_here, id_of, readable_runs, run_at
from trainrig._folder.history import read_history
from trainrig._folder.locks import is_locked, locked
from trainrig._folder.outputs import is_replaceable, refuse_own_file
from trainrig._folder.record import read_record, record_if_any
from trainrig._folder.requests import PROFILED_STEPS, Action, ask
from trainrig._folder.storage import address_of, mirror_of, refreshed
from trainrig._ranks.world import World, existing_world
from trainrig._stages.launch import launch

if TYPE_CHECKING:
    import torch

_OUTPUT_SUFFIXES = (".pt", ".npy", ".csv", ".json", ".jsonl", ".parquet")
_SECONDS_FRESH = 1


class Run:
    """A run on disk, at `folder`. It raises if another run has taken that path since it was opened.

    For a run at a URL, properties ask the bucket at most once a second, and methods ask each time.
    """

    def __init__(self, folder: Path, tree: Node | None = None, *, is_fresh: bool = False) -> None:
        """Use `Run.open`."""
        self.folder = folder
        self._tree, self._id = tree, id_of(folder)
        self._refreshed_at = monotonic() if is_fresh else None

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Run:
        """Open `work_dir/name/version`, the newest version in `work_dir/name`, or the best run of a sweep."""
        return cls(run_at(refreshed(folder).resolve()), is_fresh=True)

    @classmethod
    def find(cls, folder: str | os.PathLike[str] = "runs") -> list[Run]:
        """The runs in a `work_dir`, or those of one name: by name, and then from old to new."""
        return [cls(path, is_fresh=True) for path, _ in readable_runs(refreshed(folder).resolve())]

    def __repr__(self) -> str:
        return f"Run.open({address_of(self.folder)!r})"

    @property
    def _own_folder(self) -> Path:
        """The folder for a property, which shares a refresh with those that are read along with it."""
        is_fresh = self._refreshed_at is not None and 0 <= monotonic() - self._refreshed_at < _SECONDS_FRESH
        return self._checked_folder() if is_fresh else self._refreshed_folder()

    def _refreshed_folder(self) -> Path:
        refreshed(self.folder)
        self._refreshed_at = monotonic()
        return self._checked_folder()

    def _checked_folder(self) -> Path:
        if self._id and (found := record_if_any(self.folder)) and self._id not in found.ids:
            raise ConfigError(
                f"{self.folder} now holds another run. The one that was opened has been moved or deleted."
            )
        return self.folder

    @property
    def status(self) -> str:
        """running, finished, interrupted or failed. A run that was killed counts as interrupted."""
        return current_record(self._own_folder).status

    @property
    def is_live(self) -> bool:
        """Whether a process has the run. Unlike `status`, it covers a resume that has yet to take a step."""
        return is_locked(self._own_folder)

    @property
    def config(self) -> dict[str, Any]:
        """The resolved config as config.yaml has it, with the plugins' sections, and without keys and tokens."""
        config: dict[str, Any] = read_config(self._own_folder).plain()
        return config

    @property
    def metrics(self) -> dict[str, float]:
        """The latest value of each metric."""
        return caught_up(folder := self._own_folder, read_record(folder)).metrics

    @property
    def best(self) -> dict[str, Any] | None:
        """The `monitor`, `mode`, `value`, `stage` and `step` of best.ckpt."""
        best = read_record(self._own_folder).best
        return best.model_dump() if best else None

    @property
    def kept_scores(self) -> dict[str, dict[str, Any]]:
        """By monitor, the `mode` and best `value` of best.ckpt and of each ModelCheckpoint of the user's."""
        kept = read_record(self._own_folder).kept_scores
        return {monitor: {"mode": each.mode, "value": each.value} for monitor, each in kept.items()}

    @property
    def record(self) -> dict[str, Any]:
        """All of run.json, such as `step`, `error`, `stages` and `parent`."""
        return current_record(self._own_folder).model_dump()

    @property
    def components(self) -> list[dict[str, Any]]:
        """What each slot has resolved to: its `slot`, `stage`, `name`, `target`, `plugin`, `versions` and `options`."""
        return [each.model_dump() for each in read_record(self._own_folder).components]

    @property
    def parent(self) -> Run | None:
        """The run that this one is a branch of, also if it has moved within the work_dir. None if it is gone."""
        return Run(folder) if (folder := parent_of(self._own_folder)) else None

    @property
    def history(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl."""
        return read_history(self._own_folder)

    @property
    def attempts(self) -> list[dict[str, Any]]:
        """Each process that has trained the run: its `status`, its steps, and its `seconds` by cause."""
        return [each.model_dump() for each in read_attempts(self._own_folder)]

    def checkpoints(self) -> list[SavedCheckpoint]:
        """Those in checkpoints/ that show that this run wrote them, and are not sharded. It needs no torch.

        Each has its `file`, `stage` and `step`, the `best_files` as of then, and `damage`, which reads all of it.
        """
        record, files = read_record(self._refreshed_folder()), sorted(self.folder.glob("checkpoints/*.ckpt"))
        return [found for file in files if (found := own_checkpoint(file, record))]

    def locked(self) -> AbstractContextManager[None]:
        """Within the block nothing can train the run, so its files may be changed. A live one raises `ConfigError`."""
        return locked(self._refreshed_folder(), may_delete=True)

    def request(self, action: Action, *, steps: int | None = None, timeout: float | None = None) -> dict[str, Any]:
        """Have the live run `save`, `validate`, `stop`, or `profile` so many `steps`, and wait for its answer.

        That has the `step`, and the `file`, the `metrics` or the `seconds` by part. A run that is not live raises
        `ConfigError`. One that cannot do it, ends first, or takes longer than `timeout` seconds raises `RunFailed`.
        """
        if action not in get_args(Action):
            raise ConfigError(f"a run cannot be asked to {action!r}. {suggest(action, get_args(Action))}")
        if steps is not None and (action != "profile" or steps < 1):
            raise ConfigError(f"steps is {steps}, and says how long a profile is. Give it only there, as 1 or more.")
        answer = ask(self._refreshed_folder(), action, steps or PROFILED_STEPS, timeout)
        if answer.get("file"):
            file = self.folder / answer["file"]
            answer["file"] = address_of(file) if mirror_of(file) else file
        return answer

    def load_model(self, *overrides: Override, checkpoint: CheckpointName = None) -> torch.nn.Module:
        """The user's own model with a checkpoint's weights, on the CPU and in eval mode.

        `checkpoint` is `best`, `last` or a path. By default it is the best, or the last where there is no best.
        """
        from trainrig._stages.evaluation.evaluate import load_model

        plan = evaluation_plan(self._refreshed_folder(), self._tree, overrides, "load_model")
        return load_model(plan, self.folder, choose_checkpoint(self.folder, checkpoint))

    def example_call(self, *overrides: Override) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
        """How the model is called for one real batch, on the CPU: `(name, args, kwargs)`.

        `name` is empty, unless the model is a LightningModule with no `forward` for it. It is then a submodule's.
        """
        from trainrig._stages.evaluation.example import example_call

        plan = evaluation_plan(self._refreshed_folder(), self._tree, overrides, "example_call")
        return example_call(plan, self.folder)

    def validate(self, *overrides: Override, checkpoint: CheckpointName = None) -> dict[str, float]:
        """The metrics on the validation sets."""
        metrics: dict[str, float] = self._evaluate("validate", overrides, checkpoint)
        return metrics

    def test(self, *overrides: Override, checkpoint: CheckpointName = None) -> dict[str, float]:
        """The metrics on the test set. Those of the run as it is, with no overrides, go into run.json too."""
        step = read_record(self._refreshed_folder()).saved_step
        metrics: dict[str, float] = self._evaluate("test", overrides, checkpoint)
        if not overrides and checkpoint is None and (existing_world() or World()).is_rank_zero:
            try:
                with nullcontext() if has_just_ended_here(self.folder) else locked(self.folder):
                    if (record := read_record(self._own_folder)).saved_step != step:
                        raise ConfigError("the run has been trained further meanwhile.")
                    record.metrics |= metrics
                    record.write(self.folder)
            except (ConfigError, RunFailed, OSError) as error:
                notice(f"The test metrics are not recorded in run.json: {error}")
        return metrics

    def predict(
        self,
        *overrides: Override,
        checkpoint: CheckpointName = None,
        output: str | os.PathLike[str] | None = None,
        keep: str | Sequence[str | int] = (),
        probabilities: bool | str = False,
    ) -> Any:
        """One prediction for each sample, in the data set's order: a tensor, or whatever the model gives.

        With `output`, they go to that file as for `engine predict`, and its path is returned. `keep` has keys of the
        batch, and makes the result a dict with their values too. `probabilities` is True, or else "softmax" or
        "sigmoid" where the run's loss does not tell.
        """
        file = None if output is None else _writable(Path(output))
        keys = list(dict.fromkeys(map(str, [keep] if isinstance(keep, str | int) else keep)))
        if keys and file and file.suffix.lower() == ".npy":
            raise ConfigError("--keep: a .npy file holds one array, and no columns. Write .parquet, .csv or .jsonl.")
        if probabilities not in (False, True, "softmax", "sigmoid"):
            raise ConfigError(f"--activation: there is no {probabilities!r}. Use softmax or sigmoid.")
        return self._evaluate("predict", overrides, checkpoint, output=file, keep=keys, probabilities=probabilities)

    def _evaluate(self, job: Job, overrides: tuple[Override, ...], checkpoint: CheckpointName, **more: Any) -> Any:
        plan = evaluation_plan(self._refreshed_folder(), self._tree, overrides, job)
        choice = choose_checkpoint(self.folder, checkpoint)
        if output := more.get("output"):
            _refuse_input(output, plan.tree, choice.file)
        return launch(plan, f"trainrig._stages.evaluation.evaluate:{job}", folder=self.folder, choice=choice, **more)


def _writable(file: Path) -> Path:
    """Refuse a bad output path before the predictions are computed, which may take long."""
    if file.suffix.lower() not in _OUTPUT_SUFFIXES or file.is_dir():
        raise ConfigError(f"--output: {file} should be a file whose name ends in {', '.join(_OUTPUT_SUFFIXES)}.")
    if file.suffix.lower() == ".parquet" and find_spec("pyarrow") is None:
        raise ConfigError("--output: writing Parquet needs pyarrow: pip install pyarrow")
    refuse_own_file(file, "--output")
    folder = nearest_folder(file)
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ConfigError(f"--output: cannot write in {folder}.")
    return file


def _refuse_input(file: Path, config: Node, checkpoint: Path) -> None:
    """Predictions replace earlier ones, and never what they are made from. A writer's own path may be in the config."""
    inputs = [node.value for path, node in config.walk() if {"data", "model", "start_from"} & set(path[:3])]
    for each in (str(checkpoint), *inputs) if file.exists() else ():
        if isinstance(each, str) and os.path.isfile(each) and file.samefile(each):
            raise ConfigError(f"--output: {file} is an input of this command, and is left as it is. Give another path.")
    if not is_replaceable(file):  # A data set may read any file, whatever the config names.
        raise ConfigError(
            f"--output: {file} exists and is not known as an earlier output, so it is left as it is. Remove it, or "
            "give another path."
        )
