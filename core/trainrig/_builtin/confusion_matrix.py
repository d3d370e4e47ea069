"""Logs the confusion matrix of the first validation set as an image."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from PIL import Image, ImageDraw, ImageFont

from trainrig import ConfigError, log_image

_OUTPUT_KEYS = ("output", "logits", "preds", "predictions")
_TARGET_KEYS = ("target", "targets", "labels")


class ConfusionMatrix(Callback):
    def __init__(self, class_names: Sequence[str] | None, normalize: bool) -> None:
        self._names, self._normalize = class_names, normalize
        self._pairs: Counter[tuple[int, int]] = Counter()
        """How often each (true, predicted) has occurred, where a single score for two classes is a probability."""
        self._logit_pairs: Counter[tuple[int, int]] = Counter()
        """The same, where it is a logit. Only all batches together show which of the two it is."""
        self._has_logits = False

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pairs, self._logit_pairs, self._has_logits = Counter(), Counter(), False

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if dataloader_idx != 0:
            return
        output, target = _output_and_target(trainer, pl_module, outputs, batch)
        if not output.is_floating_point():
            self._pairs += _count_pairs(target, output)
        elif output.numel() != target.numel():
            axis = 1 if output.shape[2:] == target.shape[1:] else -1
            self._pairs += _count_pairs(target, output.argmax(axis), output.shape[axis])
        else:
            self._pairs += _count_pairs(target, output > 0.5, 2)
            self._logit_pairs += _count_pairs(target, output > 0, 2)
            self._has_logits |= bool(((output < 0) | (output > 1)).any())

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        own = self._pairs, self._logit_pairs, self._has_logits
        ranks: list[Any] = [own] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(ranks, own)
        plain, by_logits, has_logits = zip(*ranks, strict=True)
        pairs: Counter[tuple[int, int]] = sum(by_logits if any(has_logits) else plain, Counter())
        classes = max(map(max, pairs), default=0) + 1
        if self._names and classes > len(self._names):
            raise ConfigError(f"confusion_matrix: class_names has {len(self._names)} names for {classes} classes.")
        names = self._names or [str(number) for number in range(classes)]
        self.counts = torch.zeros(len(names), len(names), dtype=torch.int64)
        """Rows are the true classes, columns the predicted ones."""
        for (true, predicted), count in pairs.items():
            self.counts[true, predicted] = count
        log_image(trainer, "val/confusion_matrix", _drawn(self.counts, names, self._normalize))


def _output_and_target(trainer: Trainer, module: LightningModule, outputs: Any, batch: Any) -> tuple[Any, Any]:
    if isinstance(outputs, Mapping):
        output, target = (
            next((outputs[k] for k in keys if k in outputs), None) for keys in (_OUTPUT_KEYS, _TARGET_KEYS)
        )
        if isinstance(output, torch.Tensor) and isinstance(target, torch.Tensor):
            return output, target
    if isinstance(batch, list | tuple) and len(batch) == 2 and type(module).forward is not LightningModule.forward:
        with trainer.precision_plugin.val_step_context():
            return module(batch[0]), batch[1]
    raise ConfigError("confusion_matrix needs validation_step to return {'output': ..., 'target': ...}.")


def _count_pairs(target: torch.Tensor, predicted: torch.Tensor, classes: float = math.inf) -> Counter[tuple[int, int]]:
    """A target that is none of the model's classes, such as -100 or 255, marks a position to ignore."""
    both = torch.stack([target.flatten().long(), predicted.flatten().long()])
    counted = (both[0] >= 0) & (both[0] < classes)
    pairs, counts = both[:, counted].unique(dim=1, return_counts=True)
    return Counter(dict(zip(map(tuple, pairs.T.tolist()), counts.tolist(), strict=True)))


def _drawn(counts: torch.Tensor, names: Sequence[str], normalize: bool) -> Image.Image:
    classes, font = len(names), ImageFont.load_default(12)
    cell = max(min(40, 1200 // classes), 1)
    has_text = cell >= 30
    shares = counts / counts.sum(1, keepdim=True).clamp(min=1)
    colours = 255 - shares[..., None] * torch.tensor([225.0, 175.0, 95.0])
    grid = Image.fromarray(colours.byte().numpy()).resize((cell * classes,) * 2, Image.Resampling.NEAREST)
    labels = [" ".join(name.split())[:24] for name in names] if cell >= 12 else []
    margin = 12 + int(max((font.getlength(label) for label in labels), default=0))

    rows = Image.new("RGB", (margin, grid.height), "white")
    for index, label in enumerate(labels):
        ImageDraw.Draw(rows).text((margin - 6, (index + 0.5) * cell), label, "black", font, "rm")
    picture = Image.new("RGB", (max(margin + grid.width, 200), 20 + grid.height + margin), "white")
    picture.paste(rows, (0, 20))
    picture.paste(grid, (margin, 20))
    picture.paste(rows.rotate(90, expand=True), (margin, 20 + grid.height))
    pen = ImageDraw.Draw(picture)
    pen.text((4, 3), "rows: true, columns: predicted", "black", font)
    if not has_text:
        return picture
    for true, predicted in counts.nonzero().tolist():
        share = float(shares[true, predicted])
        text = f"{share:.2f}" if normalize else str(int(counts[true, predicted]))
        centre = (margin + (predicted + 0.5) * cell, 20 + (true + 0.5) * cell)
        pen.text(centre, text, "white" if share > 0.5 else "black", font, "mm")
    return picture
