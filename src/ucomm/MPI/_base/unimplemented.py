"""The parts of MPI that ucomm lacks. Their names exist, so that programs can probe for them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from ucomm.MPI._base.errors import not_implemented
from ucomm.MPI._base.handles import Handle

_COMMON_METHODS = "Get_errhandler Set_errhandler Call_errhandler Get_info"
_FILE_METHODS = f"""{_COMMON_METHODS}
    Close Set_size Preallocate Get_size Get_amode Get_group Set_info Set_view Get_view Seek
    Get_position Get_byte_offset Seek_shared Get_position_shared Get_type_extent Set_atomicity
    Get_atomicity Sync
""" + " ".join(
    f"{verb}{way}"
    for verbs, ways in [
        ("Read Write Iread Iwrite", " _all _at _at_all _shared"),
        ("Read Write", "_ordered _ordered_begin _ordered_end _all_begin _all_end"),
        ("Read Write", "_at_all_begin _at_all_end"),
    ]
    for verb in verbs.split()
    for way in ways.split(" ")
)


class Unimplemented(Handle):
    """A handle whose class gets its methods from `_add_methods`."""

    __slots__ = ()

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class File(Unimplemented):
    """Parallel I/O. Every call raises NotImplementedError."""

    __slots__ = ()


def _raiser(call: str, feature: str) -> Callable[..., NoReturn]:
    """Return a function that raises NotImplementedError for a call."""

    def raise_not_implemented(*args: object, **kwargs: object) -> NoReturn:
        """Raise NotImplementedError."""
        raise not_implemented(call, feature)

    return raise_not_implemented


def _add_methods(
    kind: type, feature: str, methods: str, class_methods: str, properties: str
) -> None:
    """Give a class methods and properties of these names, all of which raise."""
    wrappers: list[Callable[[Any], Any]] = [lambda method: method, classmethod, property]
    for names, wrap in zip((methods, class_methods, properties), wrappers, strict=True):
        for name in names.split():
            setattr(kind, name, wrap(_raiser(f"{kind.__name__}.{name}", feature)))


_IO = "parallel I/O; let each rank write its own file, or its own range of one"
_FILE_PROPERTIES = "size amode group group_size group_rank info atomicity"
_add_methods(File, _IO, _FILE_METHODS, "Open Delete Create_errhandler", _FILE_PROPERTIES)
Register_datarep = _raiser("Register_datarep", _IO)

FILE_NULL = File._constant("FILE_NULL", None)


class NoCFunctions(dict[str, object]):
    """An empty ``__pyx_capi__``, which tells C extensions of mpi4py why they cannot load."""

    def __missing__(self, name: str) -> object:
        raise ImportError(
            f"ucomm.MPI has no {name}: C code cannot use ucomm's communicators, so this program "
            "needs a real MPI library"
        )
