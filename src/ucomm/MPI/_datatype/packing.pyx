"""Copies a datatype's items to and from a run of bytes."""

cimport cython
from libc.stdint cimport int64_t

from ucomm.core.datatype.view cimport BufferView
from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._datatype.msgbuffer cimport (
    MessageSpec, copy_packed, describe_items, pack_items, unpack_items)
from ucomm.MPI._datatype.msgspec cimport parse_message
from ucomm.MPI._datatype.typemap cimport TypeMap

from ucomm.MPI._base import constants
from ucomm.MPI._base.errors import failure, text_of
from ucomm.MPI._datatype import external32


@cython.final
cdef class Items:
    """A parsed buffer argument as an object: ``count`` items of ``typemap``."""

    cdef MessageSpec message
    cdef object owner

    def __cinit__(self, spec, bint writable):
        self.owner = parse_message(&self.message, spec, writable, 1)

    @property
    def count(self):
        return self.message.count

    @property
    def typemap(self):
        return <TypeMap>self.message.typemap

    def pack(self):
        """Return the items' bytes, one after another, as a new array."""
        return pack_items(&self.message, self.owner)

    def unpack(self, packed):
        """Fill the first items from such bytes."""
        unpack_items(&self.message, self.owner, packed)


cdef Items items_of(Handle datatype, str call, memory, bint writable):
    """Return as many items as fit the buffer, unless that comes with a count."""
    cdef TypeMap typemap = datatype._live(call)
    if isinstance(memory, (list, tuple)):
        return Items(memory, writable)
    if not typemap.committed:
        raise failure(constants.ERR_TYPE, f"{call}: the datatype still needs Commit()")
    cdef Items items = Items((memory, 0, datatype), writable)
    if typemap.extent > 0:
        items.message.count = (items.message.high - items.message.low) // typemap.extent
    return items


cdef Items bytes_at(str call, memory, int64_t position, nbytes, bint writable):
    cdef Items run = Items(
        (memory[0] if isinstance(memory, (list, tuple)) else memory, "B"), writable)
    if position < 0:
        raise failure(constants.ERR_ARG, f"{call}: the position {position} is negative")
    if nbytes > run.count - position:
        raise failure(
            constants.ERR_TRUNCATE,
            f"{call}: {nbytes} bytes from position {position} exceed a buffer of {run.count}")
    run.message.base += position
    run.message.count = nbytes
    return run


cdef int copy_items(Items target, Items source) except -1:
    cdef BufferView written, read
    _kept = (describe_items(&written, &target.message, target.owner, 0, target.message.count),
             describe_items(&read, &source.message, source.owner, 0, source.message.count))
    return copy_packed(&written, &read)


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
    cdef Items items = items_of(datatype, "Pack", inbuf, False)
    nbytes = size_of("Pack", items.count, items.typemap.size)
    copy_items(bytes_at("Pack", outbuf, position, nbytes, True), items)
    return position + nbytes


def unpack(Handle datatype, inbuf, int64_t position, outbuf):
    cdef Items items = items_of(datatype, "Unpack", outbuf, True)
    nbytes = size_of("Unpack", items.count, items.typemap.size)
    copy_items(items, bytes_at("Unpack", inbuf, position, nbytes, False))
    return position + nbytes


def pack_size(Handle datatype, int64_t count):
    return size_of("Pack_size", count, datatype._live("Pack_size").size)


def pack_external(Handle datatype, datarep, inbuf, outbuf, int64_t position):
    call = require_external32("Pack_external", datarep)
    cdef Items items = items_of(datatype, call, inbuf, False)
    packed = external32.convert(items.typemap, items.pack(), to_external=True)
    bytes_at(call, outbuf, position, packed.size, True).unpack(packed)
    return position + packed.size


def unpack_external(Handle datatype, datarep, inbuf, int64_t position, outbuf):
    call = require_external32("Unpack_external", datarep)
    cdef Items items = items_of(datatype, call, outbuf, True)
    nbytes = size_of(call, items.count, external32.size_of(items.typemap))
    packed = bytes_at(call, inbuf, position, nbytes, False).pack()
    items.unpack(external32.convert(items.typemap, packed, to_external=False))
    return position + nbytes


def pack_external_size(Handle datatype, datarep, int64_t count):
    call = require_external32("Pack_external_size", datarep)
    return size_of(call, count, external32.size_of(datatype._live(call)))
