"""No secret reaches a listener or a logger in a text."""

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.loggers.logger import DummyLogger

from support import PLAIN, train

SECRET = "t0ps3cret-key"
LISTENER = """
import traceback
from pathlib import Path
from trainrig import hookimpl

@hookimpl
def trainrig_run_ended(error):
    lines = traceback.format_exception(error)
    kinds = [each.__name__ for each in type(error).__mro__]
    Path("heard").write_text(f"{kinds} {error} {error!r} {error.args} {vars(error)} {lines}")
"""


class Refusal(Exception):
    def __init__(self, status, key):
        super().__init__()
        self.status, self.key = status, key

    def __str__(self):
        return f"{self.status} for {self.key}"


def chained(key):
    error = ValueError("no data")
    error.__cause__ = KeyError(key)
    return error


ERRORS = {
    "'OSError'": lambda key: FileNotFoundError(2, "absent", key),
    "401 for <hidden>": lambda key: Refusal(401, key),
    "ValueError('no data')": chained,
    "'ExceptionGroup'": lambda key: ExceptionGroup("two", [KeyError(key)]),
}


class Failing(Callback):
    def __init__(self, api_key, error):
        self.error = ERRORS[error](api_key)

    def on_train_start(self, trainer, module):
        trainer.logger.log_metrics({"note": f"uses {SECRET}"})
        raise self.error


@pytest.mark.parametrize("error", ERRORS)
def test_an_error_and_a_logged_text_arrive_without_the_secret(tmp_path, error):
    logged = []

    class Logger(DummyLogger):
        def log_metrics(self, metrics, step=None):
            logged.append(metrics)

    (tmp_path / "listener.py").write_text(LISTENER)
    callback = {"name": Failing, "args": {"api_key": SECRET, "error": error}}
    with pytest.raises(type(ERRORS[error](SECRET))):
        train(PLAIN, {"plugins": ["listener.py"], "callbacks": [callback], "loggers": [Logger]})
    heard = (tmp_path / "heard").read_text()
    assert (SECRET in heard, error in heard, logged) == (False, True, [{"note": "uses <hidden>"}])
