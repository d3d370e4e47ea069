"""A function's parameters, whatever its annotations name."""

import inspect
import sys
from functools import partial
from typing import Any


def signature(target: Any) -> inspect.Signature:
    """From Python 3.14 on, an annotation may name what is imported only for type checkers, and stay unquoted."""
    try:
        return inspect.signature(target)
    except NameError:
        if sys.version_info >= (3, 14):  # As text, they are read like those under `from __future__ import annotations`.
            from annotationlib import Format

            return inspect.signature(target, annotation_format=Format.STRING)
        raise


def is_routine(value: object) -> bool:
    """A function or a method. From Python 3.14 on, `inspect` takes a partial for one too, which has no name."""
    return inspect.isroutine(value) and not isinstance(value, partial)
