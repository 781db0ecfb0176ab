"""mpi4py's API on ucomm's engine. ``docs/mpi4py.md`` lists the differences."""

import typing as _typing
from importlib import import_module as _import_module
from types import ModuleType as _Module

from ucomm import collectives as _  # loads UCX, which the compiled modules need

# isort: split
from ucomm.MPI._alloc_mem import (
    Aint_add,
    Aint_diff,
    Alloc_mem,
    Free_mem,
    Get_address,
    _addressof,
    _handleof,
    _sizeof,
)
from ucomm.MPI._base.c_api import NoCFunctions as _NoCFunctions
from ucomm.MPI._base.constants import *
from ucomm.MPI._base.errhandlers import (
    ERRHANDLER_NULL,
    ERRORS_ABORT,
    ERRORS_ARE_FATAL,
    ERRORS_RETURN,
    Errhandler,
)
from ucomm.MPI._base.errors import (
    Add_error_class,
    Add_error_code,
    Add_error_string,
    Exception,
    Get_error_class,
    Get_error_string,
    Remove_error_class,
    Remove_error_code,
    Remove_error_string,
)
from ucomm.MPI._base.info import INFO_ENV, INFO_NULL, Info
from ucomm.MPI._coll.ops import (
    BAND,
    BOR,
    BXOR,
    LAND,
    LOR,
    LXOR,
    MAX,
    MAXLOC,
    MIN,
    MINLOC,
    NO_OP,
    OP_NULL,
    PROD,
    REPLACE,
    SUM,
    Op,
)
from ucomm.MPI._comm.classes import (
    COMM_NULL,
    COMM_SELF,
    COMM_WORLD,
    Cartcomm,
    Comm,
    Distgraphcomm,
    Graphcomm,
    Intercomm,
    Intracomm,
    Topocomm,
)
from ucomm.MPI._comm.commctx import _comm_lock, _comm_lock_table, _commctx_inter, _commctx_intra
from ucomm.MPI._comm.dpm import Close_port, Lookup_name, Open_port, Publish_name, Unpublish_name
from ucomm.MPI._comm.group import GROUP_EMPTY, GROUP_NULL, Group
from ucomm.MPI._comm.topo import Compute_dims
from ucomm.MPI._datatype.buffer import (
    BOTTOM,
    BUFFER_AUTOMATIC,
    IN_PLACE,
    BottomType,
    BufferAutomaticType,
    InPlaceType,
    buffer,
)
from ucomm.MPI._datatype.datatypes import (
    DATATYPE_NULL,
    Datatype,
    _datatype_create,
    _datatype_decode,
    _typealign,
    _typecode,
    _typedict,
    _typedict_c,
    _typedict_f,
)
from ucomm.MPI._datatype.named import *
from ucomm.MPI._environment import (
    Finalize,
    Get_abi_fortran_info,
    Get_abi_info,
    Get_abi_version,
    Get_hw_resource_info,
    Get_library_version,
    Get_processor_name,
    Get_version,
    Init,
    Init_thread,
    Is_finalized,
    Is_initialized,
    Is_thread_main,
    Pcontrol,
    Query_thread,
    Wtick,
    Wtime,
    _set_abort_status,
    get_vendor,
)
from ucomm.MPI._environment import start_at_import as _start_at_import
from ucomm.MPI._p2p.bsend import Attach_buffer, Detach_buffer, Flush_buffer, Iflush_buffer
from ucomm.MPI._p2p.calls import MESSAGE_NO_PROC, MESSAGE_NULL, Message
from ucomm.MPI._p2p.grequest import Grequest
from ucomm.MPI._p2p.pickling import Pickle, pickle
from ucomm.MPI._p2p.requests import REQUEST_NULL, Prequest, Request
from ucomm.MPI._p2p.status import Status

if _typing.TYPE_CHECKING:
    from ucomm.MPI._io.datareps import Register_datarep
    from ucomm.MPI._io.file import FILE_NULL, File
    from ucomm.MPI._rma.win import WIN_NULL, Win
    from ucomm.MPI._session import SESSION_NULL, Session

memory = buffer
__pyx_capi__ = _NoCFunctions()

# The modules that load on first use, since most programs need none of them
_MODULE_OF = {
    **dict.fromkeys(("WIN_NULL", "Win"), "_rma.win"),
    **dict.fromkeys(("SESSION_NULL", "Session"), "_session"),
    **dict.fromkeys(("FILE_NULL", "File"), "_io.file"),
    "Register_datarep": "_io.datareps",
}

__all__ = [
    name for name, value in globals().items() if name[0] != "_" and not isinstance(value, _Module)
]
__all__ += ["FILE_NULL", "SESSION_NULL", "WIN_NULL", "File", "Register_datarep", "Session", "Win"]


def __getattr__(name: str) -> _typing.Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(_import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_start_at_import()
