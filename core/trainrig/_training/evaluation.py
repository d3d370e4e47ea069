"""Tests a run's weights, predicts with them, and loads them into a model."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities.model_helpers import is_overridden

from trainrig._assembly import construct
from trainrig._assembly.assembly import Assembly, build_callbacks
from trainrig._assembly.weights import load_own, users_model
from trainrig._assembly.workshop import Workshop
from trainrig._checkpoints.reading import SECTION, read_file, read_weights, refuse_damaged
from trainrig._errors import Problems
from trainrig._hardware.resolve import Hardware, one_cpu
from trainrig._plan.plan import Plan, StagePlan
from trainrig._registry.contracts import RunInfo, StageChanges
from trainrig._runs.record import check_format, read_record
from trainrig._terminal import notice
from trainrig._training.containment import contained


def test(plan: Plan, hardware: Hardware, *, folder: Path, file: Path) -> dict[str, float]:
    with _evaluation(plan, hardware, folder, file) as evaluation:
        loader, trainer = evaluation.loader("test"), evaluation.trainer
        trainer.test(evaluation.module, loader, datamodule=evaluation.data_module, verbose=False)
        return {name: float(value) for name, value in trainer.callback_metrics.items()}


def predict(plan: Plan, hardware: Hardware, *, folder: Path, file: Path) -> Any:
    with _evaluation(plan, hardware, folder, file) as evaluation:
        loader, trainer = evaluation.loader("predict"), evaluation.trainer
        found = trainer.predict(evaluation.module, loader, evaluation.data_module, return_predictions=True)
        count = len(trainer.num_predict_batches)
        own: Any = [[] for _ in range(count)] if found is None else [found] if count == 1 else found
        joined = []
        for ranks in zip(*hardware.world.gather(own), strict=True):
            # The ranks' nth batches, in the order of the ranks, are consecutive in the data set.
            joined.append(_joined([each for step in zip_longest(*ranks) for each in step if each is not None]))
        return joined[0] if count == 1 else joined


def load_model(plan: Plan, folder: Path, file: Path) -> torch.nn.Module:
    hardware = one_cpu(plan)
    with contained(plan, hardware):
        checkpoint, stage = _read(plan, file)
        module = Workshop(plan, hardware, read_record(folder).seed, throwaway=True).module(stage)
        if isinstance(model := users_model(module), LightningModule):
            if checkpoint["state_dict"].keys() - model.state_dict().keys():
                model.setup("test")  # It builds some of its layers there.
            model.configure_model()
        if dtype := _TRUE_PRECISIONS.get(str(plan.keys.precision)):
            model.to(dtype)
        load_own(checkpoint, module, with_loss=False)
        return model.eval()


_TRUE_PRECISIONS = {"64-true": torch.float64, "16-true": torch.float16, "bf16-true": torch.bfloat16}


@contextmanager
def _evaluation(plan: Plan, hardware: Hardware, folder: Path, file: Path) -> Iterator["_Evaluation"]:
    with contained(plan, hardware), tempfile.TemporaryDirectory(prefix="trainrig-") as scratch:
        checkpoint, stage = _read(plan, file)
        problems = Problems()
        for slot in (plan.model, *stage.slots()):
            with problems.gathering():
                construct.check(slot)
        problems.raise_any()
        record = read_record(folder)
        run = RunInfo(
            folder=folder,
            name=record.name,
            version=folder.name,
            id=record.id,
            seed=record.seed,
            device=hardware.device,
        )
        evaluation = _Evaluation(
            Workshop(plan, hardware, record.seed, throwaway=True),
            stage,
            run,
            StageChanges(**_changes(checkpoint, stage)),
            callbacks=[each for each in build_callbacks(plan, stage, run) if not isinstance(each, Checkpoint)],
            forced={"default_root_dir": scratch},
        )
        evaluation.checkpoint = checkpoint
        with evaluation.running():
            yield evaluation


def _changes(checkpoint: Mapping[str, Any], stage: StagePlan) -> dict[str, Any]:
    """The batch size that was found for training holds for evaluation, unless the user has just given one."""
    given = stage.tree.get("data", "batch_size")
    if SECTION not in checkpoint or (given and given.origin.source in ("override", "mapping")):
        return {}
    return checkpoint[SECTION]["stages"][-1]["changes"] or {}


def _read(plan: Plan, file: Path) -> tuple[dict[str, Any], StagePlan]:
    """A checkpoint, and the stage whose loss, metrics and data belong to it."""
    if file.suffix == ".ckpt":
        refuse_damaged(file)
        checkpoint = read_file(file)
        if isinstance(checkpoint, dict) and SECTION in checkpoint:
            check_format(checkpoint[SECTION]["format"], file)
            return checkpoint, plan.stages[min(checkpoint[SECTION]["stage"], len(plan.stages) - 1)]
        if isinstance(checkpoint, dict) and "state_dict" in checkpoint:
            return checkpoint, plan.stages[-1]
    return {"state_dict": read_weights(file, unsafe=False)}, plan.stages[-1]


class _Evaluation(Assembly):
    checkpoint: dict[str, Any]

    def loader(self, split: str) -> Any:
        """The config's loader for a split, or None if the DataModule or the LightningModule has its own."""
        holder = self.data_module or self.module
        for name in dict.fromkeys((split, "test")):
            if name != split and "test" in self.stage.splits:
                notice("There is no data.predict, so the predictions are for data.test.")
            if name in self.stage.splits:
                return self.shop.loader(self.stage, name)
            if name == split and is_overridden(f"{split}_dataloader", holder):
                return None
        raise self.stage.error(f"there are no data to {split}. Give data.{split}, as an override if need be.", "data")

    def load_weights(self) -> None:
        load_own(self.checkpoint, self.module, with_loss=True)
        if self.data_module and (state := self.checkpoint.get(type(self.data_module).__qualname__)):
            self.data_module.load_state_dict(state)


def _joined(batches: list[Any]) -> Any:
    """One prediction for each sample, in the structure that each batch's predictions have."""
    if not batches:
        return []
    first = batches[0]
    if isinstance(first, Mapping):
        return {key: _joined([batch[key] for batch in batches]) for key in first}
    if isinstance(first, tuple):
        return tuple(_joined(list(parts)) for parts in zip(*batches, strict=True))
    if type(first).__module__ == "numpy" and first.dtype.kind in "biuf":
        return _joined([torch.as_tensor(batch) for batch in batches])
    if isinstance(first, torch.Tensor):
        batches = [torch.atleast_1d(batch) for batch in batches]
        if len({batch.shape[1:] for batch in batches}) == 1:
            return torch.cat(batches)
    elif not isinstance(first, list):
        return batches
    return [sample for batch in batches for sample in batch]
