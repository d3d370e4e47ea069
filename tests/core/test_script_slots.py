"""A script under the settings strategy, sampler, schedulers and callbacks. The reference is the script, edited."""

import json
import socket
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from playing import Net, Steps, crash, one_fit, play, trainer, weights
from ranked_script import EVERY_STEP, RUN, outcome, python, script
from trainrig import ConfigError, attach, enable
from trainrig._script.sampler import ShardedSampler
from trainrig_samplers.balance import BalanceSampler

pytestmark = pytest.mark.filterwarnings("ignore")

BALANCE = {"name": "balance", "args": {"n_labels": 2, "n_instances": 2}}
OWN = {
    "none": None,
    "warm-up": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 9),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, 9),
    "cyclic": lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.001, 0.05),
}


def scheduled(make, **config):
    class Scheduled(Net):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return ([optimizer], [{"scheduler": make(optimizer), "interval": "step", **config}]) if make else optimizer

    return Scheduled()


class Labelled(Net):
    def train_dataloader(self):
        return DataLoader(TensorDataset(self.rows, torch.tensor([0] * 7 + [1, 1, 2, 2, 2])), 5, shuffle=True)


class Hardest(torch.utils.data.Sampler):
    def __init__(self, dataset, model):
        self.size, self.model = len(dataset), model

    def __len__(self):
        return self.size

    def __iter__(self):
        total = sum(each.sum().item() for each in self.model.parameters())
        return iter((torch.arange(self.size) * total * 1e3).sin().argsort().tolist())


class Batches(Callback):
    seen = []  # noqa: RUF012

    def on_train_batch_start(self, trainer, module, batch, index):
        self.seen.append((trainer.current_epoch, batch[1].tolist(), batch[0].tolist()))


@pytest.mark.parametrize("own", OWN)
def test_schedulers_take_the_place_of_the_scripts(own):
    edited = play(lambda: one_fit(scheduled(lambda each: lr_scheduler.CosineAnnealingLR(each, 6))), "edited")
    assert play(lambda: one_fit(scheduled(OWN[own])), "set", schedulers=["cosine_annealing"])[0] == edited[0]
    assert play(lambda: one_fit(scheduled(OWN[own])), "off", schedulers=[])[0] == play(one_fit, "plain")[0] != edited[0]


def test_schedulers_count_epochs_and_watch_metrics():
    def plateau(optimizer):
        return lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 0)

    for make, config, slot in [
        (lambda each: lr_scheduler.StepLR(each, 1), {}, {"name": "step", "args": {"step_size": 1}}),
        (
            plateau,
            {"monitor": "val"},
            {"name": "reduce_on_plateau", "monitor": "val", "args": {"mode": "max", "factor": 0.5, "patience": 0}},
        ),
    ]:
        edited = play(lambda: one_fit(scheduled(make, interval="epoch", **config), max_epochs=4), "a")  # noqa: B023
        found = play(lambda: one_fit(max_epochs=4), slot["name"], schedulers=[slot])
        assert found[0] == edited[0] != play(lambda: one_fit(max_epochs=4), "b")[0]


def test_schedulers_go_on_from_where_ckpt_path_stands():
    def go_on():
        trainer(callbacks=[kept := ModelCheckpoint(save_top_k=-1)]).fit(Net())
        (own := trainer(callbacks=[LearningRateMonitor()])).fit(Net(), ckpt_path=min(Path(kept.dirpath).iterdir()))
        return own.callbacks[0].lrs["lr-Adam"]

    assert play(go_on, "set", schedulers=["polynomial"])[0] == pytest.approx([0.025, 0.05 / 3, 0.05 / 6])


def test_a_sampler_takes_the_place_of_the_scripts_order():
    Batches.seen.clear()
    play(lambda: one_fit(Labelled(), callbacks=[Batches()], max_epochs=3), "set", sampler=BALANCE)
    assert all(sorted(map(labels.count, labels)) == [2, 2, 2, 2] for _, labels, _ in Batches.seen)
    assert len({str([rows for at, _, rows in Batches.seen if at == epoch]) for epoch in range(3)}) == 3


def test_the_ranks_share_a_samplers_epoch_and_lose_nothing():
    def parts(whole):
        return [list(ShardedSampler(whole(), rank, 3, 0, 0)) for rank in range(3)]

    assert parts(lambda: range(7)) == [[0, 3, 6], [1, 4, 0], [2, 5, 1]]
    assert parts(lambda: range(1)) == [[0], [0], [0]]
    assert sorted(x for part in parts(lambda: torch.utils.data.RandomSampler(range(9))) for x in part) == [*range(9)]
    batches = list(BalanceSampler([*range(12)] * 2, n_labels=2, n_instances=2))
    assert parts(lambda: BalanceSampler([*range(12)] * 2, n_labels=2, n_instances=2)) == [
        batches[rank::3] for rank in range(3)
    ]


@pytest.mark.parametrize(
    "settings",
    [
        {"sampler": BALANCE, "schedulers": [{"name": "linear_warmup", "end": 2}, "cosine_annealing"]},
        {"sampler": "random", "schedulers": [{"name": "reduce_on_plateau", "monitor": "val", "args": {"mode": "max"}}]},
        {"callbacks": ["ema", "grad_norm", {"name": "early_stopping", "args": {"monitor": "val", "mode": "min"}}]},
        {"sampler": f"{__name__}:Hardest"},
    ],
    ids=["batches", "samples", "callbacks", "mined"],
)
def test_a_resume_at_any_step_equals_the_unbroken_run(settings):
    def two_fits():
        return [one_fit(Labelled(epochs=3), max_epochs=epochs) for epochs in (1, 3)]

    unbroken = play(two_fits, "unbroken", **settings)
    for count in range(2, Steps.taken + 1, 1 + Steps.taken // 6):
        crash(two_fits, f"at{count}", count, **settings)
        assert play(two_fits, f"at{count}", resume=True, **settings) == unbroken


def test_a_resume_with_other_slots_is_refused():
    crash(one_fit, "a", 3, schedulers=["cosine_annealing"])
    with pytest.raises(ConfigError, match="schedulers"):
        play(one_fit, "a", resume=True, schedulers=["polynomial"])


def test_the_average_is_what_a_script_is_left_with():
    def fit():
        own = trainer(callbacks=[best := ModelCheckpoint(save_weights_only=True)])
        own.fit(model := Net())
        validated = float(own.callback_metrics["val"])
        again = [own.validate(model, ckpt_path=path, verbose=False)[0]["val"] for path in (None, best.best_model_path)]
        return validated, again, weights(model)

    validated, again, averaged = play(fit, "a", callbacks=["ema"])[0]
    assert again == [validated, validated]
    assert averaged != play(fit, "b")[0][2]


def test_images_reach_the_run_folder():
    class Classifier(Net):
        def validation_step(self, batch, index):
            return {"output": batch[0], "target": torch.zeros(len(batch[0]), dtype=torch.long)}

    play(lambda: one_fit(Classifier()), "a", callbacks=["confusion_matrix", "timer", "device_memory"])
    found = sorted(each.name for each in Path("a/runs/a/v0/images").iterdir())
    assert found == ["val_confusion_matrix-step3.png", "val_confusion_matrix-step6.png"]
    assert "time/step" in json.loads(Path("a/runs/a/v0/metrics.jsonl").read_text().splitlines()[0])


class Counting(SingleDeviceStrategy):
    def __init__(self, device):
        super().__init__(device)
        self.steps = 0

    def training_step(self, *arguments):
        self.steps += 1
        return super().training_step(*arguments)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_a_strategy_takes_the_place_of_the_trainers_and_is_resumed():
    def fit():
        (own := trainer(precision="64-true")).fit(model := Net())
        return own.strategy.steps, model.dtype

    crash(fit, "a", 5, strategy=f"{__name__}:Counting")
    assert play(fit, "a", resume=True, strategy=f"{__name__}:Counting")[0] == (6, torch.float64)
    assert type(attach(trainer(), strategy=f"{__name__}:Counting").strategy) is Counting
    assert type(trainer().strategy) is SingleDeviceStrategy


class Stream(IterableDataset):
    def __iter__(self):
        return iter([[torch.zeros(3)]])


@pytest.mark.parametrize(
    ("settings", "fit", "reason"),
    [
        ({"callbacks": ["batchsize_finder"]}, one_fit, "Lightning's Tuner"),
        ({"strategy": "fsdp"}, one_fit, "shards the model"),
        ({"strategy": "elastic"}, one_fit, "Use a config"),
        ({"strategy": "xpu_single"}, one_fit, "chooses its accelerator"),
        ({"strategy": {"name": "ddp", "args": {"max_restarts": 1}}}, one_fit, "torchrun"),
        ({"strategy": "single_device"}, lambda: trainer(devices=2), "asks for 2"),
        ({"sampler": "random"}, lambda: one_fit(overfit_batches=1), "overfit_batches"),
        ({"sampler": "random"}, lambda: trainer().fit(Net(), DataLoader(Stream())), "its own order"),
        ({"sampler": "random"}, lambda: trainer().fit(Net(), [[torch.zeros(1, 3)]].__iter__()), "cannot be applied"),
    ],
)
def test_what_cannot_serve_a_script_is_refused_before_training(settings, fit, reason):
    Steps.taken = 0
    with pytest.raises(ConfigError, match=reason), enable(**settings):
        fit()
    assert Steps.taken == 0


def test_all_five_kinds_on_three_ranks(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")  # `engine run` then stays a fork of the tests' server.
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_nameindex()[0][1])
    line = "train(strategy='auto'); print(type(Net.used).__name__, file=sys.stderr)"
    noting = "Net.on_fit_start = lambda self: setattr(Net, 'used', self.trainer.strategy)"
    slots = ["strategy=ddp", "sampler={name: mini_epoch, args: {length: 27}}", "schedulers=[cosine_annealing]"]
    words = [*RUN, "--resume", EVERY_STEP, *slots, "loggers=[csv]", "callbacks=[ema]", "train.py"]
    script("unbroken", noting, line)
    assert "DdpStrategy" in python("unbroken", *words)
    script("broken", noting, line)
    python("broken", *words, status=143, EVENTS="4:all:15")
    python("broken", *words)
    assert outcome("broken") == outcome("unbroken")
    assert len(Path("unbroken/steps2").read_text()) == 9
    assert len(Path("broken/steps2").read_text()) == 4
