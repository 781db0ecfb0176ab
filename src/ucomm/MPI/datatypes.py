"""MPI.Datatype, and the predefined datatypes."""

from ucomm.MPI import elements
from ucomm.MPI.attributes import Attributes, Named


class Datatype(Attributes, Named):
    """A sequence of basic elements, and where each lies in memory."""

    __slots__ = ()
    _null_name = "MPI_DATATYPE_NULL"


_handles = {
    typemap: Datatype._constant(name, typemap) for name, typemap in elements.TYPEMAPS.items()
}


def _predefined(name: str) -> Datatype:
    return _handles[elements.TYPEMAPS[name]]


DATATYPE_NULL = Datatype._constant("DATATYPE_NULL", None)
LOGICAL16 = INTEGER16 = COMPLEX4 = DATATYPE_NULL  # optional in MPI, and unknown to NumPy
PACKED = _predefined("PACKED")
BYTE = _predefined("BYTE")
AINT = _predefined("AINT")
OFFSET = _predefined("OFFSET")
COUNT = _predefined("COUNT")
CHAR = _predefined("CHAR")
WCHAR = _predefined("WCHAR")
SIGNED_CHAR = _predefined("SIGNED_CHAR")
SHORT = SIGNED_SHORT = _predefined("SHORT")
INT = SIGNED_INT = _predefined("INT")
LONG = SIGNED_LONG = _predefined("LONG")
LONG_LONG = SIGNED_LONG_LONG = _predefined("LONG_LONG")
UNSIGNED_CHAR = _predefined("UNSIGNED_CHAR")
UNSIGNED_SHORT = _predefined("UNSIGNED_SHORT")
UNSIGNED = UNSIGNED_INT = _predefined("UNSIGNED")
UNSIGNED_LONG = _predefined("UNSIGNED_LONG")
UNSIGNED_LONG_LONG = _predefined("UNSIGNED_LONG_LONG")
FLOAT = FLOAT32_T = _predefined("FLOAT")
DOUBLE = FLOAT64_T = _predefined("DOUBLE")
LONG_DOUBLE = _predefined("LONG_DOUBLE")
C_BOOL = BOOL = _predefined("C_BOOL")
INT8_T = SINT8_T = _predefined("INT8_T")
INT16_T = SINT16_T = _predefined("INT16_T")
INT32_T = SINT32_T = _predefined("INT32_T")
INT64_T = SINT64_T = _predefined("INT64_T")
UINT8_T = _predefined("UINT8_T")
UINT16_T = _predefined("UINT16_T")
UINT32_T = _predefined("UINT32_T")
UINT64_T = _predefined("UINT64_T")
FLOAT16_T = _predefined("FLOAT16_T")
BFLOAT16_T = _predefined("BFLOAT16_T")
C_FLOAT_COMPLEX = C_COMPLEX = _predefined("C_FLOAT_COMPLEX")
C_DOUBLE_COMPLEX = _predefined("C_DOUBLE_COMPLEX")
C_LONG_DOUBLE_COMPLEX = _predefined("C_LONG_DOUBLE_COMPLEX")
CXX_BOOL = _predefined("CXX_BOOL")
CXX_FLOAT_COMPLEX = _predefined("CXX_FLOAT_COMPLEX")
CXX_DOUBLE_COMPLEX = _predefined("CXX_DOUBLE_COMPLEX")
CXX_LONG_DOUBLE_COMPLEX = _predefined("CXX_LONG_DOUBLE_COMPLEX")
SHORT_INT = _predefined("SHORT_INT")
INT_INT = TWOINT = _predefined("2INT")
LONG_INT = _predefined("LONG_INT")
FLOAT_INT = _predefined("FLOAT_INT")
DOUBLE_INT = _predefined("DOUBLE_INT")
LONG_DOUBLE_INT = _predefined("LONG_DOUBLE_INT")
CHARACTER = _predefined("CHARACTER")
LOGICAL = F_BOOL = _predefined("LOGICAL")
INTEGER = F_INT = _predefined("INTEGER")
REAL = F_FLOAT = _predefined("REAL")
DOUBLE_PRECISION = F_DOUBLE = _predefined("DOUBLE_PRECISION")
COMPLEX = F_COMPLEX = F_FLOAT_COMPLEX = _predefined("COMPLEX")
DOUBLE_COMPLEX = F_DOUBLE_COMPLEX = _predefined("DOUBLE_COMPLEX")
LOGICAL1 = _predefined("LOGICAL1")
LOGICAL2 = _predefined("LOGICAL2")
LOGICAL4 = _predefined("LOGICAL4")
LOGICAL8 = _predefined("LOGICAL8")
INTEGER1 = _predefined("INTEGER1")
INTEGER2 = _predefined("INTEGER2")
INTEGER4 = _predefined("INTEGER4")
INTEGER8 = _predefined("INTEGER8")
REAL2 = _predefined("REAL2")
REAL4 = _predefined("REAL4")
REAL8 = _predefined("REAL8")
REAL16 = _predefined("REAL16")
COMPLEX8 = _predefined("COMPLEX8")
COMPLEX16 = _predefined("COMPLEX16")
COMPLEX32 = _predefined("COMPLEX32")

_typedict = {code: _handles[typemap] for code, typemap in elements.CODES.items()}
_typedict_c = {code: _handles[typemap] for code, typemap in elements.C_CODES.items()}
_typedict_f = {code: _handles[typemap] for code, typemap in elements.FORTRAN_CODES.items()}
