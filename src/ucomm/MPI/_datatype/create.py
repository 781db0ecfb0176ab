"""The ``Create_`` methods of MPI.Datatype."""

import functools
import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from ucomm.MPI._base import constants
from ucomm.MPI._base.constants import ERR_ARG, ORDER_C, UNDEFINED
from ucomm.MPI._base.errors import as_int, failure
from ucomm.MPI._base.handles import Handle
from ucomm.MPI._datatype.predefined import BASIC_TYPES, PAIRS, TYPEMAPS, add_basic_like
from ucomm.MPI._datatype.typemap import DatatypeBase, TypeContents, TypeMap, derive, typemap_of

_TYPE_CLASSES = {
    constants.TYPECLASS_LOGICAL: "LOGICAL",
    constants.TYPECLASS_INTEGER: "INTEGER",
    constants.TYPECLASS_REAL: "REAL",
    constants.TYPECLASS_COMPLEX: "COMPLEX",
}
_FORTRAN_KINDS = {
    "F90_INTEGER": ("INTEGER1", "INTEGER2", "INTEGER4", "INTEGER8"),
    "F90_REAL": ("REAL4", "REAL8", "REAL16"),
    "F90_COMPLEX": ("COMPLEX8", "COMPLEX16", "COMPLEX32"),
}


class Constructors(DatatypeBase):
    """The methods that make a datatype from another.

    Strides and displacements count this type's extents; in the methods with an h, bytes.
    """

    __slots__ = ()

    def Create_contiguous(self, count: int) -> Self:
        """Return the type of ``count`` items in a row."""
        return self._derive("CONTIGUOUS", count=count)

    def Create_vector(self, count: int, blocklength: int, stride: int) -> Self:
        """Return the type of ``count`` blocks of items, which start ``stride`` items apart."""
        return self._derive("VECTOR", count=count, blocklength=blocklength, stride=stride)

    def Create_hvector(self, count: int, blocklength: int, stride: int) -> Self:
        """Return the type of ``count`` blocks of items, which start ``stride`` bytes apart."""
        return self._derive("HVECTOR", count=count, blocklength=blocklength, stride=stride)

    def Create_indexed(self, blocklengths: Sequence[int], displacements: Sequence[int]) -> Self:
        """Return the type of blocks of items, at displacements that count items."""
        return self._derive("INDEXED", blocklengths=blocklengths, displacements=displacements)

    def Create_hindexed(self, blocklengths: Sequence[int], displacements: Sequence[int]) -> Self:
        """Return the type of blocks of items, at displacements that count bytes."""
        return self._derive("HINDEXED", blocklengths=blocklengths, displacements=displacements)

    def Create_indexed_block(self, blocklength: int, displacements: Sequence[int]) -> Self:
        """Like ``Create_indexed``, with one length for all blocks."""
        return self._derive("INDEXED_BLOCK", blocklength=blocklength, displacements=displacements)

    def Create_hindexed_block(self, blocklength: int, displacements: Sequence[int]) -> Self:
        """Like ``Create_hindexed``, with one length for all blocks."""
        return self._derive("HINDEXED_BLOCK", blocklength=blocklength, displacements=displacements)

    @classmethod
    def Create_struct(
        cls, blocklengths: Sequence[int], displacements: Sequence[int], datatypes: Sequence[Handle]
    ) -> Self:
        """Return the type of blocks of different types, at displacements that count bytes."""
        typemaps = [typemap_of(datatype, "Create_struct") for datatype in datatypes]
        arguments = {"blocklengths": blocklengths, "displacements": displacements}
        return cls._of(derive("STRUCT", typemaps, arguments))

    def Create_subarray(
        self,
        sizes: Sequence[int],
        subsizes: Sequence[int],
        starts: Sequence[int],
        order: int = ORDER_C,
    ) -> Self:
        """Return the type of a box within an array of items. Its extent is the whole array's."""
        return self._derive("SUBARRAY", sizes=sizes, subsizes=subsizes, starts=starts, order=order)

    def Create_darray(
        self,
        size: int,
        rank: int,
        gsizes: Sequence[int],
        distribs: Sequence[int],
        dargs: Sequence[int],
        psizes: Sequence[int],
        order: int = ORDER_C,
    ) -> Self:
        """Return the type of a rank's share of an array that is dealt out over a grid of ranks."""
        axes = {"gsizes": gsizes, "distribs": distribs, "dargs": dargs, "psizes": psizes}
        return self._derive("DARRAY", size=size, rank=rank, **axes, order=order)

    def Create_resized(self, lb: int, extent: int) -> Self:
        """Return the type of the same data, with another lower bound and extent."""
        return self._derive("RESIZED", lb=lb, extent=extent)

    Resized = Create_resized

    @classmethod
    def Get_value_index(cls, value: Handle, index: Handle) -> Self:
        """Return the pair type for MINLOC and MAXLOC; DATATYPE_NULL if there is none."""
        call = "Get_value_index"
        return cls._of(PAIRS.get((typemap_of(value, call), typemap_of(index, call))))

    @classmethod
    def Create_f90_integer(cls, r: int) -> Self:
        """Return the type of Fortran's smallest integer with ``r`` decimal digits."""
        return cls._of(_fortran_type("F90_INTEGER", r=as_int(r)))

    @classmethod
    def Create_f90_real(cls, p: int, r: int) -> Self:
        """Return the type of Fortran's smallest real with precision ``p`` and range ``r``."""
        return cls._of(_fortran_type("F90_REAL", p=as_int(p), r=as_int(r)))

    @classmethod
    def Create_f90_complex(cls, p: int, r: int) -> Self:
        """Return the type of Fortran's smallest complex with precision ``p`` and range ``r``."""
        return cls._of(_fortran_type("F90_COMPLEX", p=as_int(p), r=as_int(r)))

    @classmethod
    def Match_size(cls, typeclass: int, size: int) -> Self:
        """Return the Fortran type of a class, such as TYPECLASS_REAL, that has ``size`` bytes."""
        typemap = TYPEMAPS.get(f"{_TYPE_CLASSES.get(typeclass)}{as_int(size)}")
        if typemap is None:
            raise failure(ERR_ARG, f"Match_size: class {typeclass} has no type of {size} bytes")
        return cls._of(typemap)


@functools.cache
def _fortran_type(combiner: str, **wanted: int) -> TypeMap:
    """The smallest Fortran number with ``p`` decimal digits and a range of 10 to the ``r``."""
    for name in _FORTRAN_KINDS[combiner] if set(wanted.values()) != {UNDEFINED} else ():
        offered = _digits_and_range(BASIC_TYPES[TYPEMAPS[name]].code)
        if all(wanted[key] <= offered[key] for key in wanted):
            return add_basic_like(TYPEMAPS[name], combiner, TypeContents(combiner, wanted, []))
    raise failure(ERR_ARG, f"Create_{combiner.lower()}: no type has {wanted}")


def _digits_and_range(code: str) -> dict[str, int]:
    """The decimal precision ``p`` and exponent range ``r`` of a NumPy type code."""
    if code.startswith("i"):
        return {"r": int(math.log10(np.iinfo(code).max))}
    limits = np.finfo(code)
    return {"p": limits.precision, "r": int(-np.log10(limits.smallest_normal))}
