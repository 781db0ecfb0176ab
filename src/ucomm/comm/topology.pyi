from collections.abc import Iterable
from typing import Any, SupportsIndex, TypeVar, final, overload

from typing_extensions import disjoint_base

from ucomm.collectives.tasks.team import Team
from ucomm.comm.communicator import Comm, _Counts, _Parts, _Timeout
from ucomm.core.worker.request import Request
from ucomm.runtime.cart import Shift
from ucomm.runtime.topology import Topo

_T = TypeVar("_T")

@disjoint_base
class Topology(Comm):
    @property
    def _topo(self) -> Topo: ...
    @property
    def sources(self) -> tuple[int | None, ...]: ...
    @property
    def destinations(self) -> tuple[int | None, ...]: ...
    @overload
    def neighbor_allgather(
        self, x: _T, *, out: None = None, stream: object = None, timeout: _Timeout = None
    ) -> list[_T | None]: ...
    @overload
    def neighbor_allgather(
        self, x: object, *, out: _T, stream: object = None, timeout: _Timeout = None
    ) -> _T: ...
    @overload
    def ineighbor_allgather(
        self, x: _T, *, out: None = None, stream: object = None
    ) -> Request[list[_T | None]]: ...
    @overload
    def ineighbor_allgather(self, x: object, *, out: _T, stream: object = None) -> Request[_T]: ...
    def neighbor_allgatherv(
        self,
        x: _T,
        *,
        recv_counts: _Counts | None = None,
        out: _T | None = None,
        stream: object = None,
        timeout: _Timeout = None,
    ) -> tuple[_T, list[int]]: ...
    def ineighbor_allgatherv(
        self,
        x: _T,
        *,
        recv_counts: _Counts | None = None,
        out: _T | None = None,
        stream: object = None,
    ) -> Request[tuple[_T, list[int]]]: ...
    @overload
    def neighbor_alltoall(
        self,
        parts: list[Any] | tuple[Any, ...],
        *,
        out: _Parts | None = None,
        stream: object = None,
        timeout: _Timeout = None,
    ) -> list[Any]: ...
    @overload
    def neighbor_alltoall(
        self, parts: _T, *, out: _T | None = None, stream: object = None, timeout: _Timeout = None
    ) -> _T: ...
    @overload
    def ineighbor_alltoall(
        self,
        parts: list[Any] | tuple[Any, ...],
        *,
        out: _Parts | None = None,
        stream: object = None,
    ) -> Request[list[Any]]: ...
    @overload
    def ineighbor_alltoall(
        self, parts: _T, *, out: _T | None = None, stream: object = None
    ) -> Request[_T]: ...
    def neighbor_alltoallv(
        self,
        x: _T,
        counts: _Counts,
        *,
        recv_counts: _Counts | None = None,
        out: _T | None = None,
        stream: object = None,
        timeout: _Timeout = None,
    ) -> tuple[_T, list[int]]: ...
    def ineighbor_alltoallv(
        self,
        x: _T,
        counts: _Counts,
        *,
        recv_counts: _Counts | None = None,
        out: _T | None = None,
        stream: object = None,
    ) -> Request[tuple[_T, list[int]]]: ...
    def neighbor_alltoallw(
        self,
        send_views: _Parts,
        recv_views: _Parts,
        *,
        stream: object = None,
        timeout: _Timeout = None,
    ) -> list[Any]: ...
    def ineighbor_alltoallw(
        self, send_views: _Parts, recv_views: _Parts, *, stream: object = None
    ) -> Request[list[Any]]: ...

@final
class Cart(Topology):
    @property
    def dims(self) -> tuple[int, ...]: ...
    @property
    def periods(self) -> tuple[bool, ...]: ...
    @property
    def coords(self) -> tuple[int, ...]: ...
    def shift(self, axis: SupportsIndex, step: SupportsIndex = 1) -> Shift: ...
    def sub(self, keep: Iterable[int], *, timeout: _Timeout = None) -> Cart: ...
    def isub(self, keep: Iterable[int]) -> Request[Cart]: ...
    def halo_exchange(
        self,
        grid: _T,
        width: SupportsIndex | Iterable[SupportsIndex] = 1,
        *,
        corners: bool = False,
        stream: object = None,
        timeout: _Timeout = None,
    ) -> _T: ...
    def ihalo_exchange(
        self,
        grid: _T,
        width: SupportsIndex | Iterable[SupportsIndex] = 1,
        *,
        corners: bool = False,
        stream: object = None,
    ) -> Request[_T]: ...

@final
class Graph(Topology): ...

def topology_of(team: Team, topo: Topo) -> Topology: ...
def init_cart(team: Team, dims: object, periods: object) -> Request[Cart]: ...
def init_graph(team: Team, sources: object, destinations: object) -> Request[Graph]: ...
