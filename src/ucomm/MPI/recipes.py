"""How derived datatypes are built, and taken apart again."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ucomm.core import layout
from ucomm.core.layout import Layout
from ucomm.MPI import constants, elements
from ucomm.MPI.constants import (
    DISTRIBUTE_BLOCK,
    DISTRIBUTE_CYCLIC,
    DISTRIBUTE_DFLT_DARG,
    DISTRIBUTE_NONE,
    ERR_ARG,
    ERR_COUNT,
    ORDER_C,
    ORDER_FORTRAN,
    UNDEFINED,
)
from ucomm.MPI.errors import failure, whole_number
from ucomm.MPI.typemap import TypeMap

_LISTS = {"blocklengths", "displacements", "sizes", "subsizes", "starts"}
_LISTS |= {"gsizes", "distribs", "dargs", "psizes"}
_IN_BYTES = {"HVECTOR", "HINDEXED", "HINDEXED_BLOCK", "STRUCT", "RESIZED"}
_DISTANCES = {"stride", "displacements", "lb", "extent"}
_FORTRAN_KINDS = {
    "F90_INTEGER": ("INTEGER1", "INTEGER2", "INTEGER4", "INTEGER8"),
    "F90_REAL": ("REAL4", "REAL8", "REAL16"),
    "F90_COMPLEX": ("COMPLEX8", "COMPLEX16", "COMPLEX32"),
}


class Recipe(NamedTuple):
    """The constructor's call that made a datatype: its integer arguments, and its datatypes."""

    combiner: str
    numbers: dict[str, Any]
    typemaps: Sequence[TypeMap]

    def contents(self) -> tuple[list[int], list[int]]:
        """The integers and the addresses, in the order of MPI_Type_get_contents."""
        integers: list[int] = []
        addresses: list[int] = []
        for name, value in self.numbers.items():
            is_address = self.combiner in _IN_BYTES and name in _DISTANCES
            (addresses if is_address else integers).extend(value if name in _LISTS else [value])
        for name in list(self.numbers.keys() & _LISTS)[:1]:
            integers.insert(2 if self.combiner == "DARRAY" else 0, len(self.numbers[name]))
        return integers, addresses


_fortran_types: dict[tuple[object, ...], TypeMap] = {}


def derive(combiner: str, typemaps: Sequence[TypeMap], arguments: dict[str, Any]) -> TypeMap:
    """Build a datatype from the arguments of the constructor ``Create_<combiner>``."""
    call = f"Create_{combiner.lower()}"
    numbers = {name: _parse(call, name, value) for name, value in arguments.items()}
    lengths = {name: len(value) for name, value in numbers.items() if name in _LISTS}
    if combiner == "STRUCT":
        lengths["datatypes"] = len(typemaps)
    if len(set(lengths.values())) > 1:
        raise ValueError(f"{call}: the sequences differ in length: {lengths}")
    try:
        if combiner == "STRUCT":
            counts, places = numbers.values()
            built = layout.struct(counts, places, [member.layout for member in typemaps])
            members = list(zip(typemaps, counts, strict=True))
        else:
            built = _BUILDERS[combiner](typemaps[0].layout, **numbers)
            members = [(typemaps[0], built.nbytes // max(typemaps[0].size, 1))]
    except (ValueError, OverflowError) as error:
        raise failure(ERR_ARG, f"{call}: {error}") from None
    return TypeMap(built, members, Recipe(combiner, numbers, typemaps))


def clone(typemap: TypeMap) -> TypeMap:
    """An equivalent datatype that can be freed on its own; a predefined one is its own."""
    if typemap.base is typemap:
        return typemap
    twin = TypeMap(typemap.layout, [(typemap, 1)], typemap.recipe)
    twin.committed = typemap.committed
    return twin


def fortran_type(combiner: str, **wanted: int) -> TypeMap:
    """The smallest Fortran number with ``p`` decimal digits and a range of 10 to the ``r``."""
    call = f"Create_{combiner.lower()}"
    numbers = {name: _parse(call, name, value) for name, value in wanted.items()}
    key = combiner, *numbers.values()
    for name in () if key in _fortran_types else _FORTRAN_KINDS[combiner]:
        model = elements.TYPEMAPS[name]
        offered = _digits_and_range(elements.ELEMENTS[model].code)
        if set(numbers.values()) != {UNDEFINED} and all(numbers[n] <= offered[n] for n in numbers):
            _fortran_types[key] = elements.add_like(model, combiner, Recipe(combiner, numbers, ()))
            break
    if key not in _fortran_types:
        raise failure(ERR_ARG, f"{call}: no type has {numbers}")
    return _fortran_types[key]


def pair_type(value: TypeMap, index: TypeMap) -> TypeMap | None:
    """The pair for MINLOC and MAXLOC; None unless a real number comes with an integer."""
    kinds = [
        elements.ELEMENTS[t].typestr[0] if t in elements.ELEMENTS else "V" for t in (value, index)
    ]
    if kinds[0] not in "iuf" or kinds[1] not in "iu":
        return None
    recipe = Recipe("VALUE_INDEX", {}, (value, index))
    return elements.PAIRS.get((value, index)) or elements.add_pair("PAIR", value, index, recipe)


def combiner_code(typemap: TypeMap) -> int:
    """The COMBINER constant of a datatype."""
    name = "NAMED" if typemap.recipe is None else typemap.recipe.combiner
    return int(getattr(constants, f"COMBINER_{name}"))


def _parse(call: str, name: str, value: Any) -> Any:
    try:
        if name in _LISTS:
            items = value.tolist() if isinstance(value, np.ndarray) else value
            parsed: Any = list(map(operator.index, items))
        else:
            parsed = whole_number(value)
    except TypeError:
        expected = "a sequence of integers" if name in _LISTS else "an integer"
        raise TypeError(f"{call}: {name} must be {expected}, not {value!r:.80}") from None
    if name == "count" and parsed < 0:
        raise failure(ERR_COUNT, f"{call}: the count {parsed} is negative")
    return parsed


def _digits_and_range(code: str) -> dict[str, int]:
    if code.startswith("i"):
        return {"r": int(math.log10(np.iinfo(code).max))}
    limits = np.finfo(code)
    return {"p": limits.precision, "r": int(-np.log10(limits.smallest_normal))}


def _axes_from_fastest(order: int, ndim: int) -> range:
    if order not in (ORDER_C, ORDER_FORTRAN):
        raise ValueError(f"the order is {order}, but must be ORDER_C or ORDER_FORTRAN")
    if ndim == 0:
        raise ValueError("an array needs at least one axis")
    return range(ndim)[:: -1 if order == ORDER_C else 1]


def _subarray(
    item: Layout, sizes: list[int], subsizes: list[int], starts: list[int], order: int
) -> Layout:
    _axes_from_fastest(order, len(sizes))
    return layout.subarray(sizes, subsizes, starts, item, "C" if order == ORDER_C else "F")


def _darray(
    item: Layout,
    size: int,
    rank: int,
    gsizes: list[int],
    distribs: list[int],
    dargs: list[int],
    psizes: list[int],
    order: int,
) -> Layout:
    if not 0 <= rank < size or math.prod(psizes) != size or min(gsizes + psizes, default=1) < 1:
        raise ValueError(f"rank {rank} of {size} has no share of {gsizes} on a grid of {psizes}")
    for axis in _axes_from_fastest(order, len(gsizes)):
        length, ranks = gsizes[axis], psizes[axis]
        block = _block_length(distribs[axis], dargs[axis], length, ranks)
        first = rank // math.prod(psizes[axis + 1 :]) % ranks * block
        turns, rest = divmod(max(length - first, 0), block * ranks)
        step = item.extent
        whole = layout.vector(turns, block, block * ranks * step, item)
        places = [first * step, (first + turns * block * ranks) * step]
        share = layout.struct([1, min(rest, block)], places, [whole, item])
        item = layout.resized(share, 0, length * step)
    return item


def _block_length(distribution: int, wanted: int, length: int, ranks: int) -> int:
    least = -(-length // ranks) if distribution == DISTRIBUTE_BLOCK else 1
    if distribution == DISTRIBUTE_NONE and ranks == 1:
        return length
    if distribution not in (DISTRIBUTE_BLOCK, DISTRIBUTE_CYCLIC):
        raise ValueError(f"{distribution} is no way to distribute an axis over {ranks} ranks")
    if wanted != DISTRIBUTE_DFLT_DARG and wanted < least:
        raise ValueError(f"blocks of {wanted} on {ranks} ranks do not cover an axis of {length}")
    return max(wanted, least)


def _indexed(item: Layout, unit: int, lengths: list[int], displacements: list[int]) -> Layout:
    return layout.indexed(lengths, [place * unit for place in displacements], item)


_BUILDERS: dict[str, Callable[..., Layout]] = {
    "DUP": lambda item: item,
    "CONTIGUOUS": lambda item, count: layout.contiguous(count, item),
    "VECTOR": lambda item, count, blocklength, stride: layout.vector(
        count, blocklength, stride * item.extent, item
    ),
    "HVECTOR": lambda item, count, blocklength, stride: layout.vector(
        count, blocklength, stride, item
    ),
    "INDEXED": lambda item, blocklengths, displacements: _indexed(
        item, item.extent, blocklengths, displacements
    ),
    "HINDEXED": lambda item, blocklengths, displacements: _indexed(
        item, 1, blocklengths, displacements
    ),
    "INDEXED_BLOCK": lambda item, blocklength, displacements: _indexed(
        item, item.extent, [blocklength] * len(displacements), displacements
    ),
    "HINDEXED_BLOCK": lambda item, blocklength, displacements: _indexed(
        item, 1, [blocklength] * len(displacements), displacements
    ),
    "SUBARRAY": _subarray,
    "DARRAY": _darray,
    "RESIZED": lambda item, lb, extent: layout.resized(item, lb, extent),
}
