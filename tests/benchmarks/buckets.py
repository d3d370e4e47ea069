"""An upload's memory, against an S3 server on loopback."""

import os
import sys
import tempfile
import uuid
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import psutil
from harness import alternate, table

from trainrig import local_path, mirror_of

sys.path.append(str(Path(__file__).resolve().parents[1]))
from s3 import BUCKET, s3_server


@contextmanager
def bucket():
    """A work_dir. Its server stands for another machine, so it keeps off the disk, and has the cores last."""
    with (
        s3_server("/dev/shm", priority=19) as keys,
        tempfile.TemporaryDirectory() as cache,
        patch.dict(os.environ, keys, TRAINRIG_CACHE=cache),
    ):
        yield f"s3://{BUCKET}/{uuid.uuid4().hex[:8]}"


def peak_of_upload(megabytes):
    """The most resident memory that the uploading process has had, as Linux counts it. Each server gets a new one."""
    with bucket() as url:
        run = local_path(f"{url}/name/v0")
        mirror_of(run).reserve(run)
        (run / "checkpoints").mkdir(parents=True)
        (run / "run.json").write_text("{}")
        with (run / "checkpoints/last.ckpt").open("wb") as file:
            file.writelines(os.urandom(10**6) for _ in range(megabytes))
        hold = mirror_of(run).hold(run)
        hold.flush(is_patient=True)
        (worker,) = (x for x in psutil.Process().children() if "trainrig_buckets.worker" in x.cmdline())
        status = dict(line.split(":", 1) for line in Path(f"/proc/{worker.pid}/status").read_text().splitlines())
        hold.release(may_delete=False)
        return int(status["VmHWM"].split()[0]) * 1024


def upload_memory():
    contenders = {"100 MB": partial(peak_of_upload, 100), "1 GB": partial(peak_of_upload, 1000)}
    table("Peak memory of the process that uploads a file", alternate(contenders, 3, False), "MB", 1e-6, ["100 MB"])
