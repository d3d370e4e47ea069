"""The engine's checkpoints as a ModelCheckpoint, for `trainer.checkpoint_callback` and `after_save_checkpoint`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from typing_extensions import override

from trainrig._base.terminal import notice
from trainrig._checkpoints.store import BEST, LAST
from trainrig._checkpoints.top_k import Score, TopK
from trainrig._folder.storage import fetched


class RunCheckpoints(ModelCheckpoint):
    """It is none of the Trainer's callbacks, and saves nothing by itself."""

    _is_built = False

    def __init__(
        self, folder: Path, monitor: str | None, mode: str | None, top_k: int, wait: Callable[[], None] = lambda: None
    ) -> None:
        """`wait` returns once no checkpoint is being written."""
        super().__init__(folder, monitor=monitor, mode=mode or "min", save_last=True)
        self.save_top_k = top_k
        self._folder, self._wait, self._is_built = folder, wait, True

    def show(self, top_k: TopK, score: Score | None = None) -> None:
        best, kept, folder = top_k.best, top_k.kept, self._folder
        shown: dict[str, Any] = {"last_model_path": str(folder / LAST)}
        if best:
            shown |= {
                "mode": best.mode,
                "best_model_path": str(folder / BEST),
                "best_model_score": torch.tensor(best.value),
                "best_k_models": {str(folder / each.file): torch.tensor(each.score) for each in kept},
            }
        elif kept:  # As in Lightning, the newest stands for the best where nothing is monitored.
            shown["best_model_path"] = str(folder / kept[0].file)
        if best and kept:
            shown |= {"kth_best_model_path": str(folder / kept[-1].file), "kth_value": torch.tensor(kept[-1].score)}
        if score:
            shown["current_score"] = torch.tensor(score.value)
        vars(self).update(shown)

    @override
    def __getattribute__(self, name: str) -> Any:
        if name in ("best_model_path", "last_model_path", "kth_best_model_path", "best_k_models") and self._is_built:
            self._wait()  # Whoever asks for a path is about to open it.
            found = super().__getattribute__(name)
            for file in filter(None, [found] if isinstance(found, str) else found):
                fetched(Path(file))
        return super().__getattribute__(name)

    @override
    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_built:
            notice(f"Setting trainer.checkpoint_callback.{name} has no effect. Use the config's checkpoint section.")
        super().__setattr__(name, value)
