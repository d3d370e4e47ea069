"""A list that lies in a nameless file, so that it may be longer than the memory."""

import pickle
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any, Generic, TypeVar

import torch

from trainrig._base.errors import RunFailed

T = TypeVar("T")

_PART_BYTES = 2**19


class Spool(Generic[T]):
    def __init__(self, folder: Path | None) -> None:
        """With None, the file is in the system's temporary folder."""
        self._folder = folder or tempfile.gettempdir()
        self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        self._definitions: dict[int, object] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[T]:
        return (item for part in self.parts() for item in part)

    def append(self, item: T) -> None:
        """Not once it has been read."""
        try:
            _Pickler(self._file, self._definitions).dump(item)
            self._file.flush()
        except OSError as error:
            raise RunFailed(f"cannot keep the predictions in {self._folder}: {error.strerror}.") from error
        self._count += 1

    def parts(self) -> Iterator[list[T]]:
        """The items, some hundred kilobytes of them at a time."""
        start, left = 0, self._count
        while left:
            self._file.seek(start)
            part: list[T] = []
            while left and self._file.tell() - start < _PART_BYTES:
                part.append(_Unpickler(self._file, self._definitions).load())
                left -= 1
            start = self._file.tell()
            yield part

    def close(self) -> None:
        with suppress(OSError):  # It would try again to write what the disk has had no room for.
            self._file.close()


class _Pickler(pickle.Pickler):
    """Classes and functions stay in memory, so those that cannot be imported by name work too."""

    def __init__(self, file: Any, definitions: dict[int, object]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._definitions = definitions

    def persistent_id(self, thing: object) -> int | None:
        if not isinstance(thing, type | FunctionType):
            return None
        self._definitions[id(thing)] = thing
        return id(thing)

    def reducer_override(self, thing: Any) -> Any:
        """torch's own way is slow, and for a slice writes all the memory that it is a slice of."""
        is_dense = type(thing) is torch.Tensor and thing.layout == torch.strided
        if not is_dense or thing.is_quantized or thing.is_nested or not thing.numel():
            return NotImplemented
        copy = torch.empty(thing.numel(), dtype=thing.dtype)
        copy.view(thing.shape).copy_(thing.detach())
        return _tensor, (bytearray(copy.view(torch.uint8).numpy().data), thing.dtype, tuple(thing.shape))


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, definitions: dict[int, object]) -> None:
        super().__init__(file)
        self._definitions = definitions

    def persistent_load(self, key: int) -> object:
        return self._definitions[key]


def _tensor(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(data, dtype=dtype).view(shape).clone()
