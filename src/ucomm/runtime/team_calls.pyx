"""Messages and collectives of Python objects on a bare team.

The runtime and ``ucomm.MPI`` use these for their own bookkeeping, so that neither needs a
``ucomm.Comm``. The callers have checked the ranks.
"""

from ucomm.collectives.base.signature cimport ALLGATHER, ALLTOALL, BARRIER, GATHER
from ucomm.collectives.calls.alltoall cimport init_alltoall
from ucomm.collectives.calls.bcast_scatter cimport init_bcast
from ucomm.collectives.calls.gather cimport init_gather
from ucomm.collectives.tasks.composite cimport start
from ucomm.collectives.tasks.request cimport Collective, init_barrier
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.worker.request cimport NEVER, deadline_of
from ucomm.core.worker.worker cimport require_open
from ucomm.runtime.p2p.payloads cimport (
    probe_payload, receive_payload, send_payload, sendrecv_payload)

from ucomm.runtime.p2p.wildcard import ANY


def send(Team team not None, obj, int dest, str key, timeout=None):
    """Send an object under a key."""
    send_payload(team, obj, dest, key, None, deadline_of(timeout), "send")


def recv(Team team not None, int source, str key, timeout=None):
    """Return the next object that a rank has sent under a key."""
    return receive_payload(team, source, key, None, None, None, deadline_of(timeout), "recv")


def sendrecv(Team team not None, obj, int peer, str key):
    """Send an object to a rank, and return the one that it sends."""
    return sendrecv_payload(team, obj, peer, peer, key, None, None, None, NEVER)


def has_message(Team team not None, str key):
    """Say whether any rank's message under a key has arrived. It stays to be received."""
    return probe_payload(team, ANY, key, False, NEVER) is not None


cpdef object run(Collective request):
    """Start a collective, and return its result."""
    return start(request).run(NEVER)


def post(Collective request not None):
    """Start a collective, and return the Request to wait for."""
    return start(request).release_to_caller()


def barrier(Team team not None):
    """Return once every rank has called this."""
    run(init_barrier(team, BARRIER))


def bcast(Team team not None, obj, int root):
    """Return the root's object."""
    return run(init_bcast(team, obj, root, None))


def gather(Team team not None, obj, int root):
    """Return a list of every rank's object on the root, and None elsewhere."""
    return run(init_gather(team, GATHER, obj, root, None, None))


def allgather(Team team not None, obj):
    """Return a list of every rank's object."""
    return run(init_gather(team, ALLGATHER, obj, -1, None, None))


def alltoall(Team team not None, list objs):
    """Send ``objs[r]`` to rank r, and return the objects received, in rank order."""
    return run(init_alltoall(team, ALLTOALL, None, objs, None))


def abort(Team team not None, int status):
    """End every process of the team's job with an exit status."""
    require_open(team.worker)
    team.job.abort(status)
