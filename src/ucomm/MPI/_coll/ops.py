"""MPI.Op, the predefined operations, and reduction of items for which the engine has no kernel."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from ucomm.core.datatype import layout
from ucomm.core.datatype.reduction import DTYPE_NAMES, OP_NAMES, reduce_buffers
from ucomm.MPI._base.constants import ERR_OP
from ucomm.MPI._base.errors import failure
from ucomm.MPI._base.handles import Handle
from ucomm.MPI._datatype.buffer import buffer
from ucomm.MPI._datatype.datatypes import Datatype
from ucomm.MPI._datatype.external32 import Packed
from ucomm.MPI._datatype.msgspec import Items
from ucomm.MPI._datatype.predefined import BASIC_TYPES
from ucomm.MPI._datatype.typemap import OpState, TypeMap


class Op(Handle):
    """A reduction operation. Calling it combines two Python objects."""

    __slots__ = ()

    @classmethod
    def Create(cls, function: Callable[[Any, Any, Any], Any], commute: bool = False) -> Self:
        """Return an operation that calls ``function(x, y, datatype)``.

        For buffers it must leave ``x op y`` in ``y``. For objects ``datatype`` is None, and it
        must return the result.
        """
        if not callable(function):
            raise TypeError(f"Op.Create: {function!r} is not callable")
        return cls._of(OpState(function, bool(commute)))

    def Free(self) -> None:
        """Free an operation that was made by ``Create``."""
        self._freeable("Free")
        self._clear()

    def Is_commutative(self) -> bool:
        """Say whether the order of the operands is of no account."""
        return bool(self._live("Is_commutative").commutative)

    def Reduce_local(self, inbuf: Any, inoutbuf: Any) -> None:
        """Leave ``inbuf op inoutbuf`` in ``inoutbuf``."""
        state = self._live("Reduce_local")
        left, right = Items(inbuf, False), Items(inoutbuf, True)
        if left.count != right.count:
            raise ValueError(f"Reduce_local: the counts {left.count} and {right.count} differ")
        if left.typemap is not right.typemap:
            raise ValueError("Reduce_local: the two buffers have different datatypes")
        require_suitable(state, left.typemap)
        right.unpack(reduce_packed(state, left.typemap, left.count, [left.pack(), right.pack()]))

    is_commutative = property(Is_commutative)

    @property
    def is_predefined(self) -> bool:
        """Whether the operation is one of MPI's own, or null."""
        return self._is_predefined()

    def __call__(self, x: Any, y: Any, /) -> Any:
        state = self._state
        if state is None:
            raise ValueError("cannot call OP_NULL")
        return state.function(x, y) if state.name else state.function(x, y, None)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._is_predefined():
            return super().__reduce__()
        arguments = self._state.function, self._state.commutative
        return type(self).Create, arguments, getattr(self, "__dict__", None) or None


def require_suitable(state: OpState, typemap: TypeMap) -> None:
    """Raise ERR_OP unless the operation is defined on the datatype."""
    if state.code >= 0:
        suits = state.has_kernel(typemap)
    else:
        suits = not state.name.endswith("LOC") or bool(typemap.base and typemap.base.members)
    if not suits and typemap.size:
        kind = "a datatype of mixed elements" if typemap.base is None else typemap.base.name
        remedy = "a pair type such as DOUBLE_INT" if state.code < 0 else "Op.Create"
        raise failure(ERR_OP, f"MPI.{state.name} is not defined on {kind}; use {remedy}")


def reduce_packed(
    state: OpState, typemap: TypeMap, count: int, operands: Sequence[Packed]
) -> Packed:
    """Reduce packed items in the order given. Operands may be overwritten, and one returned."""
    if len(operands) == 1 or not operands[0].size or state.name == "NO_OP":
        return operands[0]
    if state.name == "REPLACE":
        return operands[-1]
    require_suitable(state, typemap)
    if state.code >= 0:
        views = [operand.data for operand in operands]
        reduce_buffers(OP_NAMES[state.code], DTYPE_NAMES[typemap.dtype], views[0], views)
        return operands[0]
    if state.name:
        return _reduce_pairs(np.greater if state.name == "MAXLOC" else np.less, typemap, operands)
    return _reduce_by_user(state.function, typemap, count, operands)


def _reduce_pairs(better: np.ufunc, typemap: TypeMap, operands: Sequence[Packed]) -> Packed:
    """MINLOC or MAXLOC. Of equal values, the one with the lower index wins."""
    assert typemap.base is not None
    value, index = (BASIC_TYPES[member].code for member, _ in typemap.base.members)
    best, *others = (operand.view([("value", value), ("index", index)]) for operand in operands)
    for other in others:
        ties = (other["value"] == best["value"]) & (other["index"] < best["index"])
        np.copyto(best, other, where=ties | better(other["value"], best["value"]))
    return operands[0]


def _reduce_by_user(
    function: Callable[..., Any], typemap: TypeMap, count: int, operands: Sequence[Packed]
) -> Packed:
    """Call a user's function, which expects the items laid out as their datatype says."""
    datatype = Datatype._of(typemap)
    if typemap.dense:
        for left, right in itertools.pairwise(operands):
            function(buffer(left), buffer(right), datatype)
        return operands[-1]
    items = layout.contiguous(count, typemap.layout)
    run = layout.run(items.nbytes)
    origin, end = max(0, -items.true_bounds[0]), max(items.true_bounds[1], count * typemap.extent)
    previous = None
    for operand in operands:
        unpacked = buffer.allocate(origin + max(end, 0), clear=True)
        items.copy_from(unpacked, run, operand.data, run.nbytes, origin=origin)
        if previous is not None:
            function(previous[origin:], unpacked[origin:], datatype)
        previous = unpacked
    run.copy_from(operands[-1].data, items, unpacked, run.nbytes, source_origin=origin)
    return operands[-1]


def _extreme_pair(better: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Return MINLOC's or MAXLOC's function of two Python pairs."""

    def choose(x: Any, y: Any) -> tuple[Any, Any]:
        (first, first_index), (second, second_index) = x, y
        if better(second, first) or (not better(first, second) and second_index < first_index):
            return second, second_index
        return first, first_index

    return choose


def _predefined(name: str, function: Callable[[Any, Any], Any], commutative: bool = True) -> Op:
    code = OP_NAMES.index(name.lower()) if name.lower() in OP_NAMES else -1
    return Op._constant(name, OpState(function, commutative, name, code))


OP_NULL = Op._constant("OP_NULL", None)
MAX = _predefined("MAX", max)
MIN = _predefined("MIN", min)
SUM = _predefined("SUM", operator.add)
PROD = _predefined("PROD", operator.mul)
LAND = _predefined("LAND", lambda x, y: bool(x) & bool(y))
LOR = _predefined("LOR", lambda x, y: bool(x) | bool(y))
LXOR = _predefined("LXOR", lambda x, y: bool(x) != bool(y))
BAND = _predefined("BAND", operator.and_)
BOR = _predefined("BOR", operator.or_)
BXOR = _predefined("BXOR", operator.xor)
MAXLOC = _predefined("MAXLOC", _extreme_pair(operator.gt))
MINLOC = _predefined("MINLOC", _extreme_pair(operator.lt))
REPLACE = _predefined("REPLACE", lambda x, y: y, commutative=False)
NO_OP = _predefined("NO_OP", lambda x, y: x, commutative=False)
