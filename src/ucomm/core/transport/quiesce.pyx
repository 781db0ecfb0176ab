"""Proof that another engine of this machine has finished whatever it was writing.

Each rank listens on an abstract Unix socket, and hangs up on a caller once it has had its engine's
lock. Nothing is read or said. A call to a rank that is dead, or in another network namespace, is
refused; so the proof holds only where all writers are in this one.
"""

from libc.errno cimport ECONNREFUSED, EINVAL, errno
from libc.stdint cimport uint32_t, uint64_t
from libc.stdio cimport FILE, fclose, ferror, fgets, fopen, snprintf, sscanf
from libc.string cimport strstr
from posix.unistd cimport close

from ucomm.core.sys.sockets cimport (
    AF_UNIX, SHUT_RDWR, SOCK_CLOEXEC, SOCK_NONBLOCK, SOCK_STREAM, SOMAXCONN, accept4, bind, connect,
    listen, shutdown, sockaddr, sockaddr_un, socket)
from ucomm.core.sys.system cimport POLLIN, pollfd, ppoll, timespec
from ucomm.core.sys.threads cimport start_native_thread
from ucomm.core.transport.engine cimport Engine, lock, unlock

import os

from ucomm.errors import ConfigError

cdef timespec NAP = timespec(0, 10000000)
cdef int NAPS_PER_CALL = 100  # before connecting afresh


cdef unsigned write_address(sockaddr_un* address, uint64_t name) noexcept nogil:
    """Fill in the abstract socket address for a name, and return its length."""
    address.sun_family = AF_UNIX
    address.sun_path[0] = 0
    return sizeof(address.sun_family) + 1 + snprintf(
        &address.sun_path[1], 32, "ucomm-echo-%016llx", <unsigned long long>name)


cdef int answer_echoes(Engine* engine, uint64_t name) except -1:
    """Start the thread that answers quiesce requests under this name.

    It must precede the engine's first endpoint, or peers would take the engine for dead while it
    writes.
    """
    cdef sockaddr_un address
    cdef unsigned length = write_address(&address, name)
    cdef int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)
    cdef int error
    if listener < 0 or bind(listener, <sockaddr*>&address, length) or listen(listener, SOMAXCONN):
        error = errno
        close(listener)
        raise ConfigError(f"this rank cannot listen on a Unix socket: {os.strerror(error)}")
    engine.echo_listener = listener
    if not start_native_thread(echo, engine):
        disown_echoes(engine)
        raise ConfigError("this process cannot start another thread; raise `ulimit -u`")
    return 0


cdef void* echo(void* argument) noexcept nogil:
    """Thread body: for each connection, take and release the engine's lock, and hang up."""
    cdef Engine* engine = <Engine*>argument
    cdef pollfd listener = pollfd(engine.echo_listener, POLLIN, 0)
    cdef int line
    while True:
        if ppoll(&listener, 1, NULL, NULL) < 0:  # waiting in accept would hold a descriptor
            continue
        line = accept4(listener.fd, NULL, NULL, SOCK_CLOEXEC)
        if line >= 0:
            lock(engine)
            unlock(engine)
            shutdown(line, SHUT_RDWR)  # a child may have been forked meanwhile
            close(line)
        elif errno == EINVAL or engine.worker == NULL:
            break
        else:
            ppoll(NULL, 0, &NAP, NULL)
    lock(engine)
    disown_echoes(engine)
    unlock(engine)
    return NULL


cdef void stop_echoes(Engine* engine) noexcept nogil:
    """Let the thread end. The engine must have stopped writing."""
    if engine.echo_listener >= 0:
        shutdown(engine.echo_listener, SHUT_RDWR)


cdef void disown_echoes(Engine* engine) noexcept nogil:
    """Close the listener. A forked child must too, or it would keep requests waiting."""
    if engine.echo_listener >= 0:
        close(engine.echo_listener)
        engine.echo_listener = -1


cdef bint await_echo(
        uint64_t name, bint (*is_wanted)(void*) noexcept nogil, void* argument) noexcept nogil:
    """Quiesce the engine with this name, waiting for as long as it is paused.

    Returns False early if ``is_wanted`` does. The caller must hold no engine's lock.
    """
    cdef sockaddr_un address
    cdef unsigned length = write_address(&address, name)
    cdef pollfd line = pollfd(-1, POLLIN, 0)
    cdef bint echoed = False
    cdef int naps = 0
    while not echoed and is_wanted(argument):
        if line.fd < 0:
            line.fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)
            if line.fd >= 0 and connect(line.fd, <sockaddr*>&address, length):
                echoed = errno == ECONNREFUSED
                close(line.fd)
                line.fd = -1
        echoed = echoed or ppoll(&line, 1, &NAP, NULL) > 0
        naps += 1
        if line.fd >= 0 and naps % NAPS_PER_CALL == 0:  # a dead rank's child may hold this line
            close(line.fd)
            line.fd = -1
    if line.fd >= 0:
        close(line.fd)
    return echoed


cdef bint await_echoes(
        uint32_t family, bint (*is_wanted)(void*) noexcept nogil, void* argument) noexcept nogil:
    """Quiesce every engine in /proc/net/unix whose name has ``family`` as its upper half."""
    cdef char[512] row
    cdef const char* path
    cdef unsigned long long name
    cdef bint echoed = True
    cdef FILE* table = fopen("/proc/net/unix", "re")
    if table == NULL:
        return False
    while echoed and fgets(row, sizeof(row), table) != NULL:
        path = strstr(row, " @ucomm-echo-")
        if path != NULL and sscanf(path, " @ucomm-echo-%llx", &name) == 1 and name >> 32 == family:
            echoed = await_echo(name, is_wanted, argument)
    echoed = echoed and not ferror(table)
    fclose(table)
    return echoed
