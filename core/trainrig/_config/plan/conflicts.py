"""Settings that are each well formed, but cannot hold together."""

from collections import Counter
from collections.abc import Iterator

from trainrig._base.errors import suggest
from trainrig._config.lightning_trainer import OUR_KEYS, REFUSED, is_default
from trainrig._config.tree import Node, is_split, start_path
from trainrig._registry.registry import Registry

_ACCELERATORS = ("auto", "cpu", "gpu", "cuda", "mps", "xpu")

# Trainer arguments that the engine sets, and what to use instead.
_INSTEAD = {argument: f"the top-level key {key!r}" for argument, key in OUR_KEYS.items()} | REFUSED


def conflicts(tree: Node, stages: list[Node], registry: Registry) -> Iterator[str]:
    yield from _hardware(tree, registry)
    in_use = {id(node) for stage in stages for _, node in stage.walk()}
    for path, node in tree.walk():
        is_setting = node.value is not None and not node.children() and path[:1] not in (("stages",), ("name",))
        if is_setting and node.origin.is_override and id(node) not in in_use and node.value not in ([], {}):
            yield node.origin.problem(f"every stage sets this for itself. Write stages.0.{node.origin.key}=...")
    names = [name.plain() if (name := stage.get("name")) else f"stage{i + 1}" for i, stage in enumerate(stages)]
    uses = Counter(map(repr, names))
    for index, stage in enumerate(stages):
        if uses[repr(names[index])] > 1:
            yield stage.nearest("name").origin.problem(f"two stages are called {names[index]!r}. Rename one.")
        yield from _within(stage)
        yield from _handover(stages[index - 1] if index else None, stage)


def _hardware(tree: Node, registry: Registry) -> Iterator[str]:
    accelerator, devices = tree.get("accelerator"), tree.get("devices")
    if accelerator is None or not isinstance(accelerator.value, str):
        return
    if accelerator.value not in _ACCELERATORS:
        known = [*_ACCELERATORS, *(device.name for device, _ in registry.devices())]
        if accelerator.value not in known:
            hint = suggest(accelerator.value, known)
            yield accelerator.origin.problem(f"no accelerator is called {accelerator.value!r}. {hint}")
    if devices and devices.value in (0, "0") and accelerator.value not in ("auto", "cpu"):
        yield devices.origin.problem(f"0 means cpu, but accelerator is {accelerator.value}. Device 0 is [0].")


def _within(stage: Node) -> Iterator[str]:
    data = stage.get("data")
    splits = [key for key in (data.children() if data else ()) if is_split(str(key)) and stage.get("data", key)]
    if splits and (module := stage.get("data", "module")):
        yield module.origin.problem(f"a DataModule cannot stand beside data.{splits[0]}. Set one to null.")
    if stage.get("sampler") and (shuffle := stage.get("data", "shuffle")):
        yield shuffle.origin.problem("the sampler decides the order. Remove shuffle, or the sampler.")
    if (mode := stage.get("checkpoint", "mode")) and not stage.get("checkpoint", "monitor"):
        yield mode.origin.problem("this has no effect without checkpoint.monitor. Name a metric there.")
    if (overfit := stage.get("trainer", "overfit_batches")) and overfit.value and stage.get("sampler"):
        yield overfit.origin.problem("this repeats the first batches, so the sampler cannot act. Remove one.")
    if whole := stage.get("global_batch_size"):
        if (accumulate := stage.get("accumulate")) and str(accumulate.value) != "1":
            yield accumulate.origin.problem("this follows from global_batch_size. Remove one of the two.")
        size = node.value if (node := stage.get("data", "batch_size")) else None
        if type(size) is int and type(whole.value) is int and size > 0 and whole.value % size:
            nearest = " or ".join(str(each * size) for each in (whole.value // size, whole.value // size + 1) if each)
            yield whole.origin.problem(f"should be a multiple of data.batch_size, which is {size}, such as {nearest}.")
    if loss_metric := stage.get("metrics", "loss"):
        yield loss_metric.origin.problem("val/loss is the loss itself. Give this metric another name.")
    trainer = stage.get("trainer")
    for key, node in (trainer.children() if trainer else {}).items():
        if key in _INSTEAD and node.value is not None and not (key in REFUSED and is_default(key, node)):
            yield node.origin.problem(f"the engine sets this argument. Use {_INSTEAD[key]}.")
    for scheduler in stage.items_at("schedulers"):
        begin, end = scheduler.get("begin"), scheduler.get("end")
        if begin and end and type(begin.value) is type(end.value) is int and end.value <= begin.value:
            yield end.origin.problem(f"should be greater than begin, which is {begin.value}.")


def _handover(before: Node | None, stage: Node) -> Iterator[str]:
    start = start_path(stage)
    keep = stage.get("keep_optimizer")
    is_file = start is not None and start.value not in ("last", "best")
    if start and not is_file and before is None:
        yield start.origin.problem("the first stage has none before it. Give a file, or use --resume.")
    elif start and start.value == "best" and before and not before.get("checkpoint", "monitor"):
        yield start.origin.problem("the stage before has no best checkpoint. Set its checkpoint.monitor.")
    if keep and str(keep.value).lower() in ("true", "yes", "on"):
        names = [name.value if each and (name := each.get("optimizer", "name")) else None for each in (before, stage)]
        if before is None or is_file:
            yield keep.origin.problem("only a stage that starts from the one before it can keep the optimizer.")
        elif names[0] != names[1]:
            yield keep.origin.problem("the stage before has another optimizer, whose state does not fit this one.")
