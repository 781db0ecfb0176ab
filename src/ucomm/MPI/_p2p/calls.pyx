"""A communicator's point-to-point calls, and MPI.Message."""

cimport cython
from libc.stdint cimport int64_t, uint64_t

from ucomm.core.buffers.buffer cimport Buffer
from ucomm.core.datatype.view cimport Part
from ucomm.core.worker.request cimport NEVER, Request as Native
from ucomm.MPI._base.comm_state cimport (
    ANY_SOURCE, ANY_TAG, PROC_NULL, CommState, state_of, team_rank)
from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._datatype.msgbuffer cimport Span
from ucomm.MPI._datatype.msgspec cimport parse_blocks
from ucomm.MPI._datatype.plain cimport describe_flat, runs_overlap, types_clash
from ucomm.MPI._p2p.pickling cimport pickled
from ucomm.MPI._p2p.requests cimport Starter, let_others_run, pending, persistent
from ucomm.MPI._p2p.status cimport Status
from ucomm.MPI._p2p.transfers cimport (
    BUFFERED, STANDARD, SYNCHRONOUS, Reception, clash, fill_status, host_copy, incoming_items,
    new_reception, outgoing_items, receive, send, sent, set_status, swap)
from ucomm.runtime.p2p.brief cimport can_swap_briefly, receive_part_briefly, send_part_briefly
from ucomm.runtime.p2p.requests cimport Status as Found, look_for

import warnings

from ucomm.errors import Error
from ucomm.MPI._base.errhandlers import report
from ucomm.MPI._base.errors import not_implemented

cdef enum:  # manners of a call
    BLOCKING = 0
    IMMEDIATE = 1
    OBJECT = 2

cdef uint64_t matches = 0


cdef object finish(Native request, Handle comm, int manner, Status status):
    if manner & IMMEDIATE:
        return pending(request, comm)
    if status is None:
        return request.run(NEVER)
    try:
        return request.run(NEVER)
    finally:
        fill_status(status, request)


cdef object sending(Handle comm, str call, int manner, int mode, data, int dest, int tag):
    cdef CommState state
    cdef Buffer payload = None
    cdef Part part
    try:
        state = state_of(comm, call)
        if not manner & OBJECT:
            if (mode == STANDARD and tag >= 0 and state.remote_ranks is None
                    and describe_flat(&part, data, False) != NULL
                    and send_part_briefly(state.team, &part, dest, tag)):
                return None if manner == BLOCKING else pending(sent(state, dest, tag, call), comm)
            payload = outgoing_items(data, dest)
        elif dest != PROC_NULL:
            payload = pickled(data, manner & IMMEDIATE)
        return finish(send(state, payload, dest, tag, mode, call), comm, manner, None)
    except Error as error:
        raise report(comm, error)


cdef object receiving(Handle comm, str call, int manner, buf, int source, int tag, Status status):
    cdef CommState state
    cdef Part part
    cdef int64_t found_tag = tag
    cdef int expected
    try:
        state = state_of(comm, call)
        if manner == BLOCKING and tag >= ANY_TAG and state.remote_ranks is None and (
                describe_flat(&part, buf, True) != NULL):
            expected = part.descriptor.dtype
            if receive_part_briefly(state.team, &part, source, &found_tag):
                if status is not None:
                    set_status(status, source, found_tag, part.descriptor.nbytes)
                if expected != part.descriptor.dtype and types_clash(expected, &part.descriptor):
                    raise clash(call, source, expected, &part.descriptor)
                return None
        target = None if manner & OBJECT else incoming_items(buf, source)
        return finish(receive(state, target, source, tag, call), comm, manner, status)
    except Error as error:
        raise report(comm, error)


cdef inline bint opens_briefly(CommState state, data, int dest, int tag, buf, int source) except -1:
    """Send the message of a ``Sendrecv``, if that is quick and its receive is in order."""
    cdef Part part, room
    return (
        tag >= 0 and state.remote_ranks is None and describe_flat(&part, data, False) != NULL
        and describe_flat(&room, buf, True) != NULL
        and can_swap_briefly(state.team, &part, &room, source)
        and send_part_briefly(state.team, &part, dest, tag))


cdef object swapping(Handle comm, str call, int manner, data, int dest, int sendtag, buf,
                     int source, int recvtag, Status status):
    cdef CommState state
    cdef Buffer payload = None
    cdef Buffer target = None
    try:
        state = state_of(comm, call)
        if manner == BLOCKING and recvtag >= ANY_TAG and opens_briefly(
                state, data, dest, sendtag, buf, source):
            return receiving(comm, call, manner, buf, source, recvtag, status)
        if not manner & OBJECT:
            payload = outgoing_items(data, dest)
            target = incoming_items(buf, source)
            if payload is not None and target is not None and (
                    data is buf or runs_overlap(&payload.part, &target.part)):
                payload = host_copy(payload)
        elif dest != PROC_NULL:
            payload = pickled(data, False)
        return finish(
            swap(state, payload, dest, sendtag, target, source, recvtag, call), comm, manner,
            status)
    except Error as error:
        raise report(comm, error)


cdef object probing(Handle comm, str call, bint blocks, kind, int source, int tag, Status status):
    """Given a ``kind`` of Message, return one of those or None; else whether a message waits."""
    global matches
    cdef CommState state
    cdef Reception pattern
    cdef Found found
    cdef Match match = Match.__new__(Match)
    try:
        state = state_of(comm, call)
        if source == PROC_NULL:
            if status is not None:
                set_status(status, PROC_NULL, ANY_TAG, 0)
            return True if kind is None else kind._of(NOBODY)
        if kind is not None:
            matches += 1
            match.context = <uint64_t>1 << 63 | matches << 1  # which no communicator has
        pattern = new_reception(state, None, source, tag, call)
        found = look_for(pattern, blocks, NEVER, match.context)
    except Error as error:
        raise report(comm, error)
    if found is None:
        let_others_run(pattern)
        return False if kind is None else None
    match.source = state.group_ranks[<int>found.source]
    if status is not None:
        set_status(
            status, match.source, found.tag if type(found.tag) is int else ANY_TAG, found.nbytes)
    match.comm, match.state = comm, state
    return True if kind is None else kind._of(match)


@cython.final
@cython.internal
cdef class Repeated(Starter):
    """A persistent send, or with a negative mode a receive."""

    cdef CommState state
    cdef Span span
    cdef int rank, tag, mode
    cdef str call

    cdef Native begin(self):
        cdef Buffer items = None
        if self.span is not None:
            self.span.renew()
            items = self.span.items(0, self.span.count)
        if self.mode < 0:
            return receive(self.state, items, self.rank, self.tag, self.call)
        return send(self.state, items, self.rank, self.tag, self.mode, self.call)


cdef object repeating(Handle comm, str call, int mode, buf, int rank, int tag):
    cdef Repeated starter = Repeated.__new__(Repeated)
    try:
        starter.state = state_of(comm, call)
        if rank != PROC_NULL:
            starter.span = parse_blocks(buf, mode < 0, 1)
            if mode < 0:
                starter.span.clip()
            if mode >= 0 or rank != ANY_SOURCE:
                team_rank(starter.state, rank, call, "source" if mode < 0 else "dest")
    except Error as error:
        raise report(comm, error)
    starter.rank, starter.tag, starter.mode, starter.call = rank, tag, mode, call
    return persistent(starter, comm)


cdef class Messaging(Handle):
    """The point-to-point calls of a communicator."""

    def Send(self, buf, int dest, int tag=0):
        """Send a buffer. Returns when it may be reused, so this may wait for the receive."""
        sending(self, "Send", BLOCKING, STANDARD, buf, dest, tag)

    def Ssend(self, buf, int dest, int tag=0):
        """Send a buffer, and wait until a receive has matched it."""
        sending(self, "Ssend", BLOCKING, SYNCHRONOUS, buf, dest, tag)

    def Bsend(self, buf, int dest, int tag=0):
        """Send a copy of a buffer, without waiting."""
        sending(self, "Bsend", BLOCKING, BUFFERED, buf, dest, tag)

    def Rsend(self, buf, int dest, int tag=0):
        """The same as ``Send``."""
        sending(self, "Rsend", BLOCKING, STANDARD, buf, dest, tag)

    def Isend(self, buf, int dest, int tag=0):
        """Start ``Send``, and return its Request."""
        return sending(self, "Isend", IMMEDIATE, STANDARD, buf, dest, tag)

    def Issend(self, buf, int dest, int tag=0):
        """Start ``Ssend``, and return its Request."""
        return sending(self, "Issend", IMMEDIATE, SYNCHRONOUS, buf, dest, tag)

    def Ibsend(self, buf, int dest, int tag=0):
        """Do ``Bsend``, and return a Request that has finished."""
        return sending(self, "Ibsend", IMMEDIATE, BUFFERED, buf, dest, tag)

    def Irsend(self, buf, int dest, int tag=0):
        """The same as ``Isend``."""
        return sending(self, "Irsend", IMMEDIATE, STANDARD, buf, dest, tag)

    def Recv(self, buf, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        """Receive the oldest matching message into a buffer, which may be larger."""
        receiving(self, "Recv", BLOCKING, buf, source, tag, status)

    def Irecv(self, buf, int source=ANY_SOURCE, int tag=ANY_TAG):
        """Start ``Recv``, and return its Request."""
        return receiving(self, "Irecv", IMMEDIATE, buf, source, tag, None)

    def Sendrecv(self, sendbuf, int dest, int sendtag=0, recvbuf=None, int source=ANY_SOURCE,
                 int recvtag=ANY_TAG, Status status=None):
        """Send and receive at once."""
        swapping(
            self, "Sendrecv", BLOCKING, sendbuf, dest, sendtag, recvbuf, source, recvtag, status)

    def Isendrecv(self, sendbuf, int dest, int sendtag=0, recvbuf=None, int source=ANY_SOURCE,
                  int recvtag=ANY_TAG):
        """Start ``Sendrecv``, and return its Request."""
        return swapping(
            self, "Isendrecv", IMMEDIATE, sendbuf, dest, sendtag, recvbuf, source, recvtag, None)

    def Sendrecv_replace(self, buf, int dest, int sendtag=0, int source=ANY_SOURCE,
                         int recvtag=ANY_TAG, Status status=None):
        """Send a buffer, and receive into the same one."""
        swapping(
            self, "Sendrecv_replace", BLOCKING, buf, dest, sendtag, buf, source, recvtag, status)

    def Isendrecv_replace(self, buf, int dest, int sendtag=0, int source=ANY_SOURCE,
                          int recvtag=ANY_TAG):
        """Start ``Sendrecv_replace``, and return its Request."""
        return swapping(
            self, "Isendrecv_replace", IMMEDIATE, buf, dest, sendtag, buf, source, recvtag, None)

    def Send_init(self, buf, int dest, int tag=0):
        """Return a persistent request for ``Send``."""
        return repeating(self, "Send_init", STANDARD, buf, dest, tag)

    def Ssend_init(self, buf, int dest, int tag=0):
        """Return a persistent request for ``Ssend``."""
        return repeating(self, "Ssend_init", SYNCHRONOUS, buf, dest, tag)

    def Bsend_init(self, buf, int dest, int tag=0):
        """Return a persistent request for ``Bsend``."""
        return repeating(self, "Bsend_init", BUFFERED, buf, dest, tag)

    def Rsend_init(self, buf, int dest, int tag=0):
        """The same as ``Send_init``."""
        return repeating(self, "Rsend_init", STANDARD, buf, dest, tag)

    def Recv_init(self, buf, int source=ANY_SOURCE, int tag=ANY_TAG):
        """Return a persistent request for ``Recv``."""
        return repeating(self, "Recv_init", -1, buf, source, tag)

    def Psend_init(self, buf, partitions, dest, tag=0, info=None):
        """Not implemented: there is no partitioned communication."""
        raise not_implemented("Psend_init", "partitioned communication")

    def Precv_init(self, buf, partitions, source=ANY_SOURCE, tag=ANY_TAG, info=None):
        """Not implemented: there is no partitioned communication."""
        raise not_implemented("Precv_init", "partitioned communication")

    def Probe(self, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        """Wait until ``Recv`` would find a message, and describe it in ``status``."""
        return probing(self, "Probe", True, None, source, tag, status)

    def Iprobe(self, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        """Return whether ``Recv`` would find a message now."""
        return probing(self, "Iprobe", False, None, source, tag, status)

    def Mprobe(self, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        """Wait for a message, and return it as a Message that no other receive can take."""
        return probing(self, "Mprobe", True, Message, source, tag, status)

    def Improbe(self, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        """Like ``Mprobe``, but return None if no message waits."""
        return probing(self, "Improbe", False, Message, source, tag, status)

    # Objects

    def send(self, obj, int dest, int tag=0):
        """Send any object that can be pickled."""
        sending(self, "send", OBJECT, STANDARD, obj, dest, tag)

    def ssend(self, obj, int dest, int tag=0):
        """Send an object, and wait until a receive has matched it."""
        sending(self, "ssend", OBJECT, SYNCHRONOUS, obj, dest, tag)

    def bsend(self, obj, int dest, int tag=0):
        """Send an object, without waiting."""
        sending(self, "bsend", OBJECT, BUFFERED, obj, dest, tag)

    def isend(self, obj, int dest, int tag=0):
        """Start ``send``, and return its Request. The object may be changed at once."""
        return sending(self, "isend", OBJECT | IMMEDIATE, STANDARD, obj, dest, tag)

    def issend(self, obj, int dest, int tag=0):
        """Start ``ssend``, and return its Request."""
        return sending(self, "issend", OBJECT | IMMEDIATE, SYNCHRONOUS, obj, dest, tag)

    def ibsend(self, obj, int dest, int tag=0):
        """Do ``bsend``, and return a Request that has finished."""
        return sending(self, "ibsend", OBJECT | IMMEDIATE, BUFFERED, obj, dest, tag)

    def recv(self, buf=None, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        """Return the oldest matching object, whatever its size. ``buf`` is not needed."""
        if buf is not None:
            warnings.warn("recv ignores its buf argument; leave it out", UserWarning)
        return receiving(self, "recv", OBJECT, None, source, tag, status)

    def irecv(self, buf=None, int source=ANY_SOURCE, int tag=ANY_TAG):
        """Start ``recv``, and return its Request."""
        return receiving(self, "irecv", OBJECT | IMMEDIATE, None, source, tag, None)

    def sendrecv(self, sendobj, int dest, int sendtag=0, recvbuf=None, int source=ANY_SOURCE,
                 int recvtag=ANY_TAG, Status status=None):
        """Send one object, and return another."""
        return swapping(
            self, "sendrecv", OBJECT, sendobj, dest, sendtag, None, source, recvtag, status)

    def probe(self, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        """The same as ``Probe``."""
        return probing(self, "probe", True, None, source, tag, status)

    def iprobe(self, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        """The same as ``Iprobe``."""
        return probing(self, "iprobe", False, None, source, tag, status)

    def mprobe(self, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        """The same as ``Mprobe``."""
        return probing(self, "mprobe", True, Message, source, tag, status)

    def improbe(self, int source=ANY_SOURCE, int tag=ANY_TAG, Status status=None):
        """The same as ``Improbe``."""
        return probing(self, "improbe", False, Message, source, tag, status)


# Matched probes

@cython.final
@cython.internal
cdef class Match:
    cdef Handle comm
    cdef CommState state  # None once the message is received
    cdef int source
    cdef uint64_t context


cdef Match NOBODY = Match()


cdef object collecting(Handle message, str call, int manner, buf, Status status):
    cdef Match match = message._live(call)
    cdef CommState state = match.state
    cdef int source = PROC_NULL if match is NOBODY else match.source
    if match is NOBODY:
        from ucomm.MPI._comm.world import COMM_SELF

        state = COMM_SELF._usable(call)
    elif state is None:
        Message()._live(call)  # a copy of the handle has received it
    try:
        target = None if manner & OBJECT else incoming_items(buf, source)
        request = receive(state, target, source, ANY_TAG, call, match.context)
        match.state = None
        message._clear()
        return finish(request, match.comm, manner, status)
    except Error as error:
        raise report(match.comm, error)


cdef class Message(Handle):
    """A message that a matched probe has set aside."""

    @classmethod
    def Probe(cls, Messaging comm not None, int source=ANY_SOURCE, int tag=ANY_TAG,
              Status status=None):
        """The same as ``comm.Mprobe``."""
        return probing(comm, "Mprobe", True, cls, source, tag, status)

    @classmethod
    def Iprobe(cls, Messaging comm not None, int source=ANY_SOURCE, int tag=ANY_TAG,
               Status status=None):
        """The same as ``comm.Improbe``."""
        return probing(comm, "Improbe", False, cls, source, tag, status)

    @classmethod
    def probe(cls, Messaging comm not None, int source=ANY_SOURCE, int tag=ANY_TAG,
              Status status=None):
        """The same as ``comm.mprobe``."""
        return probing(comm, "mprobe", True, cls, source, tag, status)

    @classmethod
    def iprobe(cls, Messaging comm not None, int source=ANY_SOURCE, int tag=ANY_TAG,
               Status status=None):
        """The same as ``comm.improbe``."""
        return probing(comm, "improbe", False, cls, source, tag, status)

    def Recv(self, buf, Status status=None):
        """Receive the message into a buffer."""
        collecting(self, "Recv", BLOCKING, buf, status)

    def Irecv(self, buf):
        """Start ``Recv``, and return its Request."""
        return collecting(self, "Irecv", IMMEDIATE, buf, None)

    def recv(self, Status status=None):
        """Return the message's object."""
        return collecting(self, "recv", OBJECT, None, status)

    def irecv(self):
        """Start ``recv``, and return its Request."""
        return collecting(self, "irecv", OBJECT | IMMEDIATE, None, None)

    def free(self):
        """Make the handle null, if it stands for no real message."""
        if self._is_predefined():
            self._clear()


MESSAGE_NULL = Message._constant("MESSAGE_NULL", None)
MESSAGE_NO_PROC = Message._constant("MESSAGE_NO_PROC", NOBODY)
