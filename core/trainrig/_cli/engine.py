"""The way from a config to a finished run."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainrig._base.errors import ConfigError, NotExact, machine_trouble_explained
from trainrig._base.terminal import open_closed_streams, say
from trainrig._build.hardware import check_processes, resolve_hardware
from trainrig._cli.run import Run
from trainrig._config.live import holds_modules
from trainrig._config.plan.plan import Plan
from trainrig._config.runs.as_trained import as_trained, plan_to_train
from trainrig._config.runs.changes import changes
from trainrig._config.runs.freezing import freeze, watching_opens
from trainrig._config.runs.parent import sources_of
from trainrig._config.runs.request import RunRequest, destination, request_run
from trainrig._config.runs.start_files import pinned, refuse_missing_starts, start_fingerprint, with_start_versions
from trainrig._config.sources import Layers, Source, read_layers
from trainrig._folder.jobs import stays_stopped
from trainrig._folder.record import RunRecord, read_record, record_if_any
from trainrig._folder.scratch import scratch_folder
from trainrig._folder.seeds import new_seed, users_seed
from trainrig._folder.storage import address_of, wait_for_release
from trainrig._ranks.world import World, existing_world
from trainrig._registry.calling import call_hook, using
from trainrig._registry.frozen import require_copies
from trainrig._registry.imports import project
from trainrig._stages.failed_start import RUN_ENDED, tell_listeners
from trainrig._stages.launch import call_here, launch

_CHECK_IMPORTS = "trainrig._stages.run:check_imports"


class Engine:
    """Resolves a config into a plan, and launches it. It can be pickled, with cloudpickle if it holds live objects.

    It raises, and never exits. Your own exceptions are raised again as they are. A run puts signal handlers,
    generators, `sys.path` and torch's flags back as it found them. Your modules stay imported, and under torchrun or
    SLURM the process group stays up for the next run.
    """

    def __init__(self, layers: Layers, like: "Engine | None" = None) -> None:
        """Use `Engine.from_config`."""
        open_closed_streams()  # Before a sweep or a launcher opens pipes, which would take their place.
        self._layers = layers
        self._plan: Plan = plan_to_train(layers, like._plan.registry if like else None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self._layers,)

    @classmethod
    def from_config(cls, config: Source, *overrides: Source) -> "Engine":
        """Merge files, mappings and `key.path=value` overrides, and check the result. Raises `ConfigError`.

        A mapping's slots may hold live objects, classes and factories. A run records a live object's hyperparameters,
        constructor arguments, parameters' shapes and data sizes, and a resume refuses a difference. Secrets, variables'
        values, long texts, paths, devices, workers, lengths and what training has changed are not compared.
        """
        return cls(read_layers([config, *overrides]))

    @staticmethod
    def sources_of_branch(parent: str | os.PathLike[str], *, resume: bool = False) -> list[str]:
        """The config file and overrides that `--from` takes where it is given no config."""
        return sources_of(parent, resume=resume)

    def with_overrides(self, *overrides: str) -> "Engine":
        """Another engine, with further `key.path=value` overrides. Config files are not read again."""
        return Engine(self._layers.under(overrides), self)

    def without(self, *keys: str) -> "Engine":
        """Another engine, as if no file or override had these dotted keys."""
        return Engine(self._layers.without(keys), self)

    @property
    def config(self) -> dict[str, Any]:
        """The resolved config, without keys and tokens."""
        return self._plan.document()

    def differences(self, earlier: Mapping[str, Any]) -> list[str]:
        """A line for each setting that makes this train otherwise than an earlier `config` did."""
        found = changes(earlier, self.config, len(self._plan.stages) + 1, self._plan)
        return [str(change) for change in found if not change.allowed]

    def call_hook(self, name: str, /, **arguments: Any) -> list[Any]:
        """As `trainrig.call_hook`, for a command that has a config: that config's own plugins hear it too."""
        with project(self._plan.roots), using(self._plan.registry):
            return call_hook(name, **arguments)

    def new_seed(self) -> int:
        """The seed that a new run would get: the config's, that of `seed_everything`, or one drawn now."""
        return self._plan.keys.seed if self._plan.keys.seed >= 0 else new_seed()

    def start_files(self) -> dict[str, tuple[str, str, str | None]]:
        """For each `start_from` that names a file or run, by its key in an override: `(given, path, fingerprint)`.

        `path` has the version that a name stands for now. Equal fingerprints mean equal weights.
        """
        found = {}
        for stage in self._plan.stages:
            if stage.weights:
                key = f"stages.{stage.index}.start_from" if self._plan.keys.stages else "start_from"
                path = pinned(stage.weights.path)
                key += ".path" if stage.tree.get("start_from", "path") else ""
                found[key] = (stage.weights.path, address_of(path), start_fingerprint(path))
        return found

    @machine_trouble_explained()
    def train(
        self, resume: bool = False, *, profile: bool = False, parent: Run | str | os.PathLike[str] | None = None
    ) -> Run:
        """Train, or with `resume` continue the newest run of this name, if there is one.

        With `parent`, a run, its folder or one of its checkpoints, a new run starts from all the state in it.
        A live model has the run's last weights afterwards, wherever and whenever they were trained.
        Where `trainer.max_time` or a request ends it with work left, the run's status is `interrupted`.
        """
        source = parent.folder if isinstance(parent, Run) else parent
        request, has_listeners = None, self._plan.registry.manager.has_listeners(RUN_ENDED)
        with scratch_folder() if has_listeners else nullcontext() as scratch:
            told = scratch and scratch / "told"
            try:
                request = request_run(self._plan, resume=resume, profiles=profile, branch_of=source)
                if request.resumed:
                    wait_for_release(request.resumed)
                if request.resumed and stays_stopped(request.resumed):
                    say(f"{request.resumed} was asked to stop in this job, so it stays stopped.", stderr=True)
                    return Run(request.resumed, self._plan.tree)
                return Run(self._launch(replace(request, end_told=told)), self._plan.tree)
            except Exception as error:
                if told and not told.exists() and (existing_world() or World()).is_rank_zero:
                    tell_listeners(self._plan, request.folder() if request else None, error)
                raise

    def destination(self, resume: bool = False, *, parent: Run | str | os.PathLike[str] | None = None) -> Path:
        """The folder that `train` would use now. It refuses a resume that the run rules out, and writes nothing."""
        source = parent.folder if isinstance(parent, Run) else parent
        return destination(self._plan, request_run(self._plan, resume=resume, branch_of=source))

    def check(self, *, batches: bool = True) -> None:
        """Run a few batches of every stage, and leave nothing behind.

        Without `batches`, only import the targets, and check their arguments and the hardware.
        """
        if batches:
            self._launch(request_run(self._plan, is_check=True))
        else:
            refuse_missing_starts(self._plan.stages)
            call_here(self._plan, _CHECK_IMPORTS, check_hardware=resolve_hardware)

    def freeze(self, folder: str | os.PathLike[str]) -> None:
        """Check what can be checked for another machine, and copy the config's files and code into `folder`.

        With that folder in the variable TRAINRIG_FROZEN, a process reads the copies in place of the live files.
        """
        root = Path(folder).absolute()
        with watching_opens(root) as opened:
            call_here(self._plan, _CHECK_IMPORTS, check_hardware=check_processes)
        freeze(self._layers, self._plan, root, opened)

    def verify(self) -> None:
        """Train a few steps unbroken and interrupted, and compare. Raises `RunFailed` with what differs and the fix.

        Live objects are copied for each of these runs, except map-style data sets.
        """
        if problem := launch(self._seeded_plan(), "trainrig._stages.verification.verify:verify"):
            raise NotExact(problem)

    def validate(self) -> dict[str, float]:
        """The validation metrics of the weights that training would start from. Nothing is written."""
        metrics: dict[str, float] = launch(
            self._seeded_plan(), "trainrig._stages.evaluation.evaluate:validate", folder=None, choice=None
        )
        return metrics

    def _seeded_plan(self) -> Plan:
        """For work that belongs to no run, and so has no recorded seed."""
        refuse_missing_starts(self._plan.stages)
        seed = users_seed() if self._plan.keys.seed < 0 else None
        return as_trained(self._plan if seed is None else self.with_overrides(f"seed={seed}")._plan, None)

    def _launch(self, request: RunRequest) -> Path:
        require_copies()  # A sweep's job has read its config long before.
        plan = with_start_versions(as_trained(self._plan, request.resumed, request.earlier), request.earlier)
        before = record_if_any(request.resumed) if request.resumed else None
        try:
            folder: Path = launch(plan, "trainrig._stages.run:train", request=request)
        except Exception as error:
            if not isinstance(error, ConfigError):
                request.mark_failed(error)  # Rank 0 may have died before it could.
            raise
        if not request.is_check and holds_modules(plan.tree) and not _was_trained_here(plan, folder, before):
            call_here(plan, "trainrig._stages.evaluation.live:load_last_weights", folder=folder)
        return folder


def _was_trained_here(plan: Plan, folder: Path, before: RunRecord | None) -> bool:
    """Whether this call has trained the config's live objects themselves, and not copies of them or nothing."""
    hardware, record = resolve_hardware(plan), read_record(folder)
    first_step = before.saved_step if before else record.parent.step if record.parent else 0
    return record.step > first_step and not hardware.shards and (hardware.launcher is None or hardware.is_joined)
