"""Lightning's WandbLogger, tied to a trainrig run."""

import netrc
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import wandb
from lightning.pytorch import loggers
from lightning.pytorch.loggers.logger import rank_zero_experiment
from lightning.pytorch.utilities import rank_zero_only

from trainrig import ConfigError, Interrupted, RunInfo
from trainrig_wandb import NOT_IN_PROJECT

STEP = "trainer/global_step"


class WandbLogger(loggers.WandbLogger):
    def __init__(
        self,
        run: RunInfo,
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        id: str | None = None,
        group: str | None = None,
        tags: Sequence[str] = (),
        mode: str | None = None,
        upload_best: bool = False,
    ) -> None:
        if upload_best and not run.monitor:
            raise ConfigError("upload_best needs a best checkpoint. Set checkpoint.monitor.")
        from_name = "".join("-" if char in NOT_IN_PROJECT else char for char in run.name)[:128]
        project = project or os.environ.get("WANDB_PROJECT") or from_name
        self._id_file = run.folder / "wandb" / "id"
        id = id or (self._id_file.read_text(encoding="utf-8") if self._id_file.is_file() else "") or run.id
        name = name or os.environ.get("WANDB_NAME") or run.version
        super().__init__(name=name, save_dir=run.folder, id=id, project=project)

        mode = _usable_mode(mode)
        self._run, self._upload_best = run, upload_best
        self._open: Any = None
        self._arguments: dict[str, Any] = {
            "project": project,
            "entity": entity,
            "name": name,
            "id": id,
            "group": group,
            "tags": list(tags) or None,  # An empty list would win over WANDB_TAGS.
            "mode": mode,
            "resume": "allow" if mode == "online" else None,
        }

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        if self._open is None:
            self._id_file.parent.mkdir(parents=True, exist_ok=True)
            self._id_file.write_text(self._arguments["id"], encoding="utf-8")
            # The metadata has the command line, where an override may hold a token.
            settings = wandb.Settings(x_disable_meta=True, console="off", quiet=True)
            try:
                self._open = wandb.init(dir=self._run.folder, reinit="create_new", settings=settings, **self._arguments)
            except wandb.Error as error:
                raise ConfigError(f"wandb cannot start: {error}. Offline mode needs no connection.") from error
            self._open.define_metric("*", step_metric=STEP)
        return self._open

    @property
    def version(self) -> str:
        return str(self._arguments["id"])

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        # As a value: wandb drops anything whose `step` is below one that it has seen, as after a resume.
        self.experiment.log(dict(metrics) if step is None else {**metrics, STEP: step})

    def finalize(self, status: str) -> None:
        if self._open is None:
            return
        try:
            best = self._run.folder / "checkpoints" / "best.ckpt"
            if self._upload_best and status == "success" and best.is_file():
                artifact = wandb.Artifact(f"model-{self._run.id}", type="model")
                artifact.add_file(str(best))
                self._open.log_artifact(artifact, aliases=["best"])
        finally:
            has_saved = isinstance(sys.exception(), Interrupted)  # As before a time limit. That is no failure.
            self._open.finish(exit_code=0 if status == "success" or has_saved else 1)


@rank_zero_only
def _usable_mode(mode: str | None) -> str:
    settings = wandb.setup().settings
    mode = mode or {"dryrun": "offline"}.get(settings.mode, settings.mode)
    if mode not in ("offline", "disabled") and not _has_key(settings) and not _is_interactive():
        raise ConfigError(
            "there is no API key, and no terminal to ask for one. Set WANDB_API_KEY, run 'wandb login', "
            "or use offline mode: {name: wandb, args: {mode: offline}}."
        )
    return mode


def _has_key(settings: Any) -> bool:
    if settings.api_key or any(map(os.environ.get, ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"))):
        return True
    files = [os.environ["NETRC"]] if "NETRC" in os.environ else [Path.home() / ".netrc", Path.home() / "_netrc"]
    address = urlsplit(settings.base_url)
    logins = [netrc.netrc(file).hosts for file in files if Path(file).is_file()]
    return any(host in hosts for hosts in logins for host in (address.netloc, address.hostname))


def _is_interactive() -> bool:
    return "ipykernel" in sys.modules or all(each is not None and each.isatty() for each in (sys.stdin, sys.stderr))
