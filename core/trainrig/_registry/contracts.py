"""What the engine hands to plugins, and what they hand back."""

from __future__ import annotations

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar, runtime_checkable

if TYPE_CHECKING:
    from lightning.pytorch.accelerators import Accelerator
    from lightning.pytorch.plugins import Precision
    from torch import Tensor

    from trainrig._registry.component import Options

T = TypeVar("T")
Purpose = Literal["train", "check", "trial", "verify", "evaluate"]


@dataclass(frozen=True, kw_only=True)
class RunInfo:
    """The value that the engine supplies as `run`."""

    folder: Path
    name: str
    version: str
    id: str
    """Stays the same when the run is resumed or moved."""
    seed: int
    device: Device
    resumed_step: int = 0
    """The step that the run continues from. Whatever was logged for later steps is void."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """The resolved config, without keys and tokens."""
    monitor: str | None = None
    """The metric that picks the best checkpoint."""
    purpose: Purpose = "train"
    """`train`, `evaluate`, `check` (also a later stage's rehearsal), `trial` (a finder's) or `verify`.

    For the last three, the name, the version and the id are those of no real run.
    """


def stand_in(run: RunInfo, purpose: Purpose, own_id: str | None = None) -> RunInfo:
    """The run under another name, version and id, so that a check or trial cannot touch a real run's logs."""
    own_id = own_id or uuid.uuid4().hex[:12]
    return replace(run, purpose=purpose, name=f"{purpose}-{run.name}", version=f"{purpose}-{own_id}", id=own_id)


class Device(ABC):
    """One kind of hardware. Its module must be light: import torch inside the methods."""

    name: str
    """The torch device type, and the value of `accelerator` that selects it."""

    @abstractmethod
    def unavailable(self) -> str | None:
        """Why this hardware cannot be used here, or None if it can."""

    @abstractmethod
    def count(self) -> int:
        """How many devices this machine has."""

    @abstractmethod
    def memory_in_use(self, index: int) -> int:
        """Bytes that this process holds now."""

    @abstractmethod
    def peak_memory(self, index: int) -> int:
        """The most bytes that this process has held."""

    @abstractmethod
    def free_memory(self, index: int) -> int:
        """Bytes that a new process could have."""

    def accelerator(self) -> str | Accelerator:
        """The Trainer's `accelerator` argument."""
        return self.name

    def precision_plugin(self, precision: str, index: int) -> Precision | None:
        """A plugin for a precision such as `bf16-mixed`, or None where Lightning's own choice is right."""
        return None

    def has_native_bf16(self, index: int) -> bool:
        return False

    def rng_state(self, index: int) -> Tensor | None:
        """The state of the device's own generator, if it has one."""
        return None

    def set_rng_state(self, state: Tensor, index: int) -> None:
        raise NotImplementedError(f"{type(self).__name__} gives an RNG state, so it must also set one")

    def is_out_of_memory(self, error: BaseException) -> bool:
        import torch

        spellings = ("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc")
        return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
            isinstance(error, RuntimeError | OSError) and any(s in str(error).lower() for s in spellings)
        )


@dataclass(frozen=True, kw_only=True)
class Trial:
    """What a few steps of a stage showed."""

    batch_size: int | None
    """None where a batch sampler or a custom loader fixes it."""
    samples_per_second: float
    gradient_bytes: int
    checkpoint_bytes: int
    """The host memory that the real run will hold besides, for writing checkpoints in the background."""


@dataclass(frozen=True, kw_only=True)
class StageChanges:
    """What `prepare` may change. It is recorded with the run, and reused on resume."""

    batch_size: int | None = None
    accumulate: int | None = None
    lr_scale: float = 1.0


class Stage(Protocol):
    """A stage that is about to be assembled. It can be pickled (with cloudpickle, for live objects)."""

    @property
    def name(self) -> str: ...

    @property
    def accumulate(self) -> int: ...

    @property
    def device(self) -> Device: ...

    @property
    def device_index(self) -> int: ...

    @property
    def rank(self) -> int: ...

    @property
    def world_size(self) -> int: ...

    @property
    def local_processes(self) -> int: ...

    def trial(
        self,
        batch_size: int | None,
        steps: int,
        on_start: Callable[[int | None, int | None], None] | None = None,
    ) -> Trial:
        """Train and validate a fresh model for `steps` steps, alone, with no loggers, checkpoints or callbacks.

        A `batch_size` of None tries the configured one. Before the first batch is loaded, `on_start`
        gets the batch size and the number of samples that each rank has, which is None for a stream.
        """

    def gather(self, value: T) -> list[T]:
        """Every rank's value. All ranks must call it, in the process that `prepare` was called in."""


class Job(Protocol):
    """Work for a launcher. It can be pickled (with cloudpickle, for live objects)."""

    @property
    def processes(self) -> int:
        """How many ranks run on each node."""

    @property
    def nodes(self) -> int: ...

    @property
    def rank(self) -> int | None:
        """This process's rank if torchrun, SLURM or the launcher started it; otherwise None."""

    @property
    def device_type(self) -> str: ...

    @property
    def options(self) -> Options | None:
        """The strategy's options, or None if the strategy was named by import path."""

    def run(self) -> None:
        """Do one rank's part, once torch's default process group is up. A second call resumes the run."""


@runtime_checkable
class FinishesGradients(Protocol):
    """A `DDPStrategy` whose `backward` adds only a call of `finish_gradients` to Lightning's. It keeps the fast step.

    The engine may then skip `backward`, and call `loss.backward()` and `finish_gradients()` itself.
    """

    @abstractmethod
    def finish_gradients(self) -> None:
        """Complete the gradients after a backward pass, for example by averaging those that DDP has missed."""


@runtime_checkable
class FinishesEvaluation(Protocol):
    """A strategy with a `store` whose ranks depend on each other while they evaluate unequal numbers of batches."""

    @abstractmethod
    def on_evaluation_batches_end(self) -> None:
        """Called on each rank once it has run out of batches, before the engine's first collective."""


@runtime_checkable
class KeepsParametersEqual(Protocol):
    """A strategy that says whether the engine should compare the ranks' weights at saves, and stop if they differ.

    For any other strategy they are compared if the model has a DDP wrapper and does not use local SGD.
    """

    keeps_parameters_equal: bool


@runtime_checkable
class TakesTurns(Protocol):
    """A strategy whose ranks all go through the batches of a run on one process, and each compute only some.

    A rank loads only its own batches, and for the others its `training_step` returns a loss of 0. Every rank validates
    on all the data.
    """

    @abstractmethod
    def own_batches(self, size: int) -> range:
        """The places that this rank computes in a step of `size` batches."""

    @abstractmethod
    def in_batch(self, place: int, size: int) -> AbstractContextManager[None]:
        """On every rank, around each batch, from its fetch to its last hook."""

    @abstractmethod
    def weigh_batch(self, weight: float | Tensor | None, report: Callable[[Tensor, Tensor], None]) -> None:
        """For a plain module, before the backward pass. A step is the weighted mean of its batches.

        None stands for a loss that is a sum. Once the step is complete, `report` gets its loss and its total weight.
        """
