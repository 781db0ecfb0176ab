"""Reductions of numbers and other objects, which every rank folds for itself in rank order."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ucomm.core.errors import MismatchError


def _extreme(pick: Callable[[Any, Any], Any], of_arrays: np.ufunc) -> Callable[[Any, Any], Any]:
    def combine(first: Any, second: Any) -> Any:
        if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
            return of_arrays(first, second)
        return second if second != second else pick(first, second)  # a NaN wins, first or second

    return combine


_COMBINERS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "min": _extreme(min, np.minimum),
    "max": _extreme(max, np.maximum),
    "mean": operator.add,
    "land": operator.and_,
    "lor": operator.or_,
    "lxor": operator.xor,
    "band": operator.and_,
    "bor": operator.or_,
    "bxor": operator.xor,
}


def _is_half(value: object) -> bool:
    return isinstance(value, np.generic) and value.dtype.name in ("float16", "bfloat16")


def check(call: str, op: str, value: object) -> None:
    """Refuse what can be seen not to suit the op, before anything is sent."""
    inexact = isinstance(value, (float, complex, np.inexact))
    if (op in ("band", "bor", "bxor") and inexact) or (
        op in ("min", "max") and isinstance(value, (complex, np.complexfloating))
    ):
        raise TypeError(f"{call}: op {op!r} does not suit a {type(value).__name__}")


def fold(call: str, op: str, values: Sequence[Any]) -> Any:
    """Reduce one value per rank by a named op, as Python would."""
    if any(value is None for value in values):
        given = [rank for rank, value in enumerate(values) if value is not None]
        if given:
            raise MismatchError(
                f"{call}: rank {given[0]} passed a {type(values[given[0]]).__name__} where rank "
                f"{next(r for r, value in enumerate(values) if value is None)} passed None"
            )
        return None
    if op in ("land", "lor", "lxor"):
        values = [bool(value) for value in values]
    elif isinstance(values[0], np.generic):
        if all(_is_half(value) and type(value) is type(values[0]) for value in values):
            return type(values[0])(fold(call, op, [np.float32(value) for value in values]))
        values = [bool(value) if isinstance(value, np.bool_) else value for value in values]
    try:
        total = functools.reduce(_COMBINERS[op], values)
        return total / len(values) if op == "mean" else total
    except TypeError as error:
        raise TypeError(f"{call}: op {op!r} does not suit the values passed: {error}") from None
