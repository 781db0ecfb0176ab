"""Unblocks a rank's shared-memory FIFOs after a peer has died while writing to one.

All ranks of a machine write to the same UCX FIFO of a receiver: each claims a slot, fills it, and
marks it as written. UCX reads in order, so it would wait for ever at a slot whose writer has died.
Such a *gap* is filled with an empty message.

A slot does not say who claimed it, and a live writer may be paused for any time. But a rank writes
only while it holds its engine's lock. So each live rank is first asked to take and release that
lock, which is called *quiescing* it. If the slot is still unwritten afterwards, its writer is dead.

Callers do not hold the engine's lock.
"""

from libc.stdint cimport INT64_MAX, int64_t, uint16_t, uint32_t, uint64_t, uint8_t
from libc.stdlib cimport calloc
from posix.unistd cimport close, geteuid, usleep

from ucomm.core.sys.sockets cimport (
    AF_UNIX, MSG_DONTWAIT, SOCK_CLOEXEC, SOCK_DGRAM, sendto, sockaddr, socket)
from ucomm.core.sys.system cimport full_fence, load_acquire
from ucomm.core.sys.threads cimport start_native_thread
from ucomm.core.transport.engine cimport Engine, lock, unlock, unlock_after_change
from ucomm.core.transport.protocol cimport CONTROL
from ucomm.core.transport.quiesce cimport answer_echoes, await_echo, await_echoes

import os

from ucomm.errors import ConfigError


# The control block of a UCX FIFO (uct_mm_fifo_ctl_t), whose layout `fifo_layout` has checked.
cdef struct QueueControl:
    int64_t claimed  # slots claimed so far; the top bit asks the next writer to signal
    uint32_t bell_length
    char bell[116]  # the address of the socket that wakes the reader
    int64_t released  # slots that may be reused; the reader may be further on

# An element of a UCX FIFO (uct_mm_fifo_element_t), followed by UCP's active message header.
cdef packed struct Slot:
    uint8_t flags
    uint8_t protocol
    uint16_t length
    char buffer[24]
    uint16_t handler  # the first field of an inline message
    uint16_t message_flags
    uint32_t header_length

cdef enum:
    ODD_LAP = 1  # a flag that writers flip on each lap, which marks the slot as written
    IN_THE_SLOT = 2  # a flag: the message is inline
    WHOLE_ACTIVE_MESSAGE = 23  # UCP_AM_ID_AM_SINGLE
    EMPTY_MESSAGE_BYTES = 8
    POLL_MICROSECONDS = 250000

# One of the engine's receive FIFOs.
cdef struct Queue:
    QueueControl* control
    char* slots
    int64_t stride  # bytes per slot
    int64_t size  # the number of slots, a power of two

# The slots of a FIFO that had been claimed at some moment.
cdef struct Stretch:
    Engine* engine
    Queue* queue
    int64_t end  # the number of the first slot that had not


cdef int keep_queues(Engine* engine, list queues) except -1:
    """Give the engine the FIFOs that ``fifo_layout`` has found."""
    cdef Queue* kept = <Queue*>calloc(len(queues) + 1, sizeof(Queue))
    cdef int index
    if kept == NULL:
        raise MemoryError()
    for index, (control, slots, stride, size) in enumerate(queues):
        kept[index] = Queue(<QueueControl*><size_t>control, <char*><size_t>slots, stride, size)
    engine.queues = kept
    engine.queue_count = len(queues)
    return 0


cdef Stretch claimed_by_now(Engine* engine, int index) noexcept nogil:
    """Return the slots claimed so far in one of the engine's FIFOs."""
    cdef Stretch stretch = Stretch(engine, <Queue*>engine.queues + index, 0)
    lock(engine)
    if engine.worker != NULL and index < engine.queue_count:
        stretch.end = load_acquire(&stretch.queue.control.claimed) & INT64_MAX
    unlock(engine)
    return stretch


cdef inline Slot* slot_at(const Queue* queue, int64_t number) noexcept nogil:
    return <Slot*>(queue.slots + number % queue.size * queue.stride)


cdef inline uint8_t lap_flag(const Queue* queue, int64_t number) noexcept nogil:
    return ODD_LAP if number & queue.size else 0


cdef int64_t first_gap(const Stretch* stretch) noexcept nogil:
    """Return the number of the first unwritten slot, or -1.

    The caller holds the engine's lock, so no slot is released and reused meanwhile.
    """
    cdef Queue* queue = stretch.queue
    cdef int64_t number
    if stretch.engine.worker != NULL:
        for number in range(queue.control.released, stretch.end):
            if slot_at(queue, number).flags & ODD_LAP != lap_flag(queue, number):
                return number
    return -1


cdef bint has_gap(void* argument) noexcept nogil:
    cdef Stretch* stretch = <Stretch*>argument
    lock(stretch.engine)
    cdef bint found = first_gap(stretch) >= 0
    unlock(stretch.engine)
    return found


cdef bint has_gaps(Engine* engine) noexcept nogil:
    """Whether any claimed slot is unwritten. Usually its writer is alive and about to finish."""
    cdef Stretch stretch
    cdef int index
    for index in range(engine.queue_count):
        stretch = claimed_by_now(engine, index)
        if has_gap(&stretch):
            return True
    return False


cdef bint is_abandoned(Stretch* stretch) noexcept nogil:
    """Quiesce every peer, and return whether a gap remains, which is then a dead writer's."""
    cdef Engine* engine = stretch.engine
    cdef uint64_t name
    cdef int slot
    for slot in range(engine.peer_count):
        lock(engine)
        name = 0 if engine.worker == NULL else engine.peers[slot].echo_name
        unlock(engine)
        if not await_echo(name, has_gap, stretch):
            return False
    return True


cdef void close_gaps(const Stretch* stretch) noexcept nogil:
    """Fill each unwritten slot with an empty message, and mark it as written."""
    cdef Slot* slot
    lock(stretch.engine)
    cdef int64_t number = first_gap(stretch)
    while number >= 0:
        slot = slot_at(stretch.queue, number)
        slot.protocol = WHOLE_ACTIVE_MESSAGE
        slot.length = EMPTY_MESSAGE_BYTES
        slot.handler = CONTROL  # which ignores a message that names no sender
        slot.message_flags = slot.header_length = 0
        full_fence()
        slot.flags = IN_THE_SLOT | lap_flag(stretch.queue, number)
        number = first_gap(stretch)
    unlock_after_change(stretch.engine)


cdef void mend_queues(Engine* engine) noexcept nogil:
    """Repair the engine's FIFOs. On return, every slot claimed before the call can be read."""
    cdef Stretch stretch
    cdef int index
    for index in range(engine.queue_count):
        stretch = claimed_by_now(engine, index)
        if is_abandoned(&stretch):
            close_gaps(&stretch)


cdef void ring_queues(Engine* engine) noexcept nogil:
    """Signal the FIFOs' wake-up sockets in place of a dead writer.

    UCX ignores an unused FIFO until its first writer signals, and that one may have died before it
    could.
    """
    cdef QueueControl* control
    cdef int index
    if engine.queue_count == 0:
        return
    cdef int ringer = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0)
    lock(engine)
    for index in range(0 if engine.worker == NULL else engine.queue_count):
        control = (<Queue*>engine.queues)[index].control
        sendto(ringer, b"", 1, MSG_DONTWAIT, <sockaddr*>control.bell, control.bell_length)
    unlock(engine)
    close(ringer)


# Engines without a table of peers, as those of memory handles. Nothing tells them of a death, or
# who writes to them. So they poll for gaps, and quiesce all such engines of this user.

cdef uint32_t FAMILY = 0x6b657973 ^ geteuid()  # the upper half of such engines' socket names


cdef int mend_without_peers(Engine* engine) except -1:
    """Start answering quiesce requests, and a thread that repairs the engine's FIFOs."""
    answer_echoes(engine, <uint64_t>FAMILY << 32 | <uint64_t>int.from_bytes(os.urandom(4)))
    if engine.queue_count and not start_native_thread(poll_queues, engine):
        raise ConfigError("this process cannot start another thread; raise `ulimit -u`")
    return 0


cdef void* poll_queues(void* argument) noexcept nogil:
    """Thread body: look for gaps four times a second, until the worker is destroyed."""
    cdef Engine* engine = <Engine*>argument
    cdef Stretch stretch
    cdef int64_t claimed, claimed_earlier = 0
    cdef int index
    while engine.worker != NULL:
        claimed = 0
        for index in range(engine.queue_count):
            stretch = claimed_by_now(engine, index)
            claimed += stretch.end
            usleep(POLL_MICROSECONDS)
            # Twice, since the kernel's list may skip a socket if another closes meanwhile.
            if has_gap(&stretch) and await_echoes(FAMILY, has_gap, &stretch) and await_echoes(
                    FAMILY, has_gap, &stretch):
                close_gaps(&stretch)
        if claimed != claimed_earlier:
            ring_queues(engine)  # in place of a writer that died before it could
        claimed_earlier = claimed
    return NULL
