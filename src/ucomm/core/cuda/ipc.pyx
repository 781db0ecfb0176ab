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

from ucomm.core.cuda.driver cimport Device, cuda, enter, leave
from ucomm.core.cuda.launches cimport Strided, describe_run, describe_strided
from ucomm.core.cuda.pointer_info cimport describe_allocation
from ucomm.core.datatype.view cimport DeviceAllocation, Part, Residence
from ucomm.core.sys.system cimport now

from ucomm.core.cuda import housekeeping

cdef enum:
    LAZY_PEER_ACCESS = 1  # CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
    IDLE_SHARE = 8  # idle mappings hold at most 1 / IDLE_SHARE of a device's memory
    MOST_IDLE = 1024
    CACHED_EXPORTS = 4096

cdef double IDLE_SECONDS = 0.5

# The start of an encoded offer: how many exports follow it, and then how many views.
cdef struct Heading:
    int exports
    int views

cdef dict exported = {}  # an encoded IpcExport by buffer id; None if the driver refused
cdef dict mapped = {}  # mappings by (owning process, its buffer id, our device)
cdef dict idle = {}  # those without users, oldest first
cdef int64_t idle_bytes = 0


@cython.final
cdef class Mapping:
    """An allocation of another process, mapped on one of our devices."""

    cdef Device device
    cdef tuple key  # in `mapped`
    cdef char* start  # our address of it
    cdef DeviceAllocation original  # as its owner sees it
    cdef int users
    cdef double idle_since


cdef void close(Mapping mapping) noexcept:
    """Close an idle mapping. Errors are ignored, as they mean a faulted or destroyed context."""
    global idle_bytes
    del idle[mapping.key], mapped[mapping.key]
    idle_bytes -= mapping.original.nbytes
    with nogil:
        if enter(mapping.device.gpu):
            cuda.close_memory(mapping.start)
            leave()


cdef inline bint is_over_limit(Device device) noexcept:
    return len(idle) > MOST_IDLE or idle_bytes > device.gpu.total_bytes // IDLE_SHARE


def close_idle():
    """Housekeeping task: close old or surplus idle mappings. Returns whether any remain."""
    cdef Mapping oldest
    while idle:
        oldest = next(iter(idle.values()))
        if now() < oldest.idle_since + IDLE_SECONDS and not is_over_limit(oldest.device):
            return True
        close(oldest)
    return False


cdef Mapping open_mapping(Device device, uint64_t process, const Export* export):
    """Open an IPC handle; None if the driver refuses."""
    cdef Mapping mapping
    cdef char* start = export.allocation.start
    cdef int status
    for mapping in list(idle.values()):  # a stale mapping of the same addresses would make it fail
        if (mapping.key[0] == process and idle.get(mapping.key) is mapping
                and mapping.original.start < start + export.allocation.nbytes
                and start < mapping.original.start + mapping.original.nbytes):
            close(mapping)
    mapping = Mapping.__new__(Mapping)
    mapping.device, mapping.original = device, export.allocation
    with nogil:
        status = cuda.open_memory(&mapping.start, export.handle, LAZY_PEER_ACCESS)
    return None if status else mapping


cdef Mapping use_mapping(Device device, uint64_t process, const Export* export):
    """Return the mapping of an allocation, from the cache if possible, and count one more user."""
    global idle_bytes
    cdef tuple key = (process, export.allocation.identity, device)
    cdef Mapping mapping = mapped.get(key)
    cdef Mapping opened = None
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
            cuda.close_memory(opened.start)
    return mapping


cdef bytes export_of(Device device, Residence* residence, const char* pointer):
    """Return the encoded export of the allocation around ``pointer``; None if it has none."""
    cdef Export export
    if not residence.shareable:
        return None
    if residence.allocation.identity == 0:
        describe_allocation(&residence.allocation, pointer)
    if residence.allocation.nbytes > device.gpu.total_bytes // IDLE_SHARE:
        return None  # the cache could not keep it
    identity = residence.allocation.identity
    if identity not in exported:
        if len(exported) >= CACHED_EXPORTS:
            exported.clear()
        export.allocation = residence.allocation
        exported[identity] = None if cuda.export_memory(
            &export.handle, export.allocation.start) else (<char*>&export)[:sizeof(Export)]
    return exported[identity]


cdef View* append(Offer offer, int count) except NULL:
    """Grow an offer by ``count`` views, and return the first of them."""
    cdef View* views = offer.views
    if offer.count + count >= offer.capacity:
        views = <View*>PyMem_Realloc(views, 2 * (offer.count + count + 1) * sizeof(View))
        if views == NULL:
            raise MemoryError()
        offer.views, offer.capacity = views, 2 * (offer.count + count + 1)
    offer.count += count
    return views + offer.count - count


cdef int number_of(Offer offer, Residence* residence, const char* pointer) except -2:
    """Return the index of an allocation in the offer's exports, adding it if it is new."""
    if offer.is_local:
        return -1
    number = offer.numbers.get(residence.allocation.identity)
    if number is None:
        export = export_of(offer.device, residence, pointer)
        if export is None:
            raise BufferError("this device memory cannot be exported")
        number = offer.numbers[residence.allocation.identity] = len(offer.exports)
        offer.exports.append(export)
    return number


@cython.final
cdef class Offer:
    """A list of views of one rank's arrays. Once opened, it has this process's addresses."""

    def __dealloc__(self):
        PyMem_Free(self.views)

    cdef bint can_offer(self, const Part* part) except -1:
        """Whether ``add`` can take this nonempty array. If not, offer a copy in a pool block."""
        cdef Strided strided
        cdef Residence* residence = part.residence
        if residence.mixed or residence.piece_count or not describe_strided(&strided, part):
            return False
        return self.is_local or export_of(self.device, residence, strided.base) is not None

    cdef View* add(self, const Part* part) except NULL:
        cdef Strided strided
        describe_strided(&strided, part)
        cdef View* view = self.add_run(part.residence, strided.base, part.descriptor.nbytes)
        view.strided = strided
        return view

    cdef View* add_run(self, Residence* residence, char* data, int64_t nbytes) except NULL:
        """Add a contiguous range. The view that is returned is valid until the next is added."""
        cdef int allocation = number_of(self, residence, data) if nbytes else -1
        cdef View* view = append(self, 1)
        describe_run(&view.strided, data, nbytes)
        view.nbytes, view.allocation = nbytes, allocation
        view.peer = view.position = view.is_output = 0
        return view

    cdef bytes encode(self):
        cdef Heading heading = Heading(len(self.exports), self.count)
        return b"".join([
            (<char*>&heading)[:sizeof(Heading)], *self.exports,
            (<char*>self.views)[:self.count * sizeof(View)] if self.count else b""])

    cdef int release(self) except -1:
        """Stop using an opened offer's mappings, once its work has finished or will never run."""
        global idle_bytes
        cdef Mapping mapping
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


cdef Offer new_offer(Device device, bint is_local):
    """Create an empty offer.

    ``is_local`` says that it is for this process, and needs no handles.
    """
    cdef Offer offer = Offer.__new__(Offer)
    offer.device, offer.is_local, offer.exports = device, is_local, []
    if not is_local:
        offer.numbers = {}
    return offer


cdef Offer open_offer(Device device, uint64_t process, const char* encoded):
    """Decode and map an offer of that process; None if the driver refuses. Release it after use."""
    cdef Offer offer = Offer.__new__(Offer)
    cdef Heading heading
    cdef Export export
    cdef Mapping mapping
    cdef View* view
    cdef int index
    memcpy(&heading, encoded, sizeof(Heading))
    encoded += sizeof(Heading)
    offer.device, offer.mappings = device, []
    memcpy(append(offer, heading.views), encoded + heading.exports * sizeof(Export),
           heading.views * sizeof(View))
    for index in range(heading.exports):
        memcpy(&export, encoded + index * sizeof(Export), sizeof(Export))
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
