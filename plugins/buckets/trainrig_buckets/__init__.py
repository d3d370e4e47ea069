"""Runs in buckets: `work_dir: s3://...`, `gs://...` or `az://...`."""

import sys

from pydantic import Field

from trainrig import Options, Section, Storage, hookimpl

API_VERSION = 1
UNAVAILABLE = "Windows lacks the way in which it starts its uploader. Use WSL" if sys.platform == "win32" else None

_SERVICES = {"s3": "Amazon S3, or a server like it", "gs": "Google Cloud Storage", "az": "Azure Blob Storage"}


class BucketOptions(Options):
    cache: str | None = Field(
        None, description="The local folder. By default TRAINRIG_CACHE, or else ~/.cache/trainrig/buckets"
    )
    lease_seconds: float = Field(30, ge=1, description="How long a silent machine keeps its run from a successor")


@hookimpl
def trainrig_storages() -> list[Storage]:
    return [Storage(scheme, "trainrig_buckets.mirror:BucketMirror", name) for scheme, name in _SERVICES.items()]


@hookimpl
def trainrig_sections() -> list[Section]:
    return [Section("buckets", BucketOptions, "How a run at a URL is cached and leased")]
