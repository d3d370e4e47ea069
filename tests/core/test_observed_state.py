"""Whatever training changes in a plain attribute comes back on resume, with no setting. Handles and such do not."""

import collections
import dataclasses
import enum
import itertools
import os
import random
import sys
import threading
import time
import types
import weakref
from unittest import mock

import lightning.pytorch as pl
import numpy as np
import pandas
import pytest
import requests
import torch
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler, Subset, TensorDataset

import zoo as models
from resuming import assert_resumes, interrupted
from support import LIT, PLAIN, assert_identical, checkpoint, record, series, train, weights
from trainrig import ConfigError, Device, Engine, Run
from trainrig._stages.stage import TrainingStage

STOPS = [3, 5, 8]


def own(name, /, **args):
    return {"name": f"{__name__}:{name}", "args": args}


def saved_labels(run):
    return {each["label"] for each in checkpoint(run)["trainrig"]["ranks"][0]["module"]["observed"]["entries"]}


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


@dataclasses.dataclass(slots=True)
class Moments:
    mean: float = 0.0


Pair = collections.namedtuple("Pair", "low high")


class MakesObjects(models.Lit):
    """Nothing here exists before the first step, and the two names for `history` must stay one list."""

    def training_step(self, batch, index):
        if not hasattr(self, "moments"):
            self.moments, self.scaler, self.history, self.phase = Moments(), StandardScaler(), [], Phase.EARLY
            self.same, self.ticks = {"history": self.history}, itertools.count()
            self.by_weight = {each: each.detach().clone() for each in self.parameters()}
            self.by_id = collections.defaultdict(float)
        self.moments.mean += float(batch[0].mean())
        self.scaler.partial_fit(batch[0].numpy())
        self.history.append(batch[0].std())
        self.range = Pair(float(batch[0].min()), float(batch[0].max()))
        self.phase = Phase.LATE if self.global_step == 2 else self.phase
        self.by_id[id(self.net.head.bias)] += 0.1
        pull = sum((each - first).square().sum() for each, first in self.by_weight.items())
        scale = self.moments.mean + self.scaler.mean_[0] + sum(self.same["history"]) / 10 + self.phase.value
        return super().training_step(batch, index) * (scale + sum(self.by_id.values()) + next(self.ticks)) / 9 + pull


def test_objects_that_training_makes_come_back_and_the_file_still_loads_safely(tmp_path):
    whole = assert_resumes(tmp_path, [LIT, {"model": own("MakesObjects")}], STOPS)
    assert {"moments", "scaler", "history", "ticks"} < saved_labels(whole)
    model = whole.load_model()
    assert (model.scaler.n_samples_seen_, model.phase, type(model.range)) == (80, Phase.LATE, Pair)


class Parts(enum.Flag):
    BODY, HEAD = 1, 2


class KeepsUnusualValues(models.Lit):
    """The constructor's are changed in place, and the first step makes the others."""

    def __init__(self):
        super().__init__()
        self.state, self.recent = types.SimpleNamespace(mean=0.0), np.full(3, 0.0, dtype=object)
        self.replay = np.zeros(3, dtype=[("reward", "f4"), ("age", "i4")])
        self.tasks = collections.OrderedDict(easy=1, fair=2, hard=3)

    def training_step(self, batch, index):
        mean = float(batch[0].mean())
        if not hasattr(self, "top"):
            self.top, self.day, self.parts = batch[0].flatten().topk(2), time.gmtime(86_400), Parts.BODY | Parts.HEAD
            self.by_class = {torch.tensor(float(each)): torch.tensor(mean) for each in range(4)}
            self.codes = [torch.zeros((), requires_grad=True) for _ in range(8)]
            self.counts, self.table = [torch.zeros(())] * 8, np.rec.fromrecords([(mean,)], names="mean_x")
            self.prefix = np.str_("")
        self.tasks.move_to_end(next(iter(self.tasks)))
        self.state.mean += mean * next(iter(self.tasks.values()))
        self.recent[index % 3] = self.replay["reward"][index % 3] = mean
        self.counts[0] += 1
        kept = self.state.mean + self.recent.sum() + self.replay["reward"].sum() + self.counts[1] + self.table.mean_x[0]
        made = self.top.values[0] + self.day.tm_mday + self.parts.value + sum(self.by_class.values())
        return super().training_step(batch, index) * (kept + made + self.codes[0].requires_grad) / 9


def test_namespaces_flags_named_results_and_arrays_of_objects_or_records_come_back(tmp_path):
    assert_resumes(tmp_path, [LIT, {"model": own("KeepsUnusualValues")}], [5, 8])


def test_objects_from_another_runs_checkpoint_are_not_loaded():
    sources = [LIT, {"model": own("MakesObjects")}, "max_epochs=1"]
    one, other = train(*sources), train(*sources)
    foreign = other.folder / "checkpoints/last.ckpt"
    with pytest.raises(ConfigError, match="a file as checkpoint="):
        one.load_model(foreign)
    with pytest.raises(ConfigError, match="not this run's own"):
        one.load_model(checkpoint=foreign)
    assert not hasattr(train(LIT, {"start_from": str(foreign)}, "max_steps=1").load_model(), "scaler")


class Centres(models.Lit):
    def __init__(self):
        super().__init__()
        self.centre, self.untouched = 0.0, [1, 2]

    def setup(self, stage):
        self.job = str(stage.value)

    def forward(self, x):
        if self.training:
            self.centre += (float(x.mean()) + 1 - self.centre) / 2
        return super().forward(x - self.centre)

    def on_train_epoch_end(self):
        self.centre *= 3

    def on_validation_epoch_end(self):
        self.log("val/is_fit", float(self.job == "fit"))


def test_a_checkpoint_gives_its_score_with_the_attributes_that_were_scored():
    run = train(LIT, {"model": own("Centres")}, "checkpoint.monitor=val/loss")
    again = run.validate()
    assert (again["val/loss"], again["val/is_fit"]) == (pytest.approx(record(run)["best"]["value"]), 0)
    assert saved_labels(run) == {"centre", "job", "smoothing"}


class Remembers(models.Lit):
    def setup(self, stage):
        self.bank, self.constant = np.zeros(100_000), np.ones(100_000)

    def on_train_batch_end(self, *_):
        self.bank[self.global_step] = 1


def test_a_large_value_from_setup_is_saved_only_if_training_changes_it():
    run = train(LIT, {"model": own("Remembers")})
    model = Remembers()
    Run.open(run.folder).validate({"callbacks": [Looks(model)]})
    assert (model.bank.sum(), saved_labels(run)) == (10, {"bank", "smoothing"})


class Looks(pl.Callback):
    def __init__(self, into):
        self.into = into

    def on_validation_start(self, trainer, module):
        self.into.bank = module.bank


class Warms(pl.Callback):
    def __init__(self):
        self.steps, self.phases = 0, ["a", "bb"]

    def on_train_start(self, trainer, module):
        self.first = module.model.head.weight.detach().clone()

    def on_train_epoch_start(self, trainer, module):
        self.phase = self.phases.pop(0)

    def on_train_batch_start(self, trainer, module, *_):
        self.steps += 1
        moved = float((module.model.head.weight.detach() - self.first).norm())
        trainer.optimizers[0].param_groups[0]["lr"] = 0.01 * (self.steps + len(self.phase) + moved)


def test_a_callback_needs_no_state_dict_and_its_start_hooks_see_what_they_saw(tmp_path):
    assert_resumes(tmp_path, [PLAIN], STOPS, [own("Warms")])


class Accumulates(pl.Callback):
    def __init__(self):
        self.losses = []

    def on_train_batch_end(self, trainer, module, output, *_):
        self.losses.append(float(output["loss"]))
        trainer.optimizers[0].param_groups[0]["lr"] = 0.1 / len(self.losses)

    def state_dict(self):
        return {"losses": list(self.losses)}

    def load_state_dict(self, state):
        self.losses += state["losses"]


def test_a_load_state_dict_that_adds_to_what_is_there_counts_nothing_twice(tmp_path):
    assert_resumes(tmp_path, [PLAIN], STOPS, [own("Accumulates")])


class Grows(models.Data):
    def __init__(self):
        super().__init__()
        self.pool, self.rounds, self.order = list(range(16)), 0, np.random.default_rng(0)

    def train_dataloader(self):
        self.rounds += 1
        chosen = self.order.permutation(self.pool)[: 8 + 8 * self.rounds].tolist()
        return DataLoader(Subset(models.points(), chosen), 8)


class Labels(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.datamodule.pool += range(len(trainer.datamodule.pool), len(trainer.datamodule.pool) + 8)


@pytest.mark.parametrize("every", [0, 1])
def test_loaders_are_built_from_the_data_module_as_it_was_then(tmp_path, every):
    sources = [LIT, {"data": {"module": own("Grows")}}, f"trainer.reload_dataloaders_every_n_epochs={every}"]
    assert_resumes(tmp_path, [*sources, "max_epochs=3"], [1, 2, 3, 5], [own("Labels")])


class CountsRequests(pl.LightningDataModule):
    requests = 0

    def train_dataloader(self):
        return DataLoader(models.points(), 8)

    def val_dataloader(self):
        self.requests += 1
        inputs, labels = models.points().tensors
        return DataLoader(TensorDataset(inputs + self.requests, labels), 8)


def test_the_loaders_of_the_sanity_check_are_built_from_the_data_module_as_it_was_then(tmp_path):
    assert_resumes(tmp_path, [LIT, {"data": {"module": own("CountsRequests")}}, "trainer.num_sanity_val_steps=2"], [7])


class Fade:
    strength = 0.0

    def __call__(self, x):
        return x * (1 - self.strength)


class Relabelled(Dataset):
    def __init__(self, n: int = 40):
        self.x, labels = models.points(n).tensors
        self.labels, self.transform, self.reads = labels.numpy().copy(), Fade(), 0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.reads += 1
        return self.transform(self.x[index]) + self.reads / 100, int(self.labels[index])


class Relabels(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        data = trainer.train_dataloader.dataset
        data.labels[trainer.global_step * 3] = 0
        data.transform.strength += 0.05


def test_a_data_set_and_its_transform_keep_their_state_also_across_stages(tmp_path):
    sources = [PLAIN, {"data": {"train": own("Relabelled")}}, "max_epochs=1", "stages=[{}, {}]"]
    assert_resumes(tmp_path, sources, STOPS, [own("Relabels")])


class Cached(Dataset):
    def __init__(self):
        self.rows = models.points()
        self.cache, self.is_cached = {}, np.zeros(40, bool)

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if not self.is_cached[index]:
            self.cache[index], self.is_cached[index] = (self.rows[index], torch.zeros(10_000)), True
        return self.cache[index][0]


def test_a_data_sets_cache_is_not_saved_nor_is_what_says_how_full_it_is(tmp_path):
    assert saved_labels(assert_resumes(tmp_path, [PLAIN, {"data": {"train": own("Cached")}}], [1, 3])) == set()


class Hardest(Sampler):
    def __init__(self, dataset):
        self.losses, self.rng = torch.zeros(len(dataset)), random.Random(0)

    def __len__(self):
        return len(self.losses)

    def __iter__(self):
        order = self.losses.argsort(stable=True).tolist()
        return iter(order[(cut := self.rng.randrange(40)) :] + order[:cut])


BANK = {}


class Banked(Hardest):
    """Only its own methods know where its state is."""

    def __init__(self, dataset):
        self.rng, BANK["losses"] = random.Random(0), torch.zeros(len(dataset))

    losses = property(lambda self: BANK["losses"])

    def state_dict(self):
        return {"losses": self.losses.numpy()}

    def load_state_dict(self, state):
        BANK["losses"] = torch.from_numpy(state["losses"])


class Mines(pl.Callback):
    def on_train_batch_end(self, trainer, module, outputs, *_):
        trainer.train_dataloader.sampler.losses[trainer.global_step * 2] = outputs["loss"]


@pytest.mark.parametrize("sampler", ["Hardest", "Banked"])
def test_a_sampler_keeps_what_training_has_told_it(tmp_path, sampler, caplog):
    assert_resumes(tmp_path, [PLAIN, {"sampler": own(sampler)}, "max_epochs=3"], STOPS, [own("Mines")])
    assert "another order" not in caplog.text


class Guards(models.Lit):
    """Three flags turn on in one step of one method. Only `is_scaled` stands for something that can be saved."""

    def __init__(self, log: str):
        super().__init__()
        self.path, self.is_open, self.is_hooked, self.is_scaled = log, False, False, False

    def training_step(self, batch, index):
        if not self.is_open:
            self.file, self.lock = open(self.path, "a"), threading.Lock()  # noqa: SIM115
            self.is_open = True
        if not self.is_hooked:
            self.net.head.register_forward_hook(eval("lambda module, given, out: out * 2"))  # It cannot be saved.
            self.is_hooked = True
        if not self.is_scaled:
            self.net.head.weight.data /= batch[0].std() * 2
            self.is_scaled = True
        with self.lock:
            print(index, file=self.file, flush=True)
        return super().training_step(batch, index)


def test_a_flag_stays_behind_with_the_handle_or_the_hook_that_it_guards(tmp_path):
    assert_resumes(tmp_path, [LIT, {"model": own("Guards", log=str(tmp_path / "log"))}], [1, 3, 8])


class Probes(pl.Callback):
    """A layer, its optimizer and a lambda's schedule that the first step makes. It accumulates gradients."""

    probe = None

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if self.probe is None:
            self.probe, self.counts, decay = nn.Linear(6, 3), collections.defaultdict(lambda: 1), 0.9
            self.optimizer = torch.optim.Adam(self.probe.parameters(), 0.1)
            self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: decay**step)
        (loss := nn.functional.cross_entropy(self.probe(batch[0]), batch[1])).backward()
        self.counts[index] += 1
        module.log("probe", loss * self.counts[0])
        if trainer.global_step % 2 == 0:
            self.optimizer.step(), self.optimizer.zero_grad(), self.schedule.step()


class Reshapes(models.Lit):
    """It swaps layers with no weights, registers hooks at given steps, and writes through views and into a table."""

    def __init__(self):
        super().__init__()
        self.criterion, self.handle, self.queue = nn.MSELoss(), None, torch.zeros(16, 3)
        self.table = pandas.DataFrame({"seen": np.zeros(5)})

    def on_train_start(self):
        self.front, self.as_array = self.queue[:8], self.queue.numpy()

    def training_step(self, batch, index):
        if self.global_step == 0:
            mask, self.outputs = torch.rand(3) > 0.5, []
            self.net.head.bias.register_hook(lambda gradient: gradient * mask)
        if self.handle is None:
            keep = self.outputs
            self.handle = self.net.head.register_forward_hook(
                lambda _, given, out: keep.append(out.detach()) or out * 2
            )
        if self.global_step == 2:
            self.criterion = nn.HuberLoss(delta=0.1)
            self.net.backbone.append(nn.Sequential(nn.Softplus(3)))
        out = self(batch[0])
        self.front.mul_(0.5).add_(out.detach())
        self.table.loc[index, "seen"] += 1
        scale = float(self.as_array.std() + self.table["seen"].sum() / 9 + self.outputs[-1].mean().abs())
        return super().training_step(batch, index) + self.criterion(out, self.queue[:8].clone()) * scale


def test_lambdas_hooks_views_tables_and_swapped_layers_come_back(tmp_path):
    assert_resumes(tmp_path, [LIT, {"model": own("Reshapes")}], [1, *STOPS], [own("Probes")])


class Times(pl.Callback):
    """A loss's sum may be any number, also one that the monotonic clock has shown."""

    def __init__(self):
        self.last, self.total, self.gaps = None, 0.0, []

    def on_train_start(self, trainer, module):
        self.began, self.deadline = time.time(), time.time() + 3600

    def on_train_batch_end(self, trainer, module, *_):
        now = time.monotonic()
        self.gaps += [now - self.last] if trainer.global_step > 1 else []
        self.last, self.total = now, self.total or round(now, 1) - 0.125


def test_clock_readings_are_this_processs_own(tmp_path):
    first, second = Times(), Times()
    sources = interrupted(tmp_path, PLAIN, callbacks=[first])
    time.sleep(1)
    resumed_at = time.time()
    sources[-1]["callbacks"][0] = second
    train(*sources, resume=True)
    assert min(second.began, second.deadline - 3600) >= resumed_at
    assert (len(second.gaps), second.gaps[6] < 1, second.total) == (9, True, first.total)


class LogsIn(pl.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == 1:
            self.headers = {"Authorization": f"Bearer {os.environ['ODD_NAME']}"}
            self.raw = os.environ["ODD_NAME"].encode()
            self.notes = os.path.join(trainer.default_root_dir, "notes.txt")
        with open(self.notes, "a") as file:
            print(len(self.headers["Authorization"]), file=file)


def test_a_variables_value_is_not_saved_and_a_path_follows_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("ODD_NAME", "hunter2-hunter2-hunter2")
    parent = train(PLAIN, {"callbacks": [own("LogsIn")]}, "max_epochs=1")
    assert b"hunter2" not in (parent.folder / "checkpoints/last.ckpt").read_bytes()
    branch = Engine.from_config(PLAIN, {"callbacks": [own("LogsIn")]}).train(parent=parent)
    assert [(each.folder / "notes.txt").read_text() for each in (parent, branch)] == ["30\n" * 5] * 2


class Posts(pl.Callback):
    def on_train_start(self, trainer, module):
        self.key = "fetched-while" + "-it-started-12345678"

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.session = getattr(self, "session", None) or requests.Session()
        self.session.headers["X-Token"] = "fetched-while-it-ran"
        self.batch = batch[0].clone()
        self.references = [*getattr(self, "references", []), weakref.ref(self.batch)]
        assert [each() is not None for each in self.references].count(True) == 1


def test_a_clients_tokens_are_not_saved_and_a_replaced_tensor_is_freed():
    run = train(PLAIN, {"callbacks": [own("Posts")]})
    assert b"fetched-while" not in (run.folder / "checkpoints/last.ckpt").read_bytes()
    assert "Posts.batch" in saved_labels(run)


class Ramps(models.Lit):
    def on_train_start(self):
        total = self.trainer.estimated_stepping_batches
        self.warmup, self.table, self.first = int(total * 0.4), np.linspace(0, 1, total), self.global_step

    def on_train_epoch_end(self):
        self.log_dict({"warmup": float(self.warmup), "table": float(len(self.table)), "first": float(self.first)})


def test_what_a_hook_derives_from_the_length_follows_a_new_one():
    train(LIT, {"model": own("Ramps")})
    longer = train(LIT, {"model": own("Ramps")}, "max_epochs=5", resume=True)
    assert [series(longer, name)[-1] for name in ("warmup", "table", "first")] == [10, 25, 0]


class ReadsBeside(models.Lit):
    def __init__(self):
        super().__init__()
        self.extra = (batch for _ in itertools.count() for batch in DataLoader(TensorDataset(torch.rand(9, 6)), 4))

    def training_step(self, batch, index):
        return super().training_step(batch, index) + self(next(self.extra)[0]).mean()


class Swaps(models.Lit):
    def __init__(self):
        super().__init__()
        self.extra = torch.relu

    def on_train_batch_end(self, *_):
        if self.global_step == 2:
            self.extra = eval("lambda x: x")


@pytest.mark.parametrize(("model", "what"), [("ReadsBeside", "an iterator"), ("Swaps", "a function")])
def test_what_cannot_be_kept_stops_the_run_at_its_first_save(tmp_path, model, what):
    for resume in (False, True):
        with pytest.raises(ConfigError, match=rf"extra holds {what}.*Step 5 is saved.*\['!extra'\]"):
            train(LIT, {"model": own(model)}, resume=resume)
    run = train(LIT, {"model": own(model)}, "checkpoint.attributes=['!extra']", resume=True)
    assert [row["step"] for row in run.history] == list(range(1, 11))


class MakesItsIteratorAnew(ReadsBeside):
    def on_train_epoch_start(self):
        super().on_train_epoch_start()
        self.extra = iter(DataLoader(TensorDataset(torch.rand(40, 6)), 4))


def test_an_iterator_that_each_epoch_makes_anew_matters_only_within_one():
    assert train(LIT, {"model": own("MakesItsIteratorAnew")}).status == "finished"
    with pytest.raises(ConfigError, match="extra holds an iterator"):
        train(LIT, {"model": own("MakesItsIteratorAnew")}, "checkpoint.every_steps=2")


class BuildsOnLoad(models.Lit):
    def __init__(self):
        super().__init__()
        self.grown = nn.Sequential()

    def on_train_epoch_end(self):
        self.grown.append(nn.Linear(1, 1).requires_grad_(False))

    def on_save_checkpoint(self, checkpoint):
        checkpoint["grown"] = len(self.grown)

    def on_load_checkpoint(self, checkpoint):
        self.net.head = nn.Linear(self.net.head.in_features, 3)
        for _ in range(checkpoint.pop("grown")):
            self.on_train_epoch_end()


class HidesTheWeights(pl.Callback):
    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["hidden"], checkpoint["state_dict"]["net.head.bias"] = module.net.head.bias.detach(), torch.zeros(3)

    def on_load_checkpoint(self, trainer, module, checkpoint):
        module.net.head.bias.data += checkpoint.pop("hidden")


def test_load_hooks_run_once_and_before_the_optimizers(tmp_path):
    assert_resumes(tmp_path, [LIT, {"model": own("BuildsOnLoad")}], [3, 8], [own("HidesTheWeights")])


def test_a_longer_run_goes_on_from_before_the_closing_validation():
    stopping = {"callbacks": [{"name": "early_stopping", "args": {"patience": 2, "min_delta": 100}}]}
    sources = [PLAIN, stopping, "max_epochs=null", "max_steps=40"]
    train(*sources, "max_steps=7")
    longer = train(*sources, resume=True)
    assert record(longer)["step"] == 15
    assert_identical(weights(longer), weights(train(*sources)))


def test_an_attribute_that_training_left_alone_follows_the_edited_code(tmp_path):
    code = "import torch\nclass Net(torch.nn.Linear):\n  def __init__(self):\n    super().__init__(6, 3); self.x = 1\n"
    (tmp_path / "mine.py").write_text(code)
    sources = interrupted(tmp_path, PLAIN, "model=mine.py:Net")
    (tmp_path / "mine.py").write_text(code.replace("x = 1", "x = 22"))
    assert Run.open(train(*sources, resume=True).folder).load_model().x == 22


@pytest.mark.parametrize(("dropout", "calls"), [(0.5, 10), (0.0, 0)])
def test_with_deterministic_kernels_cudnns_dropout_is_reseeded_before_each_step(monkeypatch, dropout, calls):
    """The CPU stands in for a GPU."""
    cuda, stage = mock.Mock(), sys.modules[TrainingStage.__module__]
    cuda.name, model = "cuda", models.Net()
    model.unused = nn.LSTM(1, 1, num_layers=2, dropout=dropout)
    for name in ("has_cudnn_dropout", "reseed_cudnn_dropout"):
        real = getattr(stage, name)
        monkeypatch.setattr(
            stage, name, lambda *given, real=real: real(*(cuda if isinstance(x, Device) else x for x in given))
        )
    train(PLAIN, {"model": model}, "trainer.deterministic=true", "max_epochs=1", "data.batch_size=4")
    assert cuda.set_rng_state.call_args_list == [mock.call(cuda.rng_state(), 0)] * calls


def test_parameters_can_still_be_swapped_as_tensor_subclasses_are(tmp_path):
    """torch refuses to swap a tensor to which anything has a weak reference."""
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        assert_resumes(tmp_path, [PLAIN], [5])
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def test_the_epoch_that_swa_adds_has_its_scheduler_after_a_resume(tmp_path):
    swa = {"name": pl.callbacks.StochasticWeightAveraging, "args": {"swa_lrs": 0.01, "swa_epoch_start": 2}}
    callbacks = [swa, pl.callbacks.LearningRateMonitor]
    sources = [LIT, "model.args.noisy=true", "max_epochs=3", "trainer.log_every_n_steps=1"]
    whole = train(*sources, {"callbacks": callbacks}, "name=whole")
    sources = interrupted(tmp_path, *sources, batch=17, how="raise", callbacks=callbacks)
    assert train(*sources, resume=True).history == whole.history
