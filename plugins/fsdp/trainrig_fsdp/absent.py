"""The base of tensors whose values are elsewhere until they are used."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

_NEEDING_NO_VALUES = frozenset(
    """shape dtype device layout ndim names requires_grad grad grad_fn is_leaf is_meta is_cpu is_cuda is_sparse
    is_quantized is_nested size dim numel nelement element_size itemsize nbytes is_floating_point is_complex
    requires_grad_ data_ptr __len__ __hash__""".split()  # noqa: SIM905
)


class Absent(torch.Tensor):
    """It has the shape, and one element of memory. Any function that needs more turns it into the real tensor."""

    def fetch(self) -> None:
        """Get the values, and end with `become`."""
        raise NotImplementedError

    @classmethod
    def shortcut(cls, name: str, args: Sequence[Any]) -> Any:
        """The result of a function that can do without fetching, or None."""

    def after_use(self) -> None:
        """The function that it was fetched for has returned."""

    def become(self, values: torch.Tensor, kind: type[torch.Tensor]) -> None:
        self.__class__ = kind  # type: ignore[assignment]
        self.data = values

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("__get__", "__set__"):
            name = func.__self__.__name__  # type: ignore[attr-defined]
        if name in _NEEDING_NO_VALUES:
            return _directly(func, args, kwargs)
        absent = list(_absent_in([args, kwargs]))
        for kind in dict.fromkeys(type(each) for each in absent):
            if (result := kind.shortcut(name, args)) is not None:
                return result
        endings = [each.after_use for each in absent]
        for each in absent:
            if isinstance(each, Absent):  # It may be given twice.
                each.fetch()
        result = _directly(func, args, kwargs)
        for ending in endings:
            ending()
        return result


def stand_in(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty((), dtype=dtype, device="cpu").expand(*shape)


def _directly(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return torch.nn.Parameter.__torch_function__(func, (), args, kwargs)  # A Parameter's overrides nothing.


def _absent_in(value: Any) -> Iterator[Absent]:
    if isinstance(value, Absent):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _absent_in(item)
