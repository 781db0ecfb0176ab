"""The persistent collectives. Their arguments are parsed once, and ``info`` is ignored.

These calls are collective, and the requests match by their order, whichever is started first.
"""

from collections.abc import Sequence
from typing import Any

from ucomm.MPI._base.comm_state import collective
from ucomm.MPI._base.info import INFO_NULL, Info
from ucomm.MPI._coll.calls import Collectives, NeighborCollectives, Scans, prepare
from ucomm.MPI._coll.ops import SUM, Op
from ucomm.MPI._p2p.requests import Prequest


class PersistentCollectives(Collectives):
    __slots__ = ()

    @collective
    def Barrier_init(self, info: Info = INFO_NULL) -> Prequest:
        """Return a persistent request for ``Barrier``."""
        return prepare(self, "Barrier", None, None)

    @collective
    def Bcast_init(self, buf: Any, root: int = 0, info: Info = INFO_NULL) -> Prequest:
        """Return a persistent request for ``Bcast``."""
        return prepare(self, "Bcast", buf, buf, root)

    @collective
    def Gather_init(
        self, sendbuf: Any, recvbuf: Any, root: int = 0, info: Info = INFO_NULL
    ) -> Prequest:
        """Return a persistent request for ``Gather``."""
        return prepare(self, "Gather", sendbuf, recvbuf, root)

    @collective
    def Gatherv_init(
        self, sendbuf: Any, recvbuf: Any, root: int = 0, info: Info = INFO_NULL
    ) -> Prequest:
        """Return a persistent request for ``Gatherv``."""
        return prepare(self, "Gatherv", sendbuf, recvbuf, root)

    @collective
    def Scatter_init(
        self, sendbuf: Any, recvbuf: Any, root: int = 0, info: Info = INFO_NULL
    ) -> Prequest:
        """Return a persistent request for ``Scatter``."""
        return prepare(self, "Scatter", sendbuf, recvbuf, root)

    @collective
    def Scatterv_init(
        self, sendbuf: Any, recvbuf: Any, root: int = 0, info: Info = INFO_NULL
    ) -> Prequest:
        """Return a persistent request for ``Scatterv``."""
        return prepare(self, "Scatterv", sendbuf, recvbuf, root)

    @collective
    def Allgather_init(self, sendbuf: Any, recvbuf: Any, info: Info = INFO_NULL) -> Prequest:
        """Return a persistent request for ``Allgather``."""
        return prepare(self, "Allgather", sendbuf, recvbuf)

    @collective
    def Allgatherv_init(self, sendbuf: Any, recvbuf: Any, info: Info = INFO_NULL) -> Prequest:
        """Return a persistent request for ``Allgatherv``."""
        return prepare(self, "Allgatherv", sendbuf, recvbuf)

    @collective
    def Alltoall_init(self, sendbuf: Any, recvbuf: Any, info: Info = INFO_NULL) -> Prequest:
        """Return a persistent request for ``Alltoall``."""
        return prepare(self, "Alltoall", sendbuf, recvbuf)

    @collective
    def Alltoallv_init(self, sendbuf: Any, recvbuf: Any, info: Info = INFO_NULL) -> Prequest:
        """Return a persistent request for ``Alltoallv``."""
        return prepare(self, "Alltoallv", sendbuf, recvbuf)

    @collective
    def Alltoallw_init(self, sendbuf: Any, recvbuf: Any, info: Info = INFO_NULL) -> Prequest:
        """Return a persistent request for ``Alltoallw``."""
        return prepare(self, "Alltoallw", sendbuf, recvbuf)

    @collective
    def Reduce_init(
        self, sendbuf: Any, recvbuf: Any, op: Op = SUM, root: int = 0, info: Info = INFO_NULL
    ) -> Prequest:
        """Return a persistent request for ``Reduce``."""
        return prepare(self, "Reduce", sendbuf, recvbuf, root, op)

    @collective
    def Allreduce_init(
        self, sendbuf: Any, recvbuf: Any, op: Op = SUM, info: Info = INFO_NULL
    ) -> Prequest:
        """Return a persistent request for ``Allreduce``."""
        return prepare(self, "Allreduce", sendbuf, recvbuf, 0, op)

    @collective
    def Reduce_scatter_block_init(
        self, sendbuf: Any, recvbuf: Any, op: Op = SUM, info: Info = INFO_NULL
    ) -> Prequest:
        """Return a persistent request for ``Reduce_scatter_block``."""
        return prepare(self, "Reduce_scatter_block", sendbuf, recvbuf, 0, op, ...)

    @collective
    def Reduce_scatter_init(
        self,
        sendbuf: Any,
        recvbuf: Any,
        recvcounts: Sequence[int] | None = None,
        op: Op = SUM,
        info: Info = INFO_NULL,
    ) -> Prequest:
        """Return a persistent request for ``Reduce_scatter``."""
        return prepare(self, "Reduce_scatter", sendbuf, recvbuf, 0, op, recvcounts)


class PersistentScans(Scans):
    __slots__ = ()

    @collective
    def Scan_init(
        self, sendbuf: Any, recvbuf: Any, op: Op = SUM, info: Info = INFO_NULL
    ) -> Prequest:
        """Return a persistent request for ``Scan``."""
        return prepare(self, "Scan", sendbuf, recvbuf, 0, op)

    @collective
    def Exscan_init(
        self, sendbuf: Any, recvbuf: Any, op: Op = SUM, info: Info = INFO_NULL
    ) -> Prequest:
        """Return a persistent request for ``Exscan``."""
        return prepare(self, "Exscan", sendbuf, recvbuf, 0, op)


class PersistentNeighborCollectives(NeighborCollectives):
    __slots__ = ()

    @collective
    def Neighbor_allgather_init(
        self, sendbuf: Any, recvbuf: Any, info: Info = INFO_NULL
    ) -> Prequest:
        """Return a persistent request for ``Neighbor_allgather``."""
        return prepare(self, "Neighbor_allgather", sendbuf, recvbuf)

    @collective
    def Neighbor_allgatherv_init(
        self, sendbuf: Any, recvbuf: Any, info: Info = INFO_NULL
    ) -> Prequest:
        """Return a persistent request for ``Neighbor_allgatherv``."""
        return prepare(self, "Neighbor_allgatherv", sendbuf, recvbuf)

    @collective
    def Neighbor_alltoall_init(
        self, sendbuf: Any, recvbuf: Any, info: Info = INFO_NULL
    ) -> Prequest:
        """Return a persistent request for ``Neighbor_alltoall``."""
        return prepare(self, "Neighbor_alltoall", sendbuf, recvbuf)

    @collective
    def Neighbor_alltoallv_init(
        self, sendbuf: Any, recvbuf: Any, info: Info = INFO_NULL
    ) -> Prequest:
        """Return a persistent request for ``Neighbor_alltoallv``."""
        return prepare(self, "Neighbor_alltoallv", sendbuf, recvbuf)

    @collective
    def Neighbor_alltoallw_init(
        self, sendbuf: Any, recvbuf: Any, info: Info = INFO_NULL
    ) -> Prequest:
        """Return a persistent request for ``Neighbor_alltoallw``."""
        return prepare(self, "Neighbor_alltoallw", sendbuf, recvbuf)
