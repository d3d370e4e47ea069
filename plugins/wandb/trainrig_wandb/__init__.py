"""Weights & Biases logging."""

import os
from typing import Literal

from pydantic import Field, field_validator

from trainrig import Component, Options, hookimpl

API_VERSION = 1

os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # Before anything starts wandb.

NOT_IN_PROJECT = "/\\#?%:"
_NOT_IN_ID = ":;,#?/'"


class WandbOptions(Options):
    project: str | None = Field(None, max_length=128, description="Default: WANDB_PROJECT, or the run's name")
    entity: str | None = Field(None, description="The team or user that owns the project")
    name: str | None = Field(None, description="Default: WANDB_NAME, or the run's version")
    id: str | None = Field(
        None, min_length=1, description="Default: WANDB_RUN_ID, or the run's own, which a resume keeps"
    )
    group: str | None = Field(None, description="A group of runs")
    tags: list[str] = Field([], description="Default: WANDB_TAGS")
    mode: Literal["online", "offline", "disabled"] | None = Field(None, description="Default: wandb's own setting")
    live: bool = Field(False, description="Send values every few seconds, and not only once a checkpoint covers them")
    upload_best: bool = Field(False, description="Upload best.ckpt as an artifact when the run finishes")

    @field_validator("project")
    @classmethod
    def _project(cls, project: str | None) -> str | None:
        return _without(NOT_IN_PROJECT, project)

    @field_validator("id")
    @classmethod
    def _id(cls, given: str | None) -> str | None:
        return _without(_NOT_IN_ID, given)


def _without(characters: str, text: str | None) -> str | None:
    if set(text or "") & set(characters):
        raise ValueError(f"should have none of {' '.join(characters)}, which wandb refuses")
    return text


@hookimpl
def trainrig_loggers() -> list[Component]:
    summary = "One Weights & Biases run, across stages and resumes"
    target = "trainrig_wandb.logger:WandbLogger"
    return [Component("wandb", target, WandbOptions, summary, requires=["wandb"], every_rank=True)]
