"""One folder of torch's distributed checkpoint format, with each sharded tensor of one checkpoint."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata, planner
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from trainrig import ConfigError
from trainrig_fsdp.absent import Absent, stand_in

_IN_METADATA = {
    "torch.distributed.checkpoint.metadata": vars(metadata).keys() - {"os", "torch"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
    "torch": {"Size", *(name for name, each in vars(torch).items() if isinstance(each, torch.dtype))},
}


@dataclass(frozen=True)
class Piece:
    """This rank's rows of a tensor."""

    rows: torch.Tensor
    first: int
    shape: torch.Size


def write_pieces(pieces: dict[str, Piece], folder: Path, group: dist.ProcessGroup) -> None:
    """All ranks must call it. Of equal pieces, as replicas have them, one is written."""
    try:
        writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)  # They are on the host, or about to be used.
        dcp.save({}, storage_writer=writer, planner=_PiecePlanner(pieces), process_group=group)
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        raise cause from cause.__context__


class _PiecePlanner(dcp.DefaultSavePlanner):
    def __init__(self, pieces: dict[str, Piece]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._pieces = pieces

    def create_local_plan(self) -> planner.SavePlan:
        items = []
        for name, piece in self._pieces.items():
            if piece.rows.numel():
                chunk = _chunk(piece.first, piece.rows.shape)
                data = planner.TensorWriteData(chunk, metadata.TensorProperties(piece.rows.dtype), piece.shape)
                index = metadata.MetadataIndex(name, chunk.offsets)
                items.append(planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data))
        return planner.SavePlan(items)

    def resolve_data(self, write_item: planner.WriteItem) -> torch.Tensor:
        return self._pieces[write_item.index.fqn].rows


class Shards:
    """Reads any rows of any tensor, on one rank alone."""

    def __init__(self, folder: Path, files: dict[str, Any]) -> None:
        self.folder, self.files = folder, files

    @cached_property
    def metadata(self) -> metadata.Metadata:
        try:
            with (self.folder / ".metadata").open("rb") as file:
                found: metadata.Metadata = _MetadataUnpickler(file).load()
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise self._unreadable(error) from error
        return found

    @cached_property
    def _reader(self) -> dcp.FileSystemReader:
        reader = dcp.FileSystemReader(self.folder)
        reader.set_up_storage_reader(self.metadata, is_coordinator=True)
        return reader

    def tensor(self, name: str) -> "Stored":
        entry: Any = self.metadata.state_dict_metadata[name]
        stored = stand_in(entry.size, entry.properties.dtype).as_subclass(Stored)
        stored.source = self, name
        return stored

    def rows(self, name: str, first: int, end: int) -> torch.Tensor:
        entry: Any = self.metadata.state_dict_metadata[name]
        rows = torch.empty((end - first, *entry.size[1:]), dtype=entry.properties.dtype, device="cpu")
        items = create_read_items_for_chunk_list(name, entry, [_chunk(first, rows.shape)]) if rows.numel() else []
        try:
            self._reader.read_data(planner.LoadPlan(items), _RowsPlanner(rows)).wait()
        except OSError as error:
            raise self._unreadable(error) from error
        return rows

    def _unreadable(self, error: Exception) -> ConfigError:
        return ConfigError(
            f"the shards in {self.folder} cannot be read: {error}. A checkpoint needs the folder shards/ beside it, "
            "and a run that is training removes those of the checkpoints that it replaces."
        )


class _MetadataUnpickler(pickle.Unpickler):
    """torch's own reader would unpickle anything, and so run code."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name) if name in _IN_METADATA.get(module, ()) else None
        if found is None or (module == metadata.__name__ and getattr(found, "__module__", None) != module):
            raise pickle.UnpicklingError(f"the metadata hold a {module}.{name}, which could run code")
        return found


class _RowsPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, rows: torch.Tensor) -> None:
        super().__init__()
        self._rows = rows

    def lookup_tensor(self, index: metadata.MetadataIndex) -> torch.Tensor:
        return self._rows


class Stored(Absent):
    """A tensor of a checkpoint. A range of its rows is read without the others, and copying from it keeps nothing."""

    source: tuple[Shards, str]

    def fetch(self) -> None:
        self.become(self[:], torch.Tensor)
        del self.source

    @classmethod
    def shortcut(cls, name: str, args: Sequence[Any]) -> Any:
        match name, args:
            case "__getitem__", (Stored() as stored, slice(step=None) as rows):
                shards, key = stored.source
                return shards.rows(key, *rows.indices(len(stored))[:2])
            case "copy_", (target, Stored() as stored) if not isinstance(target, Absent):
                return target.copy_(stored[:])
        return None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stored":
        shards, name = self.source
        return shards.tensor(name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.fetch()
        return self.__reduce_ex__(protocol)


def _chunk(first: int, shape: torch.Size) -> metadata.ChunkStorageMetadata:
    return metadata.ChunkStorageMetadata(torch.Size([first, *[0] * (len(shape) - 1)]), shape)
