"""The messages that a collective has under way. Callers hold the engine's lock."""

from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from ucomm.collectives.base.queue cimport EVERYONE, Queue, Task, disagree, fail
from ucomm.collectives.base.signature cimport Signature
from ucomm.core.datatype.view cimport Part, release_part
from ucomm.core.p2p.matching cimport (
    Message, find_message, prepare_transfer, start_receive, start_send, withdraw_receive)
from ucomm.core.sys.list cimport detach, insert_before
from ucomm.core.transport.context_ids cimport COLLECTIVE_BIT
from ucomm.core.transport.engine cimport (
    CANCELLED, DEVICE_FAILED, DISAGREED, DONE, GARBLED, NO_MEMORY, PEER_DEVICE_FAILED, PEER_FAILED,
    PENDING, Activity, Engine, is_pending)


cdef struct Leftover:  # the sends of a halted task, whose memory stays for good
    Activity activity
    Engine* engine
    const Run* run


cdef Run* add_run(Task* task, size_t size, int most_flights) noexcept nogil:
    """Zeroed memory of this size that begins with a Run. NULL if that failed the queue."""
    cdef Run* run = <Run*>calloc(1, size + most_flights * sizeof(Flight))
    if run == NULL:
        fail(task.queue, NO_MEMORY, task.queue.rank)
        return NULL
    run.flights = <Flight*>(<char*>run + size)
    run.twin = <Run*>task.run
    task.run = run
    task.halt = halt
    return run


cdef void free_run(Task* task) noexcept nogil:
    cdef Run* run
    cdef int index
    while task.run != NULL:
        run = <Run*>task.run
        task.run = run.twin
        for index in range(run.flying):
            release_part(&run.flights[index].carrier)
        if run.release != NULL:
            run.release(run)
        free(run)


cdef void launch(Task* task, Run* run, int peer, Part* part, int64_t tag,
                 bint sending) noexcept nogil:
    """Start the next flight's transfer."""
    cdef Queue* queue = task.queue
    cdef Flight* flight = &run.flights[run.flying]
    run.flying += 1
    flight.peer = peer
    flight.sending = sending
    prepare_transfer(&flight.transfer, queue.context | COLLECTIVE_BIT, tag, queue.peers[peer], part)
    flight.transfer.rank = queue.rank
    flight.transfer.request = task.request
    flight.transfer.stays_on_device = part == &flight.carrier  # a slice of something large
    flight.transfer.label = <const char*>&task.signature
    flight.transfer.label_length = sizeof(Signature)
    (start_send if sending else start_receive)(queue.engine, &flight.transfer)


cdef void report(Task* task, Flight* flight) noexcept nogil:
    cdef int64_t outcome = flight.transfer.operation.outcome
    cdef Signature theirs
    cdef Message* message
    if outcome == DISAGREED:
        message = find_message(task.queue.engine, &flight.transfer)
        if message == NULL or message.label_length != sizeof(theirs):
            fail(task.queue, GARBLED if message != NULL else PEER_FAILED, flight.peer)
            return
        memcpy(&theirs, message.label, sizeof(theirs))
        disagree(task.queue, flight.peer, &theirs)
    elif outcome == DEVICE_FAILED or outcome == CANCELLED:
        fail(task.queue, outcome, task.queue.rank)
    else:
        fail(task.queue, DEVICE_FAILED if outcome == PEER_DEVICE_FAILED else outcome, flight.peer)


cdef bint round_is_over(Task* task, Run* run) noexcept nogil:
    cdef bint over = True
    cdef int64_t outcome
    cdef int index
    for index in range(run.landed, run.flying):
        outcome = run.flights[index].transfer.operation.outcome
        if outcome == PENDING:
            over = False
        elif outcome != DONE:
            report(task, &run.flights[index])
            return False
        elif over:
            run.landed += 1
    if over:
        for index in range(run.flying):
            release_part(&run.flights[index].carrier)
        run.flying = run.landed = 0
    return over


cdef bint has_pending(const Run* run, int directions, int peer) noexcept nogil:
    """Whether a transfer in one of these directions is unfinished. ``peer`` may be EVERYONE."""
    cdef const Flight* flight
    cdef int index
    while run != NULL:
        for index in range(run.landed, run.flying):
            flight = &run.flights[index]
            if directions & (SENDS if flight.sending else RECEIVES) and (
                    peer in (EVERYONE, flight.peer)) and is_pending(&flight.transfer.operation):
                return True
        run = run.twin
    return False


cdef bint advance_leftover(Activity* activity) noexcept nogil:
    cdef Leftover* leftover = <Leftover*>activity
    if not leftover.engine.parting and has_pending(leftover.run, SENDS, EVERYONE):
        return False
    leftover.engine.outstanding -= 1
    detach(&activity.link)
    free(leftover)
    return True


cdef void keep_sending(Task* task) noexcept nogil:
    """Have the progress thread serve a halted task's sends, whose receivers may wait in `halt`."""
    cdef Engine* engine = task.queue.engine
    cdef Leftover* leftover = <Leftover*>calloc(1, sizeof(Leftover))
    if leftover != NULL:
        leftover.activity.advance = advance_leftover
        leftover.engine, leftover.run = engine, <Run*>task.run
        insert_before(&engine.activities, &leftover.activity.link)
        engine.outstanding += 1


cdef void halt(Task* task) noexcept nogil:
    """Withdraw a revoked task's receives, and clear `task.halt` once none can write any more.

    UCX cannot cancel one that has matched. That ends when its data has come or its sender is gone.
    """
    cdef Run* run = <Run*>task.run
    cdef int index
    while run != NULL:
        for index in range(run.landed, run.flying):
            withdraw_receive(task.queue.engine, &run.flights[index].transfer, CANCELLED)
        run = run.twin
    task.leaked = has_pending(<Run*>task.run, RECEIVES, EVERYONE)
    if task.leaked:
        return
    task.halt = NULL
    task.leaked = has_pending(<Run*>task.run, SENDS, EVERYONE)
    if task.leaked:
        keep_sending(task)
    else:
        free_run(task)
