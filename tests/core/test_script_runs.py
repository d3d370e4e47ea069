"""Scripts with several fits, tuners, loggers and listeners, run under `enable`. Expected values are the stock run's."""

import code
import csv
import json
import os
import shutil
import signal
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    EarlyStopping,
    LearningRateFinder,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.tuner import Tuner
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from playing import Crash, Net, Steps, crash, crash_at, one_fit, play, trainer, weights
from trainrig import ConfigError, Interrupted, Run, RunFailed, attach

pytestmark = pytest.mark.filterwarnings("ignore")


def folds():
    found = []
    for lr in (0.01, 0.02):
        fold = trainer(callbacks=[best := ModelCheckpoint(monitor="val"), EarlyStopping("val", 9, patience=1)])
        fold.fit(model := Net(lr))
        found += [fold.validate(model, ckpt_path="best", verbose=False), Path(best.best_model_path).name]
    return found


def one_trainer_twice():
    own, model = trainer(max_epochs=1, callbacks=[best := ModelCheckpoint(monitor="val")]), Net()
    before = own.validate(model, verbose=False)
    own.fit(model)
    first = Net.load_from_checkpoint(best.best_model_path)
    model.net[0].requires_grad_(False)
    own.fit_loop.max_epochs = 3
    own.fit(model)
    return before, weights(first, model), own.global_step, model.seen


def a_fit_that_fails():
    class Pruning(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 4:
                raise ValueError

    with pytest.raises(ValueError):
        one_fit(callbacks=[Pruning()], logger=False, enable_checkpointing=False)
    return one_fit()


def from_a_checkpoint():
    first = trainer(max_epochs=1)
    first.fit(Net())
    trainer(max_epochs=3).fit(model := Net(), ckpt_path=first.checkpoint_callback.best_model_path)
    return weights(model)


def a_probe_within():
    class Probing(Callback):
        def on_train_epoch_end(self, _, module):
            Steps.taken, trouble, Steps.trouble = Steps.taken - 3, Steps.trouble, None
            one_fit(max_epochs=1, logger=False, enable_checkpointing=False)
            Steps.trouble = trouble

    return one_fit(callbacks=[Probing()])


def a_logger_that_is_read_first():
    logger = CSVLogger("logs")
    Path(logger.log_dir).mkdir(parents=True, exist_ok=True)
    Path(logger.log_dir, "notes.txt").touch()
    return logger.version, one_fit(logger=logger)


@pytest.mark.parametrize(
    "script",
    [folds, one_trainer_twice, a_fit_that_fails, from_a_checkpoint, a_probe_within, a_logger_that_is_read_first],
)
def test_it_equals_stock_unbroken_and_after_a_crash_at_every_step(script):
    stock = play(script, "stock")
    steps = Steps.taken
    assert play(script, "whole", resume=False) == stock
    for count in range(1, steps + 1):
        crash(script, f"at{count}", count)
        assert play(script, f"at{count}", resume=True) == stock, count
        assert Steps.taken <= steps - count + 1 + (script is a_fit_that_fails)
        assert Run.open(f"at{count}/runs/a").history == Run.open("whole/runs/a").history
    assert play(script, "whole", resume=True) == stock
    assert Steps.taken == (script is a_fit_that_fails)


def test_each_fit_is_a_stage_of_one_ordinary_run(engine):
    play(folds, ".", resume=False)
    run = Run.open("runs/a")
    assert run.status == "finished"
    assert [(row["stage"], row["step"]) for row in run.history if "val" in row] == [
        *[("fit1", 3), ("fit1", 6)],
        *[("fit2", 9), ("fit2", 12)],
    ]
    assert torch.load(run.folder / "checkpoints" / "fit1.ckpt")["hyper_parameters"]["lr"] == 0.01
    assert "finished" in engine("runs").out
    assert "engine run --resume" in engine("test", "runs/a").err


def test_attached_trainers_with_one_name_share_a_run():
    def script():
        found = []
        for lr in (0.01, 0.02):
            seed_everything(1, verbose=False)
            attach(trainer(), name="b", resume=True).fit(model := Net(lr))
            found += weights(model)
        return found

    whole = play(script, "whole")
    with pytest.raises(Crash):
        play(script, "broken", crash_at(11))
    assert play(script, "broken") == whole
    assert (Steps.taken, os.listdir("broken/runs/b")) == (3, ["v0"])


@pytest.mark.parametrize("search", ["lr_find", "scale_batch_size"])
def test_a_resume_uses_what_a_tuner_has_found(search):
    def script(limit):
        own, model = trainer(max_epochs=5), Net()
        if search == "lr_find":
            found = Tuner(own).lr_find(model, max_lr=limit, num_training=15, early_stop_threshold=None).suggestion()
        else:
            found = Tuner(own).scale_batch_size(model, max_val=int(4 * limit), steps_per_trial=1)
        seed_everything(2, verbose=False)
        Steps.taken, model.seen, Steps.trouble = 0, 0, script.trouble
        own.fit(model)
        return found, weights(model)

    script.trouble = None
    stock = play(lambda: script(1), "stock")
    assert play(lambda: script(2), "other")[0] != stock[0]
    script.trouble = crash_at(3)
    with pytest.raises(Crash):
        play(lambda: script(1), "broken", resume=True)
    script.trouble = None
    assert play(lambda: script(2), "broken", resume=True)[0] == stock[0]
    assert [each["name"] for each in json.loads(Path("broken/runs/a/v0/run.json").read_text())["stages"]] == ["fit1"]


@pytest.mark.parametrize(
    "finder", [lambda: LearningRateFinder(num_training_steps=15), lambda: BatchSizeFinder(max_val=4)]
)
def test_a_finder_among_the_callbacks_searches_once(finder):
    def script():
        return one_fit(callbacks=[finder()])

    stock = play(script, "stock")
    crash(script, "broken", Steps.taken - 1)
    assert play(script, "broken", resume=True)[0] == stock[0]
    assert Steps.taken == 2


def test_a_folder_that_is_named_for_the_time_of_day_gets_all_the_rows_and_files():
    def script(second):
        out = f"{time.strftime('%Y-%m-%d')}_{second}"
        best = ModelCheckpoint(f"{out}/kept", monitor="val", mode="max", save_last=True)
        result = one_fit(Net(out=out), logger=CSVLogger(out), callbacks=[best], max_epochs=3)
        rows = Path(out, "lightning_logs/version_0/metrics.csv").read_text()
        return result, rows, sorted(os.listdir(f"{out}/kept")), os.path.relpath(best.best_model_path)

    crash(lambda: script(1), "broken", 8)
    assert play(lambda: script(2), "broken", resume=True) == play(lambda: script(2), "stock")


def test_a_copy_of_the_project_leaves_the_original_alone():
    crash(one_fit, "first", 5, checkpoint={"every_steps": 2, "every_epochs": 0})
    shutil.copytree("first", "second")
    before = sorted(Path("first").rglob("*"))
    assert play(one_fit, "second", resume=True) == play(one_fit, "stock")
    assert sorted(Path("first").rglob("*")) == before


def test_tensorboard_keeps_its_version_and_shows_each_step_once():
    def script():
        return one_fit(logger=TensorBoardLogger("logs"), enable_checkpointing=False)

    def curve(folder):
        events = EventAccumulator(f"{folder}/logs/lightning_logs/version_0").Reload()
        return [(each.step, each.tensor_proto.float_val) for each in events.Tensors("loss_step")]

    play(script, "stock")
    crash(script, "broken", 6, checkpoint={})
    play(script, "broken", resume=True)
    assert curve("broken") == curve("stock")
    assert os.listdir("broken/logs/lightning_logs") == ["version_0"]


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (lambda: one_fit(Net(lr=0.1)), "hparams.lr was 0.05, and is 0.1"),
        (lambda: one_fit(gradient_clip_val=1), "gradient_clip_val was null, and is 1"),
        (lambda: one_fit(type("Other", (Net,), {})()), "the model was Net, and is Other"),
    ],
)
def test_a_resume_with_other_settings_is_refused_and_loses_nothing(changed, message):
    crash(one_fit, "broken", 3)
    before = Path("broken/runs/a/v0/run.json").read_text()
    with pytest.raises(ConfigError, match=message):
        play(changed, "broken", resume=True)
    assert Path("broken/runs/a/v0/run.json").read_text() == before
    assert play(one_fit, "broken", resume=True) == play(one_fit, "stock")


def test_a_hyperparameter_that_does_not_matter_can_be_left_out():
    crash(one_fit, "broken", 3)
    resumed = play(lambda: one_fit(Net(out="x")), "broken", resume=True, checkpoint={"attributes": ["!hparams.out"]})
    assert resumed == play(one_fit, "stock")


def test_a_longer_fit_stretches_its_schedule_and_an_earlier_one_cannot_grow():
    def script(epochs):
        own = trainer(max_epochs=epochs)
        own.fit(Net(epochs=epochs))
        return own.global_step, own.lr_scheduler_configs[0].scheduler.T_max, own.optimizers[0].param_groups[0]["lr"]

    play(lambda: script(2), "a", resume=True)
    assert play(lambda: script(4), "a", resume=True)[0] == pytest.approx((12, 4, 0))
    assert Steps.taken == 6
    play(lambda: (script(4), script(1)), "a", resume=True)
    with pytest.raises(ConfigError, match=r"fit1 .* cannot get another length"):
        play(lambda: (script(5), script(1)), "a", resume=True)


LISTENER = """
from trainrig import hookimpl
def note(*words):
    with open("heard.txt", "a") as file:
        print(*words, file=file)
@hookimpl
def trainrig_run_started(run): note("started", run.resumed_step)
@hookimpl
def trainrig_stage_started(stage): note(stage)
@hookimpl
def trainrig_checkpoint_saved(path, step): note("saved", step, path.exists())
@hookimpl
def trainrig_metrics_logged(row): return "enough" if row["step"] == 4 else None
@hookimpl
def trainrig_run_ended(status): note(status)
"""


def test_listeners_hear_of_the_run_and_may_end_it():
    Path("listener.py").write_text(LISTENER)
    settings = {"plugins": ["listener.py"], "checkpoint": {"background": False}}
    crash(one_fit, ".", 4, **settings)
    play(one_fit, ".", resume=True, **settings)
    heard = ["started 0", "fit1", "saved 3 True", "failed", "started 3", "fit1", "saved 4 True", "finished"]
    assert Path("heard.txt").read_text().splitlines() == heard


def test_callbacks_and_loggers_are_added_to_the_scripts_own():
    def script():
        own = trainer(max_epochs=3)
        own.fit(model := Net())
        return weights(model), [type(each).__name__ for each in (*own.callbacks, *own.loggers)]

    settings = {"callbacks": ["ema"], "loggers": ["csv"]}
    stock, whole = play(script, "stock"), play(script, "whole", **settings)
    assert whole[0][1] == stock[0][1]
    assert whole[1] != stock[1]  # The average is what is validated.
    crash(script, "broken", 5, **settings)
    assert play(script, "broken", resume=True, **settings) == whole
    assert Path("broken/runs/a/v0/metrics.csv").read_text() == Path("whole/runs/a/v0/metrics.csv").read_text()


def test_a_fit_that_stalls_is_ended():
    with pytest.raises(RunFailed, match="stalled"):
        play(one_fit, ".", lambda taken: taken == 3 and time.sleep(60), stall_seconds=2)
    assert Run.open("runs/a").status == "failed"


def send(number, at):
    return lambda taken: taken == at and os.kill(os.getpid(), number)


def test_a_signal_that_the_script_handles_saves_and_is_left_to_it():
    heard = []
    before = signal.signal(signal.SIGUSR1, lambda number, frame: heard.append(os.listdir("runs/a/v0/checkpoints")))
    try:
        assert play(one_fit, "a", send(signal.SIGUSR1, 2), checkpoint={}) == play(one_fit, "stock")
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert heard == [["last.ckpt"]]


def test_sigterm_never_passes_for_the_end_of_a_fit_that_is_not_saved():
    class Own(type(Trainer().fit_loop)):
        def advance(self):
            super().advance()

    def script():
        (own := trainer()).fit_loop.__class__ = Own
        own.fit(Net())

    with pytest.raises(SystemExit) as stop:
        play(script, ".", send(signal.SIGTERM, 2), resume=False)
    assert (stop.value.code, Run.open("runs/a").status) == (143, "interrupted")


def test_sigterm_in_an_evaluation_between_fits_ends_the_run_as_interrupted():
    class Signalling(Net):
        def validation_step(self, batch, index):
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(SystemExit) as stop:
        play(lambda: (one_fit(), trainer().validate(Signalling()), one_fit()), ".", resume=False)
    assert (stop.value.code, Run.open("runs/a").status) == (143, "interrupted")


@pytest.mark.parametrize("count", [12, 13], ids=["before the next fit is saved", "after"])
def test_a_finished_fit_that_repeats_its_epoch_for_batch_norm_ends_with_the_same_weights_and_files(count):
    def script():
        (model := Net()).net.insert(1, nn.BatchNorm1d(4))
        return one_fit(model, callbacks=[StochasticWeightAveraging(0.01, 1)], val_check_interval=2), one_fit()

    crash(script, "ours", count, checkpoint={})
    assert play(script, "ours", resume=True) == play(script, "stock")


@pytest.mark.parametrize("every", [0, 2])
def test_a_resume_requests_the_loaders_in_the_order_in_which_they_were_built(every):
    class CountsRequests(Net):
        requests = 0

        def val_dataloader(self):
            self.requests += 1
            return DataLoader(TensorDataset(self.rows + self.requests), batch_size=6)

    def script():
        return one_fit(model := CountsRequests(), max_epochs=4, reload_dataloaders_every_n_epochs=every), model.requests

    crash(script, "ours", 5)
    crash(script, "ours", 7)
    assert play(script, "ours", resume=True) == play(script, "stock")


def sharing_a_file():
    found = []
    for lr in (0.01, 0.02, 0.03):
        best = ModelCheckpoint("logs", "best", monitor="val", enable_version_counter=False)
        (fold := trainer(callbacks=[best])).fit(model := Net(lr))
        found += [fold.validate(model, ckpt_path="best", verbose=False), weights(model)]
    return found


def in_temporary_folders():
    found = []
    for lr in (0.01, 0.02, 0.03):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            best = ModelCheckpoint(folder, monitor="val", mode="max")
            trainer(callbacks=[best]).fit(Net(lr))
            found += weights(Net.load_from_checkpoint(best.best_model_path))
    return found


def moving_the_best():
    for lr in (0.01, 0.02, 0.03):
        trainer(callbacks=[best := ModelCheckpoint("kept", monitor="val")]).fit(Net(lr))
        os.replace(best.best_model_path, f"{lr}.pt")
    return weights(*map(Net.load_from_checkpoint, sorted(Path().glob("*.pt"))))


@pytest.mark.parametrize("script", [sharing_a_file, in_temporary_folders, moving_the_best])
def test_each_fit_finds_its_own_best_file_again_on_resume(script):
    crash(script, "ours", 11)
    crash(script, "ours", 7)
    assert play(script, "ours", resume=True) == play(script, "stock")
    assert play(script, "ours", resume=True)[0] == play(script, "stock")[0]


@pytest.mark.parametrize(("has_own_seed", "sign"), [(True, "its seed is 1, and was 0"), (False, "1 is a later fit's")])
def test_a_loop_that_skips_its_finished_fits_is_refused(has_own_seed, sign):
    def script():
        for fold in (each for each in range(3) if not Path(f"{each}.done").exists()):
            seed_everything(fold * has_own_seed)
            one_fit(callbacks=[] if has_own_seed else [ModelCheckpoint(f"{fold}")])
            Path(f"{fold}.done").touch()

    crash(script, "a", 8)
    with pytest.raises(ConfigError, match=f"another fit than fit1 .*{sign}"):
        play(script, "a", resume=True)
    assert not list(Path("a/1").glob("*"))


def test_a_new_seed_is_fine_for_an_unfinished_fit_and_can_be_allowed_for_a_finished_one():
    def script(seed):
        return lambda: (seed_everything(seed), one_fit())[1]

    crash(script(1), "a", 3)
    assert play(script(2), "a", resume=True) == play(one_fit, "stock")
    with pytest.raises(ConfigError, match="its seed is 3"):
        play(script(3), "a", resume=True)
    assert play(script(3), "a", resume=True, checkpoint={"attributes": ["!seed"]}) == play(one_fit, "again")


def test_a_listeners_stop_ends_the_script_before_its_next_fit(caplog):
    Path("stop.py").write_text(
        "from trainrig import hookimpl\nAPI_VERSION = 1\n@hookimpl\n"
        "def trainrig_metrics_logged(row):\n    return 'enough' if row['step'] >= 8 else None\n"
    )
    settings = {"resume": True, "plugins": [str(Path("stop.py").absolute())]}
    for steps in (8, 0):
        with pytest.raises(SystemExit) as end:
            play(lambda: [one_fit() for _ in range(3)], "a", **settings)
        assert (end.value.code, Steps.taken, Run.open("a/runs/a").status) == (0, steps, "finished")
        assert "A listener has ended the run: enough" in caplog.text


@pytest.mark.parametrize(
    ("cells", "at"),
    [
        (["own, model = trainer(), Net()", "own.fit(model); found = weights(model), own.global_step"], 4),
        (["first = one_fit()", "found = first, [one_fit(Net(lr)) for lr in (0.01, 0.02)]"], 16),
    ],
    ids=["the same objects", "new ones"],
)
def test_a_cell_that_is_run_again_after_ctrl_c_resumes(cells, at):
    def notebook(is_stopped):
        names, before = dict(globals()), signal.getsignal(signal.SIGINT)
        exec(cells[0], names)
        if is_stopped:
            with pytest.raises(SystemExit):
                exec(cells[1], names)
            signal.signal(signal.SIGINT, before)
        exec(cells[1], names)
        return names["found"], Steps.taken

    stock = play(lambda: notebook(False), "stock")
    assert play(lambda: notebook(True), "ours", send(signal.SIGINT, at), resume=True) == stock


@pytest.mark.parametrize("is_caught", [False, True])
def test_a_cell_that_failed_before_any_save_counts_as_a_fit_only_if_it_caught_the_error(monkeypatch, is_caught):
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):  # The interpreter sets them.
        monkeypatch.setattr(sys, name, None, raising=False)
    faulty = "trainer().fit(Net(), DataLoader([[torch.zeros(2)]]))"
    cells = [
        f"try: {faulty}\nexcept RuntimeError: pass" if is_caught else faulty,
        "seed_everything(2); found = one_fit()",
    ]

    def notebook(cells):
        shell = code.InteractiveInterpreter(dict(globals()))
        for cell in cells:
            shell.runcode(compile(cell, "cell", "exec"))
        return shell.locals.get("found")

    play(lambda: notebook(cells), "ours", crash_at(5), resume=True)
    mended = cells if is_caught else cells[1:]
    found = play(lambda: notebook(mended), "ours", resume=True)[0]
    assert Steps.taken == is_caught + 3
    assert found == play(lambda: notebook(mended), "stock")[0]


def test_why_a_fit_has_stopped_is_said_once(caplog):
    with caplog.at_level("INFO", "lightning.pytorch"):
        play(one_fit, "a", resume=False)
    assert caplog.text.count("`Trainer.fit` stopped") == 1


def test_ctrl_c_while_a_loader_starts_is_a_stop_and_no_failure():
    class Slow(DataLoader):
        def __iter__(self):
            raise KeyboardInterrupt

    before = signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit):
        play(lambda: trainer().fit(Net(), Slow(range(4))), "a", resume=False)
    signal.signal(signal.SIGINT, before)
    assert Run.open("a/runs/a").status == "interrupted"


def test_in_a_notebook_ctrl_c_saves_and_ends_the_fit_as_under_stock(monkeypatch, capsys):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    before = signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit) as stop:
        play(one_fit, "a", send(signal.SIGINT, 2), checkpoint={})
    signal.signal(signal.SIGINT, before)
    assert (stop.value.code, isinstance(stop.value, Interrupted)) == (1, False)
    assert "To continue, run the unedited cell again" in capsys.readouterr().err
    assert Run.open("a/runs/a").status == "interrupted"
    assert play(one_fit, "a", resume=True) == play(one_fit, "stock")


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_epoch_end"])
def test_a_swapped_inner_loader_comes_back_or_is_refused(hook):
    class Outer:
        def __init__(self, rows):
            self.inner = DataLoader(TensorDataset(rows), 4)

        def __iter__(self):
            return iter(self.inner)

        def __len__(self):
            return 3

    def script():
        def swap(module):
            outer.inner = DataLoader(TensorDataset(module.rows * (2 + module.current_epoch)), 4)

        model = type("Swapping", (Net,), {hook: swap})()
        trainer(max_epochs=3).fit(model, outer := Outer(model.rows))
        return weights(model)

    crash(script, "a", 4)
    refusal = pytest.raises(ConfigError, match="another inner loader") if "epoch_end" in hook else nullcontext()
    with refusal:
        assert play(script, "a", resume=True) == play(script, "stock")


@pytest.mark.filterwarnings("ignore")
def test_the_rows_of_a_csv_logger_outlive_a_crash_while_it_adds_a_column(monkeypatch):
    def script():
        return one_fit(logger=CSVLogger("logs", flush_logs_every_n_steps=1))

    def write_header(writer, stock=csv.DictWriter.writeheader):
        if "val" in writer.fieldnames:
            raise Crash
        stock(writer)

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(csv.DictWriter, "writeheader", write_header)
        play(script, "cut", resume=True)
    assert play(script, "cut", resume=True) == play(script, "stock")
