"""Which of the project's own plugins gives what, so that an error can say how to install it."""

import json
import shlex
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from importlib_metadata import distribution

_SAMPLERS = (
    "balance",
    "category_balance",
    "distinct_category_balance",
    "class_balance",
    "class_incremental",
    "mini_epoch",
)
PROVIDERS = {
    ("callback", "batchsize_finder"): "batchsize_finder",
    ("command", "export"): "export",
    ("command", "submit"): "slurm",
    ("command", "sweep"): "sweep",
    ("logger", "mlflow"): "mlflow",
    ("logger", "tensorboard"): "tensorboard",
    ("logger", "wandb"): "wandb",
    ("section", "buckets"): "buckets",
    ("section", "slurm"): "slurm",
    ("section", "sweep"): "sweep",
    ("strategy", "ddp"): "ddp",
    ("strategy", "elastic"): "elastic",
    ("strategy", "fsdp"): "fsdp",
    ("strategy", "xpu_single"): "xpu_single",
    **{("storage", scheme): "buckets" for scheme in ("s3", "gs", "az")},
    **{("sampler", name): "samplers" for name in _SAMPLERS},
}


def install_command(plugin: str) -> str:
    """A command that takes the plugin from wherever the core was installed from."""
    origin = json.loads(distribution("trainrig").read_text("direct_url.json") or "{}")
    url = origin.get("url", "")
    if "vcs_info" in origin:
        commit = origin["vcs_info"]["commit_id"]
        return "pip install " + shlex.quote(f"git+{url}@{commit}#subdirectory=plugins/{plugin}")
    if url.startswith("file:"):
        place = Path(url2pathname(urlsplit(url).path))
        for source in (place / "plugins" / plugin, *sorted(place.parent.glob(f"trainrig_{plugin}-*.whl"))):
            if source.exists():
                return f"pip install {shlex.quote(str(source))}"
    return f"pip install ./plugins/{plugin} (in a clone of trainrig)"
