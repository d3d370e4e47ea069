import csv
import json
import os
import subprocess
import sys

import pytest
from lightning.pytorch import Callback
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator, plugin_event_multiplexer
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams import backend_context, metadata

import zoo as models
from resuming import interrupted
from support import ENGINE, PLAIN, record, series, train, zoo
from trainrig import ConfigError, Engine, testing


def events(folder):
    return event_accumulator.EventAccumulator(str(folder / "tensorboard")).Reload()


def tensorboard_steps(folder):
    steps = [event.step for event in events(folder).Scalars("train/loss")]
    served = plugin_event_accumulator.EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [event.step for event in served.Tensors("train/loss")] == steps, "the server's reader agrees"
    return steps


def csv_steps(folder):
    with (folder / "metrics.csv").open() as file:
        return [int(row["step"]) for row in csv.DictReader(file)]


def wandb_records(folder, kind):
    from wandb.util import get_core_path  # `wandb leet` runs it, but takes a second to start.

    found = []
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime_ns):
        command = [
            get_core_path(),
            "leet",
            "inspect",
            "--no-observability",
            "--json",
            "--run-file",
            file,
            file.parents[1],
        ]
        lines = subprocess.run(command, capture_output=True, text=True, check=False).stdout.splitlines()
        found += [row[kind] for row in map(json.loads, lines) if kind in row]
    return found


def wandb_history(folder):
    return [row["item"] for row in wandb_records(folder, "history")]


def wandb_steps(folder):
    return [row["trainer/global_step"] for row in wandb_history(folder) if "train/loss" in row]


@pytest.mark.parametrize(
    ("name", "read"), [("tensorboard", tensorboard_steps), ("csv", csv_steps), ("wandb", wandb_steps)]
)
def test_the_logger_holds_each_step_after_a_crash_and_a_resume(name, read):
    testing.check_logger(name, read)


def test_tensorboard_is_the_default_and_shows_curves_images_and_hyperparameters():
    settings = {
        "loggers": None,
        "name": "$HOME",
        "checkpoint": {"monitor": "val/accuracy"},
        "stages": [{}, {}],
    }
    run = train(PLAIN, settings, "callbacks=[confusion_matrix]")
    read = events(run.folder)
    assert [event.value for event in read.Scalars("val/accuracy")] == pytest.approx(series(run, "val/accuracy"))
    assert [event.step for event in read.Scalars("lr")] == list(range(1, 21))
    assert [event.step for event in read.Images("val/confusion_matrix")] == [5, 10, 15, 20]
    content = read.PluginTagToContent("hparams")
    session = metadata.parse_session_start_info_plugin_data(content[metadata.SESSION_START_INFO_TAG])
    assert session.hparams["optimizer.args.lr"].number_value == 0.1
    assert "hp_metric" not in read.Tags()["scalars"]


class OwnAxes(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        step = trainer.global_step
        module.log_dict({"by_samples": float(step), "step": 8.0 * step})
        trainer.logger.experiment.add_scalar("ahead", step, 100 + step)
        trainer.logger.experiment.add_scalar("behind", step, step // 4)


def curves(run):
    """Each scalar's points, as TensorBoard's server reads them. Its reader for scripts must agree."""
    read, served = events(run.folder), plugin_event_accumulator.EventAccumulator(str(run.folder / "tensorboard"))
    served.Reload()
    tags = [tag for tag in read.Tags()["scalars"] if not tag.startswith(("time/", "memory/"))]
    found = {tag: [(each.step, each.value) for each in read.Scalars(tag)] for tag in tags}
    assert found == {tag: [(e.step, e.tensor_proto.float_val[0]) for e in served.Tensors(tag)] for tag in tags}
    return found


@pytest.mark.parametrize("how", ["SIGTERM", "raise"])
def test_tensorboard_shows_own_axes_after_two_resumes_as_for_the_unbroken_run(tmp_path, how):
    settings = {"loggers": ["tensorboard"], "max_epochs": 3}
    sources = interrupted(tmp_path, PLAIN, settings, batch=8, how=how, callbacks=[OwnAxes])
    newest = max((tmp_path / "runs/t/v0/tensorboard").iterdir())
    newest.write_bytes(newest.read_bytes() + newest.read_bytes()[:20])  # A kill has cut its last record short.
    models.arm(tmp_path / "fuse", 7, "raise")
    with pytest.raises(ArithmeticError):
        train(*sources, resume=True)
    resumed = curves(train(*sources, resume=True))
    assert resumed["by_samples"] == [(8 * step, step) for step in range(1, 16)]
    assert resumed["behind"] == [(step // 4, step) for step in range(1, 16)]
    assert resumed == curves(train(*sources))


def test_an_evaluation_hides_nothing_on_an_own_axis_from_tensorboard():
    run = train(PLAIN, {"loggers": ["tensorboard"], "callbacks": [OwnAxes]})
    before = curves(run)
    run.test()
    after = curves(run)
    assert "test/loss" in after
    assert (after["ahead"], after["by_samples"]) == (before["ahead"], before["by_samples"])


def test_tensorboards_hparams_tab_has_the_columns_of_every_run():
    train(PLAIN, "loggers=[tensorboard]", "optimizer.args.momentum=0.5", "metrics=null")
    train(PLAIN, "loggers=[tensorboard]", "optimizer.args.weight_decay=0.1")
    runs = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory("runs").Reload()
    server = backend_context.Context(TBContext(data_provider=MultiplexerDataProvider(runs, "runs")))
    request = RequestContext()
    found = server.experiment_from_metadata(
        request, "", True, server.hparams_metadata(request, ""), server.hparams_from_data_provider(request, "", None)
    )
    assert {"optimizer.args.momentum", "optimizer.args.weight_decay"} <= {each.name for each in found.hparam_infos}
    assert {"val/loss", "val/accuracy"} <= {each.name.tag for each in found.metric_infos}


def test_wandb_takes_its_variables_and_a_stop_that_has_saved_is_no_failure(tmp_path):
    """wandb reads its variables once in a process."""
    models.arm(tmp_path / "fuse", 3, "SIGUSR1")
    (tmp_path / "c.json").write_text(
        json.dumps(PLAIN | {"loggers": ["wandb"], "callbacks": [zoo("Fault", fuse="fuse")]})
    )
    environment = os.environ | {"WANDB_NAME": "mine", "WANDB_TAGS": "a,b"}
    assert subprocess.run([*ENGINE, "train", "c.json"], env=environment).returncode == 138
    (started,), (ended,) = (wandb_records(tmp_path / "runs/t/v0", kind) for kind in ("run", "exit"))
    assert (started["display_name"], started["tags"], ended.get("exit_code", 0)) == ("mine", ["a", "b"], 0)


def net_with_key(hub_token):
    assert hub_token == "t0ps3cret"
    return models.Net()


def test_wandb_continues_one_run_across_stages_and_a_resume_beside_tensorboard(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "f00d" * 10)
    monkeypatch.setattr(sys, "argv", ["engine", "model.args.hub_token=t0ps3cret"])
    settings = {
        "name": "a:b",
        "model": {"name": net_with_key, "args": {"hub_token": "t0ps3cret"}},
        "loggers": [{"name": "wandb", "args": {"tags": ["x"], "upload_best": True}}, "tensorboard"],
        "checkpoint": {"monitor": "val/loss"},
        "callbacks": ["confusion_matrix", zoo("Fault", fuse="fuse")],
        "stages": [{}, {}],
    }
    models.arm(tmp_path / "fuse", 13, "raise")
    with pytest.raises(ArithmeticError):
        train(PLAIN, settings)
    run = train(PLAIN, settings, resume=True)

    started = wandb_records(run.folder, "run")
    assert {(r["run_id"], r["project"], r["display_name"], *r["tags"]) for r in started} == {
        (record(run)["id"], "a-b", "v0", "x")
    }
    history = wandb_history(run.folder)
    losses = {row["trainer/global_step"]: row["train/loss"] for row in history if "train/loss" in row}
    assert losses == dict(enumerate(series(run, "train/loss"), 1))
    assert [row["trainer/global_step"] for row in history if "confusion" in str(row)] == [5, 10, 15, 20]
    assert "{'args': {'lr': 0.1}" in str(wandb_records(run.folder, "config"))
    assert [artifact["type"] for artifact in wandb_records(run.folder, "artifact")] == ["model"]
    assert tensorboard_steps(run.folder) == list(range(1, 21))
    for file in filter(lambda file: file.is_file(), run.folder.rglob("*")):
        assert b"t0ps3cret" not in file.read_bytes(), file
        assert b"f00d" * 10 not in file.read_bytes(), file


def test_an_explicit_wandb_id_is_used_and_stays_with_the_run():
    train(PLAIN, "loggers=[{name: wandb, args: {id: mine}}]")
    run = train(PLAIN, "loggers=[wandb]", "max_epochs=3", resume=True)
    assert [started["run_id"] for started in wandb_records(run.folder, "run")] == ["mine", "mine"]
    with pytest.raises(ConfigError, match="which wandb refuses"):
        Engine.from_config(PLAIN, "loggers=[{name: wandb, args: {id: a/b}}]")


def test_wandb_without_a_key_or_a_terminal_fails_before_training(tmp_path, monkeypatch):
    monkeypatch.setenv("NETRC", str(tmp_path / "absent"))
    with pytest.raises(ConfigError, match=r"no API key.*offline mode"):
        train(PLAIN, "loggers=[{name: wandb, args: {mode: online}}]")
    assert not (tmp_path / "runs").exists()


class Own(Callback):
    def on_train_epoch_end(self, trainer, module):
        import wandb

        wandb.log({"own": trainer.current_epoch})
        module.log_dict({"by_epoch": 1.0, "step": float(trainer.current_epoch)})


def test_wandb_is_one_global_run_also_offline_and_on_sagemaker(monkeypatch):
    monkeypatch.setenv("SM_TRAINING_ENV", "{}")
    monkeypatch.setenv("TRAINING_JOB_NAME", "job")
    settings = {"loggers": ["wandb"], "callbacks": [Own]}
    train(PLAIN, settings)
    run = train(PLAIN, settings, "max_epochs=3", resume=True)
    started, history = wandb_records(run.folder, "run"), wandb_history(run.folder)
    assert ({each["run_id"] for each in started}, started[-1]["resume"]) == ({record(run)["id"]}, True)
    assert [row["trainer/global_step"] for row in history if "own" in row] == [4, 9, 14], "as under Lightning"
    assert [row["trainer/global_step"] for row in history if "by_epoch" in row] == [0, 1, 2]


def test_wandbs_offline_files_have_each_step_once_after_a_kill_has_cut_one(tmp_path):
    (tmp_path / "c.json").write_text(
        json.dumps(PLAIN | {"loggers": ["wandb"], "callbacks": [zoo("Fault", fuse="fuse")], "max_epochs": 1})
    )
    run = train("c.json")
    # What a kill leaves: the end of the file is missing, and nobody has noted how far it reaches.
    (file,) = run.folder.glob("wandb/offline-run-*/*.wandb")
    data = file.read_bytes()
    file.write_bytes(data[: data.index(f"{record(run)['id']} 4 0".encode())])
    progress = run.folder / "wandb" / "progress.json"
    noted = json.loads(progress.read_text()) | {"offline": [-1, 0, 0], "unfinished": file.parent.name}
    progress.write_text(json.dumps(noted))
    train("c.json", "max_epochs=2", resume=True)
    assert wandb_steps(run.folder) == list(range(1, 11))


@pytest.mark.parametrize("given", [{}, {"id": "mine"}])
def test_a_folder_of_an_earlier_release_goes_on_in_its_wandb_run(given):
    settings = {"loggers": [{"name": "wandb", "args": given}]}
    (train(PLAIN, settings).folder / "wandb" / "progress.json").unlink()
    run = train(PLAIN, settings, "max_epochs=3", resume=True)
    assert {each["run_id"] for each in wandb_records(run.folder, "run")} == {given.get("id", record(run)["id"])}
    assert wandb_steps(run.folder) == list(range(1, 16))


def test_the_plugins_turn_their_libraries_telemetry_off_unless_the_user_has_turned_it_on():
    script = "import trainrig_mlflow, trainrig_wandb, os, sys; print(*map(os.environ.get, sys.argv[1:]))"
    names = ["MLFLOW_DISABLE_TELEMETRY", "WANDB_ERROR_REPORTING"]  # Neither library is imported.

    def seen(**chosen):
        environment = {name: value for name, value in os.environ.items() if name not in names} | chosen
        return subprocess.check_output([sys.executable, "-c", script, *names], env=environment, text=True).split()

    assert seen() == ["true", "false"]
    assert seen(MLFLOW_DISABLE_TELEMETRY="false", WANDB_ERROR_REPORTING="true") == ["false", "true"]
