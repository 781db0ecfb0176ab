/* Atomics, prefetching, the clock and a hash function, for x86-64 and aarch64. */
#ifndef UCOMM_SYSTEM_H
#define UCOMM_SYSTEM_H

#include <stdint.h>
#include <time.h>
#include <unistd.h>

static inline int64_t load_acquire(const int64_t *from)
{
    return __atomic_load_n(from, __ATOMIC_ACQUIRE);
}

static inline void store_release(int64_t *to, int64_t value)
{
    __atomic_store_n(to, value, __ATOMIC_RELEASE);
}

static inline int64_t exchange_acquire(int64_t *at, int64_t value)
{
    return __atomic_exchange_n(at, value, __ATOMIC_ACQUIRE);
}

/* Stores the value if the word is 0, and returns whether it did: a try-lock. */
static inline int replace_zero_acquire(int64_t *at, int64_t value)
{
    int64_t zero = 0;
    return __atomic_compare_exchange_n(at, &zero, value, 0, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED);
}

static inline int compare_and_swap(int64_t *at, int64_t expected, int64_t value)
{
    return __atomic_compare_exchange_n(at, &expected, value, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
}

static inline void add_relaxed(int64_t *at, int64_t amount)
{
    __atomic_fetch_add(at, amount, __ATOMIC_RELAXED);
}

static inline void set_bits(int64_t *at, int64_t bits)
{
    __atomic_fetch_or(at, bits, __ATOMIC_RELEASE);
}

static inline void full_fence(void)
{
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

static inline void prefetch(const void *address)
{
    __builtin_prefetch(address);
}

static inline void prefetch_for_writing(const void *address)
{
#if defined(__x86_64__)
    __asm__ volatile("prefetchw %0" : : "m"(*(const char *)address));
#else
    __builtin_prefetch(address, 1);
#endif
}

/* Tells the processor that this is a spin loop. */
static inline void relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Returns seconds on the clock of Python's time.monotonic. */
static inline double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Returns a descriptor that becomes readable when a process ends; -1 before Linux 5.3. */
static inline int open_pidfd(int pid)
{
    enum { PIDFD_OPEN = 434 }; /* on every architecture; old headers lack it */
    return (int)syscall(PIDFD_OPEN, pid, 0);
}

/* Adds a value to a running hash. */
static inline uint64_t mix(uint64_t hash, uint64_t value)
{
    hash = (hash ^ value) * 0x9e3779b97f4a7c15u;
    return hash ^ (hash >> 32);
}

#endif
