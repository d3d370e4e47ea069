"""`--from`: what a new run takes over from another, as far as the two configs tell. The parent is only read.

What only the built objects can tell is left to `Branch`, by a note in the new run's first checkpoint.
"""

import re
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import StochasticWeightAveraging

from trainrig._base.errors import ConfigError, listed
from trainrig._build.hardware import Hardware
from trainrig._build.store import reading_once
from trainrig._checkpoints import users_files
from trainrig._checkpoints.reading import intact_copy, last_checkpoint, newest_resumable, refuse_damaged
from trainrig._checkpoints.state import SECTION, BranchNote, RankState, StageState, own_state_in, state_in
from trainrig._checkpoints.store import BEST, CheckpointStore, Destination
from trainrig._checkpoints.top_k import best_in, kept_in, ranked_name
from trainrig._config.plan.plan import Plan, StagePlan
from trainrig._config.plan.slots import Slot
from trainrig._config.record import recorded
from trainrig._config.runs import config_file
from trainrig._config.runs.changes import Change, callback_ordinals, changes, namesakes_before
from trainrig._config.runs.config_file import repeatable_config
from trainrig._config.runs.parent import BranchSource
from trainrig._config.runs.request import RunRequest
from trainrig._config.runs.start_files import refuse_missing_starts, with_moved_starts
from trainrig._config.tree import Live, Node
from trainrig._folder import folder as folders
from trainrig._folder.fingerprint import fingerprint
from trainrig._folder.history import Mark
from trainrig._folder.record import Parent, StageRecord, read_record, record_if_any
from trainrig._folder.storage import address_of
from trainrig._lightning.stock_counters import is_lightnings
from trainrig._registry.registry import Registry
from trainrig._stages import resume_point
from trainrig._stages.branch_stock import translated
from trainrig._stages.inheritance import Inheritance
from trainrig._stages.resume_point import ResumePoint
from trainrig._state.module_state import BEFORE_HOOKS

_ORDER_OF_DATA = (
    r"seed|sampler|accumulate|global_batch_size|data\.(train|module|batch_size|shuffle|drop_last)"
    r"|trainer\.(limit_train_batches|overfit_batches|use_distributed_sampler)"
)
_MEANING_OF_SCORES = r"seed|weight_by|data\.(module|val\w*|collate|target_key|input_keys)|trainer\.limit_val_batches"
_IN_A_STAGE = re.compile(r"stages\[(\d+)]\.(.*)")


def find_branch_point(plan: Plan, hardware: Hardware, store: CheckpointStore, request: RunRequest) -> ResumePoint:
    assert request.branch_of is not None
    reader = reading_once(store)
    folder, file, checkpoint = _read(reader, request.branch_of, plan.work_dir)
    if folder is None:
        return _after_stock_trainer(plan, hardware, request, file, checkpoint)
    saved, parent = own_state_in(checkpoint, file), read_record(folder)
    identity = saved.run or parent.identity()
    record = resume_point.new_record(plan, request.new_id)
    record.seed = plan.keys.seed if plan.keys.seed >= 0 else identity["seed"]
    if saved.stage >= len(plan.stages):
        raise plan.error(f"{file} is from stage {saved.stage + 1}, and this config has {len(plan.stages)}.", "stages")

    stage, before = plan.stages[saved.stage], config_file.read_config(folder).plain()
    changed = changes(before, repeatable_config(plan, record), saved.stage, plan)
    changed = with_moved_starts(changed, plan, saved.stages)
    refuse_missing_starts(plan.stages[saved.stage + 1 :])
    source = file
    if found := resume_point.before_end(reader, file, saved, stage):
        checkpoint = reader.read(source := found[0])
        saved = own_state_in(checkpoint, source)
    saved = _reopened(saved, plan, changed)
    first = resume_point.first_unfinished_stage(plan, saved, changed)
    if first == len(plan.stages) and any(not change.allowed for change in changed):
        raise ConfigError(
            f"{folder} had no steps left at step {saved.step}, so these changes would have no effect: "
            f"{listed(changed)}. Raise max_epochs or max_steps, or give an earlier checkpoint."
        )

    note = BranchNote(changed=_keys_of_stage(changed, stage.index), kept=["the weights", "the step", "the history"])
    note.scores_compare = not note.has(f"{_MEANING_OF_SCORES}|loss")
    saved, ranked = _with_ranking(saved, note, store, folder, (file, source), is_over=first > stage.index)
    if first == stage.index:
        saved = _with_changes(saved, note, stage, before, repeatable_config(plan, record), plan.registry)
    begun = [each.model_copy(update={"name": plan.stages[index].name}) for index, each in enumerate(saved.stages)]
    saved = replace(saved, stages=begun, run=record.identity(), branch=note if first == stage.index else None)

    record.parent = Parent(folder=address_of(folder), id=parent.id, checkpoint=address_of(file), step=saved.step)
    record.parent_fingerprint, record.first_builds = fingerprint(file), parent.first_builds
    record.stages = [*begun, *(StageRecord(name=each.name) for each in plan.stages[len(begun) :])]
    record.step = record.saved_step = saved.step
    record.best = best_in(saved.ranking)
    files = [(checkpoint | {SECTION: saved.as_section()}, Destination(step=saved.step, last=True))]
    for other, destination in ranked:  # They are for their weights: no resume may fall back on the parent's state.
        files.append((other | {SECTION: other[SECTION] | {"run": saved.run, "resumable": False}}, destination))
    mark = Mark(**saved.history) if saved.history else None
    account = [f"changed: {change}" for change in changed] + (note.account() if saved.branch is None else [])
    remarks = [*_unused(changed, first), *resume_point.remarks_on(plan, hardware, folder, changed, saved, first)]
    inheritance = Inheritance(folder, saved.step, mark, files)
    return ResumePoint(record, stage=first, remarks=tuple(remarks), inheritance=inheritance, account=tuple(account))


def _after_stock_trainer(
    plan: Plan, hardware: Hardware, request: RunRequest, file: Path, checkpoint: dict[str, Any]
) -> ResumePoint:
    refuse_missing_starts(plan.stages)
    record = resume_point.new_record(plan, request.new_id)
    saved = replace(translated(checkpoint, file, plan.stages[0], hardware.world.size), run=record.identity())
    record.parent_fingerprint = fingerprint(file)
    place = address_of(file)
    record.parent = Parent(folder=place, id=record.parent_fingerprint, checkpoint=place, step=saved.step)
    record.stages[:1] = saved.stages
    record.step = record.saved_step = saved.step
    files = [(checkpoint | {SECTION: saved.as_section()}, Destination(step=saved.step, last=True))]
    return ResumePoint(record, inheritance=Inheritance(None, saved.step, None, files))


def _read(store: CheckpointStore, source: BranchSource, work_dir: Path) -> tuple[Path | None, Path, dict[str, Any]]:
    """The parent's folder, or None if the stock Trainer wrote the checkpoint, and its file and contents."""
    folder, file = source.folder, source.checkpoint
    weights_only = "To start from its weights alone, write start_from={}."
    if file is None:
        assert folder is not None
        if read_record(folder).saved_step:
            file = last_checkpoint(store, folder)
        elif (file := newest_resumable(store, folder / "checkpoints")) is None:
            raise ConfigError(f"{folder} has no checkpoint, so there is nothing to start from.")
    elif file.suffix != ".ckpt" and not zipfile.is_zipfile(file):
        raise ConfigError(f"--from takes a run or a Lightning checkpoint. {weights_only.format(file)}")
    else:
        refuse_damaged(store, file)
    checkpoint = store.read(file, lazily=False)
    saved = state_in(checkpoint, file)
    if saved is None:
        if not is_lightnings(checkpoint):
            raise ConfigError(f"{file} is no Lightning checkpoint. {weights_only.format(file)}")
        if users_files.written_at(checkpoint):
            raise ConfigError(
                f"{file} is from a ModelCheckpoint within a run, and has only part of that run's state. Give the run, "
                f"or a file in its checkpoints folder. {weights_only.format(file)}"
            )
        return None, file, checkpoint
    if not saved.resumable:
        raise ConfigError(f"{file} holds weights, but no place to go on from. {weights_only.format(file)}")
    holder = record_if_any(folder) if folder else None
    if saved.run and (holder is None or saved.run["id"] not in holder.ids):
        folder = next((each for each in folders.runs_under(work_dir) if folders.id_of(each) == saved.run["id"]), None)
    if folder is None:
        raise ConfigError(
            f"the run that wrote {file} is not in {work_dir}, and only its config.yaml can tell what has changed. "
            f"Put the file into that run's folder. {weights_only.format(file)}"
        )
    return folder, file, checkpoint


def _keys_of_stage(changed: list[Change], index: int) -> list[str]:
    """Those that a resume would refuse, without the stage in their names."""
    keys = []
    for change in changed:
        match = _IN_A_STAGE.fullmatch(change.key)
        if not change.allowed and (match is None or int(match[1]) == index):
            keys.append(match[2] if match else change.key)
    return keys


def _unused(changed: list[Change], first: int) -> list[str]:
    places = [(change, _IN_A_STAGE.fullmatch(change.key)) for change in changed]
    ahead = {match[2] for _, match in places if match and int(match[1]) >= first}
    behind = [each.key for each, match in places if match and not each.allowed and match[2] not in (*ahead, "name")]
    return [f"Earlier stages are not trained again, so this has no effect there: {listed(behind)}"] if behind else []


def _reopened(saved: StageState, plan: Plan, changed: list[Change]) -> StageState:
    """A run that was stopped early goes on once something is changed."""
    record, stage = saved.stages[-1], plan.stages[saved.stage]
    is_changed = any(not each.allowed or resume_point.is_length(each) for each in changed)
    is_last = stage is plan.stages[-1]
    if not (changed if saved.end_reason else saved.should_stop and is_last and is_changed):
        return saved
    ended_by = None if resume_point.is_below_limits(stage, record, saved.epoch) else "max_epochs"
    stages = [*saved.stages[:-1], record.model_copy(update={"ended_by": ended_by})]
    return replace(saved, stages=stages, should_stop=False, end_reason=None)


def _with_ranking(
    saved: StageState,
    note: BranchNote,
    store: CheckpointStore,
    folder: Path,
    given: tuple[Path, ...],
    *,
    is_over: bool,
) -> tuple[StageState, list[tuple[dict[str, Any], Destination]]]:
    """The run's best so far comes along, and the stage's, from which the next may start. The other top k do not."""
    best, kept = best_in(saved.ranking), kept_in(saved.ranking)[:1]
    if best is None:
        ranking: dict[str, Any] = {"best": None} if note.has("checkpoint") else saved.ranking
        return replace(saved, ranking=ranking | {"kept": []}), []
    measure = best.monitor.partition("/")[2].partition("/")[0]
    computed_by = "loss" if measure in ("loss", "perplexity") else re.escape(f"metrics.{measure}")
    compares = not note.has(f"{_MEANING_OF_SCORES}|checkpoint|{computed_by}")
    best_name = ranked_name(best.stage, best.step)
    wanted = [best_name] if compares else []
    wanted += [each.file for each in kept if compares or is_over]
    found = {name: each for name in set(wanted) if (each := _ranked(store, folder / "checkpoints", name, given))}
    has_best = compares and best_name in found
    if has_best:
        note.kept.append("the best so far")
    else:
        reason = "the parent no longer has that checkpoint" if compares else "it is measured otherwise now"
        note.reset.append(f"the best so far, as {reason}")
    ranking = saved.ranking if compares else {}
    ranking = ranking | {"kept": [tuple(each) for each in kept if each.file in found]}
    ranking["best"] = best.model_dump() if has_best else None
    files = [
        (each, Destination(step=saved.step, last=False, ranked=name, best=has_best and name == best_name))
        for name, each in found.items()
    ]
    return replace(saved, ranking=ranking), files


def _ranked(store: CheckpointStore, folder: Path, name: str, given: tuple[Path, ...]) -> dict[str, Any] | None:
    own = intact_copy(store, folder / name, name)
    for file in (own, *given) if own else given:
        checkpoint: dict[str, Any] = store.read(file)
        state = own_state_in(checkpoint, file)
        is_as_scored = file == own or file.name in (name, BEST) or not state.stages[-1].ended_by  # See `on_train_end`.
        if is_as_scored and name.endswith(f"-step{state.step}.ckpt"):
            return checkpoint
    return None


def _with_changes(
    saved: StageState,
    note: BranchNote,
    stage: StagePlan,
    before: Mapping[str, Any],
    now: Mapping[str, Any],
    registry: Registry,
) -> StageState:
    if stage.weights and note.has("start_from"):
        raise stage.error("--from gives the weights. Remove one of the two.", "start_from")
    if note.has("callbacks"):
        _match_callbacks(note, stage, before, now, registry)
    record, ranks = saved.stages[-1], saved.ranks
    if note.has("loss"):
        ranks = [replace(rank, module=_without_loss(rank.module), losses=[]) for rank in ranks]
    if note.has(r"callbacks|data\.module"):
        ranks = [replace(rank, components={}) for rank in ranks]
    if note.has("seed"):
        ranks = [replace(rank, rng={}) for rank in ranks]
        note.reset.append("the generators, by the new seed")
    is_prepared_anew = record.changes is not None and note.has(r"callbacks|accumulate|data\.batch_size")
    # SWA takes the optimizer over as an epoch starts, and the parent's state of the same epoch would undo that.
    is_swa_new = any(_is_swa(stage.callbacks[index]) for index in note.new_callbacks)
    note.restarts_data = note.has(_ORDER_OF_DATA) or is_prepared_anew or (is_swa_new and saved.position is not None)
    if not note.restarts_data:
        note.kept.append("the place in the data")
        return replace(saved, ranks=ranks)
    how = "begins" if saved.position is None else "begins again"
    note.reset.append(f"the place in the data: epoch {saved.epoch + 1} {how}")
    record = record.model_copy(update={"epochs": saved.epoch, "changes": None if is_prepared_anew else record.changes})
    if note.has(r"accumulate|global_batch_size|data\.batch_size"):  # They are meant for the processes of the branch.
        record.first_processes = None
    return replace(saved, ranks=list(map(_between_epochs, ranks)), position=None, stages=[*saved.stages[:-1], record])


def _match_callbacks(
    note: BranchNote, stage: StagePlan, before: Mapping[str, Any], now: Mapping[str, Any], registry: Registry
) -> None:
    """Note which callbacks are new, and which have moved. Each of the parent's goes to the first that equals it."""
    names, matched = [_recorded_name(slot, registry) for slot in stage.callbacks], []
    for index, slot in enumerate(stage.callbacks):
        if slot.brought_by and slot.same_usage():
            continue
        ordinals = callback_ordinals(before, now, stage.index, names[index], recorded(slot.args), registry)
        if not (free := [each for each in ordinals if (names[index], each) not in matched]):
            note.new_callbacks.append(index)
            continue
        matched.append((names[index], free[0]))
        if distance := namesakes_before(names, index) - free[0]:
            note.moved_callbacks.append((index, distance))


def _recorded_name(slot: Slot, registry: Registry) -> Any:
    if slot.entry:
        return registry.unique_name(slot.entry)
    return recorded(Node(slot.target, slot.origin)) if isinstance(slot.target, Live) else slot.name


def _is_swa(slot: Slot) -> bool:
    target = slot.load()
    return issubclass(target if isinstance(target, type) else type(target), StochasticWeightAveraging)


def _between_epochs(rank: RankState) -> RankState:
    before_hooks = {key: each for key, each in rank.module.get(BEFORE_HOOKS, {}).items() if key != "epoch"}
    return replace(rank, feeds=[], sums={}, epoch_rng=None, module=rank.module | {BEFORE_HOOKS: before_hooks})


def _without_loss(module: Mapping[str, Any]) -> dict[str, Any]:
    return {
        part: {name: value for name, value in values.items() if name.partition(".")[0] != "loss"}
        if isinstance(values, dict)
        else values
        for part, values in module.items()
    }
