/* Keeps UCX working when the process runs out of file descriptors.
 *
 * After one failed accept, UCX closes its listener for good but keeps polling that descriptor
 * number, and may abort once the number is reused. And when it cannot open a local peer's entry
 * in /proc, it assumes that the peer is dead, and silently drops its first message. So UCX's
 * accept and open are replaced with versions that raise the soft limit, or fall back on spare
 * descriptors. */
#ifndef UCOMM_FD_RESERVE_H
#define UCOMM_FD_RESERVE_H

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

/* What a new endpoint may need: a socket each way, a timer, and a temporary one. */
#define DESCRIPTORS_PER_CONTACT 4

/* Descriptors held in reserve, to close when no other is left. UCX's timer takes one for good. */
#define SPARES 2
static int spare_descriptors[SPARES] = {-1, -1};

/* Raises the soft limit a little, and returns whether the hard limit allowed that. */
static int raise_descriptor_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= limit.rlim_max)
        return 0;
    limit.rlim_cur = limit.rlim_max - limit.rlim_cur > 64 ? limit.rlim_cur + 64 : limit.rlim_max;
    return setrlimit(RLIMIT_NOFILE, &limit) == 0;
}

/* Returns whether enough descriptors are free for a new endpoint, raising the limit if needed. */
static int secure_free_descriptors(void)
{
    int taken[DESCRIPTORS_PER_CONTACT], count = 0;
    while (count < DESCRIPTORS_PER_CONTACT) {
        if ((taken[count] = eventfd(0, EFD_CLOEXEC)) >= 0)
            count++;
        else if (errno != EMFILE || !raise_descriptor_limit())
            break;
    }
    for (int index = 0; index < count; index++)
        close(taken[index]);
    return count == DESCRIPTORS_PER_CONTACT;
}

/* Prints a warning, once. It is for failures that happen outside any call that could raise. */
static void report_lack_of_descriptors(void)
{
    static int is_reported;
    if (!__atomic_exchange_n(&is_reported, 1, __ATOMIC_RELAXED))
        dprintf(STDERR_FILENO,
                "ucomm: process %d has used up its %ld file descriptors, so connections to it "
                "fail; raise `ulimit -n`\n",
                (int)getpid(), sysconf(_SC_OPEN_MAX));
}

/* Refills the reserve, as far as descriptors are free. */
static void keep_spare_descriptors(void)
{
    for (int *place = spare_descriptors; place < spare_descriptors + SPARES; place++) {
        int none = -1, spare;
        if (__atomic_load_n(place, __ATOMIC_RELAXED) < 0 && (spare = eventfd(0, EFD_CLOEXEC)) >= 0
            && !__atomic_compare_exchange_n(place, &none, spare, 0, __ATOMIC_RELAXED,
                                            __ATOMIC_RELAXED))
            close(spare);
    }
}

static int give_up_spare_descriptor(void)
{
    for (int *place = spare_descriptors; place < spare_descriptors + SPARES; place++) {
        int spare = __atomic_exchange_n(place, -1, __ATOMIC_RELAXED);
        if (spare >= 0)
            return close(spare) == 0;
    }
    return 0;
}

/* If a call has failed with EMFILE, tries to free a descriptor. Returns whether to retry it. */
static int has_made_room(int result)
{
    if (result >= 0 || errno != EMFILE)
        return 0;
    if (raise_descriptor_limit() || give_up_spare_descriptor())
        return 1;
    report_lack_of_descriptors();
    errno = EMFILE;
    return 0;
}

/* Replaces UCX's open, and retries if a descriptor can be freed. */
static int open_with_room(const char *path, int flags, ...)
{
    va_list arguments;
    int fd;
    va_start(arguments, flags);
    mode_t mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(arguments, int) : 0;
    va_end(arguments);
    keep_spare_descriptors();
    while (has_made_room(fd = open(path, flags, mode)))
        ;
    return fd;
}

/* Replaces UCX's accept. Without a free descriptor it closes the connection and reports EAGAIN. */
static int accept_or_refuse(int listener, struct sockaddr *address, socklen_t *length)
{
    secure_free_descriptors();
    int fd = accept(listener, address, length);
    if (fd >= 0 || (errno != EMFILE && errno != ENFILE))
        return fd;
    give_up_spare_descriptor();
    /* The kernel reports the lack even where no connection waits. */
    if ((fd = accept(listener, NULL, NULL)) >= 0) {
        report_lack_of_descriptors();
        close(fd);
    } else if (errno != EAGAIN) {
        usleep(1000); /* another thread took the spare, and the listener stays readable */
    }
    keep_spare_descriptors();
    errno = EAGAIN;
    return -1;
}

#endif
