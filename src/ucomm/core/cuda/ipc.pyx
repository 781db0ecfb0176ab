"""Shares device memory between processes with CUDA IPC.

An *offer* lists views of a rank's arrays, with an IPC handle for each allocation that they lie in.
The receiver of the offer maps those. Opening a handle takes hundreds of microseconds, so mappings
are cached. But a mapping pins memory even after its owner has freed it, so the cache is limited in
size, and closes what has been idle for half a second.

The context must be current in all calls.
"""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from ucomm.core.cuda.device_ops cimport Strided, describe_run, describe_strided
from ucomm.core.cuda.driver cimport LAZY_PEER_ACCESS, Device, cuda, enter_context, leave_context
from ucomm.core.cuda.pointer_info cimport describe_allocation
from ucomm.core.datatype.view cimport BufferView, DeviceAllocation, MemInfo
from ucomm.core.sys.system cimport now

from ucomm.core.cuda import housekeeping

cdef enum:
    IDLE_SHARE = 8  # idle mappings hold at most 1 / IDLE_SHARE of a device's memory
    MAX_IDLE = 1024
    CACHED_EXPORTS = 4096

cdef double IDLE_SECONDS = 0.5

# The start of an encoded offer: how many exports follow it, and then how many views.
cdef struct OfferHeader:
    int exports
    int views

cdef dict exported = {}  # an encoded IpcExport by buffer id; None if the driver refused
cdef dict mapped = {}  # mappings by (owning process, its buffer id, our device)
cdef dict idle = {}  # those without users, oldest first
cdef int64_t idle_bytes = 0


@cython.final
cdef class IpcMapping:
    """An allocation of another process, mapped on one of our devices."""

    cdef Device device
    cdef tuple key  # in `mapped`
    cdef char* start  # our address of it
    cdef DeviceAllocation original  # as its owner sees it
    cdef int users
    cdef double idle_since


cdef void close(IpcMapping mapping) noexcept:
    """Close an idle mapping. Errors are ignored, as they mean a faulted or destroyed context."""
    global idle_bytes
    del idle[mapping.key], mapped[mapping.key]
    idle_bytes -= mapping.original.nbytes
    with nogil:
        if enter_context(mapping.device.gpu):
            cuda.ipc_close(mapping.start)
            leave_context()


cdef inline bint is_over_limit(Device device) noexcept:
    return len(idle) > MAX_IDLE or idle_bytes > device.gpu.total_bytes // IDLE_SHARE


def close_idle():
    """Housekeeping task: close old or surplus idle mappings. Returns whether any remain."""
    cdef IpcMapping oldest
    while idle:
        oldest = next(iter(idle.values()))
        if now() < oldest.idle_since + IDLE_SECONDS and not is_over_limit(oldest.device):
            return True
        close(oldest)
    return False


cdef IpcMapping open_mapping(Device device, uint64_t process, const IpcExport* export):
    """Open an IPC handle; None if the driver refuses."""
    cdef IpcMapping mapping
    cdef char* start = export.allocation.start
    cdef int status
    for mapping in list(idle.values()):  # a stale mapping of the same addresses would make it fail
        if (mapping.key[0] == process and idle.get(mapping.key) is mapping
                and mapping.original.start < start + export.allocation.nbytes
                and start < mapping.original.start + mapping.original.nbytes):
            close(mapping)
    mapping = IpcMapping.__new__(IpcMapping)
    mapping.device, mapping.original = device, export.allocation
    with nogil:
        status = cuda.ipc_open(&mapping.start, export.handle, LAZY_PEER_ACCESS)
    return None if status else mapping


cdef IpcMapping use_mapping(Device device, uint64_t process, const IpcExport* export):
    """Return the mapping of an allocation, from the cache if possible, and count one more user."""
    global idle_bytes
    cdef tuple key = (process, export.allocation.identity, device)
    cdef IpcMapping mapping = mapped.get(key)
    cdef IpcMapping opened = None
    if mapping is None:
        opened = open_mapping(device, process, export)
        if opened is None:
            return None
        opened.key = key
        mapping = mapped.setdefault(key, opened)
    if idle.pop(key, None) is not None:
        idle_bytes -= mapping.original.nbytes
    mapping.users += 1
    if opened is not None and opened is not mapping:  # another thread was quicker
        with nogil:
            cuda.ipc_close(opened.start)
    return mapping


cdef bytes export_of(Device device, MemInfo* mem_info, const char* pointer):
    """Return the encoded export of the allocation around ``pointer``; None if it has none."""
    cdef IpcExport export
    if not mem_info.shareable:
        return None
    if mem_info.allocation.identity == 0:
        describe_allocation(&mem_info.allocation, pointer)
    if mem_info.allocation.nbytes > device.gpu.total_bytes // IDLE_SHARE:
        return None  # the cache could not keep it
    identity = mem_info.allocation.identity
    if identity not in exported:
        if len(exported) >= CACHED_EXPORTS:
            exported.clear()
        export.allocation = mem_info.allocation
        exported[identity] = None if cuda.ipc_get_handle(
            &export.handle, export.allocation.start) else (<char*>&export)[:sizeof(IpcExport)]
    return exported[identity]


cdef IpcView* append(IpcOffer offer, int count) except NULL:
    """Grow an offer by ``count`` views, and return the first of them."""
    cdef IpcView* views = offer.views
    if offer.count + count >= offer.capacity:
        views = <IpcView*>PyMem_Realloc(views, 2 * (offer.count + count + 1) * sizeof(IpcView))
        if views == NULL:
            raise MemoryError()
        offer.views, offer.capacity = views, 2 * (offer.count + count + 1)
    offer.count += count
    return views + offer.count - count


cdef int export_index(IpcOffer offer, MemInfo* mem_info, const char* pointer) except -2:
    """Return the index of an allocation in the offer's exports, adding it if it is new."""
    if offer.is_local:
        return -1
    number = offer.indices.get(mem_info.allocation.identity)
    if number is None:
        export = export_of(offer.device, mem_info, pointer)
        if export is None:
            raise BufferError("this device memory cannot be exported")
        number = offer.indices[mem_info.allocation.identity] = len(offer.exports)
        offer.exports.append(export)
    return number


@cython.final
cdef class IpcOffer:
    """A list of views of one rank's arrays. Once opened, it has this process's addresses."""

    def __dealloc__(self):
        PyMem_Free(self.views)

    cdef bint can_offer(self, const BufferView* view) except -1:
        """Whether ``add`` can take this nonempty array. If not, offer a copy in a pool block."""
        cdef Strided strided
        cdef MemInfo* mem_info = view.mem_info
        if mem_info.mixed or mem_info.piece_count or not describe_strided(&strided, view):
            return False
        return self.is_local or export_of(self.device, mem_info, strided.base) is not None

    cdef IpcView* add(self, const BufferView* view) except NULL:
        cdef Strided strided
        describe_strided(&strided, view)
        cdef IpcView* offered = self.add_run(view.mem_info, strided.base, view.descriptor.nbytes)
        offered.strided = strided
        return offered

    cdef IpcView* add_run(self, MemInfo* mem_info, char* data, int64_t nbytes) except NULL:
        """Add a contiguous range. The view that is returned is valid until the next is added."""
        cdef int allocation = export_index(self, mem_info, data) if nbytes else -1
        cdef IpcView* view = append(self, 1)
        describe_run(&view.strided, data, nbytes)
        view.nbytes, view.allocation = nbytes, allocation
        view.peer = view.position = view.is_output = 0
        return view

    cdef bytes encode(self):
        cdef OfferHeader header = OfferHeader(len(self.exports), self.count)
        return b"".join([
            (<char*>&header)[:sizeof(OfferHeader)], *self.exports,
            (<char*>self.views)[:self.count * sizeof(IpcView)] if self.count else b""])

    cdef int release(self) except -1:
        """Stop using an opened offer's mappings, once its work has finished or will never run."""
        global idle_bytes
        cdef IpcMapping mapping
        cdef list mappings = self.mappings
        self.mappings = None
        if not mappings:
            return 0
        for mapping in mappings:
            mapping.users -= 1
            if mapping.users == 0:
                mapping.idle_since = now()
                idle[mapping.key] = mapping
                idle_bytes += mapping.original.nbytes
        housekeeping.schedule(close_idle, is_over_limit(self.device))
        return 0


cdef IpcOffer new_offer(Device device, bint is_local):
    """Create an empty offer.

    ``is_local`` says that it is for this process, and needs no handles.
    """
    cdef IpcOffer offer = IpcOffer.__new__(IpcOffer)
    offer.device, offer.is_local, offer.exports = device, is_local, []
    if not is_local:
        offer.indices = {}
    return offer


cdef IpcOffer open_offer(Device device, uint64_t process, const char* encoded):
    """Decode and map an offer of that process; None if the driver refuses. Release it after use."""
    cdef IpcOffer offer = IpcOffer.__new__(IpcOffer)
    cdef OfferHeader header
    cdef IpcExport export
    cdef IpcMapping mapping
    cdef IpcView* view
    cdef int index
    memcpy(&header, encoded, sizeof(OfferHeader))
    encoded += sizeof(OfferHeader)
    offer.device, offer.mappings = device, []
    memcpy(append(offer, header.views), encoded + header.exports * sizeof(IpcExport),
           header.views * sizeof(IpcView))
    for index in range(header.exports):
        memcpy(&export, encoded + index * sizeof(IpcExport), sizeof(IpcExport))
        mapping = use_mapping(device, process, &export)
        if mapping is None:
            offer.release()
            return None
        offer.mappings.append(mapping)
    for index in range(offer.count):
        view = &offer.views[index]
        if view.allocation >= 0:
            mapping = offer.mappings[view.allocation]
            view.strided.base = mapping.start + (view.strided.base - mapping.original.start)
    return offer
