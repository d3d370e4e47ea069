"""State that a module keeps outside its state_dict is resumed, handed to the next stage, and evaluated."""

import collections
import copy
import random

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch.nn.utils import prune
from torch.utils.data import DataLoader

import zoo as models
from resuming import assert_resumes, interrupted
from support import LIT, PLAIN, assert_identical, checkpoint, train, weights

STOPS = [2, 5, 7, 10, 13]
TWO_STAGES = "stages=[{}, {}]"


class Volatile(models.Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("constant", torch.ones(1000), persistent=False)
        self.register_buffer("previous", torch.zeros(3), persistent=False)
        self.register_buffer("late", None, persistent=False)

    def forward(self, x):
        out = super().forward(x) + self.previous + (0 if self.late is None else self.late.mean(0))
        if self.training:
            self.previous = out.detach().mean(0)
            self.late = self.previous[None] if self.late is None else torch.cat([self.late, self.previous[None]])
        return out


def test_changed_buffers_that_are_not_persistent_are_saved(tmp_path):
    whole = assert_resumes(tmp_path, [PLAIN, {"model": Volatile}, TWO_STAGES], STOPS)
    assert set(checkpoint(whole)["trainrig"]["ranks"][0]["module"]["buffers"]["model"]) == {"previous", "late"}
    assert whole.load_model().late.shape == (20, 3)


def test_a_buffer_that_has_been_watched_for_changes_can_still_be_resized():
    model = Volatile()
    train(PLAIN, {"model": model})
    assert len(model.constant.resize_(5000)) == 5000


class Thaw(pl.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net.backbone, train_bn=False)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net.backbone, optimizer, train_bn=False)


class Anneal(pl.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        module.net.backbone[2].p *= 0.9
        module.net.backbone[1].momentum *= 0.9


class FreezeForGood(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        if trainer.stage_name == "a":
            module.net.backbone.requires_grad_(False).eval()


NOISY = [LIT, {"model": models.Lit}, "model.args.noisy=true"]


@pytest.mark.parametrize(
    ("callback", "length"),
    [(Thaw, "max_epochs=3"), (Anneal, TWO_STAGES), (FreezeForGood, "stages=[{name: a, freeze: [net.head.bias]}, {}]")],
)
def test_what_callbacks_set_on_torchs_layers_is_saved(tmp_path, callback, length):
    assert_resumes(tmp_path, [*NOISY, length], STOPS, [callback])


def test_a_setting_that_training_left_alone_follows_the_edited_code(tmp_path):
    code = "from torch import nn\ndef net():\n    return nn.Sequential(nn.Linear(6, 3), nn.Dropout(0.5))\n"
    (tmp_path / "mine.py").write_text(code)
    sources = interrupted(tmp_path, PLAIN, "model=mine.py:net")
    (tmp_path / "mine.py").write_text(code.replace("0.5", "0.25"))
    assert train(*sources, resume=True).load_model()[1].p == 0.25


class Meter:
    total = 0.0

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Hoarder(models.Net):
    def __init__(self):
        super().__init__()
        self.count, self.rows, self.queue = 0, [], collections.deque(maxlen=3)
        self.by_size, self.array, self.meter = collections.defaultdict(int), np.zeros(2, "float16"), Meter()
        self.generators = [random.Random(0), np.random.default_rng(0), np.random.RandomState(0), torch.Generator()]
        self.head.scale = np.float32(1)

    def forward(self, x):
        out = super().forward(x)
        if not self.training:
            return out
        self.count += 1
        self.rows.append(out.detach().mean())
        self.queue.append(out.mean().item())
        self.by_size[self.count % 3] += 1
        self.array += 0.25
        self.meter.total += 0.5
        self.head.scale *= np.float32(0.9)
        self.made_later = getattr(self, "made_later", set()) | {self.count % 7}
        *others, own = self.generators
        drawn = sum(each.random() for each in others) + torch.rand((), generator=own)
        kept = self.count + sum(self.rows) + sum(self.queue) + self.by_size[0] + self.array[0] + self.meter.total
        return out * (self.head.scale + (drawn + kept + len(self.made_later)) / 100)


NAMED = "checkpoint.attributes=[count, rows, queue, by_size, array, meter, generators, made_later, '*.scale']"


@pytest.mark.parametrize("length", [TWO_STAGES, "stages=[{max_steps: 8}, {}]"])
def test_named_attributes_are_saved_and_load_safely(tmp_path, length, caplog):
    whole = assert_resumes(tmp_path, [PLAIN, {"model": Hoarder}, NAMED, length], [2, 5, 8, 10, 13])
    assert whole.load_model().count == whole.history[-1]["step"]
    assert "no attribute matches" not in caplog.text


@pytest.mark.parametrize(("patterns", "is_exact"), [([], True), (["!count"], False)])
def test_an_attribute_needs_no_name_and_one_can_be_left_out(tmp_path, patterns, is_exact):
    sources = interrupted(tmp_path, PLAIN, {"model": Hoarder, "checkpoint": {"attributes": patterns}})
    assert is_exact == torch.equal(
        *(weights(train(*sources, resume=each))["model.head.bias"] for each in (True, False))
    )


class FitsAtTheEnd(models.Lit):
    centre = None

    def on_train_end(self):
        self.centre = torch.ones(2)


def test_evaluation_gets_the_attributes_of_the_stages_very_end():
    run = train(LIT, {"model": FitsAtTheEnd}, "checkpoint.attributes=[centre]", "max_steps=3")
    assert run.load_model().centre.tolist() == [1, 1]


def test_a_crash_in_on_train_end_hands_the_next_stage_the_state_of_the_very_end(tmp_path):
    fuse = tmp_path / "fuse"

    class FailsOnce(pl.Callback):
        def on_train_end(self, trainer, module):
            if fuse.exists():
                fuse.unlink()
                raise ArithmeticError

    sources = [LIT, "max_epochs=null", "max_steps=8", TWO_STAGES, {"callbacks": [FailsOnce]}]
    whole = train(*sources)
    fuse.touch()
    with pytest.raises(ArithmeticError):
        train(*sources)
    assert train(*sources, resume=True).history == whole.history


def test_a_pattern_that_matches_nothing_is_mentioned(caplog):
    train(PLAIN, {"model": Hoarder}, "checkpoint.attributes=[cuont]")
    assert caplog.text.count("no attribute matches 'cuont' so far. Did you mean 'count'?") == 1


class Box:
    value = 0


def boxed():
    net = models.Net()
    net.box = Box()
    return net


def test_a_named_object_is_saved_and_loads_safely():
    entries = checkpoint(train(PLAIN, {"model": boxed}, "checkpoint.attributes=[box]"))["trainrig"]["ranks"][0][
        "module"
    ]
    assert [each["label"] for each in entries["observed"]["entries"]] == ["box"]


def pruning(permanent=True, lottery=False):
    arguments = {"make_pruning_permanent": permanent, "use_lottery_ticket_hypothesis": lottery}
    return lambda: pl.callbacks.ModelPruning("l1_unstructured", amount=0.3, parameter_names=["weight"], **arguments)


class PrunesAtEachStart(pl.Callback):
    def on_train_epoch_start(self, trainer, module):
        prune.l1_unstructured(module.model.backbone[0], "weight", 0.2)


@pytest.mark.parametrize("length", ["max_epochs=3", TWO_STAGES])
def test_a_lottery_ticket_resumes_with_the_memory_that_it_shares(tmp_path, length):
    assert_resumes(tmp_path, [PLAIN, length], [3, 5, 8, 13], [pruning(lottery=True)])


@pytest.mark.parametrize("precision", ["64-true", "bf16-true"])
def test_a_lottery_ticket_has_the_models_dtype(tmp_path, precision):
    assert_resumes(tmp_path, [PLAIN, TWO_STAGES, {"precision": precision}], [3, 8, 13], [pruning(lottery=True)])


@pytest.mark.parametrize(
    ("callback", "length"),
    [(pruning(), TWO_STAGES), (pruning(permanent=False), "max_epochs=4"), (PrunesAtEachStart, TWO_STAGES)],
)
def test_pruning_resumes_with_its_masks(tmp_path, callback, length):
    whole = assert_resumes(tmp_path, [PLAIN, "optimizer=adamw", length], STOPS, [callback])
    model = whole.load_model()
    assert not prune.is_pruned(model)
    assert (model.backbone[0].weight == 0).float().mean() > 0.3
    assert whole.test()["test/loss"] > 0


class PrunesBiasesFirst(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        for layer in (module.model.backbone[0], module.model.head):
            prune.l1_unstructured(layer, "bias", 0.1)
            prune.l1_unstructured(layer, "weight", 0.1)


class LogsOrder(pl.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        trained = trainer.optimizers[0].param_groups[0]["params"]
        for name, parameters in {"optimizer": trained, "model": module.parameters()}.items():
            module.log(name, float(sum(place * each.numel() for place, each in enumerate(parameters))))


@pytest.mark.parametrize("callback", [pruning(), PrunesBiasesFirst])
def test_parameters_keep_the_order_that_pruning_left(tmp_path, callback):
    """Gradient clipping adds their norms up in that order."""
    assert_resumes(tmp_path, [PLAIN, TWO_STAGES, "trainer.log_every_n_steps=1"], [7, 10, 13], [callback, LogsOrder])


class HalvesAtTheEnd(pl.Callback):
    def on_train_end(self, trainer, module):
        module.model.head.weight.data /= 2


def averaging():
    return pl.callbacks.WeightAveraging(multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.5))


@pytest.mark.parametrize(
    ("callback", "short", "long"),
    [
        (pruning(), "max_epochs=2", "max_epochs=3"),
        (averaging, "max_steps=7", "max_steps=12"),
        (HalvesAtTheEnd, "max_steps=5", "max_steps=7"),
    ],
)
def test_a_run_that_is_made_longer_goes_on_from_before_on_train_end(callback, short, long):
    sources = [PLAIN, "max_epochs=4", {"callbacks": [callback]}]
    train(*sources, short)
    extended = train(*sources, long, resume=True)
    assert extended.status == "finished"
    assert_identical(weights(extended), weights(train(*sources, long)))


class LeavesOutTheHead(models.Lit):
    def __init__(self):
        super().__init__(noisy=True)
        self.strict_loading = False
        self.net.backbone[0].requires_grad_(False)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {"epochs_seen": checkpoint["state_dict"]["epochs_seen"]}


def test_trained_tensors_that_a_hook_strips_are_kept_and_frozen_ones_are_not(tmp_path):
    sources = interrupted(tmp_path, LIT, {"model": LeavesOutTheHead})
    resumed, whole = (checkpoint(train(*sources, resume=each))["trainrig_stripped"] for each in (True, False))
    assert_identical(resumed, whole)
    assert {"net.head.weight", "net.backbone.1.running_mean"} < whole.keys()
    assert "net.backbone.0.weight" not in whole


class AnotherOrderEachTime(models.Lit):
    builds = 0

    def configure_optimizers(self):
        AnotherOrderEachTime.builds += 1
        return torch.optim.Adam(list(self.parameters())[:: (-1) ** self.builds], lr=0.05)


def test_an_optimizers_state_follows_its_parameters_by_name(tmp_path):
    assert_resumes(tmp_path, [LIT, {"model": AnotherOrderEachTime}], [3, 7])


class ByEpoch(models.Lit):
    def train_dataloader(self):
        return DataLoader(models.points(seed=self.current_epoch), 8)

    def val_dataloader(self):
        return DataLoader(models.points(8, seed=self.current_epoch), 8)


@pytest.mark.parametrize("every", [0, 2, 3])
def test_a_resume_rebuilds_the_loaders_of_the_last_reload(tmp_path, every):
    sources = [LIT, {"model": ByEpoch, "data": None}, "model.args.schedule=one_cycle", "max_epochs=5"]
    assert_resumes(tmp_path, [*sources, f"trainer.reload_dataloaders_every_n_epochs={every}"], [5, 7, 15, 18, 22])


class Distils(models.Lit):
    def setup(self, stage):
        self.teacher = [copy.deepcopy(self.net)]

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * self.teacher[0].head.weight.detach().norm()


def test_a_new_stages_setup_sees_the_trained_weights_in_their_precision(tmp_path):
    assert_resumes(tmp_path, [LIT, {"model": Distils}, "precision=64-true", "max_epochs=1", TWO_STAGES], [5])


def test_a_callbacks_average_keeps_the_buffers_that_are_not_persistent(tmp_path):
    class Steady(Volatile):
        def forward(self, x):
            self.late = None
            out, self.late = super().forward(x), None
            return out

    average = {"name": "lightning.pytorch.callbacks:EMAWeightAveraging", "args": {"decay": 0.9}}
    assert_resumes(tmp_path, [PLAIN, {"model": Steady}], [3, 7], [average])
