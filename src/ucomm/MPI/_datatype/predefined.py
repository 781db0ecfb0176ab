"""The predefined datatypes' states, and the type codes that name them."""

from typing import NamedTuple

import numpy as np

from ucomm.core.datatype import layout
from ucomm.core.datatype.reduction import DTYPE_NAMES
from ucomm.MPI._datatype.typemap import TypeMap


class BasicType(NamedTuple):
    """A basic datatype's names in NumPy, and its size in the representation external32."""

    code: str
    char: str
    typestr: str
    external_size: int


TYPEMAPS: dict[str, TypeMap] = {}  # by name, without "MPI_"
BASIC_TYPES: dict[TypeMap, BasicType] = {}
ALIGNMENTS: dict[TypeMap, int] = {}
PAIRS: dict[tuple[TypeMap, TypeMap], TypeMap] = {}  # by value and index

# MPI's name and NumPy's code; after a colon, the size in external32 where that may differ.
_BASIC = """
    PACKED=B BYTE=B AINT=p OFFSET=p COUNT=p CHAR=c WCHAR=U:2
    SIGNED_CHAR=b SHORT=h INT=i LONG=l:4 LONG_LONG=q
    UNSIGNED_CHAR=B UNSIGNED_SHORT=H UNSIGNED=I UNSIGNED_LONG=L:4 UNSIGNED_LONG_LONG=Q
    FLOAT=f DOUBLE=d LONG_DOUBLE=g C_BOOL=? FLOAT16_T=e BFLOAT16_T=E
    INT8_T=i1 INT16_T=i2 INT32_T=i4 INT64_T=i8 UINT8_T=u1 UINT16_T=u2 UINT32_T=u4 UINT64_T=u8
    C_FLOAT_COMPLEX=F C_DOUBLE_COMPLEX=D C_LONG_DOUBLE_COMPLEX=G
    CXX_BOOL=? CXX_FLOAT_COMPLEX=F CXX_DOUBLE_COMPLEX=D CXX_LONG_DOUBLE_COMPLEX=G
    CHARACTER=c LOGICAL=i INTEGER=i REAL=f DOUBLE_PRECISION=d COMPLEX=F DOUBLE_COMPLEX=D
    LOGICAL1=i1 LOGICAL2=i2 LOGICAL4=i4 LOGICAL8=i8 INTEGER1=i1 INTEGER2=i2 INTEGER4=i4 INTEGER8=i8
    REAL2=f2 REAL4=f4 REAL8=f8 REAL16=f16 COMPLEX8=c8 COMPLEX16=c16 COMPLEX32=c32
"""
_DTYPE_NAMES_BY_CHAR = {
    "c": "int8",
    "U": "int32",
    "g": "longdouble",
    "G": "clongdouble",
    "E": "bfloat16",
}


def _add_basic(name: str, code: str, external_size: str = "") -> None:
    """Define a basic type from an entry of `_BASIC`."""
    dtype = np.dtype({"U": "U1", "E": "u2"}.get(code, code))
    char = code if len(code) == 1 else dtype.char
    typemap = TYPEMAPS[name] = TypeMap(
        layout.run(dtype.itemsize, dtype.alignment),
        name=f"MPI_{name}",
        dtype=DTYPE_NAMES.index(_DTYPE_NAMES_BY_CHAR.get(char) or dtype.name),
    )
    typestr = "V2" if code == "E" else dtype.str[1:]
    BASIC_TYPES[typemap] = BasicType(code, char, typestr, int(external_size or dtype.itemsize))
    ALIGNMENTS[typemap] = dtype.alignment


def _add_pair(name: str, value: TypeMap, index: TypeMap) -> TypeMap:
    """Define the C struct of a value and an index that MINLOC and MAXLOC work on."""
    offset = value.size + -value.size % ALIGNMENTS[index]
    struct = layout.struct([1, 1], [0, offset], [value.layout, index.layout])
    pair = PAIRS[value, index] = TypeMap(struct, [(value, 1), (index, 1)], None, f"MPI_{name}")
    ALIGNMENTS[pair] = max(ALIGNMENTS[value], ALIGNMENTS[index])
    return pair


def add_basic_like(model: TypeMap, name: str, contents: object) -> TypeMap:
    """Define another basic type with the same representation."""
    copy = TypeMap(model.layout, (), contents, f"MPI_{name}", model.dtype)
    BASIC_TYPES[copy], ALIGNMENTS[copy] = BASIC_TYPES[model], ALIGNMENTS[model]
    return copy


def _by_code(table: str) -> dict[str, TypeMap]:
    """Parse a table whose entries are type codes, ``=`` and a predefined type's name."""
    entries = (entry.split("=") for entry in table.split())
    return {code: TYPEMAPS[name] for codes, name in entries for code in codes.split(",")}


for _entry in _BASIC.split():
    _add_basic(*_entry.replace(":", "=").split("="))
for _value in "SHORT", "INT", "LONG", "FLOAT", "DOUBLE", "LONG_DOUBLE":
    _name = "2INT" if _value == "INT" else f"{_value}_INT"
    TYPEMAPS[_name] = _add_pair(_name, TYPEMAPS[_value], TYPEMAPS["INT"])

C_CODES = _by_code("""
    ?,b1=C_BOOL b=SIGNED_CHAR h=SHORT i=INT l=LONG q=LONG_LONG
    B=UNSIGNED_CHAR H=UNSIGNED_SHORT I=UNSIGNED L=UNSIGNED_LONG Q=UNSIGNED_LONG_LONG
    i1=INT8_T i2=INT16_T i4=INT32_T i8=INT64_T u1=UINT8_T u2=UINT16_T u4=UINT32_T u8=UINT64_T
    f2=FLOAT16_T f,f4=FLOAT d,f8=DOUBLE g,f16=LONG_DOUBLE
    F,c8=C_FLOAT_COMPLEX D,c16=C_DOUBLE_COMPLEX G,c32=C_LONG_DOUBLE_COMPLEX
""")
FORTRAN_CODES = _by_code("""
    l=LOGICAL i=INTEGER r,s=REAL d=DOUBLE_PRECISION c=COMPLEX z=DOUBLE_COMPLEX
    l1=LOGICAL1 l2=LOGICAL2 l4=LOGICAL4 l8=LOGICAL8 i1=INTEGER1 i2=INTEGER2 i4=INTEGER4 i8=INTEGER8
    r2=REAL2 r4=REAL4 r8=REAL8 r16=REAL16 c8=COMPLEX8 c16=COMPLEX16 c32=COMPLEX32
""")
CODES = C_CODES | _by_code("""
    e=FLOAT16_T E=BFLOAT16_T Zf=C_FLOAT_COMPLEX Zd=C_DOUBLE_COMPLEX Zg=C_LONG_DOUBLE_COMPLEX
    n=COUNT p=AINT N,P=UNSIGNED_LONG c,a,S,S1,s,1s=CHAR U,U1,w,1w=WCHAR u,1u=UINT16_T
    M,M8,m,m8=INT64_T
""")
