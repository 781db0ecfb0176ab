"""Copies a datatype's items to and from a run of bytes."""

from libc.stdint cimport int64_t

from ucomm.core.buffers.buffer cimport Buffer
from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._datatype.msgbuffer cimport Span, copy_packed
from ucomm.MPI._datatype.msgspec cimport parse_blocks
from ucomm.MPI._datatype.typemap cimport TypeMap

from ucomm.MPI._base import constants
from ucomm.MPI._base.errors import failure, text_of
from ucomm.MPI._datatype import external32


cdef Span bytes_of(memory, bint writable):
    return parse_blocks((memory, "B"), writable, 1)


cdef Span items_of(Handle datatype, str call, memory, bint writable):
    """As many as fit the buffer, unless that comes with a count."""
    cdef TypeMap typemap = datatype._live(call)
    if isinstance(memory, (list, tuple)):
        return parse_blocks(memory, writable, 1)
    if not typemap.committed:
        raise failure(constants.ERR_TYPE, f"{call}: the datatype still needs Commit()")
    cdef Span span = bytes_of(memory, writable)
    span.count = span.count // typemap.extent if typemap.extent > 0 else 0
    span.typemap = typemap
    return span


cdef Span stretch_of(str call, memory, int64_t position, nbytes, bint writable):
    cdef Span span = bytes_of(memory[0] if isinstance(memory, (list, tuple)) else memory, writable)
    if position < 0:
        raise failure(constants.ERR_ARG, f"{call}: the position {position} is negative")
    if nbytes > span.count - position:
        raise failure(
            constants.ERR_TRUNCATE,
            f"{call}: {nbytes} bytes from position {position} exceed a buffer of {span.count}")
    span.base, span.count = span.base + position, nbytes
    return span


cdef int copy_items(Span target, Span source) except -1:
    cdef Buffer written = target.items(0, target.count), read = source.items(0, source.count)
    return copy_packed(&written.part, &read.part)


cdef object size_of(str call, int64_t count, size):
    if count < 0:
        raise failure(constants.ERR_COUNT, f"{call}: the count {count} is negative")
    return count * size


cdef str require_external32(str call, datarep):
    if text_of(f"{call}: datarep", datarep) != "external32":
        raise failure(
            constants.ERR_UNSUPPORTED_DATAREP, f"{call}: datarep is {datarep!r}, not 'external32'")
    return call


def pack(Handle datatype, inbuf, outbuf, int64_t position):
    cdef Span items = items_of(datatype, "Pack", inbuf, False)
    nbytes = size_of("Pack", items.count, items.typemap.size)
    copy_items(stretch_of("Pack", outbuf, position, nbytes, True), items)
    return position + nbytes


def unpack(Handle datatype, inbuf, int64_t position, outbuf):
    cdef Span items = items_of(datatype, "Unpack", outbuf, True)
    nbytes = size_of("Unpack", items.count, items.typemap.size)
    copy_items(items, stretch_of("Unpack", inbuf, position, nbytes, False))
    return position + nbytes


def pack_size(Handle datatype, int64_t count):
    return size_of("Pack_size", count, datatype._live("Pack_size").size)


def pack_external(Handle datatype, datarep, inbuf, outbuf, int64_t position):
    call = require_external32("Pack_external", datarep)
    cdef Span items = items_of(datatype, call, inbuf, False)
    packed = external32.convert(items.typemap, items.pack(), to_external=True)
    stretch_of(call, outbuf, position, packed.size, True).unpack(packed)
    return position + packed.size


def unpack_external(Handle datatype, datarep, inbuf, int64_t position, outbuf):
    call = require_external32("Unpack_external", datarep)
    cdef Span items = items_of(datatype, call, outbuf, True)
    nbytes = size_of(call, items.count, external32.size_of(items.typemap))
    packed = stretch_of(call, inbuf, position, nbytes, False).pack()
    items.unpack(external32.convert(items.typemap, packed, to_external=False))
    return position + nbytes


def pack_external_size(Handle datatype, datarep, int64_t count):
    call = require_external32("Pack_external_size", datarep)
    return size_of(call, count, external32.size_of(datatype._live(call)))
