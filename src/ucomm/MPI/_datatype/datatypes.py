"""MPI.Datatype, and the handles on the predefined datatypes."""

from typing import Any, Self

from ucomm.MPI._base.attributes import Attributes, Named
from ucomm.MPI._base.errors import text_of
from ucomm.MPI._datatype import predefined
from ucomm.MPI._datatype.create import Constructors
from ucomm.MPI._datatype.packing import Packing
from ucomm.MPI._datatype.typemap import TypeMap


class Datatype(Constructors, Packing, Attributes, Named):
    """A sequence of basic elements, and where each lies in memory."""

    __slots__ = ()
    _null_name = "MPI_DATATYPE_NULL"

    def Commit(self) -> Self:
        """Make the type ready for communication, and return it."""
        self._live("Commit").committed = True
        return self

    def Get_size(self) -> int:
        """Return the bytes of data in one item."""
        size: int = self._live("Get_size").size
        return size

    def Get_extent(self) -> tuple[int, int]:
        """Return the lower bound, and the bytes from one item to the next."""
        typemap: TypeMap = self._live("Get_extent")
        return typemap.layout.lower_bound, typemap.extent

    def Get_true_extent(self) -> tuple[int, int]:
        """Return the displacement of the lowest byte of data, and the span of all of them."""
        low, high = self._live("Get_true_extent").layout.true_bounds
        return low, high - low

    envelope = property(Constructors.Get_envelope)
    contents = property(Constructors.Get_contents)
    size = property(Get_size)
    lb = property(lambda self: self.Get_extent()[0], doc="The lower bound.")
    ub = property(lambda self: sum(self.Get_extent()), doc="The upper bound.")
    true_lb = property(lambda self: self.Get_true_extent()[0], doc="Where the data starts.")
    true_extent = property(lambda self: self.Get_true_extent()[1], doc="The span of the data.")
    true_ub = property(lambda self: sum(self.Get_true_extent()), doc="Where the data ends.")

    @property
    def is_named(self) -> bool:
        """Whether the type is one of the module's constants."""
        return self._state is None or self._state.contents is None

    @classmethod
    def fromcode(cls, code: str) -> "Datatype":
        """Return the predefined type for a type code of NumPy or the struct module."""
        datatype = _typedict.get(text_of("fromcode: code", code))
        if datatype is None:
            raise ValueError(f"fromcode: no datatype has the code {code!r}")
        return datatype

    def tocode(self) -> str:
        """Return NumPy's type code of a basic type."""
        code = _typecode(self)
        if code is None:
            raise ValueError(f"tocode: {self.name or 'a derived datatype'} has no type code")
        return code

    @property
    def typechar(self) -> str:
        """NumPy's character for the type; ``"V"`` unless it is basic."""
        basic = _basic_type(self)
        return basic.char if basic else "V" if self else ""

    @property
    def typestr(self) -> str:
        """NumPy's kind and size of the type, such as ``"f8"``."""
        basic = _basic_type(self)
        return basic.typestr if basic else f"V{self.extent}" if self else ""

    def __reduce__(self) -> tuple[Any, ...]:
        if self.is_named:
            return super().__reduce__()
        return _rebuild, (type(self), *self.decode()), getattr(self, "__dict__", None) or None


def _rebuild(
    kind: type[Datatype], old: Datatype, combiner: str, params: dict[str, Any]
) -> Datatype:
    """Unpickle a derived datatype from what ``decode`` gave."""
    return kind._of(_datatype_create(old, combiner, params).Commit()._state)


def _basic_type(datatype: Datatype) -> predefined.BasicType | None:
    """The basic type that a datatype is, or is a duplicate of; else None."""
    typemap = datatype._state
    while typemap is not None and typemap.contents and typemap.contents.combiner == "DUP":
        typemap = typemap.contents.typemaps[0]
    return predefined.BASIC_TYPES.get(typemap)


# Private functions of mpi4py's MPI, which its own utilities and tests call by these signatures.


def _typecode(datatype: Datatype) -> str | None:
    """NumPy's code of a basic type, or of a duplicate of one."""
    basic = _basic_type(datatype)
    return None if basic is None else basic.code


def _typealign(datatype: Datatype) -> int | None:
    """The alignment of a predefined type."""
    return predefined.ALIGNMENTS.get(datatype._state)


def _datatype_create(
    datatype: Datatype, combiner: str, params: dict[str, Any], free: bool = False
) -> Datatype:
    """The inverse of ``decode``. With ``free``, the types that it is made from are freed."""
    if combiner == "NAMED":
        return Datatype(datatype)
    made: Datatype = getattr(datatype, f"Create_{combiner.lower()}")(**params)
    for member in params.get("datatypes", [datatype]) if free else ():
        member.free()
    return made


def _datatype_decode(
    datatype: Datatype, mark: bool = False
) -> tuple[Datatype, str, dict[str, Any]]:
    """The same as ``decode``."""
    return datatype.decode()


_handles = {
    typemap: Datatype._constant(name, typemap) for name, typemap in predefined.TYPEMAPS.items()
}


def named_type(name: str) -> Datatype:
    """Return the predefined datatype of this name, which lacks ``MPI_``."""
    return _handles[predefined.TYPEMAPS[name]]


DATATYPE_NULL = Datatype._constant("DATATYPE_NULL", None)
_typedict = {code: _handles[typemap] for code, typemap in predefined.CODES.items()}
_typedict_c = {code: _handles[typemap] for code, typemap in predefined.C_CODES.items()}
_typedict_f = {code: _handles[typemap] for code, typemap in predefined.FORTRAN_CODES.items()}
