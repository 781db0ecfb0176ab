"""A native thread that unblocks CUDA streams which are waiting for a failed rank.

The program may be waiting for such a stream inside the driver, even with the GIL held. So this
thread uses neither the driver, the GIL nor an engine's lock. It runs each registered check every 25
ms, and exits after two seconds without any.
"""

from posix.unistd cimport usleep

from ucomm.core.cuda.driver cimport pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock
from ucomm.core.sys.list cimport ListNode, detach, insert_before, is_empty, make_empty
from ucomm.core.sys.threads cimport start_native_thread

cdef enum:
    INTERVAL_MICROSECONDS = 25000
    IDLE_ROUNDS = 80

cdef pthread_mutex_t mutex
cdef ListNode watches  # the registered entries, guarded by `mutex`
cdef bint is_running = False
cdef int idle_rounds = 0
make_empty(&watches)


cdef void* run_watchdog(void* _argument) noexcept nogil:
    global is_running, idle_rounds
    cdef ListNode* link
    cdef bint goes_on = True
    while goes_on:
        usleep(INTERVAL_MICROSECONDS)
        pthread_mutex_lock(&mutex)
        link = watches.next
        while link != &watches:
            (<WatchdogEntry*>link).check(<WatchdogEntry*>link)
            link = link.next
        idle_rounds += is_empty(&watches)
        goes_on = is_running = idle_rounds < IDLE_ROUNDS
        pthread_mutex_unlock(&mutex)
    return NULL


cdef int start_watching(WatchdogEntry* watch) except -1:
    """Register an entry unless it is already, and start the thread if necessary."""
    global is_running, idle_rounds
    pthread_mutex_lock(&mutex)
    idle_rounds = 0
    is_running = is_running or start_native_thread(run_watchdog, NULL)
    if is_running and watch.link.next == NULL:
        insert_before(&watches, &watch.link)
    pthread_mutex_unlock(&mutex)
    if watch.link.next == NULL:
        raise MemoryError("cannot start the thread that watches for failed ranks")
    return 0


cdef void stop_watching(WatchdogEntry* watch) noexcept nogil:
    """Unregister an entry. Its check is not running once this returns."""
    if watch.link.next != NULL:
        pthread_mutex_lock(&mutex)
        detach(&watch.link)
        pthread_mutex_unlock(&mutex)


cdef void check_now(WatchdogEntry* watch) noexcept nogil:
    """Run an entry's check on this thread, if it is registered."""
    pthread_mutex_lock(&mutex)
    if watch.link.next != NULL:
        watch.check(watch)
    pthread_mutex_unlock(&mutex)
