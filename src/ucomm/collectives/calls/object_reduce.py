"""Reduces numbers and other objects by a named op. Each rank does that itself, in rank order."""

import functools
import itertools
import operator
from collections import Counter, UserList, deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ucomm.collectives.calls.dict_keys import KeyNames
from ucomm.core.arrays.host_arrays import is_torch_type
from ucomm.core.arrays.subclasses import is_own_number
from ucomm.core.buffers.containers import CONTAINERS, is_one_value, own_operators, require_operator
from ucomm.errors import MismatchError


def _extreme(pick: Callable[[Any, Any], Any], of_arrays: np.ufunc) -> Callable[[Any, Any], Any]:
    def combine(first: Any, second: Any) -> Any:
        if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
            return of_arrays(first, second)
        if is_torch_type(type(first)):
            return getattr(first, of_arrays.__name__)(second)
        if issubclass(type(first), CONTAINERS):
            # Python would use the inherited one of < and >, where a class defines only the other.
            low, high = (second, first) if pick is min else (first, second)
            is_better = low < high if "__lt__" in own_operators(type(first)) else high > low
            return second if is_better else first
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


_CONCATENATIONS = deque.__add__, UserList.__add__


def _is_half(value: object) -> bool:
    return (
        isinstance(value, (np.generic, np.ndarray))
        and value.dtype.itemsize == 2
        and value.dtype.name in ("float16", "bfloat16")
        and not is_own_number(value)
    )


def is_reduced_whole(kind: type, op: str) -> bool:
    """Whether an object is one leaf, even if it has items. A Counter is: its keys may differ."""
    return issubclass(kind, Counter) or is_one_value(kind, op)


def _is_counter(op: str, value: object) -> bool:
    return isinstance(value, Counter) and not is_one_value(type(value), op)


def _check_counter(call: str, op: str, counter: Any) -> None:
    if type(counter).__init__ is not Counter.__init__:  # through which it is pickled and copied
        raise TypeError(f"{call}: a {type(counter).__name__} has its own __init__; pass a Counter")
    for kind in set(map(type, counter.values())):
        if issubclass(kind, CONTAINERS) and not is_one_value(kind, op):
            raise TypeError(f"{call}: one of a Counter's counts is a {kind.__name__}")
    names = KeyNames(call)
    for key in () if set(map(type, counter)) <= {str, int} else counter:
        names.name(key)
    if names.objects:
        names.pickled()  # which refuses keys that no other rank's could equal


def _reduce_counters(call: str, op: str, counters: Sequence[Any]) -> Any:
    """Reduce the counts of all ranks' keys. Unlike Counter's own operators, this drops none."""
    result = counters[0].copy()
    if op == "sum" and all(set(map(type, each.values())) <= {int} for each in counters):
        for counter in counters[1:]:
            result.update(counter)
        return result
    for key in dict.fromkeys(itertools.chain(*counters)):
        result[key] = reduce(f"{call} at {key!r}", op, [each[key] for each in counters])
    return result


def _cast(array: Any, dtype: Any) -> Any:
    return array.to(dtype) if is_torch_type(type(array)) else array.astype(dtype)


def _floor_mean(values: Sequence[Any]) -> Any:
    """The mean, rounded down. It divides before it adds, so that nothing overflows."""
    size = len(values)
    shares = [each // size for each in values]
    rests = [each - share * size for each, share in zip(values, shares, strict=True)]
    return sum(shares[1:], shares[0]) + sum(rests[1:], rests[0]) // size


def mean_of_integers(arrays: Sequence[Any], keeps_dtype: bool) -> Any:
    """The mean of one integer array per rank: in float64, or rounded down in their dtype."""
    if not keeps_dtype:
        return sum(_cast(array, float) for array in arrays) / len(arrays)
    wide = [each if each.dtype.itemsize == 8 else _cast(each, int) for each in arrays]
    return _cast(_floor_mean(wide), arrays[0].dtype)


def common_label(call: str, labels: Sequence[Any]) -> Any:
    """The string that all ranks have in a field. Python's ``+`` would join them."""
    for rank, label in enumerate(labels):
        if not isinstance(label, str) or label != labels[0]:
            raise MismatchError(
                f"{call}: rank 0 passed {labels[0]!r}, but rank {rank} passed {label!r}; "
                "a string in a dataclass or a pytree must be the same on all ranks"
            )
    return labels[0]


def check(call: str, op: str, value: object) -> None:
    """Refuse what can be seen not to suit the op, before anything is sent."""
    if isinstance(value, np.ndarray):  # of a subclass, of objects or of time spans
        if value.dtype.kind in {"mean": "biu", "sum": "b"}.get(op, "") or (
            value.dtype.kind == "m" and op not in ("sum", "mean", "min", "max")
        ):
            raise TypeError(f"{call}: op {op!r} does not suit an array of {value.dtype}")
    elif _is_counter(op, value):
        _check_counter(call, op, value)
    elif op in ("sum", "mean") and getattr(type(value), "__add__", None) in _CONCATENATIONS:
        raise TypeError(
            f"{call}: op {op!r} would concatenate a {type(value).__name__}; pass a list"
        )
    elif isinstance(value, CONTAINERS):
        require_operator(call, op, type(value))
    elif (op in ("band", "bor", "bxor") and isinstance(value, (float, complex, np.inexact))) or (
        op in ("min", "max") and isinstance(value, (complex, np.complexfloating))
    ):
        raise TypeError(f"{call}: op {op!r} does not suit a {type(value).__name__}")


def _describe(value: Any) -> str:
    """What must be alike on all ranks. NumPy would broadcast arrays that are not."""
    if hasattr(value, "__dlpack__") and hasattr(value, "dtype"):
        return f"an array of {value.dtype} of shape {tuple(value.shape)}"
    return "None" if value is None else "a Counter" if isinstance(value, Counter) else "a value"


def _operand(op: str, value: Any) -> Any:
    if op in ("land", "lor", "lxor"):
        if is_torch_type(type(value)):
            return value.bool()
        return value.astype(bool) if isinstance(value, np.ndarray) else bool(value)
    if isinstance(value, np.generic) and value.dtype.kind in ("biu" if op == "mean" else "b"):
        # NumPy's own sum would saturate or wrap
        return value if is_own_number(value) else value.item()
    return value


def _require_alike(call: str, values: Sequence[Any]) -> None:
    expected = _describe(values[0])
    for rank, value in enumerate(values[1:], 1):
        if _describe(value) != expected:
            raise MismatchError(
                f"{call}: rank 0 passed {expected}, but rank {rank} passed {_describe(value)}"
            )


def reduce(call: str, op: str, values: Sequence[Any]) -> Any:
    """Reduce one value per rank by a named op, as Python would."""
    _require_alike(call, values)
    first = values[0]
    if first is None:
        return None
    if _is_counter(op, first):
        return _reduce_counters(call, op, values)
    operands = [_operand(op, value) for value in values]
    if _is_half(first) and all(_is_half(item) and item.dtype == first.dtype for item in operands):
        return reduce(call, op, [value.astype(np.float32) for value in values]).astype(first.dtype)
    is_time_span = type(first) in (np.ndarray, np.timedelta64) and first.dtype.kind == "m"
    try:
        if op == "mean" and is_time_span:  # a sum of nanoseconds overflows at 292 years
            total = _floor_mean(values)
        else:
            total = functools.reduce(_COMBINERS[op], operands)
            total = total / len(values) if op == "mean" else total
    except TypeError as error:
        raise TypeError(f"{call}: op {op!r} does not suit the values passed: {error}") from None
    # NumPy's operators turn an array without dimensions into a scalar.
    return np.asarray(total) if is_time_span and type(first) is np.ndarray else total
