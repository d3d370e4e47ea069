"""One way to log an image or a figure, whichever loggers are active."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # This module stays light, because plugins may import all of trainrig's public names.
    from lightning.pytorch import Trainer
    from PIL import Image

_takers: dict[int, Callable[[str, Image.Image], None]] = {}


def log_image(trainer: Trainer, name: str, image: Any) -> None:
    """Log an image at the run's current step, from a callback or a module.

    It may be a PIL image, a matplotlib figure, or a tensor or array (HW, CHW or HWC; uint8, or floats from
    0 to 1). If no logger takes images, it is saved in the run's images/ folder. Nothing is logged on other
    ranks than 0, in the sanity check, or under the stock Trainer.
    """
    picture, observer = _as_picture(image), getattr(trainer, "observer", None)
    take = observer.log_image if observer else _takers.get(id(trainer))
    if take and trainer.is_global_zero and not trainer.sanity_checking:
        take(name, picture)


@contextmanager
def taking_images(trainer: Trainer, take: Callable[[str, Image.Image], None]) -> Iterator[None]:
    """For a script's Trainer, on which nothing may be stored."""
    _takers[id(trainer)] = take
    try:
        yield
    finally:
        del _takers[id(trainer)]


def _as_picture(image: Any) -> Image.Image:
    import numpy as np
    import torch
    from PIL import Image

    if hasattr(image, "savefig"):
        buffer = io.BytesIO()
        image.savefig(buffer, format="png")
        image = Image.open(buffer)
    if isinstance(image, Image.Image):
        return image.convert("RGB")
    if isinstance(image, torch.Tensor):
        image = (image.float() if image.is_floating_point() else image).detach().cpu().numpy()
    pixels = np.asarray(image)
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3, 4) and pixels.shape[2] not in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 2 and not (pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4)):
        raise ValueError(f"An image has the shape HW, CHW or HWC, with 1, 3 or 4 channels, not {pixels.shape}.")
    if pixels.dtype.kind in "fb":
        pixels = np.rint(np.nan_to_num(pixels.astype(np.float32)) * 255)
    pixels = pixels.clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).convert("RGB")
