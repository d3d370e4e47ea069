"""Whatever a step does to its parameters and gradients, the ranks train what one process would, or the run stops."""

import copy
import os
import signal
from contextlib import nullcontext
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import TensorDataset

from ranks import on_ranks
from support import PLAIN, train, weights
from trainrig import Engine, Interrupted, RunFailed

shared = pytest.mark.xdist_group("agreement")
STOCK = "strategy=lightning.pytorch.strategies:DDPStrategy"
SEARCH = "strategy=ddp_find_unused_parameters_true"
STATIC = "strategy={name: ddp, args: {static_graph: true}}"
POOLED = "strategy={name: ddp, args: {sync_batchnorm: true}}"


def rows():
    x = torch.randn(36, 5, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x, x.sum(1, keepdim=True).sin(), torch.arange(36))


class Net(pl.LightningModule):
    """Six batches of six rows. Its optimizer moves a parameter that has a zero gradient, and not one that has none."""

    stop_at = None
    batches = property(lambda self: self.trainer.fit_loop.epoch_loop.batch_progress.total.processed)

    def __init__(self):
        super().__init__()
        self.body, self.side, self.head = nn.Linear(5, 33), nn.Linear(5, 33), nn.Linear(33, 1)

    def features(self, x, numbers):
        return self.body(x) + self.side(x)

    def loss(self, batch):
        return (self.head(self.features(batch[0], batch[2]).tanh()) - batch[1]).square().mean()

    def training_step(self, batch):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.5, weight_decay=0.1)

    def on_train_batch_end(self, *_):
        if self.batches == Net.stop_at:
            os.kill(os.getpid(), signal.SIGTERM)


class Thaws(Net):
    def __init__(self):
        super().__init__()
        self.body.requires_grad_(False)

    def change(self):
        self.body.requires_grad_(self.batches >= 1)
        self.side.requires_grad_(self.batches not in (1, 2, 5))

    def on_train_batch_start(self, *_):
        self.change()


class ThawsWithinStep(Thaws):
    def on_train_batch_start(self, *_):
        pass

    def training_step(self, batch):
        self.change()
        return self.loss(batch)


class Routes(Net):
    """A layer that only one row in seven passes, and so some ranks or none. Another is never used."""

    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(1, 1)

    def features(self, x, numbers):
        chosen = (numbers % 7 == 0) & (numbers < 25)
        return self.body(x) + (self.side(x) * chosen[:, None] if chosen.any() else 0)

    def on_after_backward(self):
        assert self.spare.weight.grad is None


class Grows(Net):
    def on_train_batch_start(self, *_):
        if self.batches == 1:
            prune.l1_unstructured(self.body, "weight", 0.3)
        if self.batches == 2:
            self.grow()
            nn.init.constant_(self.gate, 1 + self.global_rank)  # As if drawn at random.
            self.trainer.optimizers[0].add_param_group({"params": [self.gate]})

    def grow(self):
        self.gate = nn.Parameter(torch.ones(33))

    def on_load_checkpoint(self, checkpoint):
        if "gate" in checkpoint["state_dict"] and not hasattr(self, "gate"):
            self.grow()

    def configure_optimizers(self):
        groups = [
            [each for name, each in self.named_parameters() if (name == "gate") is late] for late in (False, True)
        ]
        return torch.optim.SGD([{"params": each} for each in groups if each], 0.05)

    def features(self, x, numbers):
        return super().features(x, numbers) * getattr(self, "gate", 1)


class PrunesAfterValidating(Net):
    """Only rank 0 has a validation batch."""

    def on_train_batch_start(self, *_):
        if self.batches == 5:
            prune.l1_unstructured(self.body, "weight", 0.1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.03)

    def val_dataloader(self):
        return torch.utils.data.DataLoader([rows()[0]])

    def validation_step(self, batch):
        self.loss(batch)

    def on_train_end(self):
        prune.remove(prune.l1_unstructured(self.body, "weight", 0.5), "weight")


class Reshapes(Net):
    def on_train_batch_start(self, *_):
        if self.batches == 2:
            for each in (*self.body.parameters(), *self.side.parameters()):
                each.data, each.grad = each.data[:20].clone(), None
            self.head.weight = nn.Parameter(self.head.weight.data[:, :20].clone())
            self.trainer.optimizers = [self.configure_optimizers()]


class Outside(Net):
    def configure_optimizers(self):
        self.kept = [nn.Parameter(torch.ones(()))]
        return torch.optim.SGD([*self.parameters(), *self.kept], 0.05)

    def loss(self, batch):
        return super().loss(batch) * self.kept[0].square()


class TwoPasses(Net):
    def backward(self, loss):
        (loss / 2).backward(retain_graph=True)
        (loss / 2).backward()


class LineSearch(Net):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.head.parameters(), 0.1, max_iter=1, max_eval=4, line_search_fn="strong_wolfe")


class Sparse(Net):
    def __init__(self):
        super().__init__()
        self.table, self.spare = nn.Embedding(36, 33, sparse=True), nn.Embedding(2, 2, sparse=True)

    def features(self, x, numbers):
        return super().features(x, numbers) + self.table(numbers % 4)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


class Direct(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.loss(batch).backward()
        self.loss(batch).backward()
        nn.utils.clip_grad_norm_(self.parameters(), 0.3)
        optimizer.step()


class Assigns(Direct):
    def training_step(self, batch):
        for each, gradient in zip(
            self.parameters(), torch.autograd.grad(self.loss(batch), [*self.parameters()]), strict=True
        ):
            each.grad = gradient if each.grad is None else each.grad.copy_(gradient)
        self.optimizers(use_pl_optimizer=False).step()


class LooksAlone(Direct):
    def training_step(self, batch):
        if self.global_rank == 0:
            self.body(batch[0]).sum().backward()
        self.head(self.side(batch[0])).sum().backward()
        self.zero_grad()
        self.manual_backward(self.body(batch[0]).square().mean())
        self.optimizers().step()


class Toggles(Direct):
    def configure_optimizers(self):
        parts = ([*self.body.parameters(), *self.side.parameters()], self.head.parameters())
        return [torch.optim.SGD(each, 0.05, momentum=0.5, weight_decay=0.1) for each in parts]

    def on_train_start(self):
        self.first = [self.trainer.model]

    def training_step(self, batch):
        assert self.trainer.model is self.first[0]
        optimizer = self.optimizers()[self.batches % 2]
        self.requires_grad_()
        self.toggle_optimizer(optimizer)  # It stays so until the next batch.
        optimizer.zero_grad()
        with self.trainer.model.no_sync() if self.trainer.world_size > 1 else nullcontext():
            self.manual_backward(self.loss(batch))
        self.manual_backward(self.loss(batch))
        optimizer.step()


class ThawsManually(Thaws):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(self.loss(batch))
        if self.batches % 2:
            self.optimizers().step()
            self.zero_grad()


class NormThenTanh(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).tanh()


class Normed(Net):
    def __init__(self):
        super().__init__()
        kinds = ({"momentum": None}, {"affine": False}, {"track_running_stats": False})
        self.norms = nn.ModuleList([NormThenTanh(33), *(nn.BatchNorm1d(33, **each) for each in kinds)])
        self.still = nn.BatchNorm1d(33).requires_grad_(False).eval()

    def features(self, x, numbers):
        self.twin = [copy.deepcopy(self.norms[1])]
        return sum(each(self.body(x)) for each in (*self.norms, self.still)) + self.twin[0](self.side(x)).detach()

    def loss(self, batch):
        x = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(self.features(x, None).sin().sum(), x, create_graph=True)
        return super().loss(batch) + slope.square().mean() / 1000


class StockNorm(Net):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(self.body, nn.BatchNorm1d(33))


SCENARIOS = {
    "thawing and freezing": [Thaws],
    "thawing and freezing within a window": [Thaws, "accumulate=2"],
    "the same, with torch's search": [Thaws, "accumulate=2", SEARCH],
    "the same, within training_step": [ThawsWithinStep, "accumulate=2"],
    "the same, under manual optimization": [ThawsManually],
    "parameters that some ranks or all leave unused": [Routes],
    "the same, in a part of a window": [Routes, "accumulate=2", "trainer.gradient_clip_val=0.3"],
    "pruning, and a new parameter": [Grows],
    "pruning after a validation": [PrunesAfterValidating],
    "parameters that change shape or are replaced": [Reshapes],
    "a parameter outside the module": [Outside],
    "two passes in backward": [TwoPasses],
    "a line search": [LineSearch, "precision=64-true"],
    "sparse gradients": [Sparse],
    "a static graph": [Net, STATIC],
    "loss.backward and clipping": [Direct],
    "autograd.grad and a bare optimizer": [Assigns],
    "a discarded pass on one rank": [LooksAlone],
    "toggled optimizers": [Toggles],
    "sync_batchnorm": [Normed, POOLED],
    "Lightning's sync_batchnorm": [StockNorm, "trainer.sync_batchnorm=true"],
}
RESUMED = [
    "thawing and freezing",
    "the same, with torch's search",
    "parameters that some ranks or all leave unused",
    "pruning, and a new parameter",
    "sparse gradients",
    "a static graph",
    "toggled optimizers",
]


def run_of(model, *more, resume=False):
    size = int(os.environ.get("WORLD_SIZE", 1))
    data = {"train": rows, "batch_size": 6 // size, "shuffle": False}
    settings = {"name": "t", "seed": 1, "accelerator": "cpu", "max_epochs": 1, "loggers": [], "data": data}
    more = [each for each in more if size > 1 or not str(each).startswith("strategy")]
    return train(settings, {"model": model}, *more, resume=resume)


def saved(run):
    if dist.is_initialized():
        dist.barrier()
    return weights(run)


def trained(names, resumes=False):
    """A run that ends has passed the comparison of the ranks' weights."""
    found = {name: saved(run_of(*SCENARIOS[name])) for name in names}
    for name in names if resumes else ():
        with mock.patch.object(Net, "stop_at", 4), pytest.raises(Interrupted):
            run_of(*SCENARIOS[name])
        found[name, "resumed"] = saved(run_of(*SCENARIOS[name], resume=True))
    return found


def failure_of(*sources):
    try:
        run_of(*sources)
    except RunFailed as error:
        return str(error)


class Drifts(Net):
    def on_train_batch_end(self, *_):
        self.head.bias.data += self.global_rank * 1e-7


class OwnBias(Drifts):
    _ddp_params_and_buffers_to_ignore = ("head.bias",)


class DriftsLarge(Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(300, 300), requires_grad=False)

    def on_train_batch_end(self, *_):
        self.table[150, 7] = self.global_rank


class LocalSgd(Net):
    def on_train_start(self):
        from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local

        own, _ = dist.new_subgroups(1)
        self.trainer.model.register_comm_hook(local.PostLocalSGDState(None, own, 0), local.post_localSGD_hook)


class FreezesByRank(Net):
    def on_train_start(self):
        (self.side if self.global_rank else self.body).requires_grad_(False)


class OnlyThaws(Thaws):
    def change(self):
        self.body.requires_grad_()


def ignored_in_plain_module():
    model = nn.Sequential(nn.Linear(6, 3))
    model._ddp_params_and_buffers_to_ignore = ["0.bias"]
    train(PLAIN, {"model": model})
    return model[0].bias.tolist(), model[0].weight.tolist()


def guarded():
    found = {
        "thawed": failure_of(OnlyThaws, STOCK),
        "drifts": failure_of(Drifts),
        "ignored": failure_of(OwnBias),
        "local": failure_of(LocalSgd),
        "by rank": failure_of(FreezesByRank),
        "strict": failure_of(Sparse, "strategy=ddp_find_unused_parameters_false"),
    }
    with mock.patch("trainrig._ranks.agreement._BYTES_AT_A_SAVE", 1000):
        found["large"] = failure_of(DriftsLarge)
    with mock.patch("torch.get_num_threads", dist.get_rank):
        found["unlike"] = failure_of(Drifts), failure_of(OnlyThaws, STOCK)
    return found


def collectives_of_a_step():
    counts = []

    class Counts(Net):
        def on_train_batch_start(self, *_):
            counts.append(dist.group.WORLD._get_sequence_number_for_group())

    for strategy in ("strategy=ddp", STOCK):
        run_of(Counts, strategy)
        yield counts[-1] - counts[-2]


def pooled_unevenly():
    """Rank 0 has five samples and rank 1 two. Then rank 1 takes a filler step."""
    from trainrig_ddp.batch_norm import BatchNormPool

    x, found = torch.randn(7, 3, 2, 2, generator=torch.Generator().manual_seed(0)) + 9, []
    for is_filler in (False, True):
        trainer = mock.Mock(is_filler_step=is_filler and dist.get_rank() == 1)
        trainer.fit_loop.epoch_loop.batch_progress.current = mock.Mock(started=1, processed=0)
        layer, whole = nn.BatchNorm2d(3), nn.BatchNorm2d(3)
        BatchNormPool(trainer).add(layer, every_layer=True)
        own, every = x.split(5)[dist.get_rank()].clone().requires_grad_(), x[: 5 if is_filler else 7].clone()
        (layer(own).sin().sum() * (not trainer.is_filler_step)).backward()
        whole(every.requires_grad_()).sin().sum().backward()
        expected = torch.cat([every.grad, torch.zeros(2, 3, 2, 2)])[:7].split(5)[dist.get_rank()]
        found.append([(own.grad, copy.deepcopy(layer.state_dict())), (expected, whole.state_dict())])
        with torch.autocast("cpu"):
            assert layer(own.bfloat16()).dtype == torch.bfloat16
    return found


def on_two():
    return trained(SCENARIOS) | {
        "collectives": list(collectives_of_a_step()),
        "uneven": pooled_unevenly(),
        "guarded": guarded(),
        "plain": ignored_in_plain_module(),
    }


def _on_ranks_in(folder, size, *work):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return on_ranks(size, *work)


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    return _on_ranks_in(tmp_path_factory.mktemp("two"), 2, on_two)


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    return _on_ranks_in(tmp_path_factory.mktemp("three"), 3, trained, RESUMED, True)[0]


@shared
@pytest.mark.parametrize("name", SCENARIOS)
def test_two_ranks_train_what_one_process_does(two, name):
    torch.testing.assert_close(two[0][name], trained([name])[name], atol=2e-5, rtol=1e-4)


@shared
@pytest.mark.parametrize("name", RESUMED)
def test_three_ranks_train_the_same_and_resume_bit_for_bit(two, three, name):
    torch.testing.assert_close(three[name], two[0][name])
    torch.testing.assert_close(three[name, "resumed"], three[name], atol=0, rtol=0)


@shared
def test_an_ordinary_step_has_no_more_collectives_than_under_lightnings_strategy(two):
    ours, stock = two[0]["collectives"]
    assert ours == stock


@shared
def test_batch_norm_counts_each_sample_once_and_a_filler_step_not_at_all(two):
    for rank in two:
        for found, expected in rank["uneven"]:
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@shared
def test_ranks_whose_weights_differ_stop_at_a_save_with_the_names_and_the_cause(two):
    found = two[0]["guarded"]
    assert found == two[1]["guarded"]
    assert "body.weight, body.bias." in found["thawed"] and "Use strategy: ddp" in found["thawed"]
    assert "differ at step 6: head.bias." in found["drifts"] and "on one rank alone" in found["drifts"]
    assert "differ at step 6: table." in found["large"]


@shared
def test_ignored_parameters_local_sgd_and_the_rounding_of_unlike_machines_may_differ(two):
    found = two[0]["guarded"]
    assert (found["ignored"], found["local"], found["unlike"][0]) == (None, None, None)
    assert "body.weight" in found["unlike"][1]
    assert [first == second for first, second in zip(two[0]["plain"], two[1]["plain"], strict=True)] == [False, True]


@shared
def test_what_the_reducer_cannot_or_must_not_follow_is_an_error_with_the_fix(two):
    found = two[0]["guarded"]
    assert "do not train the same parameters: body.bias" in found["by rank"]
    assert "spare.weight" in found["strict"] and "Remove that option" in found["strict"]


@pytest.mark.parametrize(
    ("name", "options"),
    [("ddp_spawn", {}), ("ddp_find_unused_parameters_true", {"find_unused_parameters": True})],
)
def test_lightnings_names_for_ddp_are_accepted(name, options):
    strategy = Engine.from_config(PLAIN, f"strategy={name}", "strategy.args.timeout=9").config["strategy"]
    assert strategy == {"name": "ddp", "args": {"timeout": 9, **options}}


@pytest.mark.parametrize("scores", [["nan", "nan"], ["nan", "1"], ["1", "nan"]])
def test_a_run_fails_if_its_monitor_is_nan_every_time(scores):
    class Scores(pl.Callback):
        def on_validation_epoch_end(self, trainer, module):
            module.log("val/score", float(scores[trainer.current_epoch]))

    sources = [PLAIN, {"callbacks": [Scores], "checkpoint": {"monitor": "val/score", "mode": "max"}}]
    if "1" in scores:
        assert train(*sources).status == "finished"
        return
    for resume in (False, True):
        with pytest.raises(RunFailed, match="no best checkpoint, because val/score was NaN every time"):
            train(*sources, resume=resume)
