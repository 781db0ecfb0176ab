# Starts native threads, which run without the GIL.

from posix.signal cimport SIG_SETMASK, sigfillset, sigset_t


cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t
    int pthread_create(
        pthread_t* thread, void* attributes, void* (*run)(void*) noexcept nogil, void* argument)
    int pthread_detach(pthread_t thread)
    int pthread_sigmask(int how, const sigset_t* signals, sigset_t* previous)


cdef inline bint start_native_thread(
        void* (*run)(void*) noexcept nogil, void* argument) noexcept nogil:
    """Start a detached thread with all signals blocked, and return whether that has worked.

    Unlike a Python thread, it keeps running during the process's exit handlers.
    """
    cdef pthread_t thread
    cdef sigset_t everything, previous
    sigfillset(&everything)
    pthread_sigmask(SIG_SETMASK, &everything, &previous)
    cdef bint started = pthread_create(&thread, NULL, run, argument) == 0
    if started:
        pthread_detach(thread)
    pthread_sigmask(SIG_SETMASK, &previous, NULL)
    return started
