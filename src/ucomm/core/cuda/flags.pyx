"""Flags in host shared memory, with which the CUDA streams of different processes synchronize.

A stream sets a flag with cuStreamWriteValue32 and waits for one with cuStreamWaitValue64. Neither
runs a kernel, so the GPU need not switch to that process. Streams write only the low half of a
flag, and wait until all 64 bits are at least some value. So the CPU can release every present and
future waiter by setting the high half, which is called *poisoning* the flag.

Each use of a slot has a higher value than the last, so flags need no reset. A CUDA graph replays
constants, so there the value is always 1, and the waiter resets the flag.

The context must be current in all calls.
"""

cimport cython
from libc.stdint cimport INT32_MAX, int64_t, uint32_t, uint64_t
from libc.string cimport memset

from ucomm.core.cuda.driver cimport PORTABLE_AND_MAPPED, cuda, require
from ucomm.core.sys.shared_memory cimport SharedMemory

import os
import threading
from collections import deque

cdef enum:
    SLOTS = 1024  # per page; the first holds only the id of the owning process
    AT_LEAST = 0  # CU_STREAM_WAIT_VALUE_GEQ
    SLOTS_TRIED = 4  # released slots to look at before taking a new one

cdef uint64_t process = int.from_bytes(os.urandom(8))
cdef int64_t serial = 0
# (memory, device address) by process and segment id. They are few and small, so none is freed.
cdef dict pages = {}
cdef object page_lock = threading.Lock()
cdef tuple used = (deque(), deque())  # released slots: of ordinary calls, and of graphs
cdef list unused = []  # slots that have never been used


cdef uint64_t this_process() noexcept:
    """Return a random number that identifies this process, even across PID namespaces."""
    return process


@cython.final
cdef class OwnedSlot:
    """A flag slot that this process owns, from ``acquire_flags``."""


cdef size_t register(SharedMemory memory, uint64_t owner) except 0:
    """Register a page with the driver, and return the address at which streams see it."""
    cdef char* on_device
    cdef int status
    with nogil:
        status = cuda.register_host(memory.data, memory.nbytes, PORTABLE_AND_MAPPED)
    require(status, "cuMemHostRegister")
    status = cuda.device_pointer(&on_device, memory.data, 0)
    pages[owner, memory.identity] = memory, 0 if status else <size_t>on_device  # it is pinned now
    require(status, "cuMemHostGetDevicePointer")
    return <size_t>on_device


cdef int add_page() except -1:
    cdef SharedMemory memory = SharedMemory(SLOTS * sizeof(FlagSlot))
    cdef FlagSlot* on_device = <FlagSlot*>register(memory, process)
    cdef OwnedSlot flags
    cdef int index
    (<uint64_t*>memory.data)[0] = process
    for index in range(1, SLOTS):
        flags = OwnedSlot.__new__(OwnedSlot)
        flags.slot, flags.on_device = <FlagSlot*>memory.data + index, on_device + index
        flags.ref = SlotRef(process, 0, memory.identity, index, 0, 0)
        unused.append(flags)
    return 0


cdef OwnedSlot acquire_flags(bint for_graph):
    """Take a slot for one use, with a new serial number and flag value."""
    global serial
    cdef OwnedSlot flags = None
    free = used[for_graph]
    for _ in range(min(len(free), <int>SLOTS_TRIED)):
        flags = free.popleft()
        if for_graph or not flags.is_written or is_set(&flags.slot.ready, flags.ref.value):
            break
        free.append(flags)  # that write could come after the next use's
        flags = None
    if flags is None:
        while not unused:
            add_page()
        flags = unused.pop()
    if for_graph:
        memset(flags.slot, 0, sizeof(FlagSlot))
    serial += 1
    flags.slot.claim = flags.ref.serial = serial
    flags.ref.value = 1 if for_graph else flags.ref.value + 1
    flags.for_graph, flags.is_written = for_graph, False
    return flags


cdef int release_flags(OwnedSlot flags) except -1:
    """Make a slot available again, unless it has seen a failure or its values have run out."""
    cdef FlagSlot* slot = flags.slot
    if not (slot.failure or slot.owner_faulted or is_poisoned(&slot.ready)
            or is_poisoned(&slot.done) or flags.ref.value == INT32_MAX):
        used[flags.for_graph].append(flags)
    return 0


cdef bint find_slot(const SlotRef* ref, FlagSlot** slot, FlagSlot** on_device) except -1:
    """Map another rank's slot. False if this process cannot share memory with that one."""
    cdef SharedMemory memory
    key = ref.process, ref.page
    if key not in pages:
        with page_lock:
            if key not in pages:
                try:
                    memory = SharedMemory(SLOTS * sizeof(FlagSlot), ref.page)
                except MemoryError:
                    return False
                if (<uint64_t*>memory.data)[0] != ref.process:  # of another IPC namespace
                    return False
                register(memory, ref.process)
    memory, address = pages[key]
    slot[0] = <FlagSlot*>memory.data + ref.index
    on_device[0] = <FlagSlot*><size_t>address + ref.index
    return address != 0 and 0 < ref.index < SLOTS


cdef int write_flag(void* stream, int64_t* flag, uint32_t value) except -1:
    """Enqueue a write of the value to the flag, which is a device address."""
    cdef int status
    with nogil:  # the call blocks while the stream's queue is full
        status = cuda.write_value(stream, flag, value, 0)
    return require(status, "cuStreamWriteValue32")


cdef int wait_for_flag(void* stream, int64_t* flag, uint32_t value, bint resets) except -1:
    """Enqueue a wait until the flag reaches the value; if ``resets``, then a write of 0."""
    cdef int status
    with nogil:
        status = cuda.wait_for_value(stream, flag, value, AT_LEAST)
    require(status, "cuStreamWaitValue64")
    return write_flag(stream, flag, 0) if resets else 0
