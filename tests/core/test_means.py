"""With no setting, a step and a metric are what one batch of all their samples gives."""

import math
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
import transformers
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Subset, TensorDataset, default_collate
from torchmetrics.functional import auroc

import language
from ranks import on_ranks
from support import PLAIN, series, train
from trainrig import ConfigError

BARE = {"name": "t", "seed": 3, "accelerator": "cpu", "loggers": [], "max_steps": 1}
BARE |= {"optimizer": {"name": "sgd", "args": {"lr": 0.1}}}


def tiles(ignored=-100):
    """Twelve rows of five labels. The first four rows have none that counts, and the next two have one each."""
    generator = torch.Generator().manual_seed(1)
    x, y = 3 * torch.randn(12, 3, 5, generator=generator), torch.randint(3, (12, 5), generator=generator)
    if ignored is not None:
        y[:4], y[4:6, 1:] = ignored, ignored
    return TensorDataset(x, y)


def real_valued():
    x, _ = tiles().tensors
    return TensorDataset(x, x.flip(1).sigmoid())


def convolution():
    return nn.Conv1d(3, 3, 1)


def by_mask(output, target):
    each = F.cross_entropy(output, target, reduction="none")
    return each.sum() / target.ne(-100).sum()


def selected(output, target):
    return F.cross_entropy(output, target, reduction="none")[target != -100].mean()


def clamped(output, target):
    return F.cross_entropy(output, target, reduction="sum") / target.ne(-100).sum().clamp(min=1)


def of_each_sample(output, target):
    return torch.stack([F.cross_entropy(one.T, labels) for one, labels in zip(output, target, strict=True)]).mean()


def added_in_place(output, target):
    total = torch.zeros(1)
    for scale in (1, 2):
        total += F.cross_entropy(scale * output, target)
    return (total / 2).squeeze()


def of_tasks(output, target):
    return torch.stack([F.mse_loss(output[:, 0], target[:, 0]), F.l1_loss(output, target)]).sum()


class Declared(nn.Module):
    ignore_index = 9

    def forward(self, output, target):
        return F.cross_entropy(output, target, ignore_index=9).add(1).log().exp()


LOSSES = {
    "masked": (nn.CrossEntropyLoss(), tiles()),
    "another ignore_index": (nn.CrossEntropyLoss(ignore_index=255), tiles(255)),
    "class weights": (nn.CrossEntropyLoss(torch.tensor([1.0, 0.1, 30])), tiles(None)),
    "weights, masks and smoothing": (nn.CrossEntropyLoss(torch.tensor([1.0, 2, 9]), label_smoothing=0.2), tiles()),
    "a function": (partial(F.nll_loss, ignore_index=7), tiles(7)),
    "a sum": (nn.MSELoss(reduction="sum"), real_valued()),
    "a masked sum": (nn.CrossEntropyLoss(reduction="sum"), tiles()),
    "divided by hand": (by_mask, tiles()),
    "selected by hand": (selected, tiles()),
    "scaled": (lambda output, target: 0.5 * F.cross_entropy(output, target).float().mean() / 3, tiles()),
    "a sum of means": (of_tasks, real_valued()),
    "a weighted l1": (lambda output, target: F.l1_loss(output, target, weight=target.square()), real_valued()),
    "selected by value": (lambda output, target: (output - target)[target > 0.7].abs().mean(), real_valued()),
    "times a reciprocal": (
        lambda output, target: F.cross_entropy(output, target, reduction="sum") * (1 / len(target)),
        tiles(None),
    ),
    "a clamped count": (clamped, tiles()),
    "guarded": (lambda output, target: by_mask(output, target) if target.max() >= 0 else output.sum() * 0, tiles()),
    "stacked": (
        lambda output, target: torch.stack([F.cross_entropy(k * output, target) for k in (1, 2)]).mean(),
        tiles(),
    ),
    "one for each sample": (of_each_sample, tiles(None)),
    "added in place": (added_in_place, tiles()),
    "divergence": (nn.KLDivLoss(reduction="batchmean"), real_valued()),
}


class Computes(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.layer, self.losses = convolution(), [loss]

    def forward(self, x, y):
        return self.losses[0](self.layer(x), y)


def by_hand(build, loss_of):
    """The loss before one step, the weights after it, and the loss then."""
    torch.manual_seed(3)
    model = build()
    (loss := loss_of(model)).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return loss.item(), model.state_dict(), loss_of(model.eval()).item()


def outcome(*sources):
    run = train(BARE, *sources)
    return run.metrics["train/loss"], run.load_model().state_dict(), run.metrics["val/loss"]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=2e-5, atol=2e-6)


def cut(data, size, accumulate=1, **more):
    return {
        "data": {"train": data, "val": data, "batch_size": size, "shuffle": False, **more},
        "accumulate": accumulate,
    }


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("is_own", [False, True], ids=["the config's", "the model's"])
def test_a_loss_is_combined_by_what_it_is_a_mean_over(name, is_own):
    loss, data = LOSSES[name]
    if is_own:
        expected = by_hand(lambda: Computes(loss), lambda model: model(*data.tensors))
        settings = {"model": lambda: Computes(loss)}
    else:
        expected = by_hand(convolution, lambda model: loss(model(data.tensors[0]), data.tensors[1]))
        settings = {"model": convolution, "loss": loss}
    assert_same(outcome(settings, cut(data, 5, 3) if "sum" in name else cut(data, 2, 6)), expected)


@pytest.mark.parametrize("size", [1, 5])
def test_a_configs_loss_that_is_summed_by_hand_is_added_up(size):
    def loss(output, target):
        return (output - target).square().sum() / 100 - 0.005 * torch.sum(1 - output.square())

    x, y = real_valued().tensors
    expected = by_hand(convolution, lambda model: loss(model(x), y))
    assert_same(outcome({"model": convolution, "loss": loss}, cut(real_valued(), size, 12)), expected)


def test_a_loss_that_cannot_be_read_is_counted_by_its_own_ignore_index():
    data = tiles(9)
    expected = by_hand(convolution, lambda model: Declared()(model(data.tensors[0]), data.tensors[1]))
    assert_same(outcome({"model": convolution, "loss": Declared}, cut(data, 6, 2)), expected)


def test_tokens_leave_out_the_losses_own_ignore_index():
    loss, data = LOSSES["another ignore_index"]
    expected = by_hand(convolution, lambda model: loss(model(data.tensors[0]), data.tensors[1]))
    assert_same(outcome({"model": convolution, "loss": loss, "weight_by": "tokens"}, cut(data, 4, 3)), expected)


def test_the_same_holds_on_ranks():
    names = ["masked", "class weights", "a masked sum"]

    def outcomes():
        settings = [{"model": convolution, "loss": LOSSES[name][0]} for name in names]
        cuts = [(4, 1), (2, 2)]
        return [outcome(one, cut(LOSSES[name][1], *each)) for name, one in zip(names, settings) for each in cuts]  # noqa: B905

    found = on_ranks(3, outcomes)[0]
    for index, (loss, data) in enumerate(LOSSES[name] for name in names for _ in range(2)):
        x, y = data.tensors
        assert_same(found[index], by_hand(convolution, lambda model: loss(model(x), y)))  # noqa: B023


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=language.WORDS, **sizes))


@pytest.mark.parametrize(
    ("build", "compile"),
    [(llama, False), (language.LM, False), (language.LM, {"backend": "aot_eager", "fullgraph": True})],
)
def test_a_language_model_that_shifts_its_labels_is_counted_by_the_tokens_that_it_predicts(build, compile):
    rows = language.rows(8)
    expected = by_hand(build, lambda model: model(**language.padded(rows))["loss"])
    torch.compiler.reset()
    found = outcome(
        {"model": build, "compile": compile}, cut(Subset(rows, range(len(rows))), 2, 4, collate=language.padded)
    )
    assert_same(found, expected)


def test_a_training_step_of_the_model_is_not_watched():
    class Looks(language.LM):
        def forward(self, input_ids, labels):
            assert not (self.training and torch.overrides.has_torch_function([input_ids]))
            return super().forward(input_ids, labels)

    assert train(BARE, {"model": Looks}, cut(language.rows, 2, 4, collate=language.padded)).status == "finished"


def with_a_penalty(output, target):
    return F.cross_entropy(output, target) + output.square().mean()


def test_masked_labels_stop_the_run_only_where_a_count_is_needed_and_not_known():
    settings = [BARE, {"model": convolution, "loss": with_a_penalty}, cut(tiles(), 6, 2)]
    for needed_by in ("data.val=null", "accumulate=1"):
        with pytest.raises(ConfigError, match="Set weight_by: tokens"):
            train(*settings, needed_by)
    for harmless in (["weight_by=tokens"], ["data.val=null", "accumulate=1"], [cut(tiles(None), 6, 2)]):
        assert train(*settings, *harmless).status == "finished"


def test_a_term_that_needs_no_label_is_not_dropped_from_a_batch_that_has_none():
    def loss(output, target):
        return F.cross_entropy(output, target).nan_to_num() + output.square().mean()

    with pytest.raises(ConfigError, match="Set weight_by"):
        train(BARE, {"model": convolution, "loss": loss}, cut(Subset(tiles(), range(4)), 2, 2))


@pytest.mark.parametrize("loss", [F.cross_entropy, by_mask])
def test_a_step_with_no_label_changes_nothing(loss):
    x, y = tiles().tensors
    expected = by_hand(convolution, lambda model: loss(model(x[4:8]), y[4:8]))
    found = outcome({"model": convolution, "loss": loss, "max_steps": 2}, cut(tiles(), 4))
    assert_same(found[1], expected[1])


class Constant(nn.Module):
    def __init__(self):
        super().__init__()
        self.value = nn.Parameter(torch.tensor([512.0]))

    def forward(self, x):
        assert x.dtype == self.value.dtype
        return self.value.repeat(len(x), 1)


def test_targets_are_not_rounded_to_a_half_precision():
    data = TensorDataset(torch.zeros(8, 2), torch.full((8, 1), 513.25, dtype=torch.float64))
    settings = {"model": Constant, "loss": nn.MSELoss, "metrics": {"mae": "torchmetrics:MeanAbsoluteError"}}
    metrics = train(BARE, settings, cut(data, 4), "precision=bf16-true", "optimizer.args.lr=0").metrics
    assert [metrics[name] for name in ("val/mae", "val/loss", "train/loss")] == [1.25, 1.25**2, 1.25**2]


def sorted_by_class(count=21):
    y = (torch.arange(count) >= count // 2).long()
    return TensorDataset(torch.randn(count, 6, generator=torch.Generator().manual_seed(0)) + y[:, None] / 2, y)


def area(run):
    x, y = sorted_by_class().tensors
    return run.metrics["val/area"], roc_auc_score(y, run.load_model()(x).softmax(1)[:, 1].detach())


RANKED = {"model": lambda: nn.Linear(6, 2), "loss": PLAIN["loss"]} | cut(sorted_by_class(), 4)
RANKED["metrics"] = {"area": partial(auroc, task="multiclass", num_classes=2)}


def test_a_metric_function_gets_the_whole_set():
    for found, expected in [area(train(BARE, RANKED)), *on_ranks(2, lambda: area(train(BARE, RANKED)))]:
        assert found == pytest.approx(expected)


def test_a_metric_function_may_get_an_auxiliary_loss_and_give_a_mapping():
    class WithAuxiliary(nn.Linear):
        def forward(self, x):
            return super().forward(x), self.weight.norm()

    settings = {"model": lambda: WithAuxiliary(6, 2), "loss": lambda output, target: F.cross_entropy(output[0], target)}
    run = train(BARE, RANKED | settings | {"metrics": {"score": lambda output, target: {"most": output[0].max()}}})
    assert run.metrics["val/score/most"] == pytest.approx(
        run.load_model()(sorted_by_class().tensors[0])[0].max().item()
    )


def token_accuracy(output, target):
    return (output.argmax(-1) == target)[target != -100].float().mean()


def test_a_metric_function_over_too_much_is_averaged_by_what_it_is_a_mean_over_or_refused(monkeypatch):
    rows = language.rows(9)
    settings = {"model": language.LM, "metrics": {"hits": token_accuracy}} | cut(
        Subset(rows, range(len(rows))), 4, collate=language.padded
    )
    run, whole = train(BARE, settings), language.padded(rows)  # Its batches differ in length.
    assert run.metrics["val/hits"] == pytest.approx(
        token_accuracy(run.load_model()(**whole)["logits"], whole["labels"])
    )

    monkeypatch.setattr("trainrig._build.function_metric.MOST_KEPT_BYTES", 100)
    run, (x, y) = train(BARE, RANKED | {"metrics": {"loss_again": F.cross_entropy}}), sorted_by_class().tensors
    assert run.metrics["val/loss_again"] == pytest.approx(F.cross_entropy(run.load_model()(x), y).item())
    with pytest.raises(ConfigError, match=r"metrics\.middle: this function is no mean.*torchmetrics"):
        train(BARE, RANKED | {"metrics": {"middle": lambda output, target: output.median()}})


class KeepsAList(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = nn.Linear(1, 1), []

    def training_step(self, batch):
        return self.layer(batch).mean()

    def validation_step(self, batch):
        self.seen += batch.flatten().tolist()

    def on_validation_epoch_end(self):
        self.log("val/mean", sum(self.seen) / len(self.seen) if self.seen else math.nan)
        self.seen.clear()


def test_a_mean_that_each_rank_takes_by_hand_counts_by_its_samples():
    sets = [torch.arange(float(count)).square()[:, None] for count in (7, 2)]

    def mean(values):
        data = {"train": torch.zeros(12, 1), "val": values, "batch_size": 2, "collate": default_collate}
        return series(train(BARE, {"model": KeepsAList, "data": data}), "val/mean")

    assert on_ranks(3, lambda: list(map(mean, sets)))[0] == [[pytest.approx(each.mean().item())] for each in sets]
