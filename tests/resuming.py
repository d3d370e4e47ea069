"""Stops runs at chosen batches, and compares what a resume makes of them with a run that was left alone."""

import lightning.pytorch as pl
import pytest

import zoo as models
from support import assert_identical, record, train, weights, zoo
from trainrig import Interrupted


class Counted(pl.Callback):
    trained = None

    def on_train_batch_start(self, trainer, module, batch, index):
        Counted.trained.append((trainer.current_epoch, index, index % trainer.accumulate_grad_batches == 0))


def assert_resumes(tmp_path, sources, batches, callbacks=(), on_resume=()):
    """Stops after each given batch, by a signal and by a crash in turn, and compares with a whole run."""
    fuse = tmp_path / "fuse"
    sources = [*sources, {"callbacks": [*callbacks, Counted, zoo("Fault", fuse=str(fuse))]}]
    Counted.trained = []
    whole = train(*sources)
    every_batch = list(Counted.trained)
    for batch in batches:
        how = "SIGTERM" if batch % 2 else "raise"
        extra = [f"version=at{batch}", f"checkpoint.every_steps={int(how == 'raise')}"]
        models.arm(fuse, batch, how)
        with pytest.raises(Interrupted if how == "SIGTERM" else ArithmeticError):
            train(*sources, *extra)
        Counted.trained = []
        resumed = train(*sources, *extra, *on_resume, resume=True)
        # A signal ends the accumulation window, and a crash loses it.
        opened = [index for index, (_, _, opens) in enumerate(every_batch) if opens] + [len(every_batch)]
        start = min(i for i in opened if i >= batch) if how == "SIGTERM" else max(i for i in opened if i < batch)
        assert Counted.trained == every_batch[start:], f"stopped after batch {batch}"
        assert_identical(weights(resumed), weights(whole))
        assert resumed.history == whole.history, f"stopped after batch {batch}"
        assert record(resumed)["best"] == record(whole)["best"]
        assert record(resumed)["stages"] == record(whole)["stages"]
        if record(whole)["best"]:
            assert_identical(weights(resumed, "best"), weights(whole, "best"))
    return whole


def interrupted(tmp_path, *sources, batch=7, how="SIGTERM", callbacks=()):
    sources = [*sources, {"callbacks": [*callbacks, zoo("Fault", fuse=str(tmp_path / "fuse"))]}]
    models.arm(tmp_path / "fuse", batch, how)
    with pytest.raises(Interrupted if how != "raise" else ArithmeticError):
        train(*sources)
    return sources
