cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from ucomm.collectives.tasks.request cimport Exchange
from ucomm.core.buffers.buffer cimport Buffer
from ucomm.core.datatype.view cimport Part


@cython.final
cdef class Single(Exchange):
    cdef object out


@cython.final
cdef class Listing(Exchange):
    cdef list outs  # what each incoming part is to fill; None for new payloads
    cdef list targets
    cdef list items  # the results of the first parts, while it is being settled
    cdef object convert
    cdef bint may_change_items  # `convert` may, so it gets an iterator of copies
    cdef bint none_is_empty  # an item of `outs` that is None takes nothing, not anything


@cython.final
cdef class Rows(Exchange):
    cdef cnp.ndarray cuts  # None while the counts are unknown
    cdef bint returns_counts
    cdef bint laid_out
    cdef bint guessed  # the layout was, so it gives way to what arrives
    cdef bint in_place  # the source overlaps the target, and must turn out to be this rank's rows


cdef inline void address(Part* part, int peer, int position) noexcept:
    part.peer = peer
    part.position = position


cdef inline bint holds_objects(x) except -1:
    return type(x) is cnp.ndarray and (
        cnp.PyArray_TYPE(<cnp.ndarray>x) >= cnp.NPY_OBJECT and x.dtype.hasobject)


cdef Buffer require_rows(x, str call)
cdef Buffer object_rows(x, str call)
cdef int require_total(int64_t total, Buffer array, str call) except -1
cdef int require_part_count(parts, int count, str call, str name) except -1
cdef int64_t rows_per_part(Buffer array, int count, str call) except -1
cdef int offer(Exchange request, int index, Buffer payload) except -1
cdef int offer_rows(Exchange request, int index, int64_t start, int64_t stop) except -1
cdef int guard(Exchange request, Buffer gate) except -1
cdef int sign_rows(Exchange request, Buffer array) except -1
cdef Buffer rows_output(Exchange request, out)
cdef int clear(Exchange request, int index) except -1
cdef int expect_rows(Rows request, recv_counts, out) except -1
cdef int expect_objects(Listing request, Buffer array, recv_counts, out) except -1
cdef int require_own_rows(Exchange request, Buffer x, int64_t start, int64_t stop) except -1
cdef str call_from(Exchange request, const Part* part)
cdef int aim(Exchange request, int index, Buffer target) except -1
cdef int aim_at_rows(Exchange request, int index, int64_t start, int64_t stop) except -1
cdef int aim_list(Listing request, out, str name) except -1
cdef Buffer apart_from_outs(Listing request, Buffer pickled)
