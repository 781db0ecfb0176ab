# Segments of shared memory that only this user can attach, and that go with their last attachment.
#
# System V memory is the first choice, since it reaches across user namespaces. The machine's supply
# is limited, and others need some too, so beyond half of it a segment is a memfd, which peers open
# through /proc. Neither kind depends on the size of /dev/shm, and untouched pages cost nothing.

from libc.stdint cimport int64_t
from libc.stdio cimport snprintf
from posix.fcntl cimport O_CLOEXEC, O_NONBLOCK, O_RDWR, open
from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_READ, PROT_WRITE, mmap, munmap
from posix.stat cimport S_ISREG, stat, struct_stat
from posix.unistd cimport close, ftruncate, getpid


cdef extern from "<sys/shm.h>" nogil:
    enum:
        IPC_PRIVATE
        IPC_RMID
        IPC_STAT
        IPC_INFO
        SHM_INFO
    struct shmid_ds:
        size_t shm_segsz
    struct shminfo:
        unsigned long shmmni
        unsigned long shmall
    struct shm_info:
        int used_ids
        unsigned long shm_tot
    int shmget(int key, size_t size, int flags)
    void* shmat(int identity, const void* address, int flags)
    int shmctl(int identity, int command, shmid_ds* state)

cdef extern from "<unistd.h>" nogil:
    int getpagesize()

cdef extern from "<sys/mman.h>" nogil:
    enum:
        MFD_CLOEXEC
    int memfd_create(const char* name, unsigned flags)

cdef enum:
    SYSV_MODE = 0o700  # the unused execute bit marks it as ours, for the launcher's cleanup

cdef struct SegmentName:  # what another process needs in order to attach a segment
    int64_t nbytes  # 0 if there is none
    int shmid  # -1 for a memfd
    int pid
    int fd  # in that process, until `withdraw_name`; -1 for System V


cdef inline void* attach_sysv(int shmid, size_t nbytes) noexcept nogil:
    """Attach a System V segment. NULL if that fails, or if it has another size."""
    cdef shmid_ds state
    if shmctl(shmid, IPC_STAT, &state) != 0 or state.shm_segsz != max(nbytes, <size_t>1):
        return NULL
    cdef void* address = shmat(shmid, NULL, 0)
    return NULL if address == <void*>-1 else address


cdef inline void* create_sysv(size_t nbytes, int* shmid) noexcept nogil:
    """Make and attach a System V segment, and set its id. NULL, with ``errno``, on failure."""
    shmid[0] = shmget(IPC_PRIVATE, max(nbytes, <size_t>1), SYSV_MODE)
    if shmid[0] < 0:
        return NULL
    cdef void* address = attach_sysv(shmid[0], nbytes)
    shmctl(shmid[0], IPC_RMID, NULL)  # Linux still lets others attach
    return address


cdef inline bint sysv_can_spare(size_t nbytes) noexcept nogil:
    cdef shminfo limits
    cdef shm_info usage
    return (shmctl(0, IPC_INFO, <shmid_ds*>&limits) >= 0
            and shmctl(0, SHM_INFO, <shmid_ds*>&usage) >= 0
            and <unsigned long>usage.used_ids < limits.shmmni // 2
            and usage.shm_tot + nbytes // getpagesize() < limits.shmall // 2)


cdef inline void* map_file(int fd, size_t nbytes) noexcept nogil:
    cdef void* address = mmap(NULL, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
    return NULL if address == MAP_FAILED else address


cdef inline void withdraw_name(SegmentName* name) noexcept nogil:
    """In a segment's creator: free what its name takes, once nobody else is to attach it."""
    if name.nbytes and name.fd >= 0:
        close(name.fd)
    name.fd = -1


cdef inline void* create_segment(SegmentName* name, size_t nbytes,
                                 bint allows_sysv) noexcept nogil:
    """Make and attach a segment of zeros, and name it. NULL on failure."""
    cdef void* address = NULL
    name[0] = SegmentName(nbytes, -1, getpid(), -1)
    if allows_sysv and sysv_can_spare(nbytes):
        address = create_sysv(nbytes, &name.shmid)
    if address == NULL:
        name.shmid, name.fd = -1, memfd_create("ucomm", MFD_CLOEXEC)
        if name.fd >= 0 and ftruncate(name.fd, nbytes) == 0:
            address = map_file(name.fd, nbytes)
    if address == NULL:
        withdraw_name(name)
        name.nbytes = 0
    return address


cdef inline void* attach_segment(const SegmentName* name) noexcept nogil:
    """Attach a segment; NULL on failure. A stale name may give another, so check its contents."""
    cdef char[64] path
    cdef struct_stat status
    if name.shmid >= 0:
        return attach_sysv(name.shmid, name.nbytes)
    snprintf(path, sizeof(path), "/proc/%d/fd/%d", name.pid, name.fd)
    if stat(path, &status) != 0 or not S_ISREG(status.st_mode) or status.st_size != name.nbytes:
        return NULL
    cdef int fd = open(path, O_RDWR | O_CLOEXEC | O_NONBLOCK)
    if fd < 0:
        return NULL
    cdef void* address = map_file(fd, name.nbytes)
    close(fd)
    return address


cdef inline void detach_segment(void* address, size_t nbytes) noexcept nogil:
    if address != NULL:
        munmap(address, max(nbytes, <size_t>1))  # which Linux takes for `shmdt` too
