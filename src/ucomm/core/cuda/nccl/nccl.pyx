"""The NCCL functions that ucomm uses, looked up at run time so that NCCL stays optional."""

from libc.string cimport memcpy
from posix.dlfcn cimport dlsym

import threading

from ucomm.core.cuda.nccl import loader
from ucomm.errors import ConfigError, TransportError

cdef enum:
    ID_BYTES = 128
    OLDEST_VERSION = 21400  # the first with nonblocking communicators

# ncclUniqueId
cdef struct UniqueId:
    char[ID_BYTES] content

# ncclConfig_t as the oldest version has it. Later ones read `size` bytes and default the rest.
cdef struct NcclConfig:
    size_t size
    unsigned magic
    unsigned version
    int blocking
    int cluster_size  # padding there, but a field from 2.17 on

# The functions that only this module calls, in the order of SET_UP_NAMES.
cdef struct NcclSetUpApi:
    int (*get_version)(int* version) noexcept nogil
    int (*get_unique_id)(UniqueId* id) noexcept nogil
    int (*create)(void** comm, int size, UniqueId id, int rank, NcclConfig* config) noexcept nogil
    const char* (*describe_status)(int status) noexcept nogil
    const char* (*last_error)(void* comm) noexcept nogil

cdef tuple CALL_NAMES = (
    "ncclAllReduce", "ncclReduce", "ncclReduceScatter", "ncclBroadcast", "ncclAllGather",
    "ncclSend", "ncclRecv", "ncclGroupStart", "ncclGroupEnd", "ncclCommGetAsyncError",
    "ncclCommAbort", "ncclCommDestroy")
cdef tuple SET_UP_NAMES = (
    "ncclGetVersion", "ncclGetUniqueId", "ncclCommInitRankConfig", "ncclGetErrorString",
    "ncclGetLastError")
cdef unsigned CONFIG_MAGIC = 0xcafebeefU
cdef int UNSET = -2147483647 - 1

cdef NcclSetUpApi set_up
cdef int loaded_version = -1  # -1 until `load` has run; 0 if there is no usable NCCL
cdef object load_lock = threading.Lock()


def load():
    """Load NCCL, and return whether there is one that is new enough. This starts nothing in it."""
    global loaded_version
    if loaded_version < 0:
        with load_lock:
            if loaded_version < 0:
                loaded_version = fill_tables(<void*><size_t>loader.open_library())
    return loaded_version > 0


cdef int fill_tables(void* library) except -1:
    """Look up all functions, and return NCCL's version; 0 if it is missing or too old."""
    cdef int found = 0
    if library == NULL or not fill(<void**>&set_up, SET_UP_NAMES, library):
        return 0
    if set_up.get_version(&found) != 0 or found < OLDEST_VERSION:
        return 0
    return found if fill(<void**>&nccl, CALL_NAMES, library) else 0


cdef bint fill(void** table, tuple names, void* library) except -1:
    cdef int index
    for index in range(len(names)):
        name = names[index].encode()
        table[index] = dlsym(library, name)
        if table[index] == NULL:
            return False
    return True


cdef int require_library() except -1:
    if not load():
        raise ConfigError(
            "this needs NCCL 2.14 or later: pip install 'ucomm-ucx[cuda12]' or 'ucomm-ucx[cuda13]'")
    return 0


def version():
    """Return NCCL's version code, such as 22809 for 2.28.9; 0 if ``load`` finds none."""
    return loaded_version if load() else 0


def unique_id():
    """Create the id of a new communicator. This process must live until all ranks have joined."""
    cdef UniqueId id
    cdef int status
    require_library()
    with nogil:
        status = set_up.get_unique_id(&id)
    if status:
        raise error_for("ncclGetUniqueId", status)
    return id.content[:ID_BYTES]


cdef void* create_communicator(bytes id, int size, int rank, bint blocking=False) except NULL:
    """Start ncclCommInitRankConfig on the current context's device, and return the handle.

    ``async_error`` tells when initialization is done. A ``blocking`` communicator is ready on
    return instead, and enqueues each call on the calling thread.
    """
    cdef NcclConfig config = NcclConfig(
        sizeof(NcclConfig), CONFIG_MAGIC, OLDEST_VERSION, blocking, UNSET)
    cdef UniqueId unique
    cdef void* comm = NULL
    cdef int status
    require_library()
    if len(id) != ID_BYTES:
        raise ValueError(f"an id of NCCL's has {ID_BYTES} bytes, not {len(id)}")
    memcpy(unique.content, <const char*>id, ID_BYTES)
    with nogil:
        status = set_up.create(&comm, size, unique, rank, &config)
    if comm != NULL and status in (0, IN_PROGRESS):
        return comm
    error = error_for("ncclCommInitRankConfig", status)
    if comm != NULL:
        with nogil:
            nccl.abort(comm)
    raise error


cdef object error_for(str call, int status):
    reason = set_up.describe_status(status).decode(errors="replace")
    cdef const char* last = set_up.last_error(NULL)  # which is the process's, whatever it is given
    detail = last.decode(errors="replace").strip() if last != NULL else ""
    return TransportError(f"{call} failed: {reason}" + (f" ({detail})" if detail else ""))
