"""The callbacks that the tests add to a project's config."""

import os
import time
from pathlib import Path

from alike import Reseeding
from lightning.pytorch import Callback


class Reseed(Reseeding, Callback):
    pass


class Tally(Callback):
    """Writes a dot to $TALLY for each batch, and after $HOLD_AFTER batches waits to be killed."""

    def on_train_batch_end(self, *arguments):
        file = Path(os.environ["TALLY"])
        with file.open("a") as tally:
            tally.write(".")
        if str(file.stat().st_size) == os.environ.get("HOLD_AFTER"):
            time.sleep(600)
