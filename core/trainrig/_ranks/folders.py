"""Nodes that share no disk see a run through its storage."""

from pathlib import Path

from trainrig._base.errors import ConfigError
from trainrig._folder import heartbeat
from trainrig._folder.locks import LOCK, Lock
from trainrig._folder.storage import mirror_of, refreshed, upload
from trainrig._ranks.world import World


def share_folder(folder: Path, work_dir: Path, world: World) -> None:
    """All ranks call it before they read what rank 0 has written."""
    if world.size == 1 or mirror_of(work_dir) is None:
        return
    places, sees_holder = zip(*world.gather((work_dir, Lock(folder / LOCK).is_held)), strict=True)
    if len(set(places)) > 1:
        raise ConfigError(
            f"the nodes keep this run in different places, such as {min(places)} and {max(places)}. Give them all the "
            "same path for the cache."
        )
    if not all(sees_holder):
        with heartbeat.stall_timer_paused():
            upload(folder)
            world.barrier()
            refreshed(folder)
