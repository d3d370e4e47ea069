"""Whatever is damaged in a run folder, the engine falls back, or names the file and the way out."""

import json
import random
import shutil
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from importlib_metadata import version

import zoo as models
from support import PLAIN, REPO, assert_identical, record, series, train, weights, zoo
from trainrig import ConfigError, Engine, Interrupted, Run, RunFailed
from trainrig._checkpoints.file_store import FileStore
from trainrig._checkpoints.reading import newest_resumable

FOLDER = Path("runs/t/v0")
NOISY = [PLAIN, {"model": zoo("Net", noisy=True), "checkpoint": {"monitor": "val/loss"}}]


def stopped(*sources, batch=7):
    """Leaves an interrupted run in FOLDER, and returns its config and the same run unbroken."""
    sources = [
        *sources,
        {"callbacks": [*sources[-1].get("callbacks", ()), zoo("Fault", fuse=str(Path.cwd() / "fuse"))]},
    ]
    whole = train(*sources, "work_dir=whole")
    models.arm(Path.cwd() / "fuse", batch, "SIGTERM")
    with pytest.raises(Interrupted):
        train(*sources)
    return sources, whole


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new, 1))


def flipped(data, at, bit):
    return data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]


@pytest.fixture
def released(tmp_path):
    """A run of the first release, which has no spare record and no checksums. Returns its weights when resumed."""
    shutil.copytree(REPO / "tests" / "fixtures" / "format-1", tmp_path, dirs_exist_ok=True)
    shutil.copytree("runs", "whole")
    return weights(train("config.yaml", "work_dir=whole", resume=True))


OLD = Path("runs/fixture/v0")


@pytest.mark.parametrize(("key", "value"), [("seed", 7), ("id", "0" * 12)])
def test_the_checkpoint_wins_over_run_json(caplog, key, value):
    sources, whole = stopped(*NOISY)
    before = record(FOLDER)
    (FOLDER / "run.json").write_text(json.dumps(before | {key: value}))
    Run.open(FOLDER).validate()
    assert f"run.json has {key} {value}, but" in caplog.text
    resumed = train(*sources, resume=True)
    assert_identical(weights(resumed), weights(whole))
    assert record(resumed)[key] == before[key]


def test_an_older_checkpoint_takes_its_seed_from_config_yaml(released):
    edit(OLD / "run.json", '"seed": 1', '"seed": 3')
    assert_identical(weights(train("config.yaml", resume=True)), released)


@pytest.mark.parametrize("damage", ["cut", "gone", "gone with its spare"])
def test_a_lost_run_json_is_recovered(engine, caplog, damage):
    sources, whole = stopped(*NOISY)
    before = record(FOLDER)
    if damage == "cut":
        (FOLDER / "run.json").write_text(json.dumps(before)[:300])
    else:
        (FOLDER / "run.json").unlink()
    if damage == "gone with its spare":
        (FOLDER / ".run.json").unlink()
        with pytest.raises(ConfigError, match=r"run\.json.*version=v0 --resume"):
            Run.open("runs/t")
    else:
        assert "interrupted" in engine("runs").out
        assert "test/loss" in Run.open("runs/t").test()
    resumed = train(*sources, resume=True)
    assert "run.json" in caplog.text
    assert (resumed.folder.name, record(resumed)["id"], resumed.history) == ("v0", before["id"], whole.history)
    assert_identical(weights(resumed), weights(whole))


def test_a_run_that_has_only_its_checkpoints_left_is_not_started_over():
    sources, _ = stopped(*NOISY)
    for name in ("run.json", ".run.json", "config.yaml", "metrics.jsonl"):
        (FOLDER / name).unlink()
    with pytest.raises(ConfigError, match=r"config\.yaml.*engine config"):
        train(*sources, resume=True)
    assert [each.name for each in FOLDER.parent.iterdir()] == ["v0"]


def test_the_record_of_an_older_run_is_rebuilt(released):
    before = record(OLD)
    (OLD / "run.json").write_text((OLD / "run.json").read_text()[:300])
    assert_identical(weights(train("config.yaml", resume=True)), released)
    assert record(OLD)["id"] == before["id"]


def test_resuming_a_finished_run_mends_its_records():
    run = train(*NOISY)
    before = {name: (run.folder / name).read_text() for name in ("run.json", "config.yaml")}
    for name in before:
        (run.folder / name).write_text("")
    train(*NOISY, resume=True)
    assert {name: (run.folder / name).read_text() for name in before} == before


@pytest.mark.parametrize("has_spare", [True, False])
def test_a_damaged_neighbour_is_passed_over(caplog, has_spare):
    sources, _ = stopped(*NOISY)
    shutil.copytree(FOLDER, "runs/t/old", ignore=shutil.ignore_patterns("" if has_spare else ".run.json"))
    Path("runs/t/old/run.json").write_text("")
    assert Run.open("runs/t").folder.name == train(*sources, resume=True).folder.name == "v0"
    assert "old/run.json is damaged" in caplog.text


def from_the_start():
    """Puts runs/ back as it was at the first call."""
    if Path("saved").exists():
        shutil.rmtree("runs")
        shutil.copytree("saved", "runs")
    else:
        shutil.copytree("runs", "saved")


def test_damaged_rows_come_back_from_the_spare_copy(engine, caplog):
    sources, whole = stopped(*NOISY)
    before, file = Run.open(FOLDER).history, FOLDER / "metrics.jsonl"
    for damage in (lambda: edit(file, '"lr": 0.1', '"lr": 0.3'), file.unlink):
        from_the_start()
        caplog.clear()
        damage()
        assert Run.open(FOLDER).history == before
        assert "metrics.jsonl:1: this line is damaged" in caplog.text
        assert Engine.from_config(*sources, "work_dir=branch").train(parent=FOLDER).history == whole.history
    train(*sources, resume=True)
    assert file.read_text() == (whole.folder / "metrics.jsonl").read_text()

    edit(file, '"lr": 0.1', '"lr": 0.3')
    (FOLDER / ".metrics.jsonl").unlink()
    assert series(Run.open(FOLDER), "lr")[0] == 0.3, "an edit that is meant"


def test_the_spare_copy_has_the_rows_of_a_checkpoint_before_that_is_written():
    class CopyAsAKillWouldLeaveIt(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 7 and not Path("killed").exists():
                shutil.copytree("runs", "killed")

    sources = [PLAIN, {"callbacks": [CopyAsAKillWouldLeaveIt]}, "checkpoint.background=false"]
    whole = train(*sources)
    Path("killed/t/v0/metrics.jsonl").write_text("")
    assert train(*sources, "work_dir=killed", resume=True).history == whole.history


def test_rows_that_are_lost_for_good_leave_a_gap_and_no_wrong_value(caplog):
    sources, whole = stopped(*NOISY)
    (FOLDER / ".metrics.jsonl").unlink()
    text = (FOLDER / "metrics.jsonl").read_text()
    for damaged, kept in [
        (text.replace('"step": 1,', '"stEp": 1,'), [1, 2, 3, 4, 5]),
        ("".join(text.splitlines(True)[:3])[:-9], [0, 1]),
        (text.replace('"lr": 0.1', '"lr": 0.3', 1), []),
    ]:
        from_the_start()
        (FOLDER / "metrics.jsonl").write_text(damaged)
        resumed = train(*sources, resume=True)
        assert resumed.history == [whole.history[index] for index in kept] + whole.history[6:]
        assert_identical(weights(resumed), weights(whole))
        assert f"has lost {6 - len(kept)} of its 7 rows" in caplog.text
        assert (FOLDER / "metrics.jsonl.damaged").read_text() == damaged


def test_a_changed_config_yaml_is_evaluated_only_once_the_change_is_confirmed(engine):
    run, file = train(PLAIN), FOLDER / "config.yaml"
    config, scores, other_scores, text = run.config, run.test(), run.test("data.test.args.n=12"), file.read_text()
    for harmless in ("model: [", f"# A remark.\n{text}"):
        file.write_text(harmless)
        assert (run.test(), run.config) == (scores, config)
    edit(file, "n: 11", "n: 12")
    assert run.config == config
    for refused in (engine("test", FOLDER), engine("train", "--from", FOLDER, "max_epochs=3")):
        assert refused.status == 2
        assert f"If the change is meant: cp {file.resolve()} {FOLDER.resolve() / '.config.yaml'}" in refused.err
    shutil.copy(file, FOLDER / ".config.yaml")
    assert run.test() == other_scores != scores


def test_a_resume_compares_with_the_config_that_trained_and_not_with_an_edited_file():
    sources, whole = stopped(*NOISY)
    edit(FOLDER / "config.yaml", "lr: 0.1", "lr: 0.3")
    with pytest.raises(ConfigError, match=r"optimizer\.args\.lr"):
        train(*sources, "optimizer.args.lr=0.3", resume=True)
    assert train(*sources, "max_epochs=3", resume=True).history[:10] == whole.history


@pytest.mark.parametrize("text", ["", "model: [", "seed: 3\nmodel: a:b\nstages: 3"])
def test_a_damaged_config_yaml_is_named_with_a_way_out_that_works(engine, config_file, text):
    assert engine("train", config_file, "max_epochs=1").status == 0
    (FOLDER / ".config.yaml").unlink()
    (FOLDER / "config.yaml").write_text(text)
    for refused in (engine("test", FOLDER), engine("train", config_file, "--resume")):
        assert refused.status == 2
        assert "config.yaml is damaged or missing" in refused.err
        assert "engine config CONFIG seed=3 > " in refused.err
    (FOLDER / "config.yaml").write_text(engine("config", config_file, "max_epochs=1", "seed=3").out)
    assert_identical(weights(train(config_file, resume=True)), weights(train(config_file)))


def test_a_damaged_copy_of_the_code_gives_way_to_the_live_file_or_is_named(caplog):
    live = Path("mine.py")
    live.write_text("import torch\ndef net():\n    return torch.nn.Linear(6, 3)\n")
    scores = train(PLAIN, "model=mine.py:net").test()
    copy = next(FOLDER.glob("source/**/mine.py"))
    edit(copy, "3)", "3(")
    assert Run.open(FOLDER).test() == scores
    assert "mine.py: this copy of the run's code is damaged" in caplog.text
    edit(live, "3)", "4)")
    with pytest.raises(ConfigError, match=r"source/.*mine\.py: .*Restore it"):
        Run.open(FOLDER).test()
    copy.write_text("import torch\ndef net():\n    return torch.nn.Linear(6, 3).requires_grad_(False)\n")
    with pytest.raises(ConfigError, match=r"source/.*mine\.py: .*source_checksums"):
        Run.open(FOLDER).test()
    kept = {name: each for name, each in record(FOLDER)["source_checksums"].items() if not name.endswith("mine.py")}
    (FOLDER / "run.json").write_text(json.dumps(record(FOLDER) | {"source_checksums": kept}))
    assert not Run.open(FOLDER).load_model().weight.requires_grad, "an edit that is meant"


class SavesItsHead(pl.Callback):
    def on_save_checkpoint(self, trainer, module, checkpoint):
        module.strict_loading = False
        checkpoint["state_dict"] = {key: each for key, each in checkpoint["state_dict"].items() if "head" in key}


def test_weights_that_came_from_a_file_which_is_gone_are_not_made_up():
    torch.save(models.Net().state_dict(), "base.pt")
    run = train(PLAIN, {"callbacks": [SavesItsHead], "freeze": ["backbone"]}, "start_from=base.pt")
    Path("base.pt").rename("moved.pt")
    with pytest.raises(ConfigError, match=r"base\.pt, which the run started from, is gone"):
        run.validate()
    assert run.validate("start_from=moved.pt")["val/loss"] == run.metrics["val/loss"]


def test_a_resume_under_another_version_says_so(released, caplog):
    train("config.yaml", resume=True)
    assert f"trained with trainrig 0.1.0, and goes on with {version('trainrig')}" in caplog.text
    caplog.clear()
    train("config.yaml", "stages.second.max_epochs=3", resume=True)
    assert "trained with trainrig" not in caplog.text


TWO_STAGES = {
    "checkpoint": {"monitor": "val/scripted", "mode": "min"},
    "stages": [{"name": "a", "max_epochs": 4}, {"name": "b", "max_epochs": 1, "start_from": "best"}],
    "callbacks": [zoo("Scripted", values=[1, 2, 3, 4])],
}


@pytest.mark.parametrize("name", ["a-step5.ckpt", "best.ckpt"])
def test_a_deleted_checkpoint_does_not_change_which_is_the_best(caplog, name):
    sources, whole = stopped(PLAIN, TWO_STAGES, batch=12)
    (FOLDER / "checkpoints" / name).unlink()
    resumed = train(*sources, resume=True)
    assert f"{name} is damaged or missing" in caplog.text
    assert_identical(weights(resumed), weights(whole))
    assert_identical(weights(resumed, "best"), weights(whole, "best"))


def test_a_stage_does_not_start_from_a_worse_checkpoint_than_it_asks_for():
    sources, _ = stopped(PLAIN, TWO_STAGES, batch=17)
    for name in ("a-step5.ckpt", "best.ckpt"):
        (FOLDER / "checkpoints" / name).unlink()
    with pytest.raises(ConfigError, match=r"a-step5\.ckpt, is damaged or missing.*set last"):
        train(*sources, resume=True)
    assert train(*sources, "stages.b.start_from=last", resume=True).status == "finished"


def test_a_finished_run_that_keeps_only_its_best_is_not_trained_again(capsys):
    sources = [PLAIN, TWO_STAGES, "stages=null"]
    run = train(*sources)
    for name in ("last.ckpt", "previous.ckpt"):
        (run.folder / "checkpoints" / name).unlink()
    train(*sources, resume=True)
    assert "already finished" in capsys.readouterr().out
    shutil.rmtree(run.folder / "checkpoints")
    with pytest.raises(ConfigError, match="has lost its checkpoints"):
        train(*sources, "max_epochs=3", resume=True)


def test_the_checkpoint_of_another_run_is_not_resumed_from():
    sources, whole = stopped(*NOISY)
    shutil.copy(whole.folder / "checkpoints" / "last.ckpt", FOLDER / "checkpoints")
    with pytest.raises(ConfigError, match=r"last\.ckpt was written by another run"):
        train(*sources, resume=True)


@pytest.mark.parametrize("is_replaced", [True, False])
def test_a_run_whose_folder_is_gone_fails_and_touches_no_other(is_replaced):
    other = train(PLAIN, "work_dir=other", "seed=4").folder
    edit(other / "run.json", "finished", "running")

    def files(folder):
        return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("[!.]*") if file.is_file()}

    class Replace(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 7:
                FOLDER.rename("moved")
                if is_replaced:
                    shutil.copytree(other, FOLDER)

    sources = [PLAIN, {"callbacks": [Replace]}, "checkpoint.background=false"]
    train(*sources, "max_epochs=1")
    with pytest.raises(RunFailed, match="deleted or moved"):
        train(*sources, resume=True)
    assert files(FOLDER) == files(other) if is_replaced else not FOLDER.exists()


@pytest.mark.parametrize("existing", ["mine", "mine/deep/t", "mine/deep/t/a"])
def test_a_config_error_removes_only_the_folders_that_were_made_for_the_run(existing):
    Path(existing).mkdir(parents=True)
    before = sorted(Path().rglob("*"))
    with pytest.raises(ConfigError, match="would never act"):
        train(PLAIN, "work_dir=mine/deep", "version=a", "schedulers=[{name: polynomial, begin: 99}]")
    assert sorted(Path().rglob("*")) == before


def test_no_flip_in_an_archives_directory_is_read_wrongly_or_stops_a_fallback(tmp_path):
    folder, store = train(PLAIN, "max_steps=1").folder / "checkpoints", FileStore()
    last = folder / "last.ckpt"
    data, sound = last.read_bytes(), store.read(last, lazily=False)["state_dict"]
    last.unlink()  # It is linked to the ranked one.
    name = data.rindex(b"archive/data/0")
    entry, end = range(name - 46, name), range(len(data) - 98, len(data))
    for at, bit in [(at, 4) for at in entry] + [(at, at % 8) for at in (*entry, *end)]:
        last.write_bytes(flipped(data, at, bit))
        assert_identical(store.read(newest_resumable(store, folder), lazily=False)["state_dict"], sound)


FILES = ["run.json", "config.yaml", "metrics.jsonl", "checkpoints/last.ckpt", "checkpoints/best.ckpt"]


@pytest.mark.parametrize("name", [*FILES, ".metrics.jsonl"])
def test_random_damage_gives_the_right_result_or_names_the_file(engine, name, rounds=4):
    sources, whole = stopped(*NOISY)
    scores, history = Run.open(FOLDER).validate(), Run.open(FOLDER).history
    rng, data = random.Random(name), (FOLDER / name).read_bytes()
    for round_ in range(rounds):
        from_the_start()
        at = rng.randrange(len(data))
        (FOLDER / name).write_bytes(flipped(data, at, rng.randrange(8)) if round_ % 4 else data[:at])
        assert engine("runs").status == 0
        try:
            assert Run.open("runs/t").history == history
            assert Run.open("runs/t").validate() == scores
        except ConfigError as error:
            assert Path(name).name in str(error)
        try:
            resumed = train(*sources, resume=True)
        except ConfigError as error:
            assert "run.json has format" in str(error)
            continue
        assert resumed.history == whole.history
        for kind in ("last", "best"):
            torch.testing.assert_close(weights(resumed, kind), weights(whole, kind), rtol=0, atol=0)
