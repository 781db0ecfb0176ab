"""mpi4py's API on ucomm's engine. ``docs/mpi4py.md`` lists the differences."""

import typing as _typing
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
from ucomm.MPI._base.unimplemented import FILE_NULL, SESSION_NULL, File, Register_datarep, Session
from ucomm.MPI._base.unimplemented import NoCFunctions as _NoCFunctions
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
    from ucomm.MPI._rma.win import WIN_NULL, Win

memory = buffer
__pyx_capi__ = _NoCFunctions()

__all__ = [
    name for name, value in globals().items() if name[0] != "_" and not isinstance(value, _Module)
]
__all__ += ["WIN_NULL", "Win"]


def __getattr__(name: str) -> _typing.Any:
    """Load windows on first use: they take many extension modules, and most programs need none."""
    if name not in ("WIN_NULL", "Win"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ucomm.MPI._rma import win

    globals().update(WIN_NULL=win.WIN_NULL, Win=win.Win)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_start_at_import()
