"""The wait loop, which spins, yields and then sleeps until a peer or a thread has an event."""

from libc.stdint cimport int64_t, uint64_t
from posix.unistd cimport close

from ucomm.core.p2p.connection cimport serve_deferred_peers
from ucomm.core.sys.list cimport ListNode, detach, insert_before, is_empty
from ucomm.core.sys.system cimport (
    EFD_CLOEXEC, EFD_NONBLOCK, POLLIN, add_relaxed, eventfd, eventfd_read, full_fence, load_acquire,
    now, pollfd, ppoll, relax, sched_yield, timespec)
from ucomm.core.transport.dispatch cimport poll_rings
from ucomm.core.transport.engine cimport (
    Engine, ProgressHook, Sleeper, lock, unlock, unlock_after_change)
from ucomm.core.transport.shm_endpoint cimport ask_to_be_woken
from ucomm.core.ucx cimport ucp

cdef enum:
    BRIEF_SPINS = 100  # a few microseconds
    BRIEF_YIELDS = 3
    SPINS_PER_CLOCK_READ = 32
    IDLE_NAPS = 20

cdef double SPIN_SECONDS = 50e-6
cdef double YIELD_SECONDS = 2e-3
cdef double NAP_SECONDS = 1e-3
cdef double BLOCKED_NAP_SECONDS = 400e-6
cdef double LONGEST_NAP_SECONDS = 10e-3


cdef inline bint run_progress_hooks(Engine* engine) noexcept nogil:
    cdef ListNode* link = engine.hooks.next
    cdef ProgressHook* hook
    cdef bint moved = False
    while link != &engine.hooks:
        hook = <ProgressHook*>link
        link = link.next  # it may remove itself
        moved |= hook.advance(hook)
    return moved


cdef inline bint progress(Engine* engine) noexcept nogil:
    cdef bint moved = ucp.ucp_worker_progress(engine.worker) != 0
    engine.core_is_idle = engine.polls_device = engine.polls_rings = False
    moved |= poll_rings(engine)
    if not is_empty(&engine.deferred_peers):
        serve_deferred_peers(engine)
        moved = True
    return run_progress_hooks(engine) | moved


cdef bint drive(Engine* engine) noexcept nogil:
    """Make one round of progress on everything. Returns whether anything happened."""
    lock(engine)
    cdef int64_t events = engine.events
    if engine.worker != NULL and (progress(engine) or engine.events != events):
        unlock_after_change(engine)
        return True
    unlock(engine)
    return False


cdef inline bint must_yield(const Engine* engine) noexcept nogil:
    return engine.oversubscribed and not engine.core_is_idle


cdef bint spin_briefly(Engine* engine, const int64_t* watched, int64_t seen) noexcept:
    """Spin for a few microseconds until a value changes, and return whether it has.

    That is too short to need a look at the clock or at signals. The GIL is kept, unless the core
    is given to another rank.
    """
    cdef int yields = 0
    cdef int _
    engine.waits += 1
    for _ in range(BRIEF_SPINS):
        drive(engine)
        if load_acquire(watched) != seen:
            return True
        if load_acquire(&engine.contenders) or not is_empty(&engine.finished):
            break
        if must_yield(engine):
            yields += 1
            if yields > BRIEF_YIELDS:
                break
            with nogil:
                sched_yield()
    return False


cdef bint sleep_on(int first_fd, int second_fd, double seconds) noexcept nogil:
    """Sleep until a descriptor is readable. False after a signal.

    Negative descriptors are ignored, and negative seconds mean no limit.
    """
    cdef pollfd[2] fds
    cdef timespec limit
    fds[0] = pollfd(first_fd, POLLIN, 0)
    fds[1] = pollfd(second_fd, POLLIN, 0)
    limit.tv_sec = <long>seconds
    limit.tv_nsec = <long>((seconds - limit.tv_sec) * 1e9)
    return ppoll(fds, 2, NULL if seconds < 0 else &limit, NULL) >= 0


cdef bint arm_worker(Engine* engine, Wait* state) noexcept nogil:
    """Ask to be woken through the engine's descriptor, under the lock. False if there is work.

    Writing shared memory wakes nobody, so a sleeper announces itself, fences and looks again.
    """
    cdef ListNode* link = engine.hooks.next
    while link != &engine.hooks:
        if (<ProgressHook*>link).announce_sleep != NULL:
            (<ProgressHook*>link).announce_sleep(<ProgressHook*>link)
        link = link.next
    ask_to_be_woken(engine)
    full_fence()
    if progress(engine):
        state.idle_since = 0
        return False
    return not (engine.polls_device or engine.polls_rings) and (
        ucp.ucp_worker_arm(engine.worker) == ucp.UCS_OK)


cdef bint join_sleepers(Engine* engine, Wait* state, Sleeper* sleeper) noexcept nogil:
    """Prepare to sleep on the engine's descriptor and the sleeper's. False after an event."""
    lock(engine)
    if (engine.worker != NULL and arm_worker(engine, state)
            and load_acquire(state.watched) == state.seen and is_empty(&engine.finished)):
        insert_before(&engine.sleepers, &sleeper.link)
        unlock(engine)
        return True
    unlock_after_change(engine)
    return False


cdef void leave_sleepers(Engine* engine, Sleeper* sleeper) noexcept nogil:
    lock(engine)
    if sleeper.link.next != NULL:
        detach(&sleeper.link)
    unlock(engine)


cdef double nap_seconds(double idle) noexcept nogil:
    """Return how long to sleep when nothing will wake the thread.

    That is so for a device's work, and for space in a peer's full queue. The queue of a dead peer
    stays full for good, so the time grows with the wait.
    """
    return min(idle / 8, max(BLOCKED_NAP_SECONDS, idle / 64), LONGEST_NAP_SECONDS)


cdef bint sleep(Engine* engine, Wait* state, double seconds) noexcept nogil:
    """Sleep until an event, a signal or the time limit. Returns whether UCX could be armed."""
    cdef Sleeper sleeper
    sleeper.fd = engine.progress_thread_fd if state.background else eventfd(
        0, EFD_CLOEXEC | EFD_NONBLOCK)
    if sleeper.fd < 0:
        seconds = min(seconds, NAP_SECONDS)  # other threads have no way to wake this one
    cdef bint asleep = join_sleepers(engine, state, &sleeper)
    if asleep:
        if not sleep_on(engine.event_fd, sleeper.fd, seconds):
            state.until = 0
        leave_sleepers(engine, &sleeper)
    if state.background:
        clear(sleeper.fd)
    else:
        close(sleeper.fd)
    return asleep


cdef inline void clear(int fd) noexcept nogil:
    cdef uint64_t count
    eventfd_read(fd, &count)


cdef int wait_for_event(Engine* engine, Wait* state) noexcept nogil:
    """Spin, then yield, then sleep, until the watched value changes or the caller is needed."""
    cdef unsigned spins = 0
    cdef int failed_arms = 0
    cdef unsigned idle_spins = 0
    cdef double time, idle
    while True:
        if drive(engine):
            state.idle_since = 0
            failed_arms = idle_spins = 0
        elif engine.oversubscribed and not state.background:
            idle_spins += 1
            if must_yield(engine) or idle_spins > BRIEF_SPINS:
                sched_yield()
        if load_acquire(state.watched) != state.seen:
            return CHANGED
        if not is_empty(&engine.finished):
            return COLLECT
        if state.background and (load_acquire(&engine.waiters) or engine.progress_thread_stopping):
            return PAUSED
        if load_acquire(&engine.contenders):
            sched_yield()
        spins += 1
        if spins % SPINS_PER_CLOCK_READ and not engine.oversubscribed:
            relax()
            continue

        time = now()
        if time >= state.until:
            return PAUSED
        if state.idle_since == 0:
            state.idle_since = time
        idle = time - state.idle_since
        if idle < SPIN_SECONDS:
            continue
        if idle < YIELD_SECONDS and not state.background:
            sched_yield()
            continue
        failed_arms = 0 if sleep(engine, state, state.until - time) else failed_arms + 1
        if failed_arms > 2:
            sleep_on(-1, -1, nap_seconds(idle))
        spins = SPINS_PER_CLOCK_READ - 1


cdef int wait(Engine* engine, Wait* state) noexcept nogil:
    """Make progress until the wait ends, pauses or needs the GIL, and return which it was."""
    add_relaxed(&engine.waiters, 1)
    engine.waits += 1
    cdef int reason = wait_for_event(engine, state)
    add_relaxed(&engine.waiters, -1)
    full_fence()  # see `serve`
    return reason


cdef bint serve(Engine* engine) noexcept nogil:
    """The progress thread's loop. Returns True when it needs the GIL, False when told to stop.

    The thread naps first, since most requests are waited for at once, and takes over only when
    no application thread has waited during a nap. With nothing outstanding it parks for good.
    """
    cdef Wait state = Wait(&engine.events, 0, 0, 0, True)
    cdef int64_t waits
    cdef int idle_naps = 0
    cdef bint take_over = engine.outstanding > 0 and not engine.waiters
    cdef bint park
    while not engine.progress_thread_stopping:
        waits = engine.waits
        if take_over:
            if not is_empty(&engine.finished):
                return True
            state.seen = load_acquire(&engine.events)
            state.until = now() + 3600
            wait_for_event(engine, &state)
        else:
            sleep_on(engine.progress_thread_fd, -1, NAP_SECONDS)
            clear(engine.progress_thread_fd)

        lock(engine)
        if engine.waits != waits:
            take_over = False
            idle_naps = 0
        else:
            take_over = not engine.waiters and (
                engine.outstanding > 0 or not is_empty(&engine.finished))
            idle_naps = 0 if take_over else idle_naps + 1
        park = idle_naps >= IDLE_NAPS or (idle_naps and not engine.outstanding)
        engine.progress_thread_parked = park
        unlock(engine)
        full_fence()  # a waiter that is just leaving sees this thread parked, or is seen gone
        if park and engine.outstanding and not load_acquire(&engine.waiters):
            engine.progress_thread_parked = False
        elif park and not engine.progress_thread_stopping:
            sleep_on(engine.progress_thread_fd, -1, -1)
            clear(engine.progress_thread_fd)
            idle_naps = 0
    return False
