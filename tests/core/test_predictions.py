import csv
import gc
import json
import weakref
from dataclasses import dataclass
from typing import NamedTuple

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import zoo as models
from support import LIT, PLAIN, train, weights, zoo
from trainrig import ConfigError, Engine
from trainrig._stages.evaluation.rows import plain, samples_in

NAMES = np.array(["ant", "bee", "cat", "dog", "eel"])


@dataclass
class Output:
    score: torch.Tensor
    note: None = None


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


class Predicts(pl.LightningModule):
    def __init__(self, form, loader):
        super().__init__()
        self.weight, self.form, self.loader = torch.nn.Parameter(torch.ones(())), form, loader

    def training_step(self, batch):
        return self.weight * 1.0

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def train_dataloader(self):
        return DataLoader(range(1))

    def predict_dataloader(self):
        return self.loader()

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return self.form(batch)


@pytest.fixture(autouse=True)
def _a_part_for_each_batch(monkeypatch):
    monkeypatch.setattr("trainrig._stages.evaluation.spool._PART_BYTES", 1)


def trained(form, loader, *more):
    return train(LIT | {"data": None}, {"model": lambda: Predicts(form, loader)}, *more)


def predictions(form, loader):
    return trained(form, loader).predict()


def table(run):
    with run.predict(output="p.csv").open(newline="") as file:
        return list(csv.reader(file))


def rows(run):
    written = [json.loads(line) for line in run.predict(output="p.jsonl").read_text().splitlines()]
    assert len(table(run)) == 1 + len(written)
    return written


FORMS = {
    "NumPy text": (lambda b: NAMES[b.numpy()], lambda i: NAMES[i]),
    "a list of tensors": (lambda b: [b, 10 * b], lambda i: [i, 10 * i]),
    "names beside scores": (lambda b: (tuple(NAMES[b.numpy()].tolist()), b), lambda i: [NAMES[i], i]),
    "a dataclass": (Output, lambda i: {"score": i, "note": None}),
    "a named tuple": (lambda b: Pair(b, b + 1), lambda i: [i, i + 1]),
    "ragged": (lambda b: [torch.arange(i) for i in b.tolist()], lambda i: list(range(i))),
    "rows of two": (lambda b: list(torch.stack([b, -b], 1)), lambda i: [i, -i]),
    "nested lists": (lambda b: torch.stack([b, -b], 1).tolist(), lambda i: [i, -i]),
    "a dict for each": (lambda b: [{"box": torch.full((2,), i)} for i in b.tolist()], lambda i: {"box": [i, i]}),
    "squeezed": (lambda b: torch.stack([b, b, b], 1).squeeze(), lambda i: [i, i, i]),
    "with a loss": (lambda b: {"y": b, "loss": torch.tensor(0.5)}, lambda i: {"y": i, "loss": 0.5}),
}


@pytest.mark.parametrize("batches", [[[0, 1], [2, 3]], [[3, 1], [4], [0, 2]]], ids=["even", "bucketed"])
@pytest.mark.parametrize("name", FORMS)
def test_any_ordinary_shape_gives_one_row_a_sample_in_the_data_sets_order(name, batches):
    count, (form, row) = sum(map(len, batches)), FORMS[name]
    run = trained(form, lambda: DataLoader(range(count), batch_sampler=batches))
    assert rows(run) == samples_in(run.predict(), plain) == [row(index) for index in range(count)]


def test_a_named_tuple_keeps_its_names_and_saves_as_a_plain_one():
    run = trained(lambda b: Pair(b, b + 1), lambda: DataLoader(range(3), 2))
    assert run.predict().high.tolist() == torch.load(run.predict(output="p.pt"))[1].tolist() == [1, 2, 3]


def test_a_field_may_be_none_in_some_batches():
    run = trained(lambda b: {"i": b, "mask": b if b[0] == 6 else None}, lambda: DataLoader(range(10), 2))
    assert [row["mask"] for row in rows(run)] == [*[None] * 6, 6, 7, None, None]


class Numbers(IterableDataset):
    def __iter__(self):
        return iter(range(4))


@pytest.mark.parametrize(
    ("form", "loader", "cause"),
    [
        (lambda b: b.float().mean(), lambda: DataLoader(range(4), 2), r"the shape \(\) for a batch of 2"),
        (lambda b: {"x": b.repeat(3)}, lambda: DataLoader(Numbers(), 2), r"\['x'\] has the shape \(6,\)"),
        (lambda b: object(), lambda: DataLoader(range(4), 2), "one object for a batch of 2"),
        (lambda b: [b, b], lambda: DataLoader(Numbers(), 2, collate_fn=torch.tensor), "Return a dict"),
        (lambda b: b.outer(b), lambda: DataLoader(Numbers(), 2, collate_fn=torch.tensor), "another dimension"),
    ],
)
def test_what_is_not_one_for_each_sample_is_an_error(form, loader, cause):
    with pytest.raises(ConfigError, match=cause):
        predictions(form, loader)


def test_a_sampler_that_drops_repeats_or_skips_samples(caplog):
    assert predictions(lambda b: b, lambda: DataLoader(range(5), 2, True, drop_last=True)).tolist() == [0, 1, 2, 3, 4]
    assert not caplog.text
    assert predictions(lambda b: b, lambda: DataLoader(range(5), 2, sampler=[4, 1, 4])).tolist() == [1, 4]
    assert all(part in caplog.text for part in ("more than once", "2 of 5 samples"))


def test_several_loaders_give_rows_that_name_theirs():
    run = trained(lambda b: b, lambda: [DataLoader(range(2), 2), DataLoader(range(5, 6))])
    assert [each.tolist() for each in run.predict()] == [[0, 1], [5]]
    assert [(row["loader"], row["prediction"]) for row in rows(run)] == [(0, 0), (0, 1), (1, 5)]
    assert table(run) == [["loader", "prediction"], ["0", "0"], ["0", "1"], ["1", "5"]]


class Masked(torch.nn.Linear):
    def __init__(self):
        super().__init__(6, 3)

    def forward(self, x, mask=None):
        return super().forward(x if mask is None else x * mask)


def test_a_plain_module_gets_all_its_inputs_whether_or_not_there_is_a_target(tmp_path):
    x, y = models.points().tensors
    labelled, unlabelled = TensorDataset(x, x > 0, y), TensorDataset(x, x > 0)
    run = train(PLAIN, {"model": Masked, "data": {"train": labelled, "val": None, "test": labelled}})
    expected = run.load_model()(x, x > 0)
    for data in (labelled, unlabelled):
        torch.testing.assert_close(run.predict({"data": {"predict": data}}), expected)
    torch.save(weights(run), tmp_path / "bare.pt")
    with pytest.raises(ConfigError, match=r"may be a target, or the model's argument 'mask'"):
        run.predict({"data": {"predict": unlabelled}}, checkpoint="bare.pt")
    found = run.predict({"data": {"predict": unlabelled, "input_keys": [0, 1]}}, checkpoint="bare.pt")
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("base", [PLAIN | {"data": PLAIN["data"] | {"val_other": zoo("points")}}, LIT])
def test_validate_gives_what_training_measured_for_that_checkpoint(base):
    run = train(base, {"checkpoint": {"monitor": "val/loss", "mode": "max"}, "stages": [{}, {}]})
    best = next(row for row in run.history if row.get("val/loss") == max(r.get("val/loss", 0) for r in run.history))
    before = run.metrics
    assert run.validate() == {name: value for name, value in best.items() if name.startswith("val")}
    assert run.validate(checkpoint="last") == {name: value for name, value in before.items() if name.startswith("val")}
    assert run.metrics == before


def test_validating_a_config_measures_its_starting_weights_and_writes_nothing(engine, config_file, tmp_path):
    done = engine("validate", config_file, "loggers=[csv]")
    assert [file.name for file in tmp_path.iterdir()] == ["plain.json"]
    assert f"{train(PLAIN, 'optimizer.args.lr=0').metrics['val/loss']:.6g}" in done.out
    run = train(PLAIN)
    assert Engine.from_config(PLAIN, f"start_from={run.folder}/checkpoints/last.ckpt").validate() == run.validate()
    assert f"{run.metrics['val/loss']:.6g}" in engine("validate", "runs/t").out
    assert "no data to validate" in engine("validate", "runs/t", "data.val=null").err


WEIGHTS = torch.tensor([0.2, 0.3, 0.5])


class Six(IterableDataset):
    def __iter__(self):
        return iter(range(6))


IN_THREES = {
    "even": lambda: DataLoader(range(6), 3),
    "one left over": lambda: DataLoader(range(7), 3),
    "one batch": lambda: DataLoader(range(3), 3),
    "a stream": lambda: DataLoader(Six(), 3),
}


@pytest.mark.parametrize("loader", IN_THREES)
@pytest.mark.parametrize(
    "form",
    [
        lambda b: torch.stack([b, 10 * b, 100 * b]),
        lambda b: torch.stack([b, 10 * b, 100 * b]).squeeze(),
        lambda b: {"y": b, "weights": WEIGHTS},
        lambda b: (b, WEIGHTS.numpy()),
        lambda b: {"y": b, "classes": ["ant", "bee", "cat"]},
    ],
    ids=["time-major", "squeezed", "a constant", "in a tuple", "names"],
)
def test_a_length_that_only_happens_to_be_the_batchs_is_an_error(form, loader):
    with pytest.raises(ConfigError, match="one prediction for each sample"):
        predictions(form, IN_THREES[loader])


@pytest.mark.parametrize("loader", IN_THREES)
def test_a_square_or_repeating_output_that_is_for_each_sample_keeps_its_rows(loader):
    run = trained(lambda b: {"y": torch.stack([b, 10 * b, 100 * b], 1), "rest": b % 3}, IN_THREES[loader])
    count = sum(map(len, IN_THREES[loader]()))
    assert rows(run) == [{"y": [i, 10 * i, 100 * i], "rest": i % 3} for i in range(count)]


def test_an_output_that_leaves_no_doubt_is_predicted_once():
    seen = []
    predictions(lambda b: seen.extend(b.tolist()) or {"y": b, "label": b * 0}, IN_THREES["even"])
    assert seen == list(range(6))


def one_sample():
    return DataLoader(range(1))


def test_columns_whose_names_would_collide_stay_apart():
    run = trained(lambda b: {"p": torch.tensor([[1, 2]]), "p_0": [3], "a": {"b": [4]}, "a_b": [5]}, one_sample)
    assert table(run) == [["p[0]", "p[1]", "p_0", "a.b", "a_b"], ["1", "2", "3", "4", "5"]]


def test_text_stays_text_in_a_csv():
    words = ["=1+1", 'a,"b"\nc', "é"]
    run = trained(lambda b: {"word": [words[i] for i in b], "score": b - 1.0}, lambda: DataLoader([0, 1, 2], 2))
    assert table(run) == [["word", "score"], ["'=1+1", "-1.0"], [words[1], "0.0"], ["é", "1.0"]]


def test_a_column_that_only_a_late_batch_has_is_in_the_header():
    run = trained(lambda b: b[:, None].expand(-1, 3 if b[0] == 6 else 1), lambda: DataLoader(range(9), 2))
    found = table(run)
    assert (found[0], found[1], found[7]) == ([f"prediction_{i}" for i in range(3)], ["0", "", ""], ["6"] * 3)
    with pytest.raises(ConfigError, match=r"do not fit \.npy: their rows differ in shape. They are in p\.npy\.pt"):
        run.predict(output="p.npy")
    assert [len(row) for row in torch.load("p.npy.pt")] == [1] * 6 + [3, 3, 1]


def test_npy_takes_a_list_of_equal_rows():
    run = trained(lambda b: list(torch.eye(5)[b]), lambda: DataLoader(range(5), 2))
    assert np.load(run.predict(output="p.npy")).tolist() == torch.eye(5).tolist()


def test_keys_that_read_alike_are_no_columns():
    run = trained(lambda b: {0: b, "0": -b}, lambda: DataLoader(range(5), 2))
    with pytest.raises(ConfigError, match="would share a column"):
        run.predict(output="p.csv")


@pytest.mark.parametrize("name", ["p.json", "p.jsonl"])
def test_json_has_null_for_what_is_not_finite(caplog, name):
    run = trained(lambda b: {"y": torch.tensor([[1, float("nan"), -float("inf")]])}, one_sample)
    assert '{"y": [1.0, null, null]}' in run.predict(output=name).read_text()
    assert "2 of the predictions' numbers" in caplog.text


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_outputs(layout):
    run = trained(
        lambda b: torch.eye(3)[b].to_sparse(layout=layout), lambda: DataLoader(range(3), batch_sampler=[[2, 0], [1]])
    )
    assert run.predict().is_sparse
    assert rows(run) == np.load(run.predict(output="p.npy")).tolist() == torch.eye(3).tolist()


@pytest.mark.parametrize("form", [lambda b: b.bfloat16() / 2, lambda b: ["x" * i for i in b.tolist()], lambda b: b > 2])
def test_npy_and_json_have_each_sample_once_and_in_order_whatever_the_sampler_gives(form):
    run = trained(form, lambda: DataLoader(range(7), 2, sampler=[3, 0, 1, 2, 0, 4, 6, 5]))
    expected = plain(form(torch.arange(7)))
    assert np.load(run.predict(output="p.npy")).tolist() == expected
    assert json.loads(run.predict(output="new/p.json").read_text()) == expected


def test_a_class_that_cannot_be_imported_by_name_can_be_written():
    @dataclass
    class Local:
        score: torch.Tensor

    assert rows(trained(Local, lambda: DataLoader(range(3), 2))) == [{"score": i} for i in range(3)]


def test_no_earlier_batch_is_held_while_predicting_to_a_file():
    given, alive = [], []

    def form(batch):
        if batch[0] == 18:
            gc.collect()
            alive.append(sum(each() is not None for each in given))
        given.append(weakref.ref(output := batch * 2))
        return output

    run = trained(form, lambda: DataLoader(range(20), 2))
    run.predict(output="p.npy")
    given.clear()
    run.predict()
    assert alive == [0, 9]


def test_a_hook_at_the_end_still_finds_all_predictions_in_lightnings_loop():
    class Reads(pl.Callback):
        def on_predict_epoch_end(self, trainer, module):
            found.extend(trainer.predict_loop.predictions)

    found = []
    trained(lambda b: b, lambda: DataLoader(range(5), 2), {"callbacks": [Reads]}).predict(output="p.npy")
    assert torch.cat(found).tolist() == list(range(5))


def test_a_data_set_needs_no_length_if_its_loader_has_a_sampler():
    class Endless(torch.utils.data.Dataset):
        def __getitem__(self, index):
            return torch.full((6,), float(index)), 0

    run = train(PLAIN, {"data": {"predict": lambda: DataLoader(Endless(), sampler=range(5))}})
    torch.testing.assert_close(run.predict(), run.load_model()(torch.arange(5.0)[:, None].expand(5, 6)))


@pytest.mark.parametrize(("first", "reason"), [(2**70, "more than 64 bits"), ("none", "some are text")])
def test_values_that_npy_would_change_are_refused_and_kept(first, reason):
    class Ids(models.Lit):
        def predict_step(self, batch, batch_idx):
            return [first, *range(1, len(batch[0]))]

    with pytest.raises(ConfigError, match=reason):
        train(LIT | {"model": Ids, "data": PLAIN["data"]}).predict(output="ids.npy")
    assert torch.load("ids.npy.pt")[:2] == [first, 1]
