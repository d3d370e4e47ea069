import json
import random
import shutil
import signal

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import zoo as models
from resuming import assert_resumes, interrupted
from support import LIT, PLAIN, REPO, assert_identical, checkpoint, record, series, train, weights, zoo
from trainrig import ConfigError, Interrupted, Run

# 5 batches an epoch, in windows of 2, 2 and 1. Early stopping ends the second stage in its third epoch.
TWO_STAGES = {
    "accumulate": 2,
    "optimizer": {"name": "adamw", "args": {"lr": 0.05}},
    "schedulers": [
        {"name": "linear_warmup", "args": {"steps": 2}},
        {
            "name": "reduce_on_plateau",
            "monitor": "val/loss",
            "args": {"threshold": 0.9, "patience": 0, "factor": 0.3},
        },
    ],
    "checkpoint": {"monitor": "val/loss", "top_k": 2},
    "stages": [
        {"name": "head", "freeze": ["*backbone.*"], "max_epochs": 2},
        {"name": "all", "start_from": "best", "keep_optimizer": True, "max_epochs": 9},
    ],
}
NOISY_PLAIN = [PLAIN, TWO_STAGES, {"model": zoo("Net", noisy=True), "data": {"train": zoo("Augmented")}}]
NOISY_LIT = [LIT, TWO_STAGES, {"model": zoo("Lit", noisy=True)}]
STOPPING = [
    zoo("Scripted", values=[3, 4, 5]),
    {"name": "early_stopping", "args": {"monitor": "val/scripted", "mode": "min", "patience": 2}},
]


@pytest.mark.parametrize("sources", [NOISY_PLAIN, NOISY_LIT], ids=["plain", "lightning"])
def test_a_two_stage_run_resumes_exactly_from_every_step(tmp_path, sources):
    whole = assert_resumes(tmp_path, sources, range(1, 25), STOPPING)
    assert [(s["steps"], s["ended_by"]) for s in record(whole)["stages"]] == [
        (6, "max_epochs"),
        (9, "early stop"),
    ]
    assert len(set(series(whole, "lr"))) > 2, "both schedulers acted"


@pytest.mark.parametrize("sources", [NOISY_PLAIN, NOISY_LIT], ids=["plain", "lightning"])
def test_it_resumes_exactly_with_workers_which_change_nothing(tmp_path, sources):
    with_workers = assert_resumes(tmp_path, [*sources, "data.num_workers=2"], [3, 8, 17], STOPPING)
    without = train(*sources, {"callbacks": STOPPING})
    assert_identical(weights(with_workers), weights(without))


class PrivateShuffle(torch.utils.data.Sampler):
    def __init__(self, seed=0):
        self.rng = random.Random(seed)

    def __len__(self):
        return 40

    def __iter__(self):
        return iter(self.rng.sample(range(40), 40))


def loader_with(seed):
    return lambda: DataLoader(models.points(), 8, sampler=PrivateShuffle(seed))


class TwoLoaders(models.Lit):
    def training_step(self, batch, batch_idx):
        return super().training_step([torch.cat(pair) for pair in zip(*batch.values(), strict=True)], batch_idx)

    def train_dataloader(self):
        return {
            "long": DataLoader(models.Augmented(), 8, True),
            "short": DataLoader(models.Augmented(8), 4, True),
        }


class BuiltInSetup(models.Lit):
    def __init__(self):
        super().__init__()
        del self.net

    def setup(self, stage):
        self.net = models.Net()


class Opaque:
    def __iter__(self):
        return iter(DataLoader(models.points(), 8, shuffle=True))


CASES = {
    "own plateau": [LIT, {"model": zoo("Lit", schedule="plateau"), "max_epochs": 3}],
    "own one-cycle": [LIT, {"model": zoo("Lit", schedule="one_cycle")}],
    "manual optimization": [LIT, {"model": zoo("Gan"), "data": None}],
    "validation within a window": [*NOISY_PLAIN, "trainer.val_check_interval=3", "stages=null"],
    "max_steps within an epoch": [*NOISY_PLAIN, "stages=[{max_steps: 2}, {max_steps: 4}]"],
    "limited batches": [*NOISY_LIT, "trainer.limit_train_batches=4", "stages=null", "max_epochs=3"],
    "reloaded loaders": [LIT, "trainer.reload_dataloaders_every_n_epochs=1"],
    "a sampler with state": [PLAIN, {"data": {"train": loader_with(0)}}],
    "two training loaders": [LIT, {"model": TwoLoaders, "data": None}],
    "a stateful stream": [PLAIN, {"data": {"train": zoo("StatefulStream")}}],
    "a stateful stream with workers": [PLAIN, {"data": {"train": zoo("StatefulStream"), "num_workers": 2}}],
    "a stream without state": [PLAIN, {"data": {"train": zoo("Stream")}}],
    "a loader that is no DataLoader": [PLAIN, {"data": {"train": Opaque, "batch_size": None}}],
    "torchdata's loader": [PLAIN, {"data": {"train": lambda: StatefulDataLoader(models.Augmented(), 8, True)}}],
    "lazy layers": [PLAIN, {"model": lambda: torch.nn.LazyLinear(3)}, "stages=[{}, {}]"],
    "layers built in setup": [LIT, {"model": BuiltInSetup}, "stages=[{freeze: [net.backbone]}, {}]"],
    "a plain module with a DataModule": [PLAIN | {"data": LIT["data"]}],
    "bf16": [*NOISY_PLAIN, "precision=bf16-mixed", "stages=null"],
    "a loss with parameters": [PLAIN, {"loss": lambda: Tempered()}],
}


class Tempered(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.rand(()) + 1)

    def forward(self, output, target):
        return torch.nn.functional.cross_entropy(output * self.scale, target)


@pytest.mark.parametrize("case", CASES)
def test_resume_is_exact_for(tmp_path, case):
    assert_resumes(tmp_path, CASES[case], [3, 4, 5, 6, 7])


def test_a_gradient_scaler_resumes(tmp_path):
    from lightning.pytorch.plugins import MixedPrecision

    def plugin():
        return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", growth_interval=3))

    fuse, results = tmp_path / "fuse", []
    sources = [PLAIN, {"callbacks": [zoo("Fault", fuse=str(fuse))]}]
    results.append(train(*sources, {"trainer": {"plugins": [plugin()]}}))
    models.arm(fuse, 4, "SIGTERM")
    with pytest.raises(Interrupted):
        train(*sources, {"trainer": {"plugins": [plugin()]}})
    results.append(train(*sources, {"trainer": {"plugins": [plugin()]}}, resume=True))
    assert checkpoint(results[0])["MixedPrecision"] == checkpoint(results[1])["MixedPrecision"]
    assert_identical(*map(weights, results))


@pytest.mark.parametrize(
    "callback",
    [
        {"name": "ema", "args": {"decay": 0.5}},
        {"name": "adaptive_validation", "args": {"min_steps": 6}},
        "lightning.pytorch.callbacks:EMAWeightAveraging",
        {"name": "lightning.pytorch.callbacks:ModelCheckpoint", "args": {"monitor": "val/loss"}},
    ],
    ids=str,
)
def test_resume_is_exact_with_the_callback(tmp_path, callback):
    assert_resumes(tmp_path, NOISY_PLAIN, [3, 6, 10, 13, 22], [*STOPPING, callback])


@pytest.mark.parametrize("kind", ["Augmented", "StatefulStream"])
def test_skipped_samples_are_not_loaded(tmp_path, kind, caplog):
    sources = interrupted(tmp_path, PLAIN, {"data": {"train": zoo(kind)}}, batch=8)
    counter = getattr(models, kind)
    counter.loaded = 0
    train(*sources, resume=True)
    assert counter.loaded == 16
    assert "exact" not in caplog.text


@pytest.mark.parametrize(
    ("data", "reason", "count"),
    [(zoo("Stream"), "has no state_dict()", 1), (loader_with(None), "unseeded generator", 0)],
)
def test_it_says_once_why_a_resume_may_be_inexact(tmp_path, caplog, data, reason, count):
    train(*interrupted(tmp_path, PLAIN, {"data": {"train": data}, "max_epochs": 4}), resume=True)
    assert caplog.text.count(reason) == count


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", 143), ("SIGINT", 130), ("SIGUSR1", 138)])
def test_a_signal_saves_at_the_next_boundary(engine, config_file, tmp_path, name, status):
    before = signal.getsignal(signal.SIGUSR1)
    models.arm(tmp_path / "fuse", 3, name)
    callbacks = json.dumps([zoo("Fault", fuse=str(tmp_path / "fuse"))])
    done = engine("train", config_file, "accumulate=2", f"callbacks={callbacks}")
    run = Run.open("runs/t")
    assert (done.status, run.status, checkpoint(run)["trainrig"]["step"]) == (status, "interrupted", 2)
    assert "--resume" in done.err
    assert signal.getsignal(signal.SIGUSR1) is before


@pytest.mark.parametrize(
    ("short", "long"),
    [("max_epochs=1", "max_epochs=3"), ("max_steps=7", "max_steps=14"), ("max_steps=5", "max_steps=7")],
)
def test_a_finished_run_that_is_made_longer_equals_the_long_run(short, long):
    sources = [
        PLAIN,
        {"model": zoo("Net", noisy=True), "data": {"train": zoo("Augmented")}, "max_epochs": None},
    ]
    train(*sources, short)
    extended = train(*sources, long, resume=True)
    assert extended.folder.name == "v0"
    assert_identical(weights(extended), weights(train(*sources, long)))
    assert long.replace("=", ": ") in (extended.folder / "config.yaml").read_text()


@pytest.mark.parametrize(
    "sources", [[PLAIN, "schedulers=[one_cycle]"], [LIT, {"model": zoo("Lit", schedule="one_cycle")}]]
)
def test_a_longer_run_stretches_its_schedule(sources):
    train(*sources)
    extended, long = train(*sources, "max_epochs=4", resume=True), train(*sources, "max_epochs=4")
    assert series(extended, "lr")[10:] == pytest.approx(series(long, "lr")[10:])


def test_a_stage_can_be_added_to_a_finished_run():
    train(PLAIN, "stages=[{name: a}]")
    extended = train(PLAIN, "stages=[{name: a}, {name: b}]", resume=True)
    assert_identical(weights(extended), weights(train(PLAIN, "stages=[{name: a}, {name: b}]")))


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ("optimizer.args.lr=0.5", "optimizer.args.lr: 0.1 -> 0.5"),
        ("data.batch_size=4", "data.batch_size: 8 -> 4"),
        ("seed=4", "seed: 3 -> 4"),
        ("accumulate=2", "accumulate: 1 -> 2"),
        ("max_epochs=1", "cannot be shortened"),
    ],
)
def test_a_change_that_cannot_be_applied_is_refused_and_shown(tmp_path, change, shown):
    sources = interrupted(tmp_path, PLAIN)
    with pytest.raises(ConfigError, match=shown):
        train(*sources, change, resume=True)
    assert train(*sources, resume=True).status == "finished"


def test_other_loggers_and_workers_are_applied(tmp_path, caplog):
    run = train(*interrupted(tmp_path, PLAIN), "loggers=[csv]", "data.num_workers=1", resume=True)
    assert (run.folder / "metrics.csv").read_text().splitlines()[1].startswith("8,")
    assert "data.num_workers: not set -> 1" in caplog.text


def test_a_drawn_seed_is_kept_on_resume_and_repeats_the_run(tmp_path):
    run = train(*interrupted(tmp_path, PLAIN, "seed=null"), resume=True)
    assert_identical(weights(run), weights(train(run.folder / "config.yaml")))


def test_resuming_a_finished_run_changes_nothing(capsys):
    run = train(PLAIN)
    before = {file: file.stat().st_mtime_ns for file in run.folder.rglob("*")}
    assert train(PLAIN, resume=True).folder == run.folder
    assert before == {file: file.stat().st_mtime_ns for file in run.folder.rglob("*")}
    shutil.rmtree(run.folder / "checkpoints")
    train(PLAIN, resume=True)
    assert capsys.readouterr().out.count("already finished") == 2


def test_resume_starts_a_run_where_there_is_none():
    assert train(PLAIN, resume=True).status == "finished"


def test_the_runs_own_checkpoint_wins_over_start_from(tmp_path):
    start = {"start_from": str(train(PLAIN, "name=other", "seed=9").folder / "checkpoints" / "last.ckpt")}
    assert_resumes(tmp_path, [PLAIN, start], [7])


@pytest.mark.parametrize("damage", ["cut", "flipped", "empty"])
def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(tmp_path, caplog, damage):
    sources = interrupted(tmp_path, PLAIN, "checkpoint.monitor=val/loss")
    last = tmp_path / "runs/t/v0/checkpoints/last.ckpt"
    data = last.read_bytes()
    at = data.index(weights(last.parents[1])["model.head.weight"].numpy().tobytes())
    flipped = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
    last.write_bytes({"cut": data[: len(data) // 2], "flipped": flipped, "empty": b""}[damage])
    resumed, whole = train(*sources, resume=True), train(*sources)
    assert "last.ckpt is damaged" in caplog.text
    assert_identical(weights(resumed), weights(whole))
    assert resumed.history == whole.history


def test_a_run_with_no_sound_checkpoint_is_not_started_over(tmp_path):
    sources = interrupted(tmp_path, PLAIN)
    for file in tmp_path.glob("runs/t/v0/checkpoints/*"):
        file.write_bytes(b"junk")
    with pytest.raises(ConfigError, match="No checkpoint is left"):
        train(*sources, resume=True)


def test_resume_uses_the_live_files_and_reports_their_edits(tmp_path, caplog):
    code = "import torch\ndef net():\n    return torch.nn.Linear(6, 3)\n"
    (tmp_path / "mine.py").write_text(code)
    sources = interrupted(tmp_path, PLAIN, "model=mine.py:net")
    (tmp_path / "mine.py").write_text(code + "# edited\n")
    run = train(*sources, resume=True)
    assert "differ from the run's copy in source/" in caplog.text
    assert (run.folder / "source-until-step7").is_dir()
    assert next(run.folder.glob("source/**/mine.py")).read_text().endswith("# edited\n")


def test_a_run_folder_of_format_1_opens_and_resumes(tmp_path):
    fixture = REPO / "tests" / "fixtures" / "format-1"
    shutil.copytree(fixture, tmp_path, dirs_exist_ok=True)
    old = Run.open("runs/fixture/v0")
    assert (old.status, len(old.history)) == ("interrupted", 8)
    assert old.load_model()(torch.zeros(1, 4)).shape == (1, 2)
    resumed, whole = train("config.yaml", resume=True), train("config.yaml")
    assert resumed.folder == old.folder
    torch.testing.assert_close(weights(resumed), weights(whole))  # Another processor may round differently.


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.head = torch.nn.Linear(6, 6), torch.nn.Linear(6, 6), torch.nn.Linear(6, 3)
        self.b.weight = self.a.weight

    def forward(self, x):
        return self.head(self.b(self.a(x)))


@pytest.mark.parametrize("key", ["freeze", "groups"])
def test_a_run_whose_pattern_missed_a_tied_weight_resumes_with_the_optimizers_state(tmp_path, monkeypatch, key):
    import trainrig._stages.run  # noqa: F401  Otherwise its modules would import the patched function.
    from trainrig._build import parameters

    patterns = {"freeze": "freeze=[b.*]", "groups": "optimizer.groups=[{match: b.*, lr_mult: 0}]"}
    settings = [{"model": f"{__name__}:Tied"}, "optimizer=adamw", "schedulers=[cosine_annealing]", patterns[key]]
    named = parameters.named_parameters
    with monkeypatch.context() as patch:  # As in the first release, a pattern sees only a weight's first name.
        patch.setattr(parameters, "named_parameters", lambda module, every_name=False: named(module))
        sources = interrupted(tmp_path, PLAIN, *settings)
    before = weights(tmp_path / "runs/t/v0")["model.a.weight"]
    saved = torch.load(train(*sources, resume=True).folder / "checkpoints/last.ckpt")
    assert torch.equal(saved["state_dict"]["model.a.weight"], before)
    assert {int(each["step"]) for each in saved["optimizer_states"][0]["state"].values()} == {10}


def test_a_newer_format_is_refused():
    run = train(PLAIN)
    (run.folder / "run.json").write_text(json.dumps(record(run) | {"format": 99}))
    with pytest.raises(ConfigError, match=r"format 99.*Upgrade"):
        Run.open(run.folder)


def test_an_epochs_mean_that_names_a_process_group_is_resumed(tmp_path):
    group = object()  # One process never uses it.

    class InGroup(models.Lit):
        def training_step(self, batch, batch_idx):
            self.log("index", float(batch_idx), on_step=False, on_epoch=True, sync_dist=True, sync_dist_group=group)
            return super().training_step(batch, batch_idx)

    assert_resumes(tmp_path, [LIT, {"model": InGroup}], [3])
