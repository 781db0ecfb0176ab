from libc.stdint cimport int64_t

from ucomm.collectives.base.queue cimport Task
from ucomm.core.datatype.view cimport Part
from ucomm.core.transport.engine cimport Transfer


cdef enum:  # tags
    STEP_TAG = 0
    ODD_WINDOW_TAG = 1
    LARGE_PART_TAG = 2
    FIRST_ENTRY_TAG = 3  # of the parts that follow a directory in shared memory

cdef enum:  # directions of a transfer, as bits
    SENDS = 1
    RECEIVES = 2

cdef struct Flight:
    Transfer transfer
    Part carrier  # of a span or a bundle
    int peer
    bint sending
    const void* unpacks  # the step whose bundle this receives

cdef struct Run:  # the transfers of a task's current round. Executors' states begin with one.
    Run* twin  # which works on the next window meanwhile
    void (*release)(Run* run) noexcept nogil  # lets go of what the executor holds; may be NULL
    Flight* flights
    int flying
    int landed


cdef inline Flight* next_flight(Run* run) noexcept nogil:
    cdef Flight* flight = &run.flights[run.flying]
    flight.carrier.owns_data = False
    flight.unpacks = NULL
    return flight


cdef Run* add_run(Task* task, size_t size, int most_flights) noexcept nogil
cdef void launch(Task* task, Run* run, int peer, Part* part, int64_t tag,
                 bint sending) noexcept nogil
cdef bint round_is_over(Task* task, Run* run) noexcept nogil
cdef bint has_pending(const Run* run, int directions, int peer) noexcept nogil
cdef void free_run(Task* task) noexcept nogil
