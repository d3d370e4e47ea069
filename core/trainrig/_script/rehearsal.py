"""What `engine verify` tells each process that it starts, and through the environment, the ranks that those start."""

import json
import os
from pathlib import Path

from pydantic import BaseModel

_VARIABLE = "TRAINRIG_REHEARSAL"


class Rehearsal(BaseModel, defer_build=True):
    folder: Path
    """It takes whatever the Trainer writes."""
    seed: int
    stops: list[int]
    """The steps after which the fit is interrupted."""

    @classmethod
    def of_this_process(cls) -> "Rehearsal | None":
        return cls.model_validate_json(os.environ[_VARIABLE]) if _VARIABLE in os.environ else None

    def variables(self) -> dict[str, str]:
        return {_VARIABLE: self.model_dump_json(), "WANDB_MODE": "disabled"}

    def overrides(self) -> list[str]:
        return [f"work_dir={json.dumps(str(self.folder), ensure_ascii=False)}", "name=run", "version=v", "loggers=[]"]
