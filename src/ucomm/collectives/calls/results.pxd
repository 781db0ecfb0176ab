cimport cython
from libc.stdint cimport int64_t

from ucomm.collectives.base.free_list cimport FreeList
from ucomm.collectives.base.signature cimport ANY_ROWS, Signature, sign_shape
from ucomm.collectives.calls.array_args cimport set_rows, shape_of
from ucomm.collectives.tasks.request cimport (
    Displacements, Exchange, follow_device, incoming, outgoing)
from ucomm.core.buffers.buffer cimport Buffer
from ucomm.core.datatype.view cimport BufferView


cdef class ArrayExchange(Exchange):
    cdef BufferView source_view  # all of `source`
    cdef BufferView target_view


@cython.final
cdef class OneResult(ArrayExchange):
    cdef object out


@cython.final
cdef class ListResult(ArrayExchange):
    cdef list outs  # what each incoming block is to fill; None for new payloads
    cdef list targets  # their owners
    cdef list items  # the results of the first blocks, while it is being finalized
    cdef object convert
    cdef bint none_is_empty  # an item of `outs` that is None takes nothing, not anything


@cython.final
cdef class ConcatResult(ArrayExchange):
    cdef Displacements displacements  # None while the counts are unknown, or if all are equal
    cdef bint returns_counts
    cdef bint laid_out  # each incoming block has its rows of the target
    cdef bint guessed  # the layout was, so it gives way to what arrives
    cdef bint in_place  # the source overlaps the target, and must turn out to be this rank's rows


cdef FreeList one_results, list_results, concat_results

cdef int wait_for_device(Exchange request, Buffer outputs) except -1
cdef int parse_rows_output(ConcatResult request, out) except -1
cdef int zero_missing_blocks(ConcatResult request) except -1
cdef int expect_rows(ConcatResult request, recv_counts, out) except -1
cdef int expect_objects(ListResult request, Buffer array, recv_counts, out) except -1
cdef int require_own_rows(ArrayExchange request, x, int64_t start, int64_t stop) except -1
cdef str call_from(Exchange request, const BufferView* block)
cdef int receive_into_list(ListResult request, out, str name) except -1
cdef Buffer apart_from_outs(ListResult request, Buffer pickled)


cdef inline bint gets_result(Exchange request) noexcept:
    return request.state.receives or request.task.signature.root < 0


cdef inline void sign_rows(Exchange request, const BufferView* view, owner) noexcept:
    """Put the dtype and shape of the array's rows in the signature, so that all ranks agree."""
    cdef Signature* signature = &request.task.signature
    signature.dtype = view.descriptor.dtype
    signature.detail = view.descriptor.fingerprint
    sign_shape(signature, view.descriptor.ndim, shape_of(view, owner))
    signature.count = ANY_ROWS


cdef inline int send_rows(ArrayExchange request, int index, int64_t start, int64_t stop) except -1:
    """Make rows of the source an outgoing block."""
    set_rows(request, outgoing(request, index), &request.source_view, request.source, start, stop)
    return follow_device(request, &request.source_view)


cdef inline int receive_rows(
        ArrayExchange request, int index, int64_t start, int64_t stop) except -1:
    """Have an incoming block received into rows of the target, as in ``describe_rows``."""
    return set_rows(
        request, incoming(request, index), &request.target_view, request.target, start, stop)


cdef inline int wait_for_target(ArrayExchange request) except -1:
    """If the target is on a device, start only when it is ready, since finalizing may write it."""
    if request.target_view.mem_info != NULL:
        request.state.stream_dependency = &request.target_view
    return 0
