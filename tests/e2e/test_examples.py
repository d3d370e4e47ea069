import gzip
import shutil
import struct
from pathlib import Path

import pytest
import torch
from pytorch_metric_learning.distances import CosineSimilarity
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
from pytorch_metric_learning.utils.inference import CustomKNN

from e2e.pretrained import use_tiny_models
from support import REPO, record, train, weights

EXAMPLES = REPO / "docs" / "examples"


def test_fashion_mnist_reads_idx_files_and_learns(tmp_path, monkeypatch):
    """On a few made-up images. The full run is `make bench-fashion`."""
    for prefix, count, pack, suffix in (("train", 2200, gzip.compress, ".gz"), ("t10k", 50, bytes, "")):
        labels = torch.arange(count) % 10
        images = (torch.arange(28)[None, :, None] // 2 == labels[:, None, None]).expand(-1, -1, 28) * 255
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">HBB{array.dim()}I", 0, 8, array.dim(), *array.shape)
            (tmp_path / f"{prefix}-{name}-ubyte{suffix}").write_bytes(pack(header + array.byte().numpy().tobytes()))
    monkeypatch.setenv("FASHION_MNIST", str(tmp_path))
    run = train(
        EXAMPLES / "fashion_mnist/config.yaml",
        "data.batch_size=8",
        "max_epochs=2",
        "trainer.limit_val_batches=2",
    )
    assert run.test(checkpoint="last")["test/accuracy"] == 1


def test_fine_tuning_trains_the_head_and_then_the_whole_network():
    base = train(EXAMPLES / "fine_tune/pretrain.yaml")
    run = train(EXAMPLES / "fine_tune/config.yaml", "start_from=runs/pretrain/base/checkpoints/last.ckpt")
    head = next(run.folder.glob("checkpoints/head-*")).stem
    key = "model.backbone.0.weight"
    assert torch.equal(weights(run, head)[key], weights(base)[key])
    assert not torch.equal(weights(run)[key], weights(base)[key])
    assert record(run)["best"]["value"] >= 0.97


def test_metric_learning_gives_one_checkpoint_the_same_metric_on_one_and_two_processes():
    run = train(EXAMPLES / "metric_learning/config.yaml")
    assert record(run)["best"]["monitor"] == "val/map_at_r"
    alone = run.test()["test/map_at_r"]
    assert run.test("devices=2")["test/map_at_r"] == pytest.approx(alone, abs=1e-6)

    from sklearn.datasets import load_digits

    name = "mean_average_precision_at_r"
    calculator = AccuracyCalculator((name,), k="max_bin_count", knn_func=CustomKNN(CosineSimilarity()))
    reference = calculator.get_accuracy(run.predict(), torch.tensor(load_digits().target[4::5]))[name]
    assert 0.9 < alone == pytest.approx(reference, abs=1e-4)


def test_the_gan_learns_the_mean_image():
    from sklearn.datasets import load_digits

    made = train(EXAMPLES / "gan/config.yaml").load_model()(2000).detach().mean(0)
    real = torch.tensor(load_digits().data / 16).mean(0)
    assert (made - real).abs().mean() < (0.5 - real).abs().mean() / 2


def test_a_lightning_cli_project_trains_unchanged():
    run = train(EXAMPLES / "lightning_cli/config.yaml", "max_epochs=10")
    assert run.metrics["val_accuracy"] > 0.93
    assert run.metrics["lr"] == pytest.approx(0.01 * 0.9**9)


@pytest.mark.hub
def test_a_hugging_face_model_is_fine_tuned_as_a_plain_module():
    run = train(EXAMPLES / "hugging_face/config.yaml")
    assert run.metrics["val/accuracy"] >= 0.9
    assert not run.load_model().training


def test_a_tiny_hugging_face_model_learns_the_sentences_that_it_is_shown():
    """It knows no English, so it is validated on those."""
    config = shutil.copytree(EXAMPLES / "hugging_face", Path("project")) / "config.yaml"
    use_tiny_models(config)
    faster = {"optimizer": {"args": {"lr": 3e-3}, "groups": []}, "max_epochs": 12}
    run = train(config, faster, "data.val.args.split=train")
    assert run.metrics["val/accuracy"] >= 0.9
    assert not run.load_model().training
