"""What only the pretend accelerator can tell: where the host waits for it, and how data gets there."""

import lightning.pytorch as pl
import pytest
import torch
from torch.utils.data import TensorDataset

import zoo as models
from devices import pretend_backend as backend
from devices.hardware import ON_DEVICE
from support import LIT, PLAIN, series, train, zoo


def test_it_keeps_a_gpus_rules():
    there, hosts_state = torch.ones(3, device="fake"), torch.get_rng_state()
    with pytest.raises(RuntimeError, match="same device"):
        there + torch.ones(3)
    backend.waits.clear()
    assert torch.rand_like(there).sum().item() > 0
    assert (backend.waits.total(), torch.get_rng_state().equal(hosts_state)) == (1, True)


class Shows(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = models.Net(noisy=True)

    def training_step(self, batch):
        self.latest = torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("shown", self.latest, prog_bar=True, on_epoch=True)
        return self.latest

    def validation_step(self, batch):
        self.log("val/shown", self.net(batch[0]).mean(), prog_bar=True, on_step=True)

    def on_train_epoch_end(self):
        shown = self.trainer.progress_bar_metrics["shown_step"]
        assert (type(shown), shown) == (float, self.latest.item())


@pytest.mark.parametrize(
    "settings",
    [
        {"metrics": None, "accumulate": 2, "trainer": {"gradient_clip_val": 1}, "schedulers": ["cosine_annealing"]},
        {"metrics": None, "callbacks": ["ema", "grad_norm", "device_memory"]},
        {"metrics": None, "loss": None, "model": Shows},
    ],
    ids=["plain", "callbacks", "lightning"],
)
def test_the_host_waits_no_more_often_for_more_steps_between_two_rows(settings):
    def waits(batches):
        data = dict.fromkeys(("train", "val"), zoo("points", n=8 * batches))
        backend.waits.clear()
        train(PLAIN, ON_DEVICE, settings, {"data": data}, "trainer.log_every_n_steps=50", "max_epochs=1")
        return dict(backend.waits)

    assert waits(24) == waits(8) != {}


@pytest.mark.parametrize("data", ["points", "Augmented", "Stream"])
def test_batches_without_workers_and_snapshots_go_through_pinned_memory(data):
    def transfers(**settings):
        backend.transfers.clear()
        train(PLAIN, ON_DEVICE, {"data": {"train": zoo(data), "val": None}, **settings})
        return backend.transfers

    assert transfers(max_epochs=2)["to device", "pinned"] == 2 * 5 * 2
    assert transfers(max_epochs=1)["to host", "pinned"] >= 4


def test_data_that_is_on_the_device_already_stays_there():
    data = TensorDataset(*(each.to("fake") for each in models.points().tensors))
    assert train(PLAIN, ON_DEVICE, {"data": {"train": torch.utils.data.ConcatDataset([data])}}).status == "finished"


def test_the_timer_charges_the_devices_work_to_the_step(monkeypatch):
    class Slow(models.Lit):
        def on_after_backward(self):
            backend.module.queued_seconds += 1

        def transfer_batch_to_device(self, batch, device, index):
            return [each.to(device) for each in batch]

        def training_step(self, batch):
            return self(batch[0]).sum()

    monkeypatch.setattr("time.perf_counter", lambda: backend.module.clock)
    run = train(LIT, ON_DEVICE, {"model": Slow, "callbacks": ["timer"]}, "trainer.log_every_n_steps=5")
    assert (series(run, "time/data"), series(run, "time/step")) == ([0, 0], [1, 1])


def test_the_device_is_selected_before_the_model_is_built():
    def model():
        assert backend.module.selected == 0
        return models.Net()

    backend.module.selected = None
    train(PLAIN, ON_DEVICE, {"model": model})
