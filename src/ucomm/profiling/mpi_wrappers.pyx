"""The wrappers that time the calls of ``ucomm.MPI``, if a profile is asked for.

They extend those of ``profiling/wrappers.pyx``, which describes the methods overridden here. A
call's *subject* is the communicator, window, file, message or requests that it is called on.
"""

from libc.stdint cimport int64_t

from ucomm.collectives.tasks.team cimport Team
from ucomm.core.worker.request cimport Request as NativeRequest
from ucomm.MPI._base.comm_state cimport CommState
from ucomm.MPI._base.handles cimport Handle
from ucomm.MPI._datatype.msgbuffer cimport MessageSpec, VectorBlock, blocks_of
from ucomm.MPI._datatype.msgspec cimport parse_message, parse_message_v, parse_message_w
from ucomm.MPI._datatype.typemap cimport TypeMap
from ucomm.MPI._p2p.requests cimport PersistentOp, Request
from ucomm.MPI._p2p.status cimport Status
from ucomm.MPI._rma.state cimport WinState
from ucomm.profiling.wrappers cimport ABSENT, RECEIVE, CallRecord, ProfiledCall, size_of

from ucomm.MPI._comm.classes import COMM_WORLD, Cartcomm, Distgraphcomm, Graphcomm, Intercomm
from ucomm.MPI._datatype.buffer import IN_PLACE
from ucomm.MPI._io.calls import FileState
from ucomm.MPI._io.file import File
from ucomm.MPI._p2p.calls import Message
from ucomm.MPI._p2p.requests import Prequest
from ucomm.MPI._rma.win import Win
from ucomm.profiling.session import wrap_methods

# The kind of a call is that of the first pattern that its name matches, whatever the case.
# A "preparation" makes a persistent request, and a "poll" is traced only if it succeeds or raises.
COMM_CALLS = {
    "preparation": r"\w+_init",
    "poll": r"im?probe",
    "receive": r"i?recv|m?probe|i?sendrecv(_replace)?",
    "message": r"i?[sbr]?send",
    "collective": (
        r"i?(barrier|bcast|(neighbor_)?(all)?(gather|scatter|toall)[vw]?|(all)?reduce|(ex)?scan"
        r"|reduce_scatter(_block)?|dup(_with_info)?)|clone|split(_type)?|sub|merge"
        r"|create(_cart|_graph|_dist_graph(_adjacent)?)?"),
    "other": (
        r"create_(group|intercomm)|i?agree|i?shrink|spawn(_multiple)?|accept|connect|disconnect"),
}
REQUEST_CALLS = {
    "wait": r"wait\w*",
    "test": r"(test|get_status)\w*",
    "start": r"start\w*",
}
WINDOW_CALLS = {
    "collective": r"create(_dynamic)?|allocate(_shared)?|fence|free",
    "poll": r"test",
    "other": (
        r"r?(put|get|(get_)?accumulate)|fetch_and_op|compare_and_swap|((un)?lock|flush)\w*"
        r"|sync|post|start|complete|wait"),
}
FILE_CALLS = {"other": r"i?(read|write)\w*|open|close|sync|set_(view|size)|preallocate"}


def install():
    """Replace the methods of MPI's classes by wrappers that time them."""
    wrap_methods([Intercomm, Cartcomm, Graphcomm, Distgraphcomm], COMM_CALLS, ProfiledMpiCall)
    wrap_methods([Message], {"receive": r"i?recv"}, ProfiledMpiCall, "Message.")
    wrap_methods([Prequest], REQUEST_CALLS, ProfiledMpiCall)
    wrap_methods([Win], WINDOW_CALLS, ProfiledMpiCall, "Win.")
    wrap_methods([File], FILE_CALLS, ProfiledMpiCall, "File.")


cdef class ProfiledMpiCall(ProfiledCall):
    """Wraps a method of an MPI handle, whose buffers may come with counts and datatypes."""

    cdef Team team_of(self, subject):
        if isinstance(subject, Request):
            subject = (<Request>subject).comm
        elif subject is None or isinstance(subject, Message):
            subject = COMM_WORLD if self.name.startswith("Message.") else None
        state = (<Handle>subject)._state if isinstance(subject, Handle) else None
        if isinstance(state, WinState):
            return (<WinState>state).inner.team
        if type(state) is FileState:
            return state.file.ranks.team
        return (<CommState>state).team if isinstance(state, CommState) else None

    cdef int64_t rank_in_team(self, subject, int64_t rank) except? -2:
        state = (<Handle>subject)._state
        if isinstance(state, WinState):
            return rank
        if not isinstance(state, CommState) or not 0 <= rank < (<CommState>state).remote_size:
            return ABSENT
        ranks = (<CommState>state).remote_ranks
        return rank if ranks is None else ranks[rank]

    cdef NativeRequest request_of(self, handle):
        if not isinstance(handle, Request):
            return None
        state = (<Request>handle)._state
        return (<PersistentOp>state).active if isinstance(state, PersistentOp) else state

    cdef object key_of(self, handle):
        return id((<Request>handle)._state) if isinstance(handle, Request) else None

    cdef int64_t bytes_passed(self, tuple args, dict kwargs) except -2:
        spec = self.payload.of(args, kwargs)
        if self.payload.name in ("obj", "sendobj"):
            return ABSENT if spec is None else size_of(spec)
        # "endrecv" matches Sendrecv, Isendrecv and sendrecv, which count the bytes that they send.
        if (self.kind == RECEIVE and "endrecv" not in self.name) or self.name == "Recv_init":
            return ABSENT
        cdef bint is_input = spec is not None and spec is not IN_PLACE
        if not is_input:
            spec = self.output.of(args, kwargs)
        if not isinstance(spec, (list, tuple)):
            return size_of(spec)
        try:
            if self.name in ("Psend_init", "Precv_init"):
                return equal_blocks_bytes(spec, args[2] if len(args) > 2 else kwargs["partitions"])
            return described_bytes(spec, self.name.lower().removesuffix("_init"), args[0], is_input)
        except Exception:  # the call will refuse it, or ignores it on this rank
            return 0

    cdef object new_status(self, CallRecord call):
        return Status()

    cdef int64_t bytes_received(self, result, status) except -1:
        return size_of(result) if status is None else max(0, (<Status>status).count)


cdef int64_t described_bytes(spec, str call, comm, bint is_input) except -1:
    """The bytes that a buffer argument of the form ``[buffer, counts, ...]`` describes."""
    cdef MessageSpec message
    cdef VectorBlock block
    cdef int64_t total = 0
    cdef int blocks = 1
    if "alltoall" in call or (
            "reduce" not in call and ("scatter" if is_input else "gather") in call):
        blocks = comm.outdegree if "neighbor" in call else comm._state.remote_size
        if call.endswith(("v", "w")):
            _owner = parse_message_v(&message, spec, False, blocks) if call.endswith("v") else (
                parse_message_w(&message, spec, False, blocks))
            for block in blocks_of(&message)[:blocks]:
                total += block.count * (<TypeMap>block.typemap).size
            return total
    return equal_blocks_bytes(spec, blocks)


cdef int64_t equal_blocks_bytes(spec, int blocks) except -1:
    cdef MessageSpec message
    _owner = parse_message(&message, spec, False, blocks)
    return blocks * message.count * (<TypeMap>message.typemap).size
