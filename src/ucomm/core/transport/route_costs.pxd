# Chooses between a single copy and the ring for large data within a host.
#
# Which is faster depends on the machine and on the size of the buffers' pages, so both are timed
# now and then, for each class of sizes.

from libc.stdint cimport int64_t

from ucomm.core.sys.system cimport now


cdef enum:
    LEAST_COPIED = 65536  # below this, the system call costs more than a second copy
    LEAST_IN_HUGE_PAGES = 4194304  # NumPy asks for them from this size
    SIZE_CLASSES = 6  # each four times the one before
    USES_PER_TRIAL = 64
    STALE_AFTER = 4  # uses of the other route
    FIRST_TRIAL = 4  # by when the buffers' pages have usually been touched

cdef enum:  # routes
    BY_SINGLE_COPY
    BY_RING

cdef struct ClassCosts:  # what the two routes have taken, for one class of sizes
    double seconds_per_byte[2]  # 0 if unknown
    int64_t last_used[2]  # at which count of `uses`
    int64_t uses

cdef struct RouteCosts:  # all zeros at first
    ClassCosts classes[SIZE_CLASSES]


cdef inline int64_t least_copied(bint oversubscribed) noexcept nogil:
    """Return the smallest size for which a single copy is considered.

    Where ranks share cores, the ring's times include waits for the sender's turn, in which the core
    does other work. They would favour a single copy of small pages, which is more work in all.
    """
    return LEAST_IN_HUGE_PAGES if oversubscribed else LEAST_COPIED


cdef inline ClassCosts* costs_of(RouteCosts* all_costs, int64_t nbytes) noexcept nogil:
    cdef int index = 0
    while index < SIZE_CLASSES - 1 and nbytes >= <int64_t>LEAST_COPIED << 2 * index + 2:
        index += 1
    return &all_costs.classes[index]


cdef inline int choose_route(RouteCosts* all_costs, int64_t nbytes) noexcept nogil:
    """Return the faster route, or at times the other, to learn whether that has changed.

    A single copy does not need the sender, so it wins a near tie.
    """
    cdef ClassCosts* costs = costs_of(all_costs, nbytes)
    cdef double* known = costs.seconds_per_byte
    cdef bint ring_leads = 0 < known[<int>BY_RING] * 1.1 < known[<int>BY_SINGLE_COPY]
    costs.uses += 1
    return BY_RING if ring_leads != (costs.uses % USES_PER_TRIAL == FIRST_TRIAL) else BY_SINGLE_COPY


cdef inline void record_time(
        RouteCosts* all_costs, int64_t nbytes, int route, double started) noexcept nogil:
    """Update a route's cost, unless ``started`` is 0.

    It rises slowly, since an interrupt or a late peer may be why.
    """
    if started == 0:
        return
    cdef ClassCosts* costs = costs_of(all_costs, nbytes)
    cdef double* known = &costs.seconds_per_byte[route]
    cdef double cost = (now() - started) / nbytes
    if known[0] == 0 or cost < known[0] or costs.uses - costs.last_used[route] > STALE_AFTER:
        known[0] = cost
    else:
        known[0] += min(cost - known[0], known[0]) / 8
    costs.last_used[route] = costs.uses
