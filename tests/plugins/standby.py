"""Apart from test_ddp.py, so that each rank need not import that."""

import os
import signal
from pathlib import Path

import lightning.pytorch as pl
import psutil

from support import wait_until


class AwaitsStandby(pl.Callback):
    """Rank 1 dies once two more ranks stand by. With `spoils`, it kills one of those first."""

    def __init__(self, spoils: bool):
        self.spoils = spoils

    def on_train_batch_end(self, trainer, *_):
        Path(f"trained-{os.getpid()}").touch()
        if trainer.global_rank == 1 and trainer.global_step == 2 and not Path("standby").exists():
            wait_until(lambda: len(self.idle()) == 2)
            Path("standby").write_text(" ".join(str(each.pid) for each in self.idle()))
            if self.spoils:
                (victim := self.idle()[0]).kill()
                wait_until(lambda: victim.status() == psutil.STATUS_ZOMBIE)
            os.kill(os.getpid(), signal.SIGKILL)

    def idle(self):
        ranks = [x for x in psutil.Process().parent().children() if x.create_time() > psutil.Process().create_time()]
        return [each for each in ranks if not Path(f"trained-{each.pid}").exists()]
