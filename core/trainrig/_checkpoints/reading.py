"""Reads files of weights, and picks among a run's checkpoints.

A file's name proves nothing, as files get copied between runs. So wherever the engine picks one by itself, it checks
that the file is whole, that this run wrote it, and that it holds the step which is wanted.
"""

import re
import stat
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from trainrig._base.errors import ConfigError, listed
from trainrig._base.terminal import notice
from trainrig._checkpoints import pretrained
from trainrig._checkpoints.state import StageState, own_state_in
from trainrig._checkpoints.store import BEST, LAST, PREVIOUS, CheckpointStore, Damaged
from trainrig._checkpoints.top_k import best_in, kept_in, ranked_name
from trainrig._folder.checkpoint_choice import Choice
from trainrig._folder.record import RunRecord, read_record, record_if_any


def refuse_damaged(store: CheckpointStore, path: Path) -> None:
    if damage := store.damage(path):
        raise Damaged(f"{path} is damaged: {damage}. {_how_to_mend(path)}")


def read_state(store: CheckpointStore, path: Path) -> StageState:
    return own_state_in(store.read(path), path)


def read_weights(store: CheckpointStore, path: Path) -> dict[str, Any]:
    """One of our checkpoints or a Lightning one as it is, and any other weights under the key `state_dict`."""
    if path.name.endswith(pretrained.INDEX):
        shards = [read_weights(store, file)["state_dict"] for file in pretrained.shards_of(path)]
        return {"state_dict": {key: value for shard in shards for key, value in shard.items()}}
    if path.suffix == ".safetensors":
        try:
            return {"state_dict": safetensors.torch.load_file(path)}
        except safetensors.SafetensorError as error:
            raise ConfigError(f"{path} is damaged: {error}.") from None
    if path.suffix != ".ckpt" and zipfile.is_zipfile(path):  # A .ckpt has been checked by whoever chose it.
        refuse_damaged(store, path)
    found = store.read(path)
    if isinstance(found, torch.nn.Module):
        return {"state_dict": found.state_dict()}
    if isinstance(found, dict) and isinstance(found.get("state_dict"), Mapping):
        return found
    for key in ("model_state_dict", "model"):
        if isinstance(found, Mapping) and isinstance(found.get(key), Mapping):
            found = found[key]
            break
    if not isinstance(found, Mapping) or not any(isinstance(value, torch.Tensor) for value in found.values()):
        raise ConfigError(f"{path} holds no state dict.")
    return {"state_dict": found}


def chosen_file(store: CheckpointStore, choice: Choice) -> tuple[Path, bool]:
    """The file that a choice stands for, and whether the run's last was taken because it has no best."""
    if choice.kind == "named":
        if choice.file.suffix == ".ckpt":
            refuse_damaged(store, choice.file)
        return choice.file, False
    if choice.kind != "last" and (best := best_checkpoint(store, choice.folder)):
        return best.resolve(), False
    return last_checkpoint(store, choice.folder).resolve(), choice.kind != "last"


def best_checkpoint(store: CheckpointStore, run_folder: Path) -> Path | None:
    """best.ckpt, or another file with the same weights. None if the run has no best."""
    record, file = read_record(run_folder), run_folder / "checkpoints" / BEST
    # run.json is written after the checkpoints, so it lags behind in a run that is training or was killed.
    best, is_open = record.best, record.status != "finished"
    if best is None and not is_open:
        return None
    found, reached = _own_state(store, file, record), max(record.saved_step, best.step if best else 0)
    if is_open and isinstance(found, StageState) and _is_new_best(found) and found.step >= reached:
        return file
    if best is None:
        return None

    def is_wanted(state: StageState) -> bool:
        return state.step == best.step and best_in(state.ranking) == best

    if isinstance(found, StageState):
        if is_wanted(found):
            return file
        found = f"{file} is not the best of step {best.step} that run.json records: it is from step {found.step}."
    if copy := _scored_copy(store, file, ranked_name(best.stage, best.step), record, is_wanted):
        return _standing_in(copy, found)
    raise Damaged(f"{found} No other file has those weights. {_how_to_mend(file)}")


def last_checkpoint(store: CheckpointStore, run_folder: Path) -> Path:
    """last.ckpt, or another file with the same state. Unlike a resume, it never settles for an earlier step."""
    record, file = read_record(run_folder), run_folder / "checkpoints" / LAST
    found = _own_state(store, file, record)
    if isinstance(found, StageState):
        if found.step >= record.saved_step:
            return file
        found = f"{file} is from step {found.step}, and run.json records that step {record.saved_step} was saved."
    ends = {each.name: each.ended_by for each in record.stages}
    copies = [*file.parent.glob(f"*-step{record.saved_step}.ckpt"), file.with_name(BEST), file.with_name(PREVIOUS)]
    for copy, state in _own_states(store, copies, record):
        stage = state.stages[-1]  # A stage is saved again if its `on_train_end` may have changed the weights.
        if state.step == record.saved_step and state.resumable and stage.ended_by == ends.get(stage.name):
            return _standing_in(copy, found)
    raise Damaged(f"{found} No other file has those weights. {_how_to_mend(file)}")


def newest_resumable(store: CheckpointStore, folder: Path) -> Path | None:
    """The newest checkpoint that a run can resume from, or None if it has written none."""
    numbered = [(int(m[1]), file) for file in folder.glob("*.ckpt") if (m := re.search(r"-step(\d+)$", file.stem))]
    candidates = [folder / LAST, folder / PREVIOUS, *(file for _, file in sorted(numbered, reverse=True))]
    record, problems = record_if_any(folder.parent), []
    for file in (file for file in [*candidates, folder / BEST] if _is_file(file)):
        state = _state_or_damage(store, file)
        if isinstance(state, str):
            problems.append(state)
        elif not _is_own(state, record):
            problems.append(_foreign(file))
            if file.name == LAST:  # Someone has put it there to go on from it, so falling back would be a guess.
                raise ConfigError(
                    f"{_foreign(file)} Move it away to go on from this run's own checkpoints, or start a new run "
                    "from its weights, with start_from."
                )
        elif state.resumable:
            if file.name != LAST:
                notice(f"{problems[0] if problems else f'{folder / LAST} is missing.'} Falling back on {file.name}.")
            return file
    if problems:
        raise ConfigError(*problems, "No checkpoint is left to resume from. Start a new run, without --resume.")
    return None


def previous_in_stage(store: CheckpointStore, last: Path, stage: int) -> tuple[Path, StageState] | None:
    """The checkpoint before the last one, if that stage could go on from it."""
    file, record = last.with_name(PREVIOUS), record_if_any(last.parent.parent)
    found = _own_state(store, file, record)
    if isinstance(found, str):
        step = read_state(store, last).step
        copies = _own_states(store, last.parent.glob(f"*-step{step}.ckpt"), record)
        if copy := next((each for each in copies if each[1].step == step and each[1].resumable), None):
            file, found = copy
        elif file.exists():
            raise Damaged(
                f"{found} A longer stage goes on from it if on_train_end has changed the weights, as weight averaging "
                f"does. Restore it, or delete it to go on from {last.name}."
            )
        else:
            return None
    return (file, found) if found.stage == stage and found.resumable and not found.stages[-1].ended_by else None


def intact_copy(store: CheckpointStore, file: Path, ranked: str) -> Path | None:
    """`file` if it holds the checkpoint that was ranked under the name `ranked`, or else another file that does."""
    record, step = record_if_any(file.parent.parent), int(ranked.removesuffix(".ckpt").rpartition("-step")[2])
    found = _own_state(store, file, record)
    if isinstance(found, StageState) and found.step == step:
        return file
    copy = _scored_copy(store, file, ranked, record, lambda state: state.step == step)
    if isinstance(found, str):
        return copy and _standing_in(copy, found)
    if file.name == BEST and found.step > step and _is_new_best(found):
        return copy or file  # Nothing is damaged: the run goes on from before this score, and will reach it again.
    return copy and _standing_in(copy, f"{file} is from step {found.step}, and should be from step {step}.")


def _scored_copy(
    store: CheckpointStore, file: Path, ranked: str, record: RunRecord | None, is_wanted: Callable[[StageState], bool]
) -> Path | None:
    copies = [file.with_name(name) for name in (ranked, BEST, PREVIOUS, LAST) if name != file.name]
    for copy, state in _own_states(store, copies, record):
        # The other two may be from before the validation, or from after an `on_train_end` that changed the weights.
        is_as_scored = not state.stages[-1].ended_by and any(each.file == ranked for each in kept_in(state.ranking))
        if is_wanted(state) and (copy.name in (ranked, BEST) or is_as_scored):
            return copy
    return None


def _standing_in(copy: Path, problem: str) -> Path:
    notice(f"{problem} {copy.name} has the right weights, and is used.")
    return copy


def _is_new_best(state: StageState) -> bool:
    best = best_in(state.ranking)
    return best is not None and best.step == state.step


def _is_own(state: StageState, record: RunRecord | None) -> bool:
    """Without a record there is nothing to compare with."""
    if record is None:
        return True
    if state.run:
        return record.is_same_run(state.run)
    # The first release's checkpoints do not name their run. They count as its own unless they contradict the record.
    best, recorded = best_in(state.ranking), record.best
    if best and recorded and best.step == recorded.step and best.value != recorded.value:
        return False
    is_trained_by_later_release = record.config_checksum is not None
    return not (is_trained_by_later_release and state.step > record.saved_step)


def _own_states(
    store: CheckpointStore, files: Iterable[Path], record: RunRecord | None
) -> Iterator[tuple[Path, StageState]]:
    for file in files:
        if isinstance(state := _own_state(store, file, record), StageState):
            yield file, state


def _own_state(store: CheckpointStore, file: Path, record: RunRecord | None) -> StageState | str:
    """The state in one of the run's own checkpoints, or what is wrong with the file."""
    state = _state_or_damage(store, file) if _is_file(file) else f"{file} is damaged or missing."
    return state if isinstance(state, str) or _is_own(state, record) else _foreign(file)


def _is_file(path: Path) -> bool:
    """From Python 3.14 on, `is_file` would also deny one that is only out of reach."""
    try:
        return stat.S_ISREG(path.stat().st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False


def _state_or_damage(store: CheckpointStore, file: Path) -> StageState | str:
    if damage := store.damage(file):
        return f"{file} is damaged: {damage}."
    try:
        return read_state(store, file)
    except Damaged as error:
        return str(error)


def _foreign(file: Path) -> str:
    return f"{file} was written by another run than the one in run.json."


def _how_to_mend(file: Path) -> str:
    others = sorted(each.name for each in file.parent.glob("*.ckpt") if not (file.exists() and each.samefile(file)))
    return f"Restore it, or name another: {listed(others)}." if others else "Restore it from a copy."


def as_last(store: CheckpointStore, checkpoint: Path) -> Path:
    """After a fallback, put the damaged last.ckpt aside, so that it never becomes previous.ckpt."""
    last = checkpoint.with_name(LAST)
    if checkpoint != last:
        if last.exists():
            last.replace(last.with_name(f"{LAST}.damaged"))
        store.copy(checkpoint, last)
    return last
