import argparse
import resource
import threading

import lightning.pytorch as pl
import numpy as np
import pytest
import safetensors.torch
import torch

import zoo as models
from support import LIT, PLAIN, assert_identical, checkpoint, record, train, weights, zoo
from trainrig import ConfigError, Run, RunFailed
from trainrig._checkpoints.snapshot import Snapshots


def steps_by_file(run):
    return {file.stem: torch.load(file)["trainrig"]["step"] for file in (run.folder / "checkpoints").iterdir()}


def test_last_is_the_newest_and_best_and_top_k_follow_the_monitor():
    settings = {
        "checkpoint": {"monitor": "val/scripted", "mode": "min", "top_k": 2},
        "callbacks": [zoo("Scripted", values=[3, 1, 4, 2, 5])],
    }
    run = train(PLAIN, settings, "max_epochs=5")
    assert steps_by_file(run) == {
        "last": 25,
        "previous": 20,
        "best": 10,
        "main-step10": 10,
        "main-step20": 20,
    }
    assert_identical({f"model.{k}": v for k, v in run.load_model().state_dict().items()}, weights(run, "best"))


def test_without_a_monitor_top_k_keeps_the_newest_and_there_is_no_best():
    run = train(PLAIN, "checkpoint={top_k: 2, every_steps: 4, every_epochs: 0}")
    assert steps_by_file(run) == {"last": 10, "previous": 8, "main-step8": 8, "main-step10": 10}
    with pytest.raises(ConfigError, match="no best checkpoint"):
        run.test(checkpoint="best")


def test_checkpoints_by_time():
    assert len(steps_by_file(train(PLAIN, "checkpoint={top_k: -1, every_seconds: 1e-9}"))) == 10 + 2


@pytest.mark.parametrize(
    ("second", "best"),
    [({}, 5), ({"data": {"val": zoo("points", seed=5)}}, 15), ({"trainer": {"limit_val_batches": 1}}, 15)],
)
def test_best_spans_the_stages_while_their_metric_means_the_same(second, best):
    stages = [
        {"callbacks": [zoo("Scripted", values=[1])]},
        {"callbacks": [zoo("Scripted", values=[2])], **second},
    ]
    run = train(PLAIN, {"stages": stages, "checkpoint": {"monitor": "val/scripted", "mode": "min"}})
    assert steps_by_file(run)["best"] == record(run)["best"]["step"] == best


def test_weights_changed_by_on_train_end_are_in_the_last_checkpoint():
    class Zeroing(pl.Callback):
        def on_train_end(self, trainer, module):
            torch.nn.init.zeros_(module.model.head.weight)

    run = train(PLAIN, {"callbacks": [Zeroing], "checkpoint": {"monitor": "val/loss"}})
    assert not weights(run)["model.head.weight"].any()
    assert weights(run, "best")["model.head.weight"].all()


@pytest.mark.parametrize("background", [True, False])
def test_a_full_disk_fails_the_run_and_leaves_the_older_checkpoint_whole(background):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class Shrink(pl.Callback):
        armed = True

        def on_train_epoch_end(self, trainer, module):
            if trainer.current_epoch == 1 and self.armed:
                for thread in threading.enumerate():
                    if thread.name == "checkpoint writer":
                        thread.join()
                resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))

    sources = [
        PLAIN,
        {"callbacks": [Shrink], "model": zoo("Net", hidden=4000), "checkpoint": {"background": background}},
    ]
    try:
        with pytest.raises(RunFailed, match=r"cannot write a checkpoint.*File too large"):
            train(*sources)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    run = Run.open("runs/t")
    assert (run.status, steps_by_file(run)) == ("failed", {"last": 5, "main-step5": 5})
    Shrink.armed = False
    assert_identical(weights(train(*sources, resume=True)), weights(train(*sources)))


def test_a_folder_that_cannot_be_written_fails_the_run(tmp_path):
    class Block(pl.Callback):
        def on_train_start(self, trainer, module):
            folder = tmp_path / "runs/t/v0/checkpoints"
            folder.rmdir()
            folder.touch()

    with pytest.raises(RunFailed, match="cannot write a checkpoint"):
        train(PLAIN, {"callbacks": [Block]})


def test_background_saves_hold_the_step_they_were_taken_at_and_are_serialised_once(monkeypatch):
    save, calls = torch.save, []
    go_on = threading.Semaphore(0)

    def late_save(state, file):
        go_on.acquire(timeout=1)  # Until the next step has changed the weights.
        calls.append(state["trainrig"]["step"])
        save(state, file)

    class Release(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            if (trainer.current_epoch, index) == (1, 1):
                go_on.release(2)

    sources = [PLAIN, {"callbacks": [Release], "checkpoint": {"monitor": "val/loss", "top_k": 2}}]
    blocking = train(*sources, "checkpoint.background=false")
    monkeypatch.setattr(torch.serialization, "save", late_save)
    assert_identical(weights(train(*sources), "main-step5"), weights(blocking, "main-step5"))
    assert calls == [5, 10]


def test_a_snapshot_keeps_its_buffers_and_tied_weights():
    weight, snapshots = torch.ones(3), Snapshots(copies=True)
    first = snapshots.take({"a": weight, "b": weight.detach(), "rate": np.float64(0.5)})
    assert first["a"] is first["b"] is snapshots.take({"a": weight})["a"] is not weight
    assert type(first["rate"]) is float


class WithObjects(models.Lit):
    def __init__(self, net, api_key, width=3):
        super().__init__()
        self.save_hyperparameters()
        self.hparams.update(noisy=False, lr=0.1, schedule="none")


@pytest.mark.filterwarnings("ignore:Attribute 'net'")
def test_unsafe_and_secret_hyperparameters_are_left_out_with_one_notice(caplog):
    run = train(
        LIT,
        {"model": {"name": f"{__name__}:WithObjects", "args": {"net": {"class_path": "zoo.Net"}, "api_key": "s3cr3t"}}},
    )
    kept = checkpoint(run)["hyper_parameters"]
    assert (kept["width"], "net" in kept) == (3, False)
    assert caplog.text.count("leave out the hyperparameters") == 1
    assert run.load_model().hparams.api_key == "s3cr3t"
    with pytest.raises(ConfigError, match="API_KEY is not set"):
        Run.open(run.folder).load_model()
    assert not [file for file in run.folder.rglob("*") if file.is_file() and b"s3cr3t" in file.read_bytes()]


def test_other_unsafe_state_is_reported_by_key_before_training(tmp_path):
    class Hoarder(pl.Callback):
        def state_dict(self):
            return {"settings": argparse.Namespace()}

    with pytest.raises(ConfigError, match=r"Hoarder.settings \(Namespace\)"):
        train(PLAIN, {"callbacks": [Hoarder]})
    assert not list(tmp_path.iterdir())


STILL = {"optimizer": {"args": {"lr": 0}}, "max_steps": 1}


@pytest.mark.parametrize("form", ["state dict", "lightning", "safetensors", "ddp", "ours"])
def test_a_run_starts_from_given_weights(tmp_path, form):
    state, file = models.Net().state_dict(), tmp_path / "w.pt"
    if form == "safetensors":
        safetensors.torch.save_file(state, file := tmp_path / "w.safetensors")
    elif form == "ours":
        other = train(PLAIN, "seed=8")
        state, file = other.load_model().state_dict(), other.folder / "checkpoints" / "last.ckpt"
    else:
        prefixed = {("module." if form == "ddp" else "model.") + key: value for key, value in state.items()}
        torch.save(
            {"state dict": state, "ddp": prefixed, "lightning": {"state_dict": prefixed, "epoch": 1}}[form],
            file,
        )
    assert_identical(train(PLAIN, STILL, {"start_from": str(file)}).load_model().state_dict(), state)


def test_mismatched_keys_are_reported(tmp_path, caplog):
    state = models.Net().state_dict() | {"head.weight": torch.zeros(9, 8), "extra": torch.zeros(1)}
    del state["head.bias"]
    torch.save(state, tmp_path / "w.pt")
    report = "Missing: head.bias. Unexpected: extra. Of another shape: head.weight (9, 8) for (3, 8)."
    for sources in (["start_from=w.pt"], ["stages=[{}, {start_from: w.pt}]"]):
        with pytest.raises(ConfigError) as refusal:
            train(PLAIN, *sources)
        assert report in str(refusal.value)
        assert not (tmp_path / "runs").exists()
    model = train(PLAIN, STILL, "start_from={path: w.pt, strict: false}").load_model()
    assert torch.equal(model.backbone[0].weight, state["backbone.0.weight"])
    assert report in caplog.text


def test_weights_can_go_into_a_submodule(tmp_path):
    torch.save(state := models.Net().backbone.state_dict(), tmp_path / "w.pt")
    with pytest.raises(ConfigError, match=r"those of backbone, so write .* into: backbone"):
        train(PLAIN, STILL, "start_from=w.pt")
    assert_identical(
        train(PLAIN, STILL, "start_from={path: w.pt, into: backbone}").load_model().backbone.state_dict(),
        state,
    )


def test_nothing_is_unpickled_unsafely_unless_asked(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    torch.save({"state_dict": models.Net().state_dict(), "trap": Trap()}, tmp_path / "w.ckpt")
    with pytest.raises(ConfigError, match="unsafe: true"):
        train(PLAIN, "start_from=w.ckpt")
    with pytest.raises(ConfigError, match="could run code"):
        train(PLAIN).test(checkpoint="w.ckpt")
    assert not (tmp_path / "sprung").exists()
    train(PLAIN, "start_from={path: w.ckpt, unsafe: true}")
    assert (tmp_path / "sprung").exists()
