"""``ucomm.Comm``, and its subclasses ``Cart`` and ``Graph``, whose ranks have neighbours.

Each method checks its arguments, starts a request, and waits for it or returns it. The classes are
in one module because each has methods that return the others.
"""

cimport cython
from libc.stdint cimport int64_t

from ucomm._util.arguments cimport integer, natural, rank_argument
from ucomm.collectives.base.signature cimport (
    ALLGATHER, ALLGATHERV, ALLREDUCE, ALLTOALL, ALLTOALLV, ALLTOALLW, BARRIER, EXSCAN, GATHER,
    GATHERV, NEIGHBOR_ALLGATHER, NEIGHBOR_ALLGATHERV, NEIGHBOR_ALLTOALL, NEIGHBOR_ALLTOALLV,
    NEIGHBOR_ALLTOALLW, REDUCE, SCAN, SCATTER, SCATTERV)
from ucomm.collectives.calls.exchanges cimport (
    init_alltoall, init_alltoallv, init_bcast, init_gather, init_gatherv, init_list_exchange,
    init_scatter)
from ucomm.collectives.calls.peers cimport Neighbors
from ucomm.collectives.calls.reduce cimport init_reduce, init_reduce_scatter
from ucomm.collectives.tasks.composite cimport start
from ucomm.collectives.tasks.request cimport Collective, init_barrier
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.buffers.buffer cimport Scope, handle_of, new_scope
from ucomm.core.sys cimport always_inline  # no-cython-lint
from ucomm.core.worker.request cimport Request, deadline_of
from ucomm.core.worker.worker cimport require_open
from ucomm.runtime.p2p.payloads cimport (
    NO_WAIT, probe_payload, receive_payload, send_payload, sendrecv_payload, start_receiving,
    start_sending)

from ucomm.collectives.algorithms import selection
from ucomm.collectives.tasks.team import counting_refusals
from ucomm.errors import ClosedError, MismatchError
from ucomm.runtime.p2p.wildcard import ANY
from ucomm.runtime.team_calls import group_of, init_create, init_dup, init_split, init_topology

collective = counting_refusals(lambda comm: (<Comm>comm).team if isinstance(comm, Comm) else None)


def comm_of(Team team):
    """Return a Comm of a team, without a topology."""
    cdef Comm comm = Comm.__new__(Comm)
    comm.adopt(team)
    return comm


cdef class Comm:
    """An ordered set of ranks that exchange messages and call collectives together.

    ``rank`` is this one's number, ``size`` how many there are, and ``local_rank`` its number among
    those on its host. Get one from ``ucomm.world``, ``ucomm.init`` or ``ucomm.spawn``.
    """

    def __init__(self):
        raise TypeError("communicators come from ucomm.world(), ucomm.init() and comm.split()")

    cdef int refuse_use(self) except -1:
        raise ClosedError("this communicator has been freed")

    cdef int adopt(self, Team team) except -1:
        self.team = team
        self.rank = team.queue.rank
        self.size = team.queue.size
        self.local_rank = team.hosts[:self.rank].count(team.hosts[self.rank])
        return 0

    def __repr__(self):
        freed = ", freed" if self.team is None else ""
        return f"<ucomm.{type(self).__name__}, rank {self.rank} of {self.size}{freed}>"

    def __reduce__(self):
        raise TypeError("a communicator cannot be pickled or copied; each rank has its own")

    def synchronize(self, *, timeout=None):
        """Wait until the GPU has finished this communicator's calls that a stream orders.

        Raises the error of any that has failed, and ``RankFailedError`` if a rank has died.
        """
        team_of(self).synchronize(deadline_of(timeout))

    # Messages

    def send(self, x, dest, tag=0, *, stream=None, timeout=None):
        """Send ``x``, with an integer tag or a string key. Returns when ``x`` may be reused."""
        send_payload(team_of(self), x, dest, tag, stream, deadline_of(timeout), "send")

    def isend(self, x, dest, tag=0, *, stream=None):
        """Start ``send``, and return its Request."""
        return start_sending(team_of(self), x, dest, tag, "isend", stream).release_to_caller()

    def recv(self, source=ANY, tag=ANY, *, out=None, status=None, stream=None, timeout=None):
        """Return the oldest matching message, whatever its type and size.

        With ``out``, fill and return that, or its filled prefix if it has more rows than arrive.
        """
        return receive_payload(
            team_of(self), source, tag, out, status, stream, deadline_of(timeout), "recv")

    def irecv(self, source=ANY, tag=ANY, *, out=None, status=None, stream=None):
        """Start ``recv``, and return its Request."""
        return start_receiving(
            team_of(self), source, tag, out, status, "irecv", stream).release_to_caller()

    def sendrecv(self, x, *, dest, source, tag=0, out=None, status=None, stream=None,
                 timeout=None):
        """Send and receive at once. A peer may be None, meaning nobody; ``out`` may be ``x``."""
        return sendrecv_payload(
            team_of(self), x, dest, source, tag, out, status, stream, deadline_of(timeout))

    def isendrecv(self, x, *, dest, source, tag=0, out=None, status=None, stream=None):
        """Start ``sendrecv``, and return its Request."""
        return (<Request>sendrecv_payload(
            team_of(self), x, dest, source, tag, out, status, stream, NO_WAIT)).release_to_caller()

    def probe(self, source=ANY, tag=ANY, *, bint block=True, timeout=None):
        """Return the Status of the message that ``recv`` would get; unless blocking, maybe None."""
        return probe_payload(team_of(self), source, tag, block, deadline_of(timeout))

    # Collectives

    @collective
    def barrier(self, *, stream=None, timeout=None):
        """Return once every rank has called this. With ``stream``, the streams meet too."""
        _scope = collective_scope(self, stream, True)
        return run(init_barrier(team_of(self), BARRIER), timeout)

    @collective
    def ibarrier(self, *, stream=None):
        """Start ``barrier``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return post(init_barrier(team_of(self), BARRIER))

    @collective
    def bcast(self, x=None, root=0, *, out=None, stream=None, timeout=None):
        """Return the root's ``x`` on every rank. In place: ``bcast(x, out=x)`` everywhere."""
        _scope = collective_scope(self, stream, True)
        return run(init_bcast(team_of(self), x, root_of(self, root, "bcast"), out), timeout)

    @collective
    def ibcast(self, x=None, root=0, *, out=None, stream=None):
        """Start ``bcast``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return post(init_bcast(team_of(self), x, root_of(self, root, "bcast"), out))

    @collective
    def allreduce(self, x, op="sum", *, out=None, bint reproducible=False, stream=None,
                  timeout=None):
        """Combine every rank's ``x``, and return the result on all of them.

        ``x`` is an array, a number, an object, or nested lists and dicts of those. ``op`` is
        ``sum``, ``prod``, ``min``, ``max``, ``mean``, ``land``, ``lor``, ``lxor``, ``band``,
        ``bor``, ``bxor``, or a function of two payloads. ``out`` may be ``x``. With
        ``reproducible``, the bits depend on neither the size of ``x`` nor where the ranks run.
        """
        _scope = collective_scope(self, stream, True)
        return run(init_reduce(team_of(self), ALLREDUCE, x, op, -1, out, reproducible), timeout)

    @collective
    def iallreduce(self, x, op="sum", *, out=None, bint reproducible=False, stream=None):
        """Start ``allreduce``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return post(init_reduce(team_of(self), ALLREDUCE, x, op, -1, out, reproducible))

    @collective
    def reduce(self, x, op="sum", root=0, *, out=None, bint reproducible=False, stream=None,
               timeout=None):
        """Like ``allreduce``, but only the root gets the result; the others get None."""
        _scope = collective_scope(self, stream, True)
        return run(init_reduce(
            team_of(self), REDUCE, x, op, root_of(self, root, "reduce"), out, reproducible),
            timeout)

    @collective
    def ireduce(self, x, op="sum", root=0, *, out=None, bint reproducible=False, stream=None):
        """Start ``reduce``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return post(init_reduce(
            team_of(self), REDUCE, x, op, root_of(self, root, "reduce"), out, reproducible))

    @collective
    def scan(self, x, op="sum", *, out=None, bint reproducible=False, stream=None, timeout=None):
        """Combine the ``x`` of the ranks up to and including this one."""
        _scope = collective_scope(self, stream, True)
        return run(init_reduce(team_of(self), SCAN, x, op, -1, out, reproducible), timeout)

    @collective
    def iscan(self, x, op="sum", *, out=None, bint reproducible=False, stream=None):
        """Start ``scan``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return post(init_reduce(team_of(self), SCAN, x, op, -1, out, reproducible))

    @collective
    def exscan(self, x, op="sum", *, out=None, bint reproducible=False, stream=None, timeout=None):
        """Combine the ``x`` of the ranks before this one. Rank 0 gets None."""
        _scope = collective_scope(self, stream, True)
        return run(init_reduce(team_of(self), EXSCAN, x, op, -1, out, reproducible), timeout)

    @collective
    def iexscan(self, x, op="sum", *, out=None, bint reproducible=False, stream=None):
        """Start ``exscan``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return post(init_reduce(team_of(self), EXSCAN, x, op, -1, out, reproducible))

    @collective
    def reduce_scatter(self, x, op="sum", counts=None, *, out=None, bint reproducible=False,
                       stream=None, timeout=None):
        """Combine the arrays, and return this rank's ``counts[rank]`` rows of the result.

        Without ``counts``, the rows are cut as ``numpy.array_split`` cuts them.
        """
        _scope = collective_scope(self, stream, True)
        return run(init_reduce_scatter(team_of(self), x, op, counts, out, reproducible), timeout)

    @collective
    def ireduce_scatter(self, x, op="sum", counts=None, *, out=None, bint reproducible=False,
                        stream=None):
        """Start ``reduce_scatter``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return post(init_reduce_scatter(team_of(self), x, op, counts, out, reproducible))

    @collective
    def allgather(self, x, *, out=None, stream=None, timeout=None):
        """Return a list of every rank's ``x``; or fill ``out``, stacked or concatenated."""
        _scope = collective_scope(self, stream, True)
        return run(init_gather(team_of(self), ALLGATHER, x, -1, None, out), timeout)

    @collective
    def iallgather(self, x, *, out=None, stream=None):
        """Start ``allgather``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return post(init_gather(team_of(self), ALLGATHER, x, -1, None, out))

    @collective
    def gather(self, x, root=0, *, out=None, stream=None, timeout=None):
        """Like ``allgather``, but only the root gets the result; the others get None."""
        _scope = collective_scope(self, stream, True)
        return run(init_gather(
            team_of(self), GATHER, x, root_of(self, root, "gather"), None, out), timeout)

    @collective
    def igather(self, x, root=0, *, out=None, stream=None):
        """Start ``gather``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return post(init_gather(team_of(self), GATHER, x, root_of(self, root, "gather"), None, out))

    @collective
    def allgatherv(self, x, *, recv_counts=None, out=None, stream=None, timeout=None):
        """Concatenate every rank's rows, and return ``(array, recv_counts)``.

        Giving ``recv_counts`` saves a copy. With a longer ``out``, ``array`` is its filled prefix.
        """
        _scope = collective_scope(self, stream, True)
        return run(init_gatherv(team_of(self), ALLGATHERV, x, -1, None, recv_counts, out), timeout)

    @collective
    def iallgatherv(self, x, *, recv_counts=None, out=None, stream=None):
        """Start ``allgatherv``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return post(init_gatherv(team_of(self), ALLGATHERV, x, -1, None, recv_counts, out))

    @collective
    def gatherv(self, x, root=0, *, recv_counts=None, out=None, stream=None, timeout=None):
        """Like ``allgatherv``, but only the root gets the result; the others get None."""
        _scope = collective_scope(self, stream, True)
        return run(init_gatherv(
            team_of(self), GATHERV, x, root_of(self, root, "gatherv"), None, recv_counts, out),
            timeout)

    @collective
    def igatherv(self, x, root=0, *, recv_counts=None, out=None, stream=None):
        """Start ``gatherv``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return post(init_gatherv(
            team_of(self), GATHERV, x, root_of(self, root, "gatherv"), None, recv_counts, out))

    @collective
    def scatter(self, parts=None, root=0, *, out=None, stream=None, timeout=None):
        """Return this rank's item of the root's list, or its equal share of the root's rows."""
        _scope = collective_scope(self, stream, True)
        return run(init_scatter(
            team_of(self), SCATTER, parts, None, root_of(self, root, "scatter"), out), timeout)

    @collective
    def iscatter(self, parts=None, root=0, *, out=None, stream=None):
        """Start ``scatter``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return post(
            init_scatter(team_of(self), SCATTER, parts, None, root_of(self, root, "scatter"), out))

    @collective
    def scatterv(self, x=None, counts=None, root=0, *, out=None, stream=None, timeout=None):
        """Return this rank's ``counts[rank]`` rows of the root's ``x``.

        Only the root's ``counts`` matter. Without them, rows are cut as by ``numpy.array_split``.
        """
        _scope = collective_scope(self, stream, True)
        return run(init_scatter(
            team_of(self), SCATTERV, x, counts, root_of(self, root, "scatterv"), out), timeout)

    @collective
    def iscatterv(self, x=None, counts=None, root=0, *, out=None, stream=None):
        """Start ``scatterv``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return post(
            init_scatter(team_of(self), SCATTERV, x, counts, root_of(self, root, "scatterv"), out))

    @collective
    def alltoall(self, parts, *, out=None, stream=None, timeout=None):
        """Send block r to rank r, and return the blocks received, in rank order.

        ``parts`` is a list, or an array that is cut evenly along axis 0; the result is the same.
        """
        _scope = collective_scope(self, stream, True)
        return run(init_alltoall(team_of(self), ALLTOALL, None, parts, out), timeout)

    @collective
    def ialltoall(self, parts, *, out=None, stream=None):
        """Start ``alltoall``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return post(init_alltoall(team_of(self), ALLTOALL, None, parts, out))

    @collective
    def alltoallv(self, x, counts, *, recv_counts=None, out=None, stream=None, timeout=None):
        """Send the next ``counts[r]`` rows to rank r, and return ``(array, recv_counts)``.

        Giving ``recv_counts`` saves a copy. With a longer ``out``, ``array`` is its filled prefix.
        """
        _scope = collective_scope(self, stream, True)
        return run(
            init_alltoallv(team_of(self), ALLTOALLV, None, x, counts, recv_counts, out), timeout)

    @collective
    def ialltoallv(self, x, counts, *, recv_counts=None, out=None, stream=None):
        """Start ``alltoallv``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return post(init_alltoallv(team_of(self), ALLTOALLV, None, x, counts, recv_counts, out))

    @collective
    def alltoallw(self, send_views, recv_views, *, stream=None, timeout=None):
        """Copy ``send_views[r]`` into rank r's view for this rank; return the receive views.

        Each view is an array with its own dtype, strides and address, or None for nothing.
        """
        _scope = collective_scope(self, stream, True)
        return run(
            init_list_exchange(team_of(self), ALLTOALLW, None, send_views, recv_views), timeout)

    @collective
    def ialltoallw(self, send_views, recv_views, *, stream=None):
        """Start ``alltoallw``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return post(init_list_exchange(team_of(self), ALLTOALLW, None, send_views, recv_views))

    # Groups and new communicators

    @property
    def group(self):
        """The Group of this communicator's ranks."""
        return group_of(team_of(self))

    @collective
    def dup(self, *, timeout=None):
        """Return a communicator of the same ranks and topology, whose traffic is separate."""
        return run(init_dup(team_of(self), self._like), timeout)

    @collective
    def idup(self):
        """Start ``dup``, and return its Request."""
        return post(init_dup(team_of(self), self._like))

    @property
    def _team(self):
        """The team, for the integrations and for conversion to MPI."""
        return team_of(self)

    def _like(self, team):
        return comm_of(team)

    @collective
    def split(self, color, key=0, *, timeout=None):
        """Return a communicator of the ranks with the same ``color``, in order of ``key``.

        Equal keys keep the ranks' order. A rank whose color is None gets None.
        """
        return run(init_split(team_of(self), color, key, comm_of), timeout)

    @collective
    def isplit(self, color, key=0):
        """Start ``split``, and return its Request."""
        return post(init_split(team_of(self), color, key, comm_of))

    @collective
    def split_by_host(self, *, timeout=None):
        """Return a communicator of the ranks on this rank's host."""
        return self.split(team_of(self).hosts[self.rank], timeout=timeout)

    @collective
    def isplit_by_host(self):
        """Start ``split_by_host``, and return its Request."""
        return self.isplit(team_of(self).hosts[self.rank])

    @collective
    def create(self, group, *, timeout=None):
        """Return a communicator of a group, or None outside it. Every rank must call this.

        Ranks may pass different groups if those are disjoint.
        """
        return run(init_create(team_of(self), group, comm_of), timeout)

    @collective
    def icreate(self, group):
        """Start ``create``, and return its Request."""
        return post(init_create(team_of(self), group, comm_of))

    @collective
    def cart(self, dims, periods=False, *, timeout=None):
        """Return these ranks as a grid, in C order. A zero in ``dims`` is filled in."""
        return run(init_cart(team_of(self), dims, periods), timeout)

    @collective
    def icart(self, dims, periods=False):
        """Start ``cart``, and return its Request."""
        return post(init_cart(team_of(self), dims, periods))

    @collective
    def graph(self, sources, destinations, *, timeout=None):
        """Return these ranks as a directed graph. Each names its own edges, in and out."""
        return run(init_graph(team_of(self), sources, destinations), timeout)

    @collective
    def igraph(self, sources, destinations):
        """Start ``graph``, and return its Request."""
        return post(init_graph(team_of(self), sources, destinations))

    def free(self):
        """Let go of the communicator, as dropping it does. Pending requests still complete."""
        self.team = None

    # Windows

    @collective
    def window(self, array, *, timeout=None):
        """Return a Window over every rank's ``array``, which may have any size, or be None."""
        return run(windows().create_window(team_of(self), array), timeout)

    @collective
    def allocate_window(self, shape, dtype=float, *, bint shared=False, timeout=None):
        """Return a Window over new arrays of zeros. Within a host, this is the fastest kind.

        With ``shared``, the ranks of a host can also view each other's by ``shared_array``.
        """
        return run(windows().allocate_window(team_of(self), shape, dtype, shared), timeout)

    @collective
    def dynamic_window(self, *, timeout=None):
        """Return a Window without memory, to which each rank can ``attach`` arrays."""
        return run(windows().create_dynamic_window(team_of(self)), timeout)

    # Files

    @collective
    def save(self, path, part, *, indices=None, timeout=None):
        """Write the ranks' parts as one .npy file, which replaces ``path`` once it is on disk.

        A part is the rank's rows, or on a ``Cart`` its tile. ``indices`` places it elsewhere: an
        array of row numbers, or slices.
        """
        checkpoints().save(team_of(self), grid_of(self), path, part, indices, timeout)

    @collective
    def load(self, path, *, indices=None, out=None, timeout=None):
        """Return this rank's part of a .npy file: its rows, its tile on a ``Cart``, or ``indices``.

        Axes are cut as by ``numpy.array_split``, unless the ranks' ``out`` give the parts' shapes.
        """
        return checkpoints().load(team_of(self), grid_of(self), path, indices, out, timeout)

    # Failures

    def shrink(self, *, timeout=None):
        """Return a communicator of the ranks that are still there. Each of them must call this.

        They keep their order, and all get the same ranks, even if another dies meanwhile.
        """
        return ulfm().shrink(team_of(self), comm_of, timeout)

    def ishrink(self):
        """Start ``shrink``, and return its Request."""
        return ulfm().ishrink(team_of(self), comm_of)

    def abort(self, code=1):
        """End every process of the job at once, with ``code`` as the exit status."""
        status = integer(code, "abort", "code")
        if not 0 <= status <= 255:
            raise ValueError(f"abort: code is {status}, but an exit status is from 0 to 255")
        require_open(team_of(self).worker)
        self.team.job.abort(status)

    # Tuning

    def algorithms(self):
        """Return the names of the algorithms that can run here, for each collective.

        On one host the ``shm`` ones are listed until the first collective finds that they cannot.
        """
        shared = team_of(self).may_share_memory
        return {
            collective: [
                name for name in selection.names(collective)
                if shared or not selection.needs_shared_memory(name)]
            for collective in selection.TABLE}

    def set_algorithm(self, collective, algorithm):
        """Use one algorithm for a collective, or with None choose by size again.

        Every rank must do the same. Communicators made from this one inherit the setting.
        """
        team_of(self).force(collective, algorithm)

    def counters(self):
        """Return how often each algorithm ran here, and what this rank has sent by each transport.

        The keys look like ``"allreduce.ring"``, ``"messages.tcp"`` and ``"bytes.shm"``.
        """
        return team_of(self).calls() | team_of(self).worker.traffic()


cdef class Topology(Comm):
    """A communicator in which each rank sends to its destinations and receives from its sources."""

    cdef Neighbors neighbors
    cdef readonly object _topo

    def _like(self, team):
        return topology_of(team, self._topo)

    @property
    def sources(self):
        """The ranks that blocks come from, in order; None where a neighbour is missing."""
        return self.neighbors.sources

    @property
    def destinations(self):
        """The ranks that blocks go to, in order; None where a neighbour is missing."""
        return self.neighbors.destinations

    @collective
    def neighbor_allgather(self, x, *, out=None, stream=None, timeout=None):
        """Send ``x`` to every destination, and return a block per source, like ``allgather``."""
        _scope = collective_scope(self, stream, True)
        return run(
            init_gather(team_of(self), NEIGHBOR_ALLGATHER, x, -1, self.neighbors, out), timeout)

    @collective
    def ineighbor_allgather(self, x, *, out=None, stream=None):
        """Start ``neighbor_allgather``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return post(init_gather(team_of(self), NEIGHBOR_ALLGATHER, x, -1, self.neighbors, out))

    @collective
    def neighbor_allgatherv(self, x, *, recv_counts=None, out=None, stream=None, timeout=None):
        """Like ``allgatherv``, with the rows of each source."""
        _scope = collective_scope(self, stream, True)
        return run(init_gatherv(
            team_of(self), NEIGHBOR_ALLGATHERV, x, -1, self.neighbors, recv_counts, out), timeout)

    @collective
    def ineighbor_allgatherv(self, x, *, recv_counts=None, out=None, stream=None):
        """Start ``neighbor_allgatherv``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return post(init_gatherv(
            team_of(self), NEIGHBOR_ALLGATHERV, x, -1, self.neighbors, recv_counts, out))

    @collective
    def neighbor_alltoall(self, parts, *, out=None, stream=None, timeout=None):
        """Like ``alltoall``, with a block for each destination and a block from each source."""
        _scope = collective_scope(self, stream, True)
        return run(
            init_alltoall(team_of(self), NEIGHBOR_ALLTOALL, self.neighbors, parts, out), timeout)

    @collective
    def ineighbor_alltoall(self, parts, *, out=None, stream=None):
        """Start ``neighbor_alltoall``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return post(init_alltoall(team_of(self), NEIGHBOR_ALLTOALL, self.neighbors, parts, out))

    @collective
    def neighbor_alltoallv(self, x, counts, *, recv_counts=None, out=None, stream=None,
                           timeout=None):
        """Like ``alltoallv``, with a count for each destination and for each source."""
        _scope = collective_scope(self, stream, True)
        return run(init_alltoallv(
            team_of(self), NEIGHBOR_ALLTOALLV, self.neighbors, x, counts, recv_counts, out),
            timeout)

    @collective
    def ineighbor_alltoallv(self, x, counts, *, recv_counts=None, out=None, stream=None):
        """Start ``neighbor_alltoallv``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return post(init_alltoallv(
            team_of(self), NEIGHBOR_ALLTOALLV, self.neighbors, x, counts, recv_counts, out))

    @collective
    def neighbor_alltoallw(self, send_views, recv_views, *, stream=None, timeout=None):
        """Like ``alltoallw``, with a view for each destination and for each source."""
        _scope = collective_scope(self, stream, True)
        return run(init_list_exchange(
            team_of(self), NEIGHBOR_ALLTOALLW, self.neighbors, send_views, recv_views), timeout)

    @collective
    def ineighbor_alltoallw(self, send_views, recv_views, *, stream=None):
        """Start ``neighbor_alltoallw``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return post(init_list_exchange(
            team_of(self), NEIGHBOR_ALLTOALLW, self.neighbors, send_views, recv_views))


@cython.final
cdef class Cart(Topology):
    """Ranks on a grid. The neighbours are, for each axis, one step down and then one step up."""

    cdef object grid
    cdef dict halo_plans
    cdef object init_halo_exchange  # kept here, so that only a job with a grid loads its module

    @property
    def dims(self):
        """The number of ranks along each axis."""
        return self.grid.dims

    @property
    def periods(self):
        """Whether each axis wraps around."""
        return self.grid.periods

    @property
    def coords(self):
        """This rank's position."""
        return self.grid.coords

    def shift(self, axis, step=1):
        """Return ``(source, dest)`` for moving data along an axis; None past an edge."""
        return self.grid.shift(axis, step)

    @collective
    def sub(self, keep, *, timeout=None):
        """Return the grid through this rank along the axes for which ``keep`` is true."""
        return run(self.init_sub(keep), timeout)

    @collective
    def isub(self, keep):
        """Start ``sub``, and return its Request."""
        return post(self.init_sub(keep))

    cdef Collective init_sub(self, keep):
        return init_topology(team_of(self), "sub", self._topo.sub(self.rank, keep), topology_of)

    @collective
    def halo_exchange(self, grid, width=1, *, bint corners=False, stream=None, timeout=None):
        """Fill, in place, the ghost cells at both ends of the first ``len(dims)`` axes.

        ``width`` is one number or one per axis. Cells beyond an edge that is not periodic are left
        alone, and so are the corners unless asked for. Returns ``grid``.
        """
        _scope = collective_scope(self, stream, True)
        return run(self.init_halo_exchange(
            team_of(self), self.grid, self.halo_plans, grid, width, corners), timeout)

    @collective
    def ihalo_exchange(self, grid, width=1, *, bint corners=False, stream=None):
        """Start ``halo_exchange``, and return its Request."""
        _scope = collective_scope(self, stream, False)
        return post(self.init_halo_exchange(
            team_of(self), self.grid, self.halo_plans, grid, width, corners))


@cython.final
cdef class Graph(Topology):
    """Ranks joined by directed edges, which may repeat or loop back."""


def topology_of(Team team, topo):
    """Return the Cart or the Graph of a team and its ``Topo``."""
    cdef Topology comm
    cdef Cart cart
    if topo.flaw:
        raise MismatchError(topo.flaw)
    if topo.grid is None:
        comm = Graph.__new__(Graph)
    else:
        from ucomm.comm.halo import init_halo_exchange

        comm = cart = Cart.__new__(Cart)
        cart.grid, cart.halo_plans, cart.init_halo_exchange = topo.grid, {}, init_halo_exchange
    comm.adopt(team)
    comm._topo, comm.neighbors = topo, topo.neighbors
    return comm


cdef Collective init_cart(Team team, dims, periods):
    from ucomm.runtime.cart import Grid
    from ucomm.runtime.topology import CartTopo

    topo = CartTopo(Grid(team.size, team.rank, dims, periods))
    return init_topology(team, "cart", topo, topology_of)


cdef Collective init_graph(Team team, sources, destinations):
    from ucomm.runtime.topology import DistGraphTopo

    sources = edge_list(sources, team.size, "sources")
    destinations = edge_list(destinations, team.size, "destinations")
    topo = DistGraphTopo(team.size, team.rank, sources, destinations)
    return init_topology(team, "graph", topo, topology_of)


cdef list edge_list(ranks, int size, str name):
    try:
        ranks = list(ranks)
    except TypeError:
        raise TypeError(f"graph: {name} must be a sequence of ranks, not {ranks!r}") from None
    return [
        None if rank is None else rank_argument(rank, size, "graph", f"an entry of {name}")
        for rank in ranks]


cdef object ulfm():
    from ucomm.runtime import ulfm  # which only a job that outlives a failure needs

    return ulfm


cdef object windows():
    from ucomm.comm import window  # which would delay the start of every job

    return window


cdef object checkpoints():
    from ucomm.comm import checkpoint  # likewise

    return checkpoint


cdef tuple grid_of(Comm comm):
    return tuple(comm.dims) if isinstance(comm, Cart) else (comm.size,)


cdef inline object run(Collective request, timeout):
    """Start a collective, and wait for its result. A bad timeout keeps it from starting."""
    cdef double deadline = deadline_of(timeout)
    return start(request).run(deadline)


cdef inline Request post(Collective request):
    """Start a collective, and return its Request."""
    return start(request).release_to_caller()


cdef inline int root_of(Comm comm, root, str call) except -1:
    cdef int64_t rank = natural(root)
    return rank if 0 <= rank < comm.size else rank_argument(root, comm.size, call, "root")


cdef inline Scope collective_scope(Comm comm, stream, bint blocking):
    """The scope to parse a collective's arguments in. Keep it until the request has started."""
    if team_of(comm).queue.engine.current_device != NULL:
        return new_scope(stream, blocking)
    if stream is not None:
        handle_of(stream)  # which is checked, though there is no GPU
    return None
