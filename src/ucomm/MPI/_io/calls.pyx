"""The state of an MPI.File, and the methods that read and write."""

cimport cython
from libc.stdint cimport int64_t

from ucomm.core.sys.system cimport sched_yield
from ucomm.MPI._base.comm_state cimport ANY_SOURCE, ANY_TAG
from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._datatype.msgbuffer cimport MessageSpec
from ucomm.MPI._datatype.msgspec cimport parse_whole
from ucomm.MPI._datatype.typemap cimport TypeMap
from ucomm.MPI._p2p.requests cimport set_status
from ucomm.MPI._p2p.status cimport Status
from ucomm.runtime.io.collective cimport SharedFile
from ucomm.runtime.io.data cimport Data
from ucomm.runtime.io.pointer cimport SharedPointer
from ucomm.runtime.io.view cimport View

from ucomm._util.format import warn
from ucomm.MPI._base import constants
from ucomm.MPI._base.comm_state import CommState
from ucomm.MPI._base.errors import as_int, failure
from ucomm.MPI._io.background import Background
from ucomm.MPI._io.datareps import transfer_converted
from ucomm.MPI._io.failures import report_for_file
from ucomm.MPI._p2p.requests import Request, new_user_request
from ucomm.runtime.finalize import at_finalize

cdef enum:  # the kind of an access. Without OWN or SHARED, it has an explicit offset.
    READ = 0
    WRITE = 1
    OWN = 2  # at the individual file pointer
    SHARED = 4
    ALL = 8  # collective
    NONBLOCKING = 16
    BEGIN = 32  # of a split collective

cdef enum:
    AT_ONCE_BYTES = 262144  # an independent access of so many takes less than waking a thread

cdef int RDONLY = constants.MODE_RDONLY, WRONLY = constants.MODE_WRONLY
cdef int SEQUENTIAL = constants.MODE_SEQUENTIAL

cdef dict unreported = {}  # the error of each nonblocking access that has not been waited for


@at_finalize
def _warn_of_unreported():
    for error in list(unreported.values()):
        warn(f"a nonblocking file call that was never waited for has failed: {error}")


@cython.final
cdef class FileState:
    """What the handles on one file share. Its pointers count etypes."""

    cdef readonly SharedFile file
    cdef readonly SharedPointer shared_pointer
    cdef readonly int amode
    cdef public View view
    cdef public int64_t etype_bytes  # in the file
    cdef public object representation  # None for the native one
    cdef public int64_t pointer
    cdef public bint atomic
    cdef public tuple split  # the name of the call that ends a split collective, and its count
    cdef public object errhandler
    cdef public dict hints
    cdef public tuple described  # the view's etype, filetype and datarep
    cdef public object doomed  # the path that closing deletes; or None
    cdef object independents, collectives  # the queues of its nonblocking accesses
    cdef object comm  # for its requests

    def __cinit__(self, SharedFile file not None, SharedPointer shared_pointer not None, int amode):
        self.file, self.shared_pointer, self.amode = file, shared_pointer, amode

    def raise_unreported(self):
        """Raise the first error of the nonblocking accesses that nobody has waited for."""
        own = [each for each in list(unreported) if (<Access>each).state is self]
        for error in [unreported.pop(each, None) for each in own]:
            if error is not None:
                raise error

    cpdef int drain(self, bint everything) except -1:
        """Wait for the nonblocking collectives, which come first, or for all accesses."""
        if self.collectives is not None and self.collectives.pending:
            self.collectives.drain()
        if everything and self.independents is not None:
            self.independents.drain()
        return 0

    cdef int submit(self, work, bint is_collective) except -1:
        # Two queues, so that an independent access never waits for other ranks.
        if self.collectives is None:
            queues = Background(), Background()
            if self.collectives is None:  # still, though other threads may have run
                self.collectives, self.independents = queues
        (self.collectives if is_collective else self.independents).submit(work)
        return 0

    cpdef int require_mode(self, str call, bint writes, bint seeks) except -1:
        """Refuse what the file's amode rules out."""
        if writes and self.amode & RDONLY:
            raise failure(constants.ERR_READ_ONLY, f"{call}: the file has MODE_RDONLY")
        if seeks and self.amode & SEQUENTIAL:
            raise failure(
                constants.ERR_UNSUPPORTED_OPERATION,
                f"{call}: the file has MODE_SEQUENTIAL, which allows only the shared pointer")
        return 0

    cpdef int64_t offset_at(self, str call, int64_t etypes, int64_t nbytes) except -1:
        """Return an offset in bytes, having checked that the view holds ``nbytes`` from there."""
        if etypes < 0:
            raise failure(constants.ERR_ARG, f"{call}: the offset {etypes} is negative")
        if nbytes == 0:
            return min(etypes, self.view.nbytes // self.etype_bytes) * self.etype_bytes
        if nbytes > self.view.nbytes or etypes > (self.view.nbytes - nbytes) // self.etype_bytes:
            raise failure(
                constants.ERR_ARG,
                f"{call}: {nbytes} bytes from the offset {etypes} reach past the view, which holds "
                f"{self.view.nbytes}")
        return etypes * self.etype_bytes


cpdef FileState live_state(Handle file, str call):
    """The state of a file that is open."""
    cdef FileState state = <FileState>(file._live(call) if file._state is None else file._state)
    if state.file.raw.descriptor < 0:
        raise failure(constants.ERR_FILE, f"{call}: the file has been closed")
    return state


@cython.final
@cython.internal
@cython.freelist(8)
cdef class Access:
    """One read or write. For a nonblocking one, it is also the hooks of the request."""

    cdef FileState state
    cdef str call
    cdef int kind
    cdef View view
    cdef object representation
    cdef Data data
    cdef TypeMap typemap
    cdef int64_t stored_bytes  # the data's size in the file
    cdef int64_t offset
    cdef int64_t count  # the bytes of memory that have moved
    cdef Handle handle
    cdef object request
    cdef object error

    cdef int prepare(self, offset, buf) except -1:
        """Check the arguments, and take the access's place in the view unless it is ordered."""
        cdef FileState state = self.state
        cdef bint writes = self.kind & WRITE
        cdef MessageSpec message
        cdef int64_t etypes
        state.require_mode(self.call, writes, not self.kind & SHARED)
        if not writes and state.amode & WRONLY:
            raise failure(constants.ERR_ACCESS, f"{self.call}: the file has MODE_WRONLY")
        if self.kind & BEGIN and state.split is not None:
            raise failure(constants.ERR_IO, f"{self.call}: {state.split[0]} must be called first")
        self.view, self.representation = state.view, state.representation
        self.data = Data.__new__(Data)
        self.data.owner = parse_whole(&self.data.view, &message, buf, not writes)
        if not writes and self.view.nbytes == 0:
            self.data.view.descriptor.nbytes = message.count = 0  # such a view is at its end
        self.typemap, self.stored_bytes = <TypeMap>message.typemap, self.data.view.descriptor.nbytes
        if self.representation is not None:
            self.stored_bytes = message.count * self.representation.size_of(self.typemap)
        if self.stored_bytes % state.etype_bytes:
            raise failure(
                constants.ERR_TYPE,
                f"{self.call}: {self.stored_bytes} bytes are no whole number of the view's etypes, "
                f"which have {state.etype_bytes}")
        if self.kind & SHARED:
            if self.kind & ALL:
                return 0
            etypes = state.shared_pointer.add(self.call, self.stored_bytes // state.etype_bytes)
        else:
            etypes = state.pointer if self.kind & OWN else (
                offset if type(offset) is int else as_int(offset))
        self.offset = state.offset_at(self.call, etypes, self.stored_bytes)
        if self.kind & OWN:
            state.pointer += self.stored_bytes // state.etype_bytes
        return 0

    cdef int take_turn(self) except -1:
        """Find the offset of an ordered access, and move the shared pointer past all ranks'."""
        ranks = self.state.file.ranks
        with ranks:
            counts = ranks.agree("an ordered access", self.stored_bytes // self.state.etype_bytes)
            with ranks.alone(self.call):
                first = 0 if ranks.rank else self.state.shared_pointer.add(self.call, sum(counts))
            first = ranks.agree("an ordered access", first)[0] + sum(counts[:ranks.rank])
            with ranks.alone(self.call):
                self.offset = self.state.offset_at(self.call, first, self.stored_bytes)
        return 0

    cdef int run(self) except -1:
        if not self.kind & ALL:
            return self.run_alone()
        if self.kind & SHARED:
            self.take_turn()
        cdef SharedFile file = self.state.file
        if self.state.atomic:
            with file.ranks:
                with file.ranks.alone(self.call):
                    self.run_alone()
                file.ranks.agree("an atomic access")
        elif self.representation is not None:
            with file.ranks:
                self.convert(file)
        elif self.kind & WRITE:
            self.count = file.write(self.call, self.view, self.offset, self.data)
        else:
            self.count = file.read(self.call, self.view, self.offset, self.data)
        return 0

    cdef int run_alone(self) except -1:
        cdef bint locks = self.state.atomic and self.stored_bytes
        if locks:
            self.state.shared_pointer.lock(self.kind & WRITE)
        try:
            if self.representation is not None:
                self.convert(self.state.file.raw)
            else:
                self.count = self.state.file.raw.transfer(
                    self.call, self.view, self.offset, self.data, self.kind & WRITE)
        finally:
            if locks:
                self.state.shared_pointer.unlock()
        return 0

    cdef int convert(self, file) except -1:
        self.count = transfer_converted(
            file, self.call, self.view, self.offset, self.data, self.typemap, self.representation,
            self.kind & WRITE != 0)
        return 0

    cdef int give_back(self) except -1:
        """Leave the individual pointer after what a blocking access has moved, as MPICH does."""
        cdef int64_t nbytes = self.data.view.descriptor.nbytes
        if self.kind & OWN and self.count < nbytes:
            missing = <object>self.stored_bytes * (nbytes - self.count) // nbytes
            self.state.pointer -= missing // self.state.etype_bytes
        return 0

    cdef object start(self, Handle handle):
        """Return the request of a nonblocking access."""
        cdef FileState state = self.state
        cdef bint needs_others = self.kind & ALL and state.file.ranks.size > 1
        if state.comm is None:
            state.comm = CommState(state.file.ranks.team)
        self.handle = type(handle)._of(state)
        self.request = request = new_user_request(state.comm, self)
        if needs_others or state.atomic or self.stored_bytes > AT_ONCE_BYTES:
            state.submit(self.complete, self.kind & ALL)
            if self.stored_bytes <= AT_ONCE_BYTES:  # a rank's threads may have one core to share
                with nogil:
                    sched_yield()
        else:
            if self.kind & ALL:
                state.drain(False)
            self.complete()
            if self.error is not None and not isinstance(self.error, Exception):
                raise unreported.pop(self)  # such as KeyboardInterrupt
        return Request._over(request, self.handle)

    def complete(self):
        try:
            self.run()
        except BaseException as error:
            self.error = unreported[self] = error
        request, self.request, self.data = self.request, None, None
        request.fulfil()

    def finish(self, Status status, deallocates):
        status.count = self.count
        if self.error is not None:
            unreported.pop(self, None)
            self.error = report_for_file(self.handle, self.error)
            raise self.error

    def cancel(self, is_complete):
        pass

    def release(self):
        pass


cdef int refuse(FileState state, str call, int kind, error) except -1:
    """Tell the other ranks of a collective access that this one's arguments are wrong."""
    def tell():
        try:
            with state.file.ranks:
                state.file.ranks.agree(call, 0, error)
        except Exception:
            pass  # the caller raises its own

    if kind & NONBLOCKING:
        return state.submit(tell, True)
    tell()
    return 0


cdef object access(Handle file, str call, int kind, offset, buf, Status status):
    cdef Access access = Access.__new__(Access)
    try:
        access.state, access.call, access.kind = live_state(file, call), call, kind
        if kind & ALL and not kind & NONBLOCKING:
            access.state.drain(False)
        try:
            access.prepare(offset, buf)
        except Exception as error:
            if kind & ALL:
                refuse(access.state, call, kind, error)
            raise
        if kind & NONBLOCKING:
            return access.start(file)
        try:
            access.run()
        finally:
            access.give_back()
    except Exception as error:
        raise report_for_file(file, error)
    if kind & BEGIN:
        access.state.split = call.replace("_begin", "_end"), access.count
    elif status is not None:
        set_status(status, ANY_SOURCE, ANY_TAG, access.count)


cdef object end_split(Handle file, str call, Status status):
    cdef FileState state
    try:
        state = live_state(file, call)
        if state.split is None or state.split[0] != call:
            raise failure(
                constants.ERR_IO, f"{call}: {call.replace('_end', '_begin')} has not been called")
    except Exception as error:
        raise report_for_file(file, error)
    if status is not None:
        set_status(status, ANY_SOURCE, ANY_TAG, state.split[1])
    state.split = None


cdef class FileOps(Handle):
    """The reads and writes of MPI.File. Offsets count the view's etypes."""

    # At an offset

    def Read_at(self, offset, buf, Status status=None):
        """Read at an offset. The status says how much there was."""
        access(self, "Read_at", READ, offset, buf, status)

    def Read_at_all(self, offset, buf, Status status=None):
        """Like ``Read_at``, on all ranks together."""
        access(self, "Read_at_all", READ | ALL, offset, buf, status)

    def Iread_at(self, offset, buf):
        """Start ``Read_at``, and return its request."""
        return access(self, "Iread_at", READ | NONBLOCKING, offset, buf, None)

    def Iread_at_all(self, offset, buf):
        """Start ``Read_at_all``, and return its request."""
        return access(self, "Iread_at_all", READ | ALL | NONBLOCKING, offset, buf, None)

    def Read_at_all_begin(self, offset, buf):
        """Carry out ``Read_at_all``, whose status ``Read_at_all_end`` gives."""
        access(self, "Read_at_all_begin", READ | ALL | BEGIN, offset, buf, None)

    def Read_at_all_end(self, buf, Status status=None):
        """End what ``Read_at_all_begin`` began."""
        end_split(self, "Read_at_all_end", status)

    def Write_at(self, offset, buf, Status status=None):
        """Write at an offset."""
        access(self, "Write_at", WRITE, offset, buf, status)

    def Write_at_all(self, offset, buf, Status status=None):
        """Like ``Write_at``, on all ranks together."""
        access(self, "Write_at_all", WRITE | ALL, offset, buf, status)

    def Iwrite_at(self, offset, buf):
        """Start ``Write_at``, and return its request."""
        return access(self, "Iwrite_at", WRITE | NONBLOCKING, offset, buf, None)

    def Iwrite_at_all(self, offset, buf):
        """Start ``Write_at_all``, and return its request."""
        return access(self, "Iwrite_at_all", WRITE | ALL | NONBLOCKING, offset, buf, None)

    def Write_at_all_begin(self, offset, buf):
        """Carry out ``Write_at_all``, whose status ``Write_at_all_end`` gives."""
        access(self, "Write_at_all_begin", WRITE | ALL | BEGIN, offset, buf, None)

    def Write_at_all_end(self, buf, Status status=None):
        """End what ``Write_at_all_begin`` began."""
        end_split(self, "Write_at_all_end", status)

    # At this rank's pointer

    def Read(self, buf, Status status=None):
        """Read at this rank's pointer, and move that on. The status says how much there was."""
        access(self, "Read", READ | OWN, None, buf, status)

    def Read_all(self, buf, Status status=None):
        """Like ``Read``, on all ranks together."""
        access(self, "Read_all", READ | OWN | ALL, None, buf, status)

    def Iread(self, buf):
        """Start ``Read``, and return its request."""
        return access(self, "Iread", READ | OWN | NONBLOCKING, None, buf, None)

    def Iread_all(self, buf):
        """Start ``Read_all``, and return its request."""
        return access(self, "Iread_all", READ | OWN | ALL | NONBLOCKING, None, buf, None)

    def Read_all_begin(self, buf):
        """Carry out ``Read_all``, whose status ``Read_all_end`` gives."""
        access(self, "Read_all_begin", READ | OWN | ALL | BEGIN, None, buf, None)

    def Read_all_end(self, buf, Status status=None):
        """End what ``Read_all_begin`` began."""
        end_split(self, "Read_all_end", status)

    def Write(self, buf, Status status=None):
        """Write at this rank's pointer, and move that on."""
        access(self, "Write", WRITE | OWN, None, buf, status)

    def Write_all(self, buf, Status status=None):
        """Like ``Write``, on all ranks together."""
        access(self, "Write_all", WRITE | OWN | ALL, None, buf, status)

    def Iwrite(self, buf):
        """Start ``Write``, and return its request."""
        return access(self, "Iwrite", WRITE | OWN | NONBLOCKING, None, buf, None)

    def Iwrite_all(self, buf):
        """Start ``Write_all``, and return its request."""
        return access(self, "Iwrite_all", WRITE | OWN | ALL | NONBLOCKING, None, buf, None)

    def Write_all_begin(self, buf):
        """Carry out ``Write_all``, whose status ``Write_all_end`` gives."""
        access(self, "Write_all_begin", WRITE | OWN | ALL | BEGIN, None, buf, None)

    def Write_all_end(self, buf, Status status=None):
        """End what ``Write_all_begin`` began."""
        end_split(self, "Write_all_end", status)

    # At the shared pointer

    def Read_shared(self, buf, Status status=None):
        """Read at the shared pointer, and move that on. The status says how much there was."""
        access(self, "Read_shared", READ | SHARED, None, buf, status)

    def Read_ordered(self, buf, Status status=None):
        """Like ``Read_shared``, on all ranks in the order of their ranks."""
        access(self, "Read_ordered", READ | SHARED | ALL, None, buf, status)

    def Iread_shared(self, buf):
        """Start ``Read_shared``, and return its request."""
        return access(self, "Iread_shared", READ | SHARED | NONBLOCKING, None, buf, None)

    def Read_ordered_begin(self, buf):
        """Carry out ``Read_ordered``, whose status ``Read_ordered_end`` gives."""
        access(self, "Read_ordered_begin", READ | SHARED | ALL | BEGIN, None, buf, None)

    def Read_ordered_end(self, buf, Status status=None):
        """End what ``Read_ordered_begin`` began."""
        end_split(self, "Read_ordered_end", status)

    def Write_shared(self, buf, Status status=None):
        """Write at the shared pointer, and move that on."""
        access(self, "Write_shared", WRITE | SHARED, None, buf, status)

    def Write_ordered(self, buf, Status status=None):
        """Like ``Write_shared``, on all ranks in the order of their ranks."""
        access(self, "Write_ordered", WRITE | SHARED | ALL, None, buf, status)

    def Iwrite_shared(self, buf):
        """Start ``Write_shared``, and return its request."""
        return access(self, "Iwrite_shared", WRITE | SHARED | NONBLOCKING, None, buf, None)

    def Write_ordered_begin(self, buf):
        """Carry out ``Write_ordered``, whose status ``Write_ordered_end`` gives."""
        access(self, "Write_ordered_begin", WRITE | SHARED | ALL | BEGIN, None, buf, None)

    def Write_ordered_end(self, buf, Status status=None):
        """End what ``Write_ordered_begin`` began."""
        end_split(self, "Write_ordered_end", status)
