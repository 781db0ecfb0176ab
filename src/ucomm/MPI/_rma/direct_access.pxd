# Accesses of whole NumPy arrays to mapped memory, which need no request. A function that returns
# False has done nothing, and leaves the call, with any error in it, to accessing.pyx.

from cpython.long cimport PyLong_AsLongAndOverflow
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memmove, memset

from ucomm.core.datatype.reduction cimport op_suits
from ucomm.core.datatype.view cimport Part
from ucomm.core.rma.shm cimport access_directly
from ucomm.core.rma.state cimport REPLACE, SWAP_IF, UNLOCKED, Access, Target
from ucomm.core.transport.engine cimport PENDING
from ucomm.core.worker.request cimport LENGTHY_BYTES, NEVER
from ucomm.MPI._datatype.plain cimport describe_flat
from ucomm.MPI._rma.state cimport WinState


cdef inline bint has_epoch(WinState state, Target* target) noexcept:
    return state.inner.fenced or target.lock_mode != UNLOCKED or target.started


cdef inline void copy_run(char* mapped, char* own, int64_t nbytes, bint writes) noexcept:
    if nbytes <= LENGTHY_BYTES:
        memmove(mapped if writes else own, own if writes else mapped, nbytes)
    else:
        with nogil:
            memmove(mapped if writes else own, own if writes else mapped, nbytes)


cdef inline int64_t mapped_start(WinState state, int rank, target, int64_t nbytes) except -2:
    """Where the bytes start in the rank's memory; -1 unless they may be reached right now."""
    cdef int overflow
    cdef int64_t start = 0 if target is None else (
        PyLong_AsLongAndOverflow(target, &overflow) if type(target) is int else -1)
    if not (0 <= rank < state.inner.exposure.site.size and 0 <= start < <int64_t>1 << 31):
        return -1
    cdef Target* place = &state.inner.exposure.site.targets[rank]
    start *= <int64_t>state.units[rank]
    if has_epoch(state, place) and place.peer.absence == PENDING and start + nbytes <= place.nbytes:
        return start
    return -1


cdef inline bint copy_briefly(WinState state, origin, int rank, target, bint writes) except -1:
    cdef Part part
    if not (state.inner.exposure.site.direct and describe_flat(&part, origin, not writes)):
        return False
    cdef int64_t start = mapped_start(state, rank, target, part.descriptor.nbytes)
    if start >= 0:
        copy_run(
            state.inner.exposure.site.targets[rank].data + start, part.data,
            part.descriptor.nbytes, writes)
    return start >= 0


cdef inline bint describe_alike(Part* part, spec, bint writable, const Part* model) except -1:
    return describe_flat(part, spec, writable) != NULL and (
        part.descriptor.dtype == model.descriptor.dtype
        and part.descriptor.nbytes == model.descriptor.nbytes)


cdef inline bint update_briefly(
        WinState state, origin, compare, result, bint fetches, int rank, target, int op,
        bint single) except -1:
    """``op`` is the engine's. Only SWAP_IF reads ``compare``."""
    cdef Part source, expected, landing
    cdef Access access
    cdef long double[4] operands
    if not (state.inner.exposure.site.direct and describe_flat(&source, origin, False)
            and (source.descriptor.shape[0] == 1 if single else source.descriptor.nbytes > 0)
            and (op >= REPLACE or op_suits(op, source.descriptor.dtype))
            and (not fetches or describe_alike(&landing, result, True, &source))
            and (op != SWAP_IF or describe_alike(&expected, compare, False, &source))):
        return False
    memset(&access, 0, sizeof(Access))
    access.nbytes = source.descriptor.nbytes
    access.start = mapped_start(state, rank, target, access.nbytes)
    if access.start < 0:
        return False
    if op == SWAP_IF:
        memcpy(<char*>operands + access.nbytes, expected.data, access.nbytes)
        source.data = <char*>memcpy(operands, source.data, access.nbytes)
    access.op, access.atomic, access.fetches = op, True, fetches
    access.dtype = source.descriptor.dtype
    access.itemsize = access.nbytes // source.descriptor.shape[0]
    access.source, access.result = &source, &landing
    access_directly(state.inner.exposure, rank, &access, NEVER)
    return True
