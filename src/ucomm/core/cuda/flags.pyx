"""Flags in host shared memory, by which the streams of different processes wait for each other.

Writing or waiting for one runs no kernel, so the GPU need not switch to that process. A flag has 64
bits. Streams write the low half, and wait until the whole is at least some value. So once the CPU
has *poisoned* a flag, by setting its high half, no wait for it blocks again.

Each use of a slot has a higher value than the last, so nothing is reset. A graph replays constants,
so there the value is 1, and the waiter resets the flag. Callers have the context current.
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
    SLOTS = 1024  # of a page, whose first only names the process
    AT_LEAST = 0  # as a wait's flags
    SLOTS_TRIED = 4

cdef uint64_t process = int.from_bytes(os.urandom(8))
cdef int64_t serial = 0
cdef dict pages = {}  # by process and identity. They are few and small, and are kept for good.
cdef object page_lock = threading.Lock()
cdef tuple used = (deque(), deque())  # for ordinary calls, and for graphs
cdef list unused = []


cdef uint64_t this_process() noexcept:
    return process


@cython.final
cdef class Flags:
    """One of this process's slots."""


cdef size_t register(SharedMemory memory, uint64_t owner) except 0:
    """Make a page reachable by streams, and return its address for them."""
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
    cdef SharedMemory memory = SharedMemory(SLOTS * sizeof(Slot))
    cdef Slot* on_device = <Slot*>register(memory, process)
    cdef Flags flags
    cdef int index
    (<uint64_t*>memory.data)[0] = process
    for index in range(1, SLOTS):
        flags = Flags.__new__(Flags)
        flags.slot, flags.on_device = <Slot*>memory.data + index, on_device + index
        flags.ticket = Ticket(process, 0, memory.identity, index, 0, 0)
        unused.append(flags)
    return 0


cdef Flags take_flags(bint for_graph):
    global serial
    cdef Flags flags = None
    free = used[for_graph]
    for _ in range(min(len(free), <int>SLOTS_TRIED)):
        flags = free.popleft()
        if for_graph or not flags.is_written or is_set(&flags.slot.ready, flags.ticket.value):
            break
        free.append(flags)  # that write could land after the next use's
        flags = None
    if flags is None:
        while not unused:
            add_page()
        flags = unused.pop()
    if for_graph:
        memset(flags.slot, 0, sizeof(Slot))
    serial += 1
    flags.slot.claim = flags.ticket.serial = serial
    flags.ticket.value = 1 if for_graph else flags.ticket.value + 1
    flags.for_graph, flags.is_written = for_graph, False
    return flags


cdef int give_back_flags(Flags flags) except -1:
    """A slot that has seen a failure is never used again."""
    cdef Slot* slot = flags.slot
    if not (slot.failure or slot.owner_faulted or is_poisoned(&slot.ready)
            or is_poisoned(&slot.done) or flags.ticket.value == INT32_MAX):
        used[flags.for_graph].append(flags)
    return 0


cdef bint find_slot(const Ticket* ticket, Slot** slot, Slot** on_device) except -1:
    """Map another rank's slot. False if this process cannot share memory with that one."""
    cdef SharedMemory memory
    key = ticket.process, ticket.page
    if key not in pages:
        with page_lock:
            if key not in pages:
                try:
                    memory = SharedMemory(SLOTS * sizeof(Slot), ticket.page)
                except MemoryError:
                    return False
                if (<uint64_t*>memory.data)[0] != ticket.process:  # of another IPC namespace
                    return False
                register(memory, ticket.process)
    memory, address = pages[key]
    slot[0] = <Slot*>memory.data + ticket.index
    on_device[0] = <Slot*><size_t>address + ticket.index
    return address != 0 and 0 < ticket.index < SLOTS


cdef int write_flag(void* stream, int64_t* flag, uint32_t value) except -1:
    cdef int status
    with nogil:  # a stream whose queue is full keeps its caller waiting
        status = cuda.write_value(stream, flag, value, 0)
    return require(status, "cuStreamWriteValue32")


cdef int wait_for_flag(void* stream, int64_t* flag, uint32_t value, bint resets) except -1:
    cdef int status
    with nogil:
        status = cuda.wait_for_value(stream, flag, value, AT_LEAST)
    require(status, "cuStreamWaitValue64")
    return write_flag(stream, flag, 0) if resets else 0
