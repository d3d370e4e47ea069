"""`--keep`, `--probabilities` and Parquet."""

import datetime
import json
import subprocess
import sys
from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, default_collate

import zoo as models
from core.test_predictions import trained
from support import ENGINE, LIT, PLAIN, train
from trainrig import ConfigError

IDS = ["007", "-k7Qx", "+4930", "@ab", "=1+1", "-2+3", 'a,"b"\nc', "é", "NA"]
X = models.points(len(IDS)).tensors[0]
SHUFFLED = [3, 0, 8, 1, 2, 0, 4, 6, 5, 7]


def samples():
    return [
        {"id": name, "key": 2**63 - 1 - i, "amount": 0.1 + i, "x": X[i], "target": i % 3} for i, name in enumerate(IDS)
    ]


class Own(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)

    def predict_step(self, batch):
        return {"id": batch["id"], "p": self(batch["x"]).softmax(1)[:, 1]}


def plain(model=None, loss="torch.nn:CrossEntropyLoss", *more, rows=samples):
    data = {"train": rows, "predict": rows, "input_keys": ["x"], "batch_size": 4}
    settings = {"model": model or (lambda: nn.Linear(6, 3)), "loss": loss, "data": data, "max_epochs": 1}
    return train({"name": "t", "seed": 0, "accelerator": "cpu", "loggers": []} | settings, *more)


def giving(form, loader=lambda: DataLoader(samples(), 4)):
    return trained(form, loader, "max_epochs=1")


def read(file):
    if file.suffix == ".csv":
        return pd.read_csv(file, dtype={"id": str}, keep_default_na=False)
    if file.suffix == ".jsonl":
        return pd.DataFrame(map(json.loads, file.read_text().splitlines()))
    return pd.read_parquet(file)


@pytest.fixture(autouse=True)
def _a_part_for_each_batch(monkeypatch):
    monkeypatch.setattr("trainrig._stages.evaluation.spool._PART_BYTES", 1)


def test_a_plain_modules_own_step_names_the_columns_and_only_formulas_are_marked(caplog):
    run = plain(Own)
    table = read(run.predict(output="p.csv"))
    assert list(table) == ["id", "p"]
    assert list(table.id) == [{"=1+1": "'=1+1", "-2+3": "'-2+3"}.get(each, each) for each in IDS]
    assert all(part in caplog.text for part in ("2 of the cells", ".jsonl and .parquet"))
    np.testing.assert_allclose(table.p, run.load_model()(X).softmax(1)[:, 1].detach(), rtol=1e-5)
    assert list(run.predict(keep="id")) == ["id", "p"]
    assert run.example_call()[1][0].shape == (4, 6)


@pytest.mark.parametrize("name", ["p.parquet", "p.jsonl", "p.csv"])
def test_kept_values_are_the_loaders_own_and_stay_with_their_rows(name):
    def form(batch):
        batch.pop("id")
        batch["key"].zero_()
        return batch["x"][:, 0]

    run = giving(form, lambda: DataLoader(samples(), 3, sampler=SHUFFLED))
    table = read(run.predict("precision=bf16-true", output=name, keep=["id", "key", "amount"]))
    assert list(table) == ["id", "key", "amount", "prediction"]
    assert [each.removeprefix("'") if name == "p.csv" else each for each in table.id] == IDS
    for key in ("key", "amount"):
        assert table[key].tolist() == [each[key] for each in samples()]
    assert table.prediction.tolist() == X[:, 0].bfloat16().tolist()


def test_the_command_writes_the_same_on_two_ranks_and_refuses_a_missing_key_there(engine, tmp_path):
    data = {"train": f"{__file__}:samples", "predict": f"{__file__}:samples", "input_keys": ["x"]}
    run = train(PLAIN | {"data": data | {"batch_size": 2}})
    command = [
        "predict",
        run.folder,
        "devices=2",
        "--keep",
        "key",
        "--probabilities",
        "--output",
        "p.parquet",
        "--keep",
    ]
    refused = engine(*command, "di")
    assert refused.status == 2 and "['id', 'key', 'amount', 'x', 'target']" in refused.err
    assert not (tmp_path / "p.parquet").exists()
    assert engine(*command, "id").status == 0
    table = pd.read_parquet("p.parquet")
    assert (list(table.id), list(table.key)) == (IDS, [each["key"] for each in samples()])
    assert list(table)[2:] == ["probability_0", "probability_1", "probability_2"]
    np.testing.assert_allclose(table.iloc[:, 2:], run.load_model()(X).softmax(1).detach(), rtol=1e-5)


def test_a_missing_key_is_an_error_before_the_model_is_called():
    calls = []
    with pytest.raises(ConfigError, match=r"has no 'name'. Its keys: \['id', 'key'"):
        giving(calls.append).predict(keep="name")
    assert not calls


def test_a_key_that_only_the_predictions_data_have_is_not_given_to_the_model():
    class Takes(nn.Linear):
        def forward(self, x):
            return super().forward(x)

    labelled = [{"x": each["x"], "target": each["target"]} for each in samples()]
    run = plain(lambda: Takes(6, 3), "torch.nn:CrossEntropyLoss", "data.input_keys=null", rows=lambda: labelled)
    found = run.predict(
        {"data": {"predict": lambda: [{"id": x["id"], "x": x["x"]} for x in samples()]}}, keep=["id", "x"]
    )
    assert found["id"] == IDS
    torch.testing.assert_close(found["prediction"], run.load_model()(found["x"]))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch can no longer trace")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_traced_model_has_no_signature_and_keeps_ids_too():
    assert plain(lambda: torch.jit.trace(nn.Linear(6, 3), X)).predict(keep="id")["id"] == IDS


def test_places_paths_and_lists_that_torch_has_transposed_can_be_kept():
    rows = [(i, {"name": f"n{i}", "tags": [f"a{i}", f"b{i}"]}) for i in range(4)]
    run = giving(lambda batch: batch[0] * 2, lambda: DataLoader(rows, 2))
    table = pd.read_parquet(run.predict(output="p.parquet", keep=[0, "1.tags", 1]))
    assert list(table) == ["0", "1.tags", "1_name", "1_tags", "prediction"]
    assert [list(each) for each in table["1.tags"]] == [each["tags"] for _, each in rows]


def test_parquet_keeps_unsigned_ids_dates_and_bytes():
    rows = [{"id": i * 2**62, "day": datetime.date(2020, 1, i + 1), "hash": bytes([i, 255])} for i in range(4)]

    def collate(some):
        return {key: [each[key] for each in some] for key in some[0]} | {"u": np.uint64([x["id"] for x in some])}

    run = giving(
        lambda b: torch.zeros(len(b["id"])), lambda: DataLoader(rows, 2, sampler=[1, 0, 3, 2], collate_fn=collate)
    )
    table = pd.read_parquet(run.predict(output="p.parquet", keep=["id", "day", "hash", "u"]))
    assert table[["id", "day", "hash"]].to_dict("records") == rows
    assert table.u.tolist() == run.predict(keep="u")["u"].tolist() == [each["id"] for each in rows]


def test_ids_of_several_parts_and_nanoseconds_come_back():
    times = pd.date_range("2024-01-01", periods=4, freq="ns", tz="Europe/Berlin")

    def collate(some):
        return {
            "key": [("s", i) for i in some],
            "at": list(times[some]),
            "np": list(times.tz_convert(None).values[some]),
        }

    run = giving(lambda b: torch.zeros(2), lambda: DataLoader(range(4), 2, sampler=[1, 0, 3, 2], collate_fn=collate))
    for name in ("p.parquet", "p.csv"):
        table = read(run.predict(output=name, keep=["key", "at", "np"]))
        assert (list(table.key_0), list(table.key_1)) == (["s"] * 4, [0, 1, 2, 3])
        assert list(map(pd.Timestamp, table["at"])) == list(times)
        assert list(table.np) == [f"2023-12-31T23:00:00.00000000{i}" for i in range(4)]


@pytest.mark.parametrize("last", [0.5, 2.0])
def test_a_sigmoid_of_what_may_be_probabilities_is_mentioned(caplog, last):
    rows = torch.tensor([0.5] * 19 + [last])
    giving(lambda b: b, lambda: DataLoader(rows, 10)).predict(output="p.csv", probabilities="sigmoid")
    assert caplog.text.count("between 0 and 1 already") == (last < 1)


def test_parquet_has_a_type_for_what_only_late_batches_give():
    def form(b):
        late = b[0] >= 2
        grid = b[:, None, None].expand(-1, 2, 3 if late else 1)
        return {
            "note": ["x", "y"] if late else None,
            "grid": grid,
            "half": b.bfloat16(),
            "each": [{f"k{i // 2}": i} for i in b.tolist()],
        }

    table = pd.read_parquet(giving(form, lambda: DataLoader(range(4), 2)).predict(output="p.parquet"))
    assert table.note.fillna("-").tolist() == ["-", "-", "x", "y"]
    assert [np.stack(each).tolist() for each in table.grid[1:3]] == [[[1], [1]], [[2, 2, 2], [2, 2, 2]]]
    assert (table.half.dtype, table.each_k1.fillna(-1).tolist()) == (np.float32, [-1, -1, 2, 3])


@pytest.mark.parametrize("name", ["p.parquet", "p.csv"])
def test_a_named_tuple_and_several_loaders_keep_their_names(name):
    pair = namedtuple("Pair", "low high")
    loaders = [DataLoader(samples()[:3], 2), DataLoader(samples()[7:8])]
    table = read(giving(lambda b: pair(b["target"], b["target"] + 1), lambda: loaders).predict(output=name, keep="id"))
    assert table.values.tolist() == [[0, "007", 0, 1], [0, "-k7Qx", 1, 2], [0, "+4930", 2, 3], [1, "é", 1, 2]]
    assert list(table) == ["loader", "id", "low", "high"]
    assert list(read(giving(lambda b: pair(b["target"], b["key"])).predict(output=name))) == ["low", "high"]


def with_soft_targets():
    return [each | {"target": torch.eye(3)[each["target"]]} for each in samples()]


@pytest.mark.parametrize(
    ("last", "loss", "activation"),
    [
        (nn.Identity(), "torch.nn:CrossEntropyLoss", nn.Softmax(1)),
        (nn.Identity(), "torch.nn.functional:cross_entropy", nn.Softmax(1)),
        (nn.Softmax(1), "torch.nn:CrossEntropyLoss", nn.Softmax(1)),
        (nn.LogSoftmax(1), "torch.nn:NLLLoss", nn.Softmax(1)),
        (nn.Identity(), "torch.nn:BCEWithLogitsLoss", nn.Sigmoid()),
        (nn.Sigmoid(), "torch.nn:BCELoss", nn.Sigmoid()),
        (nn.Identity(), "torch.nn:NLLLoss", None),
        (nn.Identity(), "torch.nn:MSELoss", None),
    ],
)
def test_the_loss_and_the_outputs_tell_the_probabilities(last, loss, activation):
    rows = with_soft_targets if "BCE" in loss or "MSE" in loss else samples
    run = plain(lambda: nn.Sequential(nn.Linear(6, 3), last), loss, rows=rows)
    if activation is None:
        with pytest.raises(ConfigError, match="--activation softmax"):
            run.predict(probabilities=True)
    else:
        torch.testing.assert_close(run.predict(probabilities=True), activation(run.load_model()[0](X)))


class SquashesInEval(nn.Linear):
    def forward(self, x):
        return super().forward(x) if self.training else super().forward(x).sigmoid()


def test_a_sigmoid_that_only_the_loss_implies_is_not_applied_to_what_may_be_probabilities():
    run = plain(lambda: SquashesInEval(6, 3), "torch.nn:BCEWithLogitsLoss", rows=with_soft_targets)
    with pytest.raises(ConfigError, match=r"between 0 and 1 already.*--activation sigmoid"):
        run.predict(probabilities=True)
    torch.testing.assert_close(run.predict(probabilities="sigmoid"), run.load_model()(X).sigmoid())


def test_the_classes_of_a_cross_entropy_are_the_second_dimension():
    rows = [each | {"target": torch.tensor([0, 1])} for each in samples()]
    run = plain(lambda: nn.Sequential(nn.Linear(6, 6), nn.Unflatten(1, (3, 2))), rows=lambda: rows)
    found = np.load(run.predict(output="p.npy", probabilities=True))
    np.testing.assert_allclose(found, run.load_model()(X).softmax(1).detach(), rtol=1e-5)


def test_a_lightning_module_is_asked_unless_its_outputs_add_up(engine):
    torch.testing.assert_close(giving(lambda b: b["x"].log_softmax(1)).predict(probabilities=True), X.softmax(1))
    run = giving(lambda b: {"logits": b["x"][:, :1], "label": b["target"]})
    with pytest.raises(ConfigError, match="--activation sigmoid"):
        run.predict(probabilities=True)
    with pytest.raises(ConfigError, match=r"the shape \(1,\), and a softmax"):
        run.predict(probabilities="softmax")
    table = read(run.predict(output="p.csv", probabilities="sigmoid"))
    assert list(table) == ["label", "probability"]
    np.testing.assert_allclose(table.probability, X[:, 0].sigmoid(), rtol=1e-6)
    run = train(LIT)
    assert engine("predict", run.folder, "--activation", "softmax", "--output", "p.npy").status == 0
    np.testing.assert_allclose(np.load("p.npy"), run.predict().softmax(1), rtol=1e-5)


def test_a_first_batch_that_happens_to_add_up_does_not_decide():
    rows = [{"x": torch.tensor(x), "target": 0} for x in [*[[0.5, 0.5]] * 4, [2.0, 0.0]]]

    class Passes(nn.Linear):
        def forward(self, x):
            return x + 0 * super().forward(x)

    found = plain(lambda: Passes(2, 2), rows=lambda: rows).predict(output="p.npy", probabilities=True)
    np.testing.assert_allclose(np.load(found), F.softmax(default_collate(rows)["x"], 1))


@pytest.mark.parametrize(
    ("form", "arguments", "cause"),
    [
        (lambda b: b["x"], {"keep": "id", "output": "p.npy"}, "holds one array"),
        (lambda b: {"key": b["target"]}, {"keep": "key"}, "other values under 'key'"),
        (lambda b: None, {"keep": "id"}, "returns nothing"),
        (lambda b: b["target"], {"probabilities": "softmax"}, "no tensor of scores"),
        (lambda b: b["x"], {"probabilities": "tanh"}, "there is no 'tanh'"),
        (lambda b: b["id"] if b["target"][0] else [1] * 4, {"output": "p.parquet"}, r"do not fit \.parquet"),
    ],
)
def test_what_cannot_be_done_is_an_error(form, arguments, cause):
    with pytest.raises(ConfigError, match=cause):
        giving(form).predict(**arguments)


def test_parquet_without_pyarrow_gives_the_install_command(monkeypatch):
    run = plain()
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ConfigError, match="pip install pyarrow"):
        run.predict(output="p.parquet")


SCRIPT = """
import fractions, lightning as L, torch

def rows():
    return [{"id": f"0{i}", "x": torch.tensor([i, 1.0])} for i in range(5)]

class Net(L.LightningModule):
    def __init__(self, scale=1):
        super().__init__()
        self.save_hyperparameters()
        self.layer, self.steps, self.shift = torch.nn.Linear(2, 2), 0, 0
    def forward(self, x):
        return self.layer(x) * self.hparams.scale + self.steps + float(self.shift)
    def training_step(self, batch):
        self.steps += 1
        return self(batch["x"]).square().mean()
    def predict_step(self, batch):
        return self(batch["x"])
    def on_save_checkpoint(self, checkpoint):
        checkpoint["shift"] = fractions.Fraction(1, 4)
    def on_load_checkpoint(self, checkpoint):
        self.shift = checkpoint["shift"]
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.001)

if __name__ == "__main__":
    trainer, model = L.Trainer(max_epochs=1, logger=False), Net(scale=3)
    trainer.fit(model, torch.utils.data.DataLoader(rows(), 2))
    torch.save(torch.cat(trainer.predict(model, torch.utils.data.DataLoader(rows(), 2))) + 0.25, "expected.pt")
"""


def test_a_scripts_run_predicts_and_exports_once_its_model_and_data_are_named(engine, tmp_path, recwarn):
    (tmp_path / "fit.py").write_text(SCRIPT)
    subprocess.run([*ENGINE, "run", "fit.py"], check=True)
    command = ["predict", "runs/fit", "--output", "p.parquet", "--keep", "id"]
    assert "model=train.py:Net" in engine(*command).err
    command += ["model=fit.py:Net", "data.predict=fit.py:rows"]
    assert "Add: model.args.scale=3" in engine(*command).err
    done = engine(*command, "model.args.scale=3")
    assert done.status == 0, done.err
    assert "Be aware" not in done.err + "".join(str(each.message) for each in recwarn)
    table, expected = pd.read_parquet("p.parquet"), torch.load("expected.pt")
    assert list(table.id) == ["00", "01", "02", "03", "04"]
    np.testing.assert_allclose(np.stack(table.prediction), expected, rtol=1e-5)

    (tmp_path / "fit.yaml").write_text("model: {name: fit.py:Net, args: {scale: 3}}\ndata: {train: fit.py:rows}")
    done = engine("export", "runs/fit", "fit.yaml", "--output", "m.pt2")
    assert done.status == 0, done.err
    torch.testing.assert_close(torch.export.load("m.pt2").module()(torch.tensor([[0, 1.0], [1, 1]])), expected[:2])
    assert "trainer.test" in engine("test", "runs/fit", "fit.yaml").err
