"""The LightningModule around a plain nn.Module, its loss and its metrics."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch.utils._pytree import tree_leaves
from typing_extensions import override

from trainrig._base.errors import ConfigError
from trainrig._base.signatures import signature
from trainrig._build.counting import LossCounter, WeightBy, counts_tokens, samples_in
from trainrig._build.loss_state import FIRST_LOSS_STATE, digests
from trainrig._build.precision import cast_floats, in_full_precision, in_one_precision, widened
from trainrig._build.reductions import Count, ScalarCalls
from trainrig._build.seq2seq import decoding_for, encoder_decoders_in
from trainrig._build.tally import Tally
from trainrig._ranks.world import World

_TARGET_KEYS = ("target", "labels", "label", "y")
_BATCH_LENGTH = "trainrig_batch_length"
_TARGET_PLACE = "trainrig_target_place"
_NO_CONTEXT = nullcontext()


class PlainModule(LightningModule):
    predicts_test_set = False
    """The batches to predict on are then known to have targets."""
    skips_count = False
    """Whether a step of one batch needs no count, since there is no other rank or their shares are known."""
    half_dtype: torch.dtype | None = None
    """The weights' dtype, where they have 16 bits. The model's inputs get it, and the targets do not."""

    def __init__(
        self,
        model: torch.nn.Module,
        loss: Callable[..., Any] | None,
        metrics: Mapping[str, Any],
        *,
        weight_by: WeightBy | None,
        set_names: Sequence[str],
        target_key: int | str | None,
        input_keys: Sequence[int | str] | None,
        channels_last: bool,
        world: World,
    ) -> None:
        super().__init__()
        self.model = model.train()  # Its checkpoints are of train mode, in which some layers hold other weights.
        self.loss = loss
        self.metrics_by_name = dict(metrics)
        self.first_loss_state = digests(loss)
        self.weight_by = weight_by
        self.counter = LossCounter(loss, weight_by)
        self._set_names, self._target_key, self._input_keys = set_names, target_key, input_keys
        self._channels_last, self._world = channels_last, world
        self._encoder_decoders = encoder_decoders_in(model)
        self._tallies: list[Tally] = []
        self._withheld: set[str] = set()
        self.counts: list[Count | None] = []
        """The latest training batch's count, until it is taken. None stands for a loss that is a sum."""
        self._batch_length: int | None = None
        """The items in a training batch, which tells whether a batch to predict on has a target."""
        self._target_place = target_key if isinstance(target_key, int) and target_key >= 0 else None
        """In a training batch that is a tuple, counted from its start."""

    @property
    def plain_model(self) -> torch.nn.Module:
        """Tells a plugin that this is the engine's wrapper, and that users know the names within `model`."""
        return self.model

    @override
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    @override
    def training_step(self, batch: Any) -> torch.Tensor:
        if self._batch_length is None and isinstance(batch, list | tuple):
            self._batch_length, self._target_place = len(batch), self._place_of_target(batch)
        if self.skips_count and self.trainer.accumulate_grad_batches == 1:
            loss, _, target = self._step(batch, None)
            return (
                loss if loss.is_cpu and not math.isnan(loss.item()) else self.counter.zero_if_of_nothing(target, loss)
            )
        calls = self.counter.calls_to_watch(has_graph=not _is_compiled(self.model))
        step = self._step(batch, calls)
        self.counts[:] = [self.counter.count(batch, step, calls)]
        return step[0]

    def with_half_inputs(self, batch: Any) -> Any:
        """In place of the precision plugin's `convert_input`, which would round the targets too."""
        targets = {id(each) for each in tree_leaves(self._target_in(batch))} if not self.trainer.predicting else set()
        assert self.half_dtype is not None
        return cast_floats(batch, self.half_dtype, but=targets)

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[_BATCH_LENGTH], checkpoint[FIRST_LOSS_STATE] = self._batch_length, self.first_loss_state
        checkpoint[_TARGET_PLACE] = self._target_place

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._batch_length = checkpoint.get(_BATCH_LENGTH)
        self._target_place = checkpoint.get(_TARGET_PLACE, self._target_place)

    @override
    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        calls = self.counter.calls_to_watch(has_graph=False)
        loss, output, target = step = self._step(batch, calls)
        output, count = widened(output), self.counter.count(batch, step, calls)
        with in_full_precision(self.device.type):
            self._tallies[dataloader_idx].add(loss, count, output, target, samples_in(batch, target))
        return {"loss": loss, "output": output, "target": target}

    @override
    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        return self.validation_step(batch, batch_idx, dataloader_idx)

    @override
    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        if not self.has_own_predict_step:
            return self.output_for(batch)
        step: Any = self.model.predict_step
        places = [each for each in signature(step).parameters.values() if each.kind <= each.POSITIONAL_OR_KEYWORD]
        return step(batch, *(batch_idx, dataloader_idx)[: max(len(places) - 1, 0)])

    @property
    def has_own_predict_step(self) -> bool:
        return hasattr(self.model, "predict_step")

    def withhold(self, keys: Sequence[str]) -> None:
        """These are in a batch to be written beside its predictions. The model gets only those that it can take."""
        if isinstance(self.model, torch.jit.ScriptModule):  # It has no signature.
            return
        parameters = signature(self.model.forward).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            self._withheld = {name for key in keys for name in (key, key.partition(".")[0])} - parameters.keys()

    def output_for(self, batch: Any) -> Any:
        """The model's output, for a batch that may have a target or not."""
        if self._input_keys:
            return _logits(self._call(*self._named_inputs(batch)))
        if isinstance(batch, Mapping):
            key = self._key_of_target(batch)
            return _logits(
                self._call_without(key, {k: x for k, x in batch.items() if k == key or k not in self._withheld})
            )
        if not isinstance(batch, list | tuple):
            return _logits(self._call(batch))
        inputs = self._without_target(batch) if self._has_target(batch) else list(batch)
        if self.loss is None and self._target_place is not None and self._target_place < len(inputs):
            inputs.insert(self._target_place, None)  # The model takes its target, and further inputs after it.
        return _logits(self._call(*inputs))

    @override
    def on_validation_start(self) -> None:
        lengths = self.trainer.num_val_batches
        self._start_tallies(self._set_names or _numbered("val", len(lengths)), lengths)

    @override
    def on_test_start(self) -> None:
        lengths = self.trainer.num_test_batches
        self._start_tallies(_numbered("test", len(lengths)), lengths)

    @override
    def on_validation_epoch_end(self) -> None:
        for tally in self._tallies:
            self.log_dict(tally.results(self._world, with_perplexity=counts_tokens(self.weight_by)), prog_bar=True)

    @override
    def on_test_epoch_end(self) -> None:
        self.on_validation_epoch_end()

    def _start_tallies(self, names: Sequence[str], lengths: Sequence[float]) -> None:
        self._tallies = [
            Tally(name, self.metrics_by_name, self.device, self.counter.labels_in, length)
            for name, length in zip(names, lengths, strict=True)
        ]

    def _step(self, batch: Any, calls: ScalarCalls | None) -> tuple[torch.Tensor, Any, Any]:
        """`calls` watches whatever computes the loss: the config's, or else the model."""
        watching = _NO_CONTEXT if calls is None else calls
        if self.loss is None:
            with watching:
                output, target = self._forward(batch)
            loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
        else:
            output, target = self._forward(batch)
            arguments = _logits(output), target
            if self.half_dtype:
                arguments = in_one_precision(arguments, self.loss, self.half_dtype)
            with watching:
                loss = self.loss(*arguments)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            found = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
            fix = "Name a loss in the config, or have the model return it."
            fix = fix if self.loss is None else "Give it a reduction."
            raise ConfigError(f"loss: it should be one number, and is {found}. {fix}")
        return loss, _logits(output), target

    def _forward(self, batch: Any) -> tuple[Any, Any]:
        """The model's output, and the target."""
        has_loss = self.loss is not None
        if isinstance(batch, list | tuple) and (len(batch) > 1 or not has_loss):
            target = batch[self._place_of_target(batch)]
            if self._input_keys:
                output = self._call(*self._named_inputs(batch))
            else:
                output = self._call(*(self._without_target(batch) if has_loss else batch))
        elif isinstance(batch, Mapping):
            key = self._key_of_target(batch)
            if key not in batch and (has_loss or self.metrics_by_name or key is not None):
                wanted = "target" if key is None else key
                raise ConfigError(f"data.target_key: the batch has no {wanted!r}. Its keys: {list(batch)}.")
            target = batch.get(key)
            if self._input_keys:
                output = self._call(*self._named_inputs(batch))
            else:
                output = self._call_without(key, batch) if has_loss else self._call(**batch)
        elif has_loss:
            raise ConfigError("loss: it needs a target, so a sample should be (input, target) or a mapping.")
        elif self._target_key is not None:
            raise ConfigError(f"data.target_key: a batch is one {type(batch).__name__}, with no target. Remove this.")
        else:
            target, output = None, self._call(*(self._named_inputs(batch) if self._input_keys else [batch]))
        return output, target

    def _target_in(self, batch: Any) -> Any:
        if isinstance(batch, Mapping):
            return batch.get(self._key_of_target(batch))
        return batch[self._place_of_target(batch)] if isinstance(batch, list | tuple) else None

    def _call_without(self, key: Any, batch: Mapping[str, Any]) -> Any:
        with decoding_for(batch.get(key), self._encoder_decoders) if self._encoder_decoders else _NO_CONTEXT:
            return self._call(**{name: value for name, value in batch.items() if name != key})

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        if self.half_dtype:
            args, kwargs = cast_floats((args, kwargs), self.half_dtype)
        if self._channels_last:
            args = tuple(map(_as_channels_last, args))
            kwargs = {name: _as_channels_last(value) for name, value in kwargs.items()}
        try:
            return self.model(*args, **kwargs)
        except TypeError as error:
            if self.loss is None and len(args) > 1 and "positional argument" in str(error):
                raise ConfigError(
                    f"loss: none is named, so the model gets the whole batch, and refuses it: {error}. "
                    "Add a loss, such as 'loss: torch.nn:CrossEntropyLoss'."
                ) from error
            if kwargs and any(f"keyword argument {name!r}" in str(error) for name in kwargs):
                raise ConfigError(
                    f"data.input_keys: it is not set, so the model gets {list(kwargs)} by keyword, and refuses them: "
                    f"{error}. Name its inputs, as in 'input_keys: [{next(iter(kwargs))}]'."
                ) from error
            raise

    def _named_inputs(self, batch: Any) -> list[Any]:
        present = list(batch if isinstance(batch, Mapping) else range(len(batch) if isinstance(batch, Sequence) else 0))
        if missing := [key for key in self._input_keys or () if key not in present]:
            raise ConfigError(f"data.input_keys: the batch has no {missing[0]!r}. It has: {present}.")
        return [batch[key] for key in self._input_keys or ()]

    def _has_target(self, batch: Sequence[Any]) -> bool:
        if len(batch) == 1:
            return False
        if self._batch_length is not None:
            return len(batch) >= self._batch_length
        # The weights come from elsewhere, so there is only the model's signature to go by.
        parameters = signature(self.model.forward).parameters.values()
        positional = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        if len(batch) > len(positional) or self.predicts_test_set:
            return True
        if positional[len(batch) - 1].default is inspect.Parameter.empty:
            return False
        raise ConfigError(
            f"data.input_keys: the last of a batch's {len(batch)} items may be a target, or the model's argument "
            f"{positional[len(batch) - 1].name!r}. Name the inputs' places, as in 'input_keys: [0]'."
        )

    def _key_of_target(self, batch: Mapping[str, Any]) -> Any:
        if self._target_key is not None:
            return self._target_key
        return next((key for key in _TARGET_KEYS if key in batch), None)

    def _place_of_target(self, batch: Sequence[Any]) -> int:
        key, names = self._target_key, list(getattr(batch, "_fields", ()))
        if key is None:
            return len(batch) - 1
        if key in names:
            return names.index(key)
        if isinstance(key, int) and -len(batch) <= key < len(batch):
            return key % len(batch)
        raise ConfigError(
            f"data.target_key: the batch has no {key!r}. It is a tuple of {names or f'{len(batch)} items'}. Give the "
            "target's place, as in 'target_key: 0', or remove this if the target comes last."
        )

    def _without_target(self, batch: Sequence[Any]) -> list[Any]:
        place = self._place_of_target(batch)
        return [*batch[:place], *batch[place + 1 :]]


def _is_compiled(model: torch.nn.Module) -> bool:
    """The graph of its output is then one node, which says nothing of the loss."""
    return vars(model).get("_compiled_call_impl") is not None or "_orig_mod" in vars(model)["_modules"]


def _logits(output: Any) -> Any:
    if isinstance(output, torch.Tensor):
        return output
    return output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)


def _numbered(name: str, count: int) -> list[str]:
    return [f"{name}_{index}" if index else name for index in range(count)]


def _as_channels_last(value: Any) -> Any:
    is_images = isinstance(value, torch.Tensor) and value.dim() == 4
    return value.to(memory_format=torch.channels_last) if is_images else value
