"""Keeps a checkpoint as a small file, which names a folder in shards/ that all ranks have written to.

The file is written last, by the engine's own store, so a checkpoint is there whole or not at all.
"""

import re
import shutil
import uuid
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from trainrig import CheckpointStore, ConfigError, Destination, fetched, mirror_of, notice, replacing, sync_folder
from trainrig_fsdp import NAME
from trainrig_fsdp.layout import KeyPath, host_group, is_cut_by_rows, mapped, own_rows
from trainrig_fsdp.shard_files import Piece, Shards, Stored, write_pieces

FOLDER = "shards"
_INDEX = "trainrig_shards"
"""Has the `folder`, the size and CRC-32 of its `files`, and for each key path the name of its tensor in `places`."""
_PIECES = "trainrig_pieces"
"""From `prepare` to `write`: for each key path, the tensor's name, this rank's first row, and the whole shape."""
_FOLDER_NAME = re.compile(r"step\d+-[0-9a-f]{8}")


class ShardStore:
    def __init__(self, files: CheckpointStore) -> None:
        self._files = files
        self._known: dict[tuple[int, int, int], str | None] = {}
        """The folder that each file names, by its inode, size and time."""

    @property
    def unsafe(self) -> bool:
        return self._files.unsafe

    def writes_on(self, rank: int) -> bool:
        return True

    def prepare(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        host_group("saving")  # Making it is a collective of the default group, which belongs to this thread.
        pieces: dict[KeyPath, tuple[str, int, list[int]]] = {}
        names: dict[tuple[Any, ...], str] = {}

        def to_rows(path: KeyPath, value: Any) -> Any:
            if not isinstance(value, DTensor):
                return value
            if not is_cut_by_rows(value) or not value.numel():
                return value.full_tensor().detach()
            rows = value.to_local().detach()
            identity = (rows.untyped_storage(), rows.storage_offset(), value.shape)  # Tied weights stay tied.
            name = names.setdefault(identity, ".".join(map(str, path)))
            pieces[path] = name, own_rows(len(value), value.device_mesh.size(-1)).start, list(value.shape)
            return rows

        prepared: dict[str, Any] = mapped(checkpoint, to_rows)
        return prepared | {_PIECES: pieces}

    def write(self, checkpoint: dict[str, Any], folder: Path, to: Destination) -> None:
        if _PIECES not in checkpoint:  # Rank 0 alone writes what it has read, as for a branch.
            return self._files.write(_with_shards_copied(checkpoint, folder), folder, to)
        group, rest = host_group("saving"), dict(checkpoint)
        places, pieces = rest.pop(_PIECES), {}

        def take(path: KeyPath, value: Any) -> Any:
            if path not in places:
                return value
            name, first, shape = places[path]
            pieces[name] = Piece(value, first, torch.Size(shape))
            return None

        rest = mapped(rest, take)
        if dist.get_rank() == 0:  # What a failed save has left may be what fills the disk.
            self._remove_unnamed(folder)
        name = [f"step{to.step}-{uuid.uuid4().hex[:8]}"]
        dist.broadcast_object_list(name, src=0, group=group)
        shards = folder / FOLDER / name[0]
        write_pieces(pieces, shards, group)
        files = _checksums_of_all(shards, group)
        _bring_to_rank_zero(shards, files, group)
        if dist.get_rank() == 0:
            for each in (shards, shards.parent, folder):
                sync_folder(each)
            index = _index(shards.name, files, {path: name for path, (name, _, _) in places.items()})
            self._files.write(rest | index, folder, to)
            self._remove_unnamed(folder)
        dist.all_reduce(torch.zeros(1), group=group)  # Only now may any rank take it for saved.

    def read(self, path: Path, *, lazily: bool = True) -> Any:
        checkpoint = self._files.read(path, lazily=lazily)
        if not isinstance(checkpoint, dict) or _INDEX not in checkpoint:
            return checkpoint
        index = checkpoint.pop(_INDEX)
        del checkpoint["trainrig_store"]
        tensor, places = cache(Shards(_folder_of(path, index), index["files"]).tensor), index["places"]
        return mapped(checkpoint, lambda path, value: tensor(places[path]) if path in places else value)

    def damage(self, path: Path) -> str | None:
        if damage := self._files.damage(path):
            return damage
        if (index := self._files.read(path).get(_INDEX)) is None:
            return None
        folder = _folder_of(path, index)
        with ThreadPoolExecutor() as threads:
            found = threads.map(_checksum, [folder / name for name in index["files"]])
        for (name, expected), checksum in zip(index["files"].items(), found, strict=True):
            if checksum != expected:
                return f"its shard {folder / name} {'is missing' if checksum is None else 'fails its checksum'}"
        return None

    def copy(self, source: Path, target: Path) -> None:
        self._files.copy(source, target)

    def remove(self, path: Path) -> None:
        self._files.remove(path)
        self._remove_unnamed(path.parent)

    def _remove_unnamed(self, folder: Path) -> None:
        """Also those that a killed process has left half written."""
        try:
            named = {self._folder_named_by(file) for file in folder.glob("*.ckpt")}
        except ConfigError as error:
            notice(f"Old shards are kept, since this file may need them. Mend or delete it: {error}")
            return
        for shards in (folder / FOLDER).glob("*"):
            if shards.name not in named and _FOLDER_NAME.fullmatch(shards.name):
                # NFS keeps what a reader has open. The next save tries again.
                shutil.rmtree(shards, ignore_errors=True)

    def _folder_named_by(self, file: Path) -> str | None:
        status = file.stat()
        key = status.st_ino, status.st_size, status.st_mtime_ns
        if key not in self._known:
            self._known[key] = self._files.read(file).get(_INDEX, {}).get("folder")
        return self._known[key]


def _index(folder: str, files: dict[str, Any], places: dict[KeyPath, str]) -> dict[str, Any]:
    return {"trainrig_store": NAME, _INDEX: {"folder": folder, "files": files, "places": places}}


def _folder_of(path: Path, index: dict[str, Any]) -> Path:
    return fetched(path.resolve().parent / FOLDER / Path(index["folder"]).name)


def _with_shards_copied(checkpoint: dict[str, Any], folder: Path) -> dict[str, Any]:
    sources: dict[KeyPath, tuple[Shards, str]] = {}

    def take(path: KeyPath, value: Any) -> Any:
        if not isinstance(value, Stored):
            return value
        sources[path] = value.source
        return None

    rest: dict[str, Any] = mapped(checkpoint, take)
    if not sources:
        return checkpoint
    (shards,) = {each for each, _ in sources.values()}
    target = folder / FOLDER / shards.folder.name
    if not target.exists():
        shutil.copytree(shards.folder, target, copy_function=_copy_durably)
        sync_folder(target)
        sync_folder(target.parent)
    return rest | _index(target.name, shards.files, {path: name for path, (_, name) in sources.items()})


def _own_files(folder: Path) -> list[Path]:
    return [*folder.glob(f"__{dist.get_rank()}_*"), *([folder / ".metadata"] if dist.get_rank() == 0 else [])]


def _bring_to_rank_zero(folder: Path, files: dict[str, Any], group: dist.ProcessGroup) -> None:
    """For a run at a URL, whose nodes need share no disk. Each uploads the shards that rank 0 does not see."""
    if (mirror := mirror_of(folder)) is None:
        return
    unseen = [[name for name in files if not (folder / name).exists()]]
    dist.broadcast_object_list(unseen, src=0, group=group)
    own = {file.name: mirror.hand_over(file) for file in _own_files(folder) if file.name in unseen[0]}
    ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, own, group=group)
    for receipts in ranks if dist.get_rank() == 0 else ():
        for name, receipt in receipts.items():
            mirror.take_over(folder / name, receipt)


def _checksums_of_all(folder: Path, group: dist.ProcessGroup) -> dict[str, Any]:
    """Each rank reads what it has just written, and still has in its cache."""
    ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, {file.name: _checksum(file) for file in _own_files(folder)}, group=group)
    return {name: checksum for each in ranks for name, checksum in each.items()}


def _checksum(file: Path) -> tuple[int, int] | None:
    size = crc = 0
    try:
        with file.open("rb") as stream:
            while block := stream.read(2**20):
                size, crc = size + len(block), zlib.crc32(block, crc)
    except FileNotFoundError:
        return None
    return size, crc


def _copy_durably(source: str, target: str) -> None:
    with open(source, "rb") as given, replacing(Path(target)) as copy:
        shutil.copyfileobj(given, copy)
