"""The seed that Lightning's `seed_everything` keeps in the environment: a run both follows it and sets it."""

import os
import uuid

from trainrig._base.errors import ConfigError

_LIGHTNINGS, _OURS = "PL_GLOBAL_SEED", "TRAINRIG_RUN_SEED"
VARIABLES = (_LIGHTNINGS, "PL_SEED_WORKERS", _OURS)
"""What a run must put back. Lightning sets the second whenever it seeds."""


def publish(seed: int) -> None:
    """Our own variable tells a run that is started from within this one that the seed is not the user's."""
    os.environ[_LIGHTNINGS] = os.environ[_OURS] = str(seed)


def published() -> dict[str, str]:
    return {name: os.environ[name] for name in (_LIGHTNINGS, _OURS) if name in os.environ}


def users_seed() -> int | None:
    text = os.environ.get(_LIGHTNINGS)
    if not text or text == os.environ.get(_OURS):
        return None
    if not text.isdecimal() or int(text) >= 2**32:
        raise ConfigError(f"{_LIGHTNINGS} is {text!r}, which is no seed. Unset it, or set seed in the config.")
    return int(text)


def new_seed() -> int:
    """For a config that has none."""
    seed = users_seed()
    return uuid.uuid4().int % 2**31 if seed is None else seed
