"""The keys of a config, with their types, defaults and meaning."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from trainrig._registry.component import Options

T = TypeVar("T")

DEFAULTS = "x-default-components"
"""The top-level key under which a run records the plugins' default components. It is no setting."""
DIGESTS = "x-variable-digests"
"""Likewise for the digests of the environment's values that a run does not record."""
RECORDS = (DEFAULTS, DIGESTS)

LIGHTNING_CLI_KEYS = ("seed_everything", "lr_scheduler", "ckpt_path", "weights_only")
"""Top-level keys of LightningCLI's that are translated into ours."""

PRECISIONS = {"16": "16-mixed", "bf16": "bf16-mixed", "32": "32-true", "64": "64-true"}
PRECISIONS |= {name: name for name in (*PRECISIONS.values(), "16-true", "bf16-true", "auto")}
PRECISIONS |= {name: name for name in ("transformer-engine", "transformer-engine-float16")}


def _folder_name(name: str) -> str:
    if not name.strip(". ") or re.search(r"[/\\\x00-\x1f]", name) or len(name.encode()) > 200:
        raise ValueError("names a file or folder, so it should be short, with no slash or control character")
    return name


def _precision(value: object) -> str:
    if str(value) not in PRECISIONS:
        raise ValueError(f"should be one of {', '.join(PRECISIONS)}")
    return PRECISIONS[str(value)]


def _devices(value: object) -> object:
    if isinstance(value, str) and re.fullmatch(r"-1|\d+", value):
        value = int(value)
    if isinstance(value, list):
        if value and all(type(i) is int and i >= 0 for i in value) and len(set(value)) == len(value):
            return value
    elif value == "auto" or (type(value) is int and value >= -1):
        return value
    raise ValueError("should be auto, a count, -1 for all, or a list of distinct indices such as [0, 1]")


def _top_k(value: int) -> int:
    if value < 1 and value != -1:
        raise ValueError("should be at least 1, or -1 to keep all")
    return value


def _epochs(value: int) -> int:
    if value < 1 and value != -1:
        raise ValueError("should be greater than 0, or -1 for no limit")
    return value


def _moment(value: object) -> object:
    """A scheduler's `begin` or `end`: a count of intervals, or a percentage of the stage."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = str(value).strip()
    if re.fullmatch(r"\d+", text):
        return int(text)
    if (share := re.fullmatch(r"(\d+\.?\d*|\.\d+) *%", text)) and float(share[1]) <= 100:
        return f"{share[1]}%"
    raise ValueError("should be a whole number, 0 or more, or a share of the stage up to 100%, such as 10%")


def _end(value: object) -> object:
    moment = _moment(value)
    if float(str(moment).rstrip("%")) == 0:
        raise ValueError("should be greater than 0")
    return moment


FolderName = Annotated[str, AfterValidator(_folder_name)]


class SlotKeys(Options):
    name: Any = Field(None, description="A registered name, package.module:Thing, file.py:Thing or a class name")
    args: dict[str, Any] = Field({}, description="Its arguments")
    ref: str | None = Field(None, description="Instead of name: an object to use as it is, uncalled")


class SchedulerKeys(SlotKeys):
    interval: Literal["step", "epoch"] | None = Field(None, description="The default is the scheduler's own")
    frequency: PositiveInt = Field(1, description="Step it every so many intervals")
    monitor: str | None = Field(None, description="The metric that a plateau scheduler watches")
    begin: Annotated[int | str, BeforeValidator(_moment)] = Field(
        0, description="The interval within the stage at which it starts, or a share of the stage, such as 10%"
    )
    end: Annotated[int | str, BeforeValidator(_end)] | None = Field(
        None, description="The interval or the share from which it holds its last value"
    )


class GroupKeys(Options):
    match: str = Field(description="A pattern for parameter names, such as backbone.* or *.bias")
    lr_mult: NonNegativeFloat = Field(1.0, description="Multiplies the learning rate")
    weight_decay_mult: NonNegativeFloat = Field(1.0, description="Multiplies the weight decay")


class OptimizerKeys(SlotKeys):
    groups: list[GroupKeys] = Field([], description="Where several match a parameter, their factors multiply")


class DataKeys(Options):
    train: SlotKeys | None = Field(None, description="A Dataset or a DataLoader")
    val: SlotKeys | None = Field(None, description="Likewise. val_ANYTHING adds a further validation set")
    test: SlotKeys | None = Field(None, description="For engine test")
    predict: SlotKeys | None = Field(None, description="For engine predict")
    module: SlotKeys | None = Field(None, description="A LightningDataModule, instead of the splits")
    batch_size: PositiveInt | None = Field(None, description="For each process. Default: the loader's, or 32")
    eval_batch_size: PositiveInt | None = Field(None, description="Default: batch_size")
    num_workers: NonNegativeInt | None = Field(None, description="Default: the loader's, or 0")
    collate: SlotKeys | None = Field(None, description="A function from a list of samples to a batch")
    train_collate: SlotKeys | None = Field(None, description="Instead of collate in training, such as mixup")
    drop_last: bool | None = Field(None, description="Drop the last training batch if it is short")
    shuffle: bool | None = Field(None, description="Shuffle the training set. Default: the loader's, or true")
    resume: Literal["auto", "state", "replay", "inexact"] = Field(
        "auto",
        description="How a stream finds its place again: by its own state_dict, or by reading and dropping. "
        "inexact goes on where the data are not what they were",
    )
    sharded: bool | None = Field(
        None, description="Whether a stream that differs between ranks is sharded. Default: the engine finds out"
    )
    target_key: int | str | None = Field(
        None,
        description="The target's key or place in a batch. Default: the first of target, labels, label, y, "
        "or a tuple's last item",
    )
    input_keys: list[int | str] | None = Field(
        None,
        min_length=1,
        description="The keys or places of a batch that a plain module gets, by position. Default: all but the target",
    )


class CheckpointKeys(Options):
    monitor: str | None = Field(None, description="The metric that picks best.ckpt and the top k")
    mode: Literal["min", "max"] | None = Field(
        None, description="Default: the metric's higher_is_better, or else what its name says. Otherwise required"
    )
    top_k: Annotated[int, AfterValidator(_top_k)] = Field(
        1, description="How many each stage keeps: the best, or without monitor the newest. -1 keeps all"
    )
    every_steps: NonNegativeInt = Field(0, description="0 turns it off")
    every_epochs: NonNegativeInt = Field(1, description="0 turns it off")
    every_seconds: NonNegativeFloat = Field(600, description="0 turns it off")
    background: bool = Field(True, description="Write while training goes on, from a copy held in memory")
    unsafe: bool = Field(
        False, description="Save and load any pickled object, in every stage. Loading a checkpoint can then run code"
    )
    attributes: list[str] = Field(
        [], description="Patterns for attributes to save even if no change is seen, or with ! in front, to leave out"
    )
    trained_only: bool = Field(
        False, description="In every stage, leave out tensors that are still as the config built them"
    )


class WeightsKeys(Options):
    path: str = Field(
        description="A run's folder, a checkpoint, a state dict, safetensors, or what save_pretrained wrote"
    )
    strict: bool = Field(True, description="False loads the keys that fit, and reports the others")
    into: str = Field("", description="The submodule that takes the weights, such as backbone")
    unsafe: bool = Field(False, description="Unpickle anything. The file can then run code")


class _SharedKeys(Options):
    """The keys that a stage may set for itself."""

    loss: SlotKeys | None = Field(None, description="Plain modules only. Its parameters are trained too")
    metrics: dict[str, SlotKeys | None] = Field({}, description="Plain modules only. Logged as val/NAME and test/NAME")
    weight_by: SlotKeys | None = Field(
        None,
        description="What a plain module's loss is a mean over: samples, tokens, next_tokens, or a function of the "
        "batch. Default: read from the loss",
    )
    data: DataKeys = Field(default_factory=DataKeys, description="Absent: the LightningModule's own loaders")
    sampler: SlotKeys | None = Field(None, description="A sampler or batch sampler for the training set")
    optimizer: OptimizerKeys | None = Field(
        None, description="Absent: the LightningModule's configure_optimizers, or else adamw. Without a name: adamw"
    )
    schedulers: list[SchedulerKeys] = Field([], description="Their effects on the learning rate multiply")
    callbacks: list[SlotKeys] = Field([], description="Absent: the installed defaults")
    max_epochs: Annotated[int, AfterValidator(_epochs)] | None = Field(
        None, description="With max_steps too, the first reached counts. -1 sets no limit"
    )
    max_steps: PositiveInt | None = Field(None, description="The stage's length, in what max_steps_counts says")
    max_steps_counts: Literal["windows", "optimizer_steps"] = Field(
        "windows",
        description="Accumulation windows, or as in Lightning each step of each optimizer. They differ only under "
        "manual optimization. trainer.max_steps sets the latter",
    )
    accumulate: PositiveInt = Field(1, description="Batches in one step")
    global_batch_size: PositiveInt | None = Field(
        None,
        description="Samples in one step, over all processes. accumulate follows from it. Default: batch_size x "
        "accumulate x the processes that the run began on",
    )
    on_nan: Literal["stop", "skip", "ignore"] = Field(
        "stop", description="What a NaN or infinite loss does: fail the run, drop that step, or nothing"
    )
    freeze: list[str] = Field([], description="Patterns for the parameters that are not trained")
    recompute: list[str] = Field([], description="Patterns for submodules that run again in the backward pass")
    start_from: str | WeightsKeys | None = Field(
        None, description="A file of weights, a run's folder, or the previous stage's last (the default) or best"
    )
    checkpoint: CheckpointKeys = Field(default_factory=CheckpointKeys, description="What is saved, and when")
    trainer: dict[str, Any] = Field({}, description="Any other argument of Lightning's Trainer")


class StageKeys(_SharedKeys):
    name: FolderName | None = Field(None, description="Default: stage1, stage2, ...")
    keep_optimizer: bool = Field(False, description="Carry the optimizer's state over, by parameter name")


class ConfigKeys(_SharedKeys):
    extends: str | list[str] = Field(
        [], description="Files that this one merges over. pkg://PACKAGE/FILE is in a package"
    )
    name: FolderName = Field("run", description="Default: the first config's file name")
    work_dir: str = Field("runs", description="Runs go into work_dir/name/version. It may be a bucket's URL")
    version: FolderName | None = Field(None, description="Default: the next free v0, v1, ...")
    seed: int = Field(-1, ge=-1, lt=2**32, description="-1 takes that of seed_everything, or draws one. It is recorded")
    plugins: list[str] = Field([], description="Python files to load as plugins")
    required_plugins: list[str] = Field([], description="Plugins that must be there and sound, such as team>=1.2")
    python_path: list[str] = Field([], description="Folders to import from, besides the config's own")
    imports: list[str] = Field(
        [], description="Modules or file.py's in which a bare class name is looked up, after torch's and Lightning's"
    )
    model: SlotKeys = Field(description="A LightningModule or a plain nn.Module")
    accelerator: str = Field("auto", description="auto, cpu, gpu, cuda, mps, or a plugin's, such as xpu")
    devices: Annotated[int | list[int] | Literal["auto"], BeforeValidator(_devices)] = Field(
        "auto", description="N, a list, or -1 for all. On cpu it counts processes. 0 means cpu"
    )
    num_nodes: PositiveInt | None = Field(None, description="Default: what torchrun or SLURM started, or 1")
    strategy: SlotKeys | None = Field(None, description="Default: auto, which follows from the devices")
    precision: Annotated[str | int, BeforeValidator(_precision)] = Field(
        "32-true", description="Lightning's values, or auto: bf16-mixed where the hardware has it natively"
    )
    matmul_precision: Literal["highest", "high", "medium"] | None = Field(
        None, description="Of 32-bit matrix products. high uses TF32 on recent GPUs. Default: torch's, highest"
    )
    channels_last: bool = Field(False, description="Lay images and convolution weights out as NHWC")
    compile: bool | dict[str, Any] = Field(False, description="True, or arguments for torch.compile")
    stall_seconds: PositiveFloat | None = Field(
        None, description="With no progress for this long, print the stacks and fail. Default: print them after 600 s"
    )
    loggers: list[SlotKeys] = Field([], description="Absent: the installed defaults")
    stages: list[StageKeys] = Field([], description="Each merges over the top level")


def sections_in(recorded: Mapping[str, T]) -> dict[str, T]:
    """The plugins' sections of a config that has been checked. Telling them from our keys needs no plugin."""
    return {key: value for key, value in recorded.items() if key not in ConfigKeys.model_fields and key not in RECORDS}


CONFIG_KEYS = frozenset(ConfigKeys.model_fields)
"""The top-level keys that are no plugin's section."""
