"""The array libraries' streams: their handles, and which one a new array is allocated on."""

import functools
import operator
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from ucomm.core.arrays.host_arrays import loaded_type

LEGACY_STREAM = 1
PER_THREAD_STREAM = 2

# CuPy's async allocator frees on the very object that it allocated on, if that still lives.
_cupy_streams: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Handle:
    """A stream that is known only by its handle, and the thread that named it."""

    __slots__ = ("ptr", "thread")

    def __init__(self, ptr: int) -> None:
        self.ptr, self.thread = ptr, threading.get_ident()

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.ptr

    def on_this_thread(self) -> int:
        """Return the stream handle on which the calling thread can allocate.

        No thread can name another's per-thread stream, and on its own it would be given memory
        that the other is still reading. The legacy stream waits for both.
        """
        is_foreign = self.ptr == PER_THREAD_STREAM and self.thread != threading.get_ident()
        return LEGACY_STREAM if is_foreign else self.ptr


def stream_handle(stream: Any) -> int:
    """The driver's handle for a user's `stream=`. The default stream is 1, never 0."""
    if _is_a(stream, "cupy.cuda.stream", "_BaseStream"):
        handle: int = stream.ptr
        if _cupy_streams.get(handle) is not stream:
            _cupy_streams[handle] = stream
    elif _is_a(stream, "torch.cuda", "Stream"):
        handle = stream.cuda_stream
    elif not isinstance(stream, type) and hasattr(stream, "__cuda_stream__"):
        handle = _read_protocol(stream)
    elif _is_a(stream, "numba.cuda.cudadrv.driver", "Stream"):
        handle = int(stream)
    else:
        raise TypeError(
            "stream must be a CuPy, PyTorch or Numba stream, or have __cuda_stream__; "
            f"got {type(stream).__name__}"
        )
    return handle or LEGACY_STREAM


def _is_a(obj: object, module: str, name: str) -> bool:
    return isinstance(obj, loaded_type(module, name))


def _read_protocol(stream: Any) -> int:
    where = f"{type(stream).__name__}.__cuda_stream__"
    answer = stream.__cuda_stream__
    if callable(answer):  # at first the protocol was an attribute
        answer = answer()
    try:
        version, handle = map(operator.index, answer)
    except (TypeError, ValueError):
        raise TypeError(f"{where} must give (version, handle), not {answer!r}") from None
    if version != 0:
        raise TypeError(f"{where} has version {version}; ucomm reads version 0")
    if not 0 <= handle < 2**64:
        raise TypeError(f"{where} gives {handle}, which is no stream's handle")
    return handle


def current_streams(device: int) -> dict[str, object]:
    """The calling thread's current streams, for `allocate`. JAX and Numba have no such thing."""
    streams: dict[str, object] = {}
    # Another thread may be halfway through importing either.
    cupy_cuda: Any = sys.modules.get("cupy.cuda")
    if hasattr(cupy_cuda, "get_current_stream") and hasattr(sys.modules.get("cupy"), "ndarray"):
        stream = cupy_cuda.get_current_stream(device)
        is_per_thread = stream.ptr == PER_THREAD_STREAM
        streams["cupy"] = Handle(stream.ptr) if is_per_thread else stream
    torch_cuda: Any = sys.modules.get("torch.cuda")
    if hasattr(torch_cuda, "current_stream") and torch_cuda.is_initialized():
        handle = current_torch_handle(sys.modules["torch"], device)
        streams["torch"] = Handle(handle)
    return streams


def as_cupy_stream(cupy: Any, handle: int) -> Any:
    if handle == LEGACY_STREAM:
        return cupy.cuda.Stream.null
    if (known := _cupy_streams.get(handle)) is not None:
        return known
    if hasattr(cupy.cuda.Stream, "from_external"):  # CuPy 14, where the older way warns
        return cupy.cuda.Stream.from_external(Handle(handle))
    return cupy.cuda.ExternalStream(handle)


@functools.lru_cache(256)
def as_torch_stream(torch: Any, handle: int, device: int) -> Any:
    """Wrap a handle as a PyTorch stream. Its allocator tells streams apart by handle alone."""
    if handle == LEGACY_STREAM:
        return torch.cuda.default_stream(device)
    return torch.cuda.ExternalStream(handle, device)


def current_torch_handle(torch: Any, device: int) -> int:
    return _torch_handle_getter(torch)(device) or LEGACY_STREAM


@functools.cache
def _torch_handle_getter(torch: Any) -> Callable[[int], int]:
    """Return the function that gives the handle of PyTorch's current stream.

    The private one is preferred, as in PyTorch's compiled code: the public one builds an object.
    """
    private = getattr(getattr(torch, "_C", None), "_cuda_getCurrentRawStream", None)
    return private or (lambda device: torch.cuda.current_stream(device).cuda_stream)
