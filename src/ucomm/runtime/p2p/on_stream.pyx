"""Starts the sends and receives that are given a CUDA stream. It loads with the first of them."""

cimport cython
from cpython.ref cimport PyObject

from ucomm.collectives.tasks.team cimport Team
from ucomm.core.buffers.buffer cimport Buffer
from ucomm.core.buffers.stream_scope cimport Scope
from ucomm.core.datatype.view cimport AS_OBJECT, has_device_data
from ucomm.core.p2p.matching cimport credit_used
from ucomm.core.transport.engine cimport DONE, PENDING, lock, unlock
from ucomm.core.worker.message_task cimport MessageArgs, waits_for_receive
from ucomm.runtime.p2p.requests cimport MessageRequest, RecvRequest, SendRequest, post_requests

from ucomm.core.cuda import messages as gpu_messages


def check_stream(Scope scope, Team team, str call):
    """Refuse a stream that is being captured, and raise the failure of earlier work on streams."""
    gpu_messages.check_stream(scope.stream, team.outstanding, call, team.queue.rank)


@cython.final
cdef class SnapshotSend(SendRequest):
    """The background send of a copied array. It uses credit, which bounds such copies."""

    cdef void change_credit(self, int sign) noexcept:
        lock(self.args.engine)
        self.args.peer.credit += sign * credit_used(self.args.view.descriptor.nbytes)
        unlock(self.args.engine)

    cdef int finished(self) except -1:
        self.change_credit(1)
        return 0


cdef inline bint takes_snapshot(const MessageArgs* send) noexcept:
    """Whether a send copies its array, so as to wait for neither its receive nor its stream."""
    return (has_device_data(&send.view) and send.view.descriptor.form != AS_OBJECT
            and not send.view.mem_info.mixed and not waits_for_receive(send)
            and send.peer.departure == PENDING)


cdef SnapshotSend new_snapshot_send(SendRequest send, bint is_copy):
    cdef SnapshotSend background = SnapshotSend.__new__(SnapshotSend)
    cdef MessageArgs args = send.args
    cdef Buffer copy = <Buffer>args.owner if is_copy else (<Buffer>args.owner).copy()
    args.view, args.owner = copy.view, <PyObject*>copy
    background.bind(send.living_team(), &args, send.call)
    background.task.transfer.stays_on_device = args.peer.shares_memory
    return background


def start_on_stream(Scope scope, SendRequest send, RecvRequest receive, bint is_copy):
    """Post a send, a receive or both. ``is_copy`` says that nobody else has the send's data."""
    cdef SnapshotSend background = None
    cdef MessageRequest step
    if send is not None and takes_snapshot(&send.args):
        background = new_snapshot_send(send, is_copy)
    scope.close()
    scope.record_events()
    for step in (send, background, receive):
        if step is not None:
            step.stream, step.stream_object = scope.stream, scope.stream_object
            step.task.transfer.ordered = True
    if background is not None:
        snapshot = gpu_messages.SendSnapshot(
            send, <Buffer>background.task.owner, send.living_team().stream_work(), scope.blocking)
        background.change_credit(-1)
        background.post()
        if not background.hold():
            background.finished()
        send.task.is_posted = True  # it now stands for the making of the copy
        if scope.blocking:
            send.operation.outcome = DONE
        else:
            snapshot.finish_with(send)
    return post_requests(send, receive)
