from collections.abc import Callable, Iterable
from typing import Any, Literal, Never, Self, SupportsIndex, TypeAlias, TypeVar, final, overload

import numpy as np
from _typeshed import StrOrBytesPath
from numpy.typing import DTypeLike
from typing_extensions import disjoint_base

from ucomm.collectives.tasks.team import Team
from ucomm.comm.window import Window
from ucomm.core.worker.request import Request
from ucomm.runtime.cart import Shift
from ucomm.runtime.group import Group
from ucomm.runtime.p2p.requests import Status
from ucomm.runtime.p2p.wildcard import Wildcard
from ucomm.runtime.topology import Topo

_T = TypeVar("_T")
_Timeout: TypeAlias = float | None
_Tag: TypeAlias = SupportsIndex | str
_Color: TypeAlias = SupportsIndex | str | np.bool_
_Counts: TypeAlias = Iterable[SupportsIndex]
_Parts: TypeAlias = list[Any] | tuple[Any, ...]
_Op: TypeAlias = (
    Literal["sum", "prod", "min", "max", "mean", "land", "lor", "lxor", "band", "bor", "bxor"]
    | Callable[[Any, Any], Any]
)

def collective(method: _T) -> _T: ...
def comm_of(team: Team) -> Comm: ...

# Where only some ranks get a result, `| Any` stands for the others' None, so that code under
# `if comm.rank == root` needs no further check.
@disjoint_base
class Comm:
    def __init__(self, *args: Never, **kwargs: Never) -> None: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def send(
        self,
        x: object,
        dest: SupportsIndex,
        tag: _Tag = 0,
        *,
        stream: object = None,
        timeout: _Timeout = None,
    ) -> None: ...
    def isend(
        self, x: object, dest: SupportsIndex, tag: _Tag = 0, *, stream: object = None
    ) -> Request[None]: ...
    @overload
    def recv(
        self,
        source: SupportsIndex | Wildcard = ...,
        tag: _Tag | Wildcard = ...,
        *,
        out: None = None,
        status: Status | None = None,
        stream: object = None,
        timeout: _Timeout = None,
    ) -> Any: ...
    @overload
    def recv(
        self,
        source: SupportsIndex | Wildcard = ...,
        tag: _Tag | Wildcard = ...,
        *,
        out: _T,
        status: Status | None = None,
        stream: object = None,
        timeout: _Timeout = None,
    ) -> _T: ...
    @overload
    def irecv(
        self,
        source: SupportsIndex | Wildcard = ...,
        tag: _Tag | Wildcard = ...,
        *,
        out: None = None,
        status: Status | None = None,
        stream: object = None,
    ) -> Request[Any]: ...
    @overload
    def irecv(
        self,
        source: SupportsIndex | Wildcard = ...,
        tag: _Tag | Wildcard = ...,
        *,
        out: _T,
        status: Status | None = None,
        stream: object = None,
    ) -> Request[_T]: ...
    def sendrecv(
        self,
        x: object,
        *,
        dest: SupportsIndex | None,
        source: SupportsIndex | Wildcard | None,
        tag: _Tag = 0,
        out: object = None,
        status: Status | None = None,
        stream: object = None,
        timeout: _Timeout = None,
    ) -> Any: ...
    def isendrecv(
        self,
        x: object,
        *,
        dest: SupportsIndex | None,
        source: SupportsIndex | Wildcard | None,
        tag: _Tag = 0,
        out: object = None,
        status: Status | None = None,
        stream: object = None,
    ) -> Request[Any]: ...
    @overload
    def probe(
        self,
        source: SupportsIndex | Wildcard = ...,
        tag: _Tag | Wildcard = ...,
        *,
        block: Literal[True] = True,
        timeout: _Timeout = None,
    ) -> Status: ...
    @overload
    def probe(
        self,
        source: SupportsIndex | Wildcard = ...,
        tag: _Tag | Wildcard = ...,
        *,
        block: bool,
        timeout: _Timeout = None,
    ) -> Status | None: ...
    @property
    def local_rank(self) -> int: ...
    @property
    def group(self) -> Group: ...
    def synchronize(self, *, timeout: _Timeout = None) -> None: ...

    # Collectives
    def barrier(self, *, stream: object = None, timeout: _Timeout = None) -> None: ...
    def ibarrier(self, *, stream: object = None) -> Request[None]: ...
    @overload
    def bcast(
        self,
        x: None = None,
        root: SupportsIndex = 0,
        *,
        out: None = None,
        stream: object = None,
        timeout: _Timeout = None,
    ) -> Any: ...
    @overload
    def bcast(
        self,
        x: _T | None = None,
        root: SupportsIndex = 0,
        *,
        out: _T | None = None,
        stream: object = None,
        timeout: _Timeout = None,
    ) -> _T: ...
    @overload
    def ibcast(
        self, x: None = None, root: SupportsIndex = 0, *, out: None = None, stream: object = None
    ) -> Request[Any]: ...
    @overload
    def ibcast(
        self,
        x: _T | None = None,
        root: SupportsIndex = 0,
        *,
        out: _T | None = None,
        stream: object = None,
    ) -> Request[_T]: ...
    @overload
    def allreduce(
        self,
        x: float,
        op: Literal["mean"],
        *,
        out: None = None,
        reproducible: bool = False,
        stream: object = None,
        timeout: _Timeout = None,
    ) -> float: ...
    @overload
    def allreduce(
        self,
        x: _T,
        op: _Op = "sum",
        *,
        out: _T | None = None,
        reproducible: bool = False,
        stream: object = None,
        timeout: _Timeout = None,
    ) -> _T: ...
    @overload
    def iallreduce(
        self,
        x: float,
        op: Literal["mean"],
        *,
        out: None = None,
        reproducible: bool = False,
        stream: object = None,
    ) -> Request[float]: ...
    @overload
    def iallreduce(
        self,
        x: _T,
        op: _Op = "sum",
        *,
        out: _T | None = None,
        reproducible: bool = False,
        stream: object = None,
    ) -> Request[_T]: ...
    def reduce(
        self,
        x: _T,
        op: _Op = "sum",
        root: SupportsIndex = 0,
        *,
        out: _T | None = None,
        reproducible: bool = False,
        stream: object = None,
        timeout: _Timeout = None,
    ) -> _T | Any: ...
    def ireduce(
        self,
        x: _T,
        op: _Op = "sum",
        root: SupportsIndex = 0,
        *,
        out: _T | None = None,
        reproducible: bool = False,
        stream: object = None,
    ) -> Request[_T | Any]: ...
    def scan(
        self,
        x: _T,
        op: _Op = "sum",
        *,
        out: _T | None = None,
        reproducible: bool = False,
        stream: object = None,
        timeout: _Timeout = None,
    ) -> _T: ...
    def iscan(
        self,
        x: _T,
        op: _Op = "sum",
        *,
        out: _T | None = None,
        reproducible: bool = False,
        stream: object = None,
    ) -> Request[_T]: ...
    def exscan(
        self,
        x: _T,
        op: _Op = "sum",
        *,
        out: _T | None = None,
        reproducible: bool = False,
        stream: object = None,
        timeout: _Timeout = None,
    ) -> _T | Any: ...
    def iexscan(
        self,
        x: _T,
        op: _Op = "sum",
        *,
        out: _T | None = None,
        reproducible: bool = False,
        stream: object = None,
    ) -> Request[_T | Any]: ...
    def reduce_scatter(
        self,
        x: _T,
        op: _Op = "sum",
        counts: _Counts | None = None,
        *,
        out: _T | None = None,
        reproducible: bool = False,
        stream: object = None,
        timeout: _Timeout = None,
    ) -> _T: ...
    def ireduce_scatter(
        self,
        x: _T,
        op: _Op = "sum",
        counts: _Counts | None = None,
        *,
        out: _T | None = None,
        reproducible: bool = False,
        stream: object = None,
    ) -> Request[_T]: ...
    @overload
    def allgather(
        self, x: _T, *, out: None = None, stream: object = None, timeout: _Timeout = None
    ) -> list[_T]: ...
    @overload
    def allgather(
        self, x: object, *, out: _T, stream: object = None, timeout: _Timeout = None
    ) -> _T: ...
    @overload
    def iallgather(
        self, x: _T, *, out: None = None, stream: object = None
    ) -> Request[list[_T]]: ...
    @overload
    def iallgather(self, x: object, *, out: _T, stream: object = None) -> Request[_T]: ...
    @overload
    def gather(
        self,
        x: _T,
        root: SupportsIndex = 0,
        *,
        out: None = None,
        stream: object = None,
        timeout: _Timeout = None,
    ) -> list[_T] | Any: ...
    @overload
    def gather(
        self,
        x: object,
        root: SupportsIndex = 0,
        *,
        out: _T,
        stream: object = None,
        timeout: _Timeout = None,
    ) -> _T | Any: ...
    @overload
    def igather(
        self, x: _T, root: SupportsIndex = 0, *, out: None = None, stream: object = None
    ) -> Request[list[_T] | Any]: ...
    @overload
    def igather(
        self, x: object, root: SupportsIndex = 0, *, out: _T, stream: object = None
    ) -> Request[_T | Any]: ...
    def allgatherv(
        self,
        x: _T,
        *,
        recv_counts: _Counts | None = None,
        out: _T | None = None,
        stream: object = None,
        timeout: _Timeout = None,
    ) -> tuple[_T, list[int]]: ...
    def iallgatherv(
        self,
        x: _T,
        *,
        recv_counts: _Counts | None = None,
        out: _T | None = None,
        stream: object = None,
    ) -> Request[tuple[_T, list[int]]]: ...
    def gatherv(
        self,
        x: _T,
        root: SupportsIndex = 0,
        *,
        recv_counts: _Counts | None = None,
        out: _T | None = None,
        stream: object = None,
        timeout: _Timeout = None,
    ) -> tuple[_T, list[int]] | Any: ...
    def igatherv(
        self,
        x: _T,
        root: SupportsIndex = 0,
        *,
        recv_counts: _Counts | None = None,
        out: _T | None = None,
        stream: object = None,
    ) -> Request[tuple[_T, list[int]] | Any]: ...
    @overload
    def scatter(
        self,
        parts: object = None,
        root: SupportsIndex = 0,
        *,
        out: None = None,
        stream: object = None,
        timeout: _Timeout = None,
    ) -> Any: ...
    @overload
    def scatter(
        self,
        parts: object = None,
        root: SupportsIndex = 0,
        *,
        out: _T,
        stream: object = None,
        timeout: _Timeout = None,
    ) -> _T: ...
    @overload
    def iscatter(
        self,
        parts: object = None,
        root: SupportsIndex = 0,
        *,
        out: None = None,
        stream: object = None,
    ) -> Request[Any]: ...
    @overload
    def iscatter(
        self, parts: object = None, root: SupportsIndex = 0, *, out: _T, stream: object = None
    ) -> Request[_T]: ...
    @overload
    def scatterv(
        self,
        x: None = None,
        counts: _Counts | None = None,
        root: SupportsIndex = 0,
        *,
        out: None = None,
        stream: object = None,
        timeout: _Timeout = None,
    ) -> Any: ...
    @overload
    def scatterv(
        self,
        x: _T | None = None,
        counts: _Counts | None = None,
        root: SupportsIndex = 0,
        *,
        out: _T | None = None,
        stream: object = None,
        timeout: _Timeout = None,
    ) -> _T: ...
    @overload
    def iscatterv(
        self,
        x: None = None,
        counts: _Counts | None = None,
        root: SupportsIndex = 0,
        *,
        out: None = None,
        stream: object = None,
    ) -> Request[Any]: ...
    @overload
    def iscatterv(
        self,
        x: _T | None = None,
        counts: _Counts | None = None,
        root: SupportsIndex = 0,
        *,
        out: _T | None = None,
        stream: object = None,
    ) -> Request[_T]: ...
    @overload
    def alltoall(
        self,
        parts: _Parts,
        *,
        out: _Parts | None = None,
        stream: object = None,
        timeout: _Timeout = None,
    ) -> list[Any]: ...
    @overload
    def alltoall(
        self, parts: _T, *, out: _T | None = None, stream: object = None, timeout: _Timeout = None
    ) -> _T: ...
    @overload
    def ialltoall(
        self,
        parts: _Parts,
        *,
        out: _Parts | None = None,
        stream: object = None,
    ) -> Request[list[Any]]: ...
    @overload
    def ialltoall(
        self, parts: _T, *, out: _T | None = None, stream: object = None
    ) -> Request[_T]: ...
    def alltoallv(
        self,
        x: _T,
        counts: _Counts,
        *,
        recv_counts: _Counts | None = None,
        out: _T | None = None,
        stream: object = None,
        timeout: _Timeout = None,
    ) -> tuple[_T, list[int]]: ...
    def ialltoallv(
        self,
        x: _T,
        counts: _Counts,
        *,
        recv_counts: _Counts | None = None,
        out: _T | None = None,
        stream: object = None,
    ) -> Request[tuple[_T, list[int]]]: ...
    def alltoallw(
        self,
        send_views: _Parts,
        recv_views: _Parts,
        *,
        stream: object = None,
        timeout: _Timeout = None,
    ) -> list[Any]: ...
    def ialltoallw(
        self, send_views: _Parts, recv_views: _Parts, *, stream: object = None
    ) -> Request[list[Any]]: ...

    # New communicators
    def dup(self, *, timeout: _Timeout = None) -> Self: ...
    def idup(self) -> Request[Self]: ...
    @overload
    def split(self, color: _Color, key: SupportsIndex = 0, *, timeout: _Timeout = None) -> Comm: ...
    @overload
    def split(
        self, color: _Color | None, key: SupportsIndex = 0, *, timeout: _Timeout = None
    ) -> Comm | None: ...
    @overload
    def isplit(self, color: _Color, key: SupportsIndex = 0) -> Request[Comm]: ...
    @overload
    def isplit(self, color: _Color | None, key: SupportsIndex = 0) -> Request[Comm | None]: ...
    def split_by_host(self, *, timeout: _Timeout = None) -> Comm: ...
    def create(self, group: Group, *, timeout: _Timeout = None) -> Comm | None: ...
    def cart(
        self,
        dims: SupportsIndex | Iterable[SupportsIndex],
        periods: bool | Iterable[int] = False,
        *,
        timeout: _Timeout = None,
    ) -> Cart: ...
    def graph(
        self,
        sources: Iterable[SupportsIndex | None],
        destinations: Iterable[SupportsIndex | None],
        *,
        timeout: _Timeout = None,
    ) -> Graph: ...
    def isplit_by_host(self) -> Request[Comm]: ...
    def icreate(self, group: Group) -> Request[Comm | None]: ...
    def icart(
        self, dims: SupportsIndex | Iterable[SupportsIndex], periods: bool | Iterable[int] = False
    ) -> Request[Cart]: ...
    def igraph(
        self, sources: Iterable[SupportsIndex | None], destinations: Iterable[SupportsIndex | None]
    ) -> Request[Graph]: ...
    @property
    def _team(self) -> Team: ...
    def _like(self, team: Team) -> Self: ...
    def free(self) -> None: ...

    # Windows
    def window(self, array: Any, *, timeout: _Timeout = None) -> Window: ...
    def allocate_window(
        self,
        shape: SupportsIndex | Iterable[SupportsIndex],
        dtype: DTypeLike = ...,
        *,
        shared: bool = False,
        timeout: _Timeout = None,
    ) -> Window: ...
    def dynamic_window(self, *, timeout: _Timeout = None) -> Window: ...

    # Files
    def save(
        self, path: StrOrBytesPath, part: Any, *, indices: Any = None, timeout: _Timeout = None
    ) -> None: ...
    def load(
        self,
        path: StrOrBytesPath,
        *,
        indices: Any = None,
        out: Any = None,
        timeout: _Timeout = None,
    ) -> Any: ...

    # Failures
    def shrink(self, *, timeout: _Timeout = None) -> Comm: ...
    def ishrink(self) -> Request[Comm]: ...
    def abort(self, code: SupportsIndex = 1) -> Never: ...

    # Tuning
    def algorithms(self) -> dict[str, list[str]]: ...
    def set_algorithm(self, collective: str, algorithm: str | None) -> None: ...
    def counters(self) -> dict[str, int]: ...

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
        parts: _Parts,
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
        parts: _Parts,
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
