"""What Lightning's own MLFlowLogger needs, since MLflow refuses many keys and prints its address."""

import io
import re
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import Any

from lightning.pytorch.loggers import MLFlowLogger

from trainrig._base.secrets import without_logins
from trainrig._base.terminal import say

_LONGEST_KEY = _LONGEST_VALUE = 250
_CURRENT = "current."


def log_hyperparameters(logger: MLFlowLogger, values: Mapping[str, Any]) -> None:
    """MLflow cannot change a parameter, so in a run that has one already, another value is the tag `current.KEY`."""
    fitted = {_as_key(name): value for name, value in values.items()}
    stored = logger.experiment.get_run(logger.run_id).data
    logger.log_hyperparams({key: value for key, value in fitted.items() if key not in stored.params})
    for key in fitted.keys() & stored.params.keys():
        if (text := str(fitted[key])[:_LONGEST_VALUE]) != stored.tags.get(_CURRENT + key, stored.params[key]):
            logger.experiment.set_tag(logger.run_id, _CURRENT + key, text)


def finalize(logger: MLFlowLogger, status: str) -> None:
    """MLflow prints links to the run, with any password that the tracking URI has."""
    printed = io.StringIO()
    try:
        with redirect_stdout(printed):
            logger.finalize(status)
    finally:
        if text := printed.getvalue().rstrip():
            say(without_logins(text))


def _as_key(name: object) -> str:
    """MLflow also wants a key to be a relative path in its normal form."""
    dotted = re.sub(r"\[(\d+)\]", r".\1", str(name))[len(_CURRENT) - _LONGEST_KEY :]
    return "/".join(re.sub(r"[^\w.\- ]|^\.(\.|$)|^$", "_", part) for part in dotted.split("/"))
