# Declarations of atomics, the clock, eventfd, epoll and ppoll; see system.h.

from libc.stdint cimport int64_t, uint64_t


cdef extern from "sys/system.h" nogil:
    int64_t load_acquire(const int64_t* source)
    void store_release(int64_t* target, int64_t value)
    int64_t exchange_acquire(int64_t* target, int64_t value)
    bint replace_zero_acquire(int64_t* target, int64_t value)
    bint compare_and_swap(int64_t* target, int64_t expected, int64_t value)
    void add_relaxed(int64_t* target, int64_t amount)
    void set_bits(int64_t* target, int64_t bits)
    void full_fence()
    void prefetch(const void* address)
    void prefetch_for_writing(const void* address)
    void relax()
    double now()
    int open_pidfd(int pid)
    uint64_t mix(uint64_t hash, uint64_t value)

cdef extern from "<sched.h>" nogil:
    int sched_yield()
    int sched_getcpu()

cdef extern from "<sys/eventfd.h>" nogil:
    enum:
        EFD_CLOEXEC
        EFD_NONBLOCK
    int eventfd(unsigned initial, int flags)
    int eventfd_read(int fd, uint64_t* value)
    int eventfd_write(int fd, uint64_t value)

cdef extern from "<sys/epoll.h>" nogil:
    enum:
        EPOLL_CLOEXEC
        EPOLL_CTL_ADD
        EPOLLIN
    struct epoll_event:
        unsigned events
    int epoll_create1(int flags)
    int epoll_ctl(int epoll, int operation, int fd, epoll_event* event)

cdef extern from "<poll.h>" nogil:
    enum:
        POLLIN
    struct pollfd:
        int fd
        short events
        short revents
    struct timespec:
        long tv_sec
        long tv_nsec
    int ppoll(pollfd* fds, unsigned long count, const timespec* timeout, const void* signals)
