"""Fails when Lightning changes a private name that we rely on. `make digests` records new ones."""

import ast
import hashlib
import importlib
import inspect
import json
import re
from functools import cache
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.loops import fetchers
from lightning.pytorch.utilities import combined_loader
from torch.utils.data import DataLoader, TensorDataset

from support import LIT, PLAIN, REPO, assert_identical, checkpoint, train, weights
from trainrig import attach
from zoo import Lit

OURS = sorted((REPO / "core" / "trainrig" / "_lightning").glob("*.py"))
DIGESTS = Path(__file__).with_name("lightning_digests.json")
# The loops read their counters, and the feeds rely on when they start and end an iteration.
WATCHED_WHOLE = [fetchers._DataFetcher, fetchers._PrefetchDataFetcher, fetchers._DataLoaderIterDataFetcher]
WATCHED_WHOLE += [combined_loader._MaxSizeCycle, combined_loader.CombinedLoader, pl.callbacks.ModelPruning]
# Private names of torch and torchmetrics, and those of namedtuple.
OF_OTHERS = {"_shutdown_workers", "_workers", "_sync_dist", "_reductions", "_computed", "_update_count"}
OF_OTHERS |= {"_foreach_lerp_", "_metadata", "_fields", "_asdict", "_replace", "_exit", "_get_iterator", "_version"}
OF_OTHERS |= {"_non_persistent_buffers_set", "_get_sequence_number_for_group", "_get_backend", "_device_types"}
OF_OTHERS |= {"_current_frames", "_forkserver", "_ex_iterable"}  # Of sys, multiprocessing and datasets.
OF_OTHERS |= {"_call_impl", "_parameters"}  # Of nn.Module.
# Of a DataLoader and its iterators.
OF_OTHERS |= {"_num_yielded", "_auto_collation", "_sampler_iter", "_num_workers", "_task_info", "_send_idx"}
OF_OTHERS |= {"_worker_queue_idx_cycle", "_collate_fn", "_next_data"}
OF_OTHERS |= {"_C", "_autograd", "_profiler_enabled", "_bit_generator"}  # Of torch's profiler, and of NumPy.
OF_OTHERS |= {"_reduce_lr"}  # Of ReduceLROnPlateau.
OF_OTHERS |= {"_clear", "_run_exitfuncs"}  # Of atexit, as multiprocessing itself uses them from Python 3.12.4 on.
OF_OTHERS |= {"_modules", "_comm_hooks", "_rebuild_buckets", "_push_all_rebuilt_params", "_remove_autograd_hooks"}
OF_OTHERS |= {"_build_params_for_reducer", "_foreach_add_", "_foreach_mul_", "_foreach_copy_"}
# What autograd's nodes keep for the backward pass.
OF_OTHERS |= {f"_saved_{name}" for name in ("self", "self_sym_sizes", "other", "target", "weight", "reduction")}
OF_OTHERS |= {"_saved_dropout_state", "_saved_ignore_index", "_getframe"}
OF_OTHERS |= {"_copy_state_dict", "_defaults"}  # Of torchmetrics.
OF_OTHERS |= {"_shutdown", "_worker_pids_set", "_on_queue_feeder_error", "_is_in_bad_fork"}  # Of workers and forks.


@cache
def nodes_in(file):
    return list(ast.walk(ast.parse(file.read_text())))


def nodes(files, kind):
    return [node for file in files for node in nodes_in(file) if isinstance(node, kind)]


INTERCEPTING = [file for file in OURS if re.search(r"intercept(ed|ing)\(|_replaced\(", file.read_text())]
INTERCEPTED = {x.value for x in nodes(INTERCEPTING, ast.Constant) if isinstance(x.value, str)}


def defined_in(files):
    """Functions, classes, assigned attributes, and the variables of classes and modules. A mention does not count."""
    names = {node.name for node in nodes(files, ast.FunctionDef | ast.ClassDef)}
    names |= {node.attr for node in nodes(files, ast.Attribute) if isinstance(node.ctx, ast.Store)}
    for line in (line for scope in nodes(files, ast.Module | ast.ClassDef) for line in scope.body):
        if isinstance(line, ast.Assign | ast.AnnAssign):
            names |= {each.id for each in ast.walk(line) if isinstance(each, ast.Name) and type(each.ctx) is ast.Store}
    return names


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def our_modules():
    return [importlib.import_module(f"trainrig._lightning.{file.stem}") for file in OURS if file.stem != "__init__"]


def lightnings_classes():
    modules = our_modules()
    found = {base for m in modules for thing in vars(m).values() if isinstance(thing, type) for base in thing.__mro__}
    return [each for each in found if each.__module__.startswith("lightning.")]


def functions_in(member):
    """A property's setter can change as well as its getter."""
    parts = {"": member.fget, ".setter": member.fset} if isinstance(member, property) else {"": member}
    parts = {suffix: inspect.unwrap(getattr(part, "__func__", part)) for suffix, part in parts.items()}
    return {
        suffix: part
        for suffix, part in parts.items()
        if inspect.isfunction(part) and part.__code__.co_filename.endswith(".py")
    }


def digests():
    """Each member of Lightning's that we override, each private one that we name, and what calls those."""
    overridden = {node.name for node in nodes(OURS, ast.FunctionDef)}
    overridden |= INTERCEPTED
    named = {node.attr for node in nodes(OURS, ast.Attribute)} | overridden | {"advance", "run"}
    watched = {
        f"{'fabric.' if '.fabric.' in kind.__module__ else ''}{kind.__name__}.{name}": member
        for kind in lightnings_classes()
        for name, member in vars(kind).items()
        if name in overridden or (name in named and is_private(kind.__name__) | is_private(name))
    }
    for node in nodes(OURS, ast.ImportFrom):
        if node.module.startswith("lightning"):
            watched |= {each.name: getattr(importlib.import_module(node.module), each.name) for each in node.names}
    watched |= {f"{kind.__name__}.{name}": member for kind in WATCHED_WHOLE for name, member in vars(kind).items()}
    sources = {
        name + suffix: " ".join(inspect.getsource(function).split())
        for name, member in watched.items()
        for suffix, function in functions_in(member).items()
    }
    return {name: hashlib.sha256(sources[name].encode()).hexdigest()[:10] for name in sorted(sources)}


def test_what_we_override_or_call_is_as_it_was_when_we_read_it():
    assert digests() == json.loads(DIGESTS.read_text())


@pytest.fixture(scope="module")
def lightnings_names():
    imported = [each for module in our_modules() for each in vars(module).values() if inspect.ismodule(each)]
    modules = [each for each in imported if each.__name__.startswith("lightning.")]
    return defined_in({Path(inspect.getfile(each)) for each in [*lightnings_classes(), *WATCHED_WHOLE, *modules]})


@pytest.mark.parametrize("name", sorted({node.attr for node in nodes(OURS, ast.Attribute) if is_private(node.attr)}))
def test_a_private_attribute_that_we_use_is_lightnings_or_our_own(name, lightnings_names):
    """An attribute that we assign to is not ours for that. Lightning may have been its reader."""
    own = {node.name for node in nodes(OURS, ast.FunctionDef)} | {"_setup", "_trainer", "_original"} | OF_OTHERS
    own |= {node.id for node in nodes(OURS, ast.Name) if isinstance(node.ctx, ast.Store)}
    own |= {"_loops", "_fit_loop", "_epoch_loop", "_connector", "_depth", "_is_awaited", "_entry"}
    own |= {"_loop", "_fillers", "_has_told", "_is_in_filler", "_is_uneven", "_samples"}
    own |= {"_blank", "_hooks", "_interval", "_limit", "_pace", "_progress"}
    assert name in own | lightnings_names


def test_part_of_a_name_or_a_mention_of_one_is_no_definition(lightnings_names, tmp_path):
    assert {"_data_fetcher", "_fetcher", "_data"} & lightnings_names == {"_data_fetcher"}
    (file := tmp_path / "a.py").write_text(
        "class A:\n  _kept: int\n  def _f(self):\n    self._set = _local = self._read"
    )
    assert defined_in([file]) == {"A", "_kept", "_f", "_set"}


def test_no_other_source_reaches_for_a_private_name():
    files = [file for top in ("core", "plugins") for file in (REPO / top).rglob("*.py") if file not in OURS]
    ours = {
        node.attr
        for node in nodes(files, ast.Attribute)
        if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
    }
    ours |= {node.name for node in nodes(files, ast.FunctionDef)} | {node.id for node in nodes(files, ast.Name)}
    assert {node.attr for node in nodes(files, ast.Attribute) if is_private(node.attr)} - ours <= OF_OTHERS
    for node in nodes(files, ast.ImportFrom):
        if (node.module or "").startswith("lightning"):
            assert not any(map(is_private, [*node.module.split("."), *(each.name for each in node.names)]))


def overrides(kind):
    inherited = {name for base in kind.__mro__[1:] if base is not object for name in vars(base)}
    members = {name: getattr(each, "fget", getattr(each, "__func__", each)) for name, each in vars(kind).items()}
    return {
        name: each for name, each in members.items() if name in inherited - {"__init__"} and inspect.isfunction(each)
    }


def test_every_override_of_lightnings_is_marked_so_that_mypy_sees_its_base_go():
    modules = our_modules()
    kinds = {each for module in modules for each in vars(module).values() if isinstance(each, type)}
    ours = [
        kind
        for kind in kinds
        if kind.__module__.startswith("trainrig.") and set(kind.__mro__) & set(lightnings_classes())
    ]
    unmarked = [each for kind in ours for each in overrides(kind).values() if not hasattr(each, "__override__")]
    assert (len(ours) > 10, unmarked) == (True, [])


def test_an_untested_lightning_gets_a_notice_and_the_same_weights_without_the_fast_paths(monkeypatch, caplog):
    class Kinds(pl.Callback):
        seen = ()

        def on_train_start(self, trainer, module):
            Kinds.seen += (type(trainer.fit_loop.epoch_loop).__module__,)

    tested = train(LIT, {"callbacks": [Kinds]})
    assert not caplog.text
    monkeypatch.setattr("lightning.__version__", "2.6.99")
    assert_identical(weights(train(LIT, {"callbacks": [Kinds]}, "stages=[{}]")), weights(tested))
    assert caplog.text.count("Lightning 2.6.99 has not been tested") == 1
    assert Kinds.seen == ("trainrig._lightning.speed", "trainrig._lightning.loops")


@pytest.mark.parametrize("base", [pl.Callback, pl.LightningModule])
def test_an_empty_hook_is_skipped_only_while_nobody_has_patched_it(monkeypatch, base):
    seen = []
    monkeypatch.setattr(base, "on_train_batch_end", lambda *given: seen.append(given[-1]))
    train(LIT, {"callbacks": [pl.Callback()]}, "max_epochs=1")
    assert set(seen) == set(range(5))


@pytest.mark.parametrize("hook", ["before_zero_grad", "before_backward", "after_backward", "before_optimizer_step"])
def test_a_step_that_nobody_watches_is_the_same_as_one_that_is_watched(hook):
    seen = []
    watcher = pl.callbacks.LambdaCallback(**{f"on_{hook}": lambda *_: seen.append(hook)})
    sources = [PLAIN, "accumulate=2", "optimizer=adamw", "schedulers=[cosine_annealing]"]
    watched, direct = checkpoint(train(*sources, {"callbacks": [watcher]})), checkpoint(train(*sources))
    assert len(seen) == (10 if "backward" in hook else 6)
    assert_identical(direct["state_dict"], watched["state_dict"])
    assert direct["loops"] == watched["loops"]


WITHIN_STEP = ["on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step"]
WITHIN_STEP += ["backward", "optimizer_step", "optimizer_zero_grad", "configure_gradient_clipping", "clip_gradients"]


@pytest.mark.parametrize("hook", WITHIN_STEP)
def test_a_modules_only_hook_within_a_step_is_called_and_one_without_any_trains_alike(hook):
    seen = []

    def own(self, *args, **kwargs):
        seen.append(hook)
        return getattr(pl.LightningModule, hook)(self, *args, **kwargs)

    watched, direct = train(LIT, {"model": type("Own", (Lit,), {hook: own})}), train(LIT)
    assert len(seen) == direct.history[-1]["step"]
    assert_identical(weights(direct), weights(watched))
    assert (direct.history, checkpoint(direct)["loops"]) == (watched.history, checkpoint(watched)["loops"])


@pytest.mark.parametrize("hook", ["on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"])
@pytest.mark.parametrize("owner", ["module", "data module"])
def test_the_only_hook_on_a_batchs_way_to_the_device_is_called_in_a_script(hook, owner):
    def zeroed(self, batch, *more):
        return [each * 0 for each in batch]

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.sums = torch.nn.Linear(1, 1), []

        def training_step(self, batch):
            self.sums.append(float(batch[0].sum()))
            return self.layer(batch[0]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(TensorDataset(torch.ones(4, 1)), 2)

    setattr(Module if owner == "module" else Data, hook, zeroed)
    attach(pl.Trainer(max_epochs=1, logger=False)).fit(module := Module(), Data())
    assert module.sums == [0, 0]


def test_a_tensors_hook_may_log_in_a_step_that_is_not_watched():
    class Logs(Lit):
        def on_train_start(self):
            self.net.head.bias.register_hook(lambda gradient: self.log("bias_gradient", gradient.norm()))

    assert train(LIT, {"model": Logs}).metrics["bias_gradient"] > 0


if __name__ == "__main__":
    DIGESTS.write_text(json.dumps(digests(), indent=1) + "\n")
