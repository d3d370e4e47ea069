"""The team's plugins. Every `engine` command imports this module, so it names their code without importing it."""

from pathlib import Path
from typing import Any

from pydantic import Field

from trainrig import Component, Options, hookimpl
from trainrig_ddp import LAUNCHER, LaunchOptions

API_VERSION = 1


class TopKOptions(LaunchOptions):
    share: float = Field(0.25, gt=0, le=1, description="Of each gradient's entries, how many a rank sends")


class SqliteOptions(Options):
    file: Path | None = Field(None, description="Default: metrics.sqlite in the work_dir")


class HardExamplesOptions(Options):
    boost: float = Field(3, ge=1, description="How many times as likely a hard sample is drawn")


class TrapezoidOptions(Options):
    warmup: float = Field(0.1, ge=0, le=1, description="The share of the steps in which the rate rises")
    decay: float = Field(0.3, ge=0, le=1, description="The share of the steps in which it falls")


class RetrievalOptions(Options):
    k: int = Field(1, ge=1, description="How many neighbours count")


@hookimpl
def trainrig_strategies() -> list[Component]:
    summary = "Sends the largest entries of the gradients, with error feedback"
    return [Component("top_k", "team.compression:TopK", TopKOptions, summary, launcher=LAUNCHER)]


@hookimpl
def trainrig_loggers() -> list[Component]:
    return [Component("sqlite", "team.database:SqliteLogger", SqliteOptions, "All runs' metrics in one database")]


@hookimpl
def trainrig_samplers() -> list[Component]:
    summary = "Favours the samples that the model retrieves wrongly"
    return [Component("hard_examples", "team.mining:HardExamples", HardExamplesOptions, summary)]


@hookimpl
def trainrig_schedulers() -> list[Component]:
    summary = "Warm-up, a constant rate, and a decay"
    return [Component("trapezoid", "team.schedule:Trapezoid", TrapezoidOptions, summary, interval="step")]


@hookimpl
def trainrig_callbacks() -> list[Component]:
    return [Component("retrieval", "team.retrieval:Retrieval", RetrievalOptions, "Logs val/recall")]


@hookimpl
def trainrig_check_config(config: dict[str, Any]) -> str | None:
    if not 0 < config.get("checkpoint", {}).get("every_seconds", 600) <= 900:
        return "our machines can be taken away at any time. Set checkpoint.every_seconds to between 1 and 900."
    return None
