from typing import Any, Literal, Never, SupportsIndex, TypeAlias, TypeVar, overload

from typing_extensions import disjoint_base

from ucomm.core.worker.request import Request
from ucomm.runtime.p2p.requests import Status
from ucomm.runtime.p2p.wildcard import Wildcard

_T = TypeVar("_T")
_Timeout: TypeAlias = float | None
_Tag: TypeAlias = SupportsIndex | str

@disjoint_base
class MessageComm:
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
