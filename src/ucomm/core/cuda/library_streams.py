"""The array libraries' streams: their handles, and which one a new array is allocated on."""

import operator
import sys
import threading
import weakref
from typing import Any, NamedTuple

from ucomm.core.arrays import _loaded_type

LEGACY_STREAM = 1
PER_THREAD_STREAM = 2

# CuPy's async allocator frees on the very object that it allocated on, if that still lives.
_cupy_streams: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# Wrapping a handle anew for PyTorch would cost more than its allocation.
_torch_streams: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Handle(NamedTuple):
    """A stream that is known only by its handle, and the thread that named it."""

    ptr: int
    thread: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.ptr


def stream_handle(stream: Any) -> int:
    """The driver's handle for a user's `stream=`. The default stream is 1, never 0."""
    if isinstance(stream, _loaded_type("cupy.cuda.stream", "_BaseStream")):
        handle: int = stream.ptr
        if _cupy_streams.get(handle) is not stream:
            _cupy_streams[handle] = stream
    elif isinstance(stream, _loaded_type("torch.cuda", "Stream")):
        handle = stream.cuda_stream
        if _torch_streams.get(handle) is not stream:
            _torch_streams[handle] = stream
    elif not isinstance(stream, type) and hasattr(stream, "__cuda_stream__"):
        handle = _read_protocol(stream)
    elif isinstance(stream, _loaded_type("numba.cuda.cudadrv.driver", "Stream")):
        handle = int(stream)
    else:
        raise TypeError(
            "stream must be a CuPy, PyTorch or Numba stream, or have __cuda_stream__; "
            f"got {type(stream).__name__}"
        )
    return handle or LEGACY_STREAM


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
    if _loaded_type("cupy", "ndarray") and _loaded_type("cupy.cuda", "Stream"):
        streams["cupy"] = sys.modules["cupy.cuda"].get_current_stream(device)
    torch_cuda: Any = sys.modules.get("torch.cuda")
    if hasattr(torch_cuda, "current_stream") and torch_cuda.is_initialized():
        streams["torch"] = torch_cuda.current_stream(device)
    return streams


def streams_for(handle: int, device: int) -> dict[str, object]:
    """Like `current_streams`, but every library is to allocate on this stream of the device."""
    stream = Handle(handle, threading.get_ident())
    return {"cupy": stream, "torch": stream, "jax": stream, "numba": stream}


def as_cupy_stream(cupy: Any, stream: Handle) -> Any:
    if stream.ptr == LEGACY_STREAM:
        return cupy.cuda.Stream.null
    if (known := _cupy_streams.get(stream.ptr)) is not None:
        return known
    if hasattr(cupy.cuda.Stream, "from_external"):  # CuPy 14, where the older way warns
        return cupy.cuda.Stream.from_external(stream)
    return cupy.cuda.ExternalStream(stream.ptr)


def as_torch_stream(torch: Any, stream: Handle, device: int) -> Any:
    if stream.ptr == LEGACY_STREAM:
        return torch.cuda.default_stream(device)
    if (known := _torch_streams.get(stream.ptr)) is not None:
        return known
    return torch.cuda.ExternalStream(stream.ptr, device)
