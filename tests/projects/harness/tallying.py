"""Counts the batches that are trained. It imports neither of Lightning's packages, as a library may use either."""

import os
import time
from importlib import import_module
from pathlib import Path


class Tallying:
    """Writes a dot to $TALLY for each batch, and after $HOLD_AFTER batches waits to be killed."""

    def on_train_batch_end(self, *arguments):
        file = Path(os.environ["TALLY"])
        with file.open("a") as tally:
            tally.write(".")
        if str(file.stat().st_size) == os.environ.get("HOLD_AFTER"):
            time.sleep(600)


# Lightning adds these to every Trainer, through the entry points in tallying-1.dist-info, so no script mentions them.


def for_lightning():
    return _callbacks("lightning.pytorch", "Tally")


def for_pytorch_lightning():
    return _callbacks("pytorch_lightning", "OldTally")


def _callbacks(package, name):
    if "TALLY_EVERY_TRAINER" not in os.environ:
        return []
    if name not in globals():  # There, pickle finds the class of a Trainer's callback.
        globals()[name] = type(name, (Tallying, import_module(package).Callback), {"__module__": __name__})
    return [globals()[name]()]
