"""Finds device memory for an exchange's incoming parts, where some rank does not know their sizes.

The ranks first run the same exchange on the host, with each part's descriptor in its place.
"""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.ref cimport Py_INCREF
from libc.string cimport memcpy, memset

from ucomm.collectives.base.queue cimport NOBODY
from ucomm.collectives.base.signature cimport SETUP
from ucomm.collectives.tasks.request cimport Exchange, incoming
from ucomm.core.buffers.buffer cimport Buffer, new_room
from ucomm.core.datatype.view cimport (
    ON_DEVICE, Descriptor, Part, copy_descriptor, describe_bytes, fits, make_room, release_part,
    take_over)


@cython.final
cdef class DescriptorExchange(Exchange):
    """A data movement on the host that sends each block's descriptor in place of its data."""

    cdef bytes table  # a descriptor for each outgoing block, and then for each incoming one

    cdef object settle(self):
        self.raise_failure()


cdef Exchange descriptor_exchange(Exchange request):
    """Return the request that exchanges the descriptors of this request's blocks."""
    cdef DescriptorExchange step = DescriptorExchange.__new__(DescriptorExchange)
    cdef int sends = request.state.sends
    cdef Part* original
    cdef Part* part
    cdef int index
    step.open(request.team, SETUP, request.family, sends, request.state.receives,
              request.task.signature.root)
    step.state.by_occurrence, step.part_bytes = request.state.by_occurrence, sizeof(Descriptor)
    step.table = PyBytes_FromStringAndSize(NULL, step.state.capacity * sizeof(Descriptor))
    cdef Descriptor* table = <Descriptor*><char*>step.table
    memset(table, 0, len(step.table))
    for index in range(step.state.capacity):
        original, part = &request.state.parts[index], &step.state.parts[index]
        if index < sends:
            copy_descriptor(&table[index], &original.descriptor)
        describe_bytes(part, <char*>&table[index], sizeof(Descriptor))
        part.peer, part.position = original.peer, original.position
    return step


cdef bytes allocate_receives(Exchange request, Exchange described):
    """Allocate device arrays for the incoming blocks that fit no receive buffer.

    Returns what ``restore_receives`` needs. If an allocation fails, nothing changes and the result
    is None. The host's algorithm then fails to allocate likewise, and receives into host memory.
    """
    cdef Descriptor* table = <Descriptor*><char*>(<DescriptorExchange>described).table
    cdef Descriptor* arriving = table + request.state.sends
    cdef int count = request.state.receives
    cdef Part* parts = request.state.parts + request.state.sends
    cdef int index
    cdef bytes in_order = b"".join([
        (<char*>&arriving[incoming(request, index) - parts])[:sizeof(Descriptor)]
        for index in range(count)])
    cdef dict new_buffers = {}
    cdef Buffer buffer
    try:
        request.lay_out(<const Descriptor*><const char*>in_order)
        for index in range(count):
            if parts[index].peer != NOBODY and not fits(&parts[index], &arriving[index]) and (
                    arriving[index].nbytes or arriving[index].flags & ON_DEVICE):
                new_buffers[index] = new_room(&arriving[index], request.destination)
    except Exception:
        return None
    cdef bytes saved = (<char*>parts)[:count * sizeof(Part)]
    for index in range(count):
        if index in new_buffers:
            buffer = new_buffers[index]
            Py_INCREF(buffer.resident)  # which the part now owns
            take_over(&parts[index], &buffer.part, &arriving[index])
        elif parts[index].peer != NOBODY and not make_room(&parts[index], &arriving[index]):
            raise MemoryError()
    return saved


cdef void restore_receives(Exchange request, bytes saved) noexcept:
    """Undo ``allocate_receives``, because the call falls back to the host after all."""
    cdef Part* parts = request.state.parts + request.state.sends
    cdef int index
    for index in range(request.state.receives):
        release_part(&parts[index])
    memcpy(parts, <const char*>saved, len(saved))
