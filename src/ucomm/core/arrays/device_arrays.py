"""Describes and allocates device arrays, by dispatching to CuPy, PyTorch, JAX or Numba.

A library is "cupy", "torch", "jax" or "numba", and a device is a CUDA ordinal. Streams are the
driver's handles, never 0. Nothing here waits for a device.
"""

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ucomm.core.arrays import cupy_arrays, jax_arrays, numba_arrays, torch_arrays
from ucomm.core.arrays.exports import Export as Export
from ucomm.core.arrays.exports import export_dlpack, read_interface
from ucomm.core.arrays.host_arrays import LIBRARY_OF_TYPE, loaded_type, numpy_bfloat16
from ucomm.core.arrays.streams import LEGACY_STREAM as LEGACY_STREAM
from ucomm.core.arrays.streams import Handle
from ucomm.core.arrays.streams import current_streams as current_streams
from ucomm.core.arrays.streams import stream_handle as stream_handle
from ucomm.errors import ConfigError


class Library(NamedTuple):
    """Where to find a library of device arrays."""

    module: str
    array_type: tuple[str, str]  # its module and name
    package: str  # for pip


# A descriptor names a library by its position here.
LIBRARIES = {
    "cupy": Library("cupy", ("cupy", "ndarray"), "'ucomm-ucx[cuda12]' or 'ucomm-ucx[cuda13]'"),
    "torch": Library("torch", ("torch", "Tensor"), "torch"),
    "jax": Library("jax", ("jax", "Array"), jax_arrays.PACKAGE),
    "numba": Library(
        "numba.cuda", ("numba.cuda.cudadrv.devicearray", "DeviceNDArrayBase"), "numba-cuda"
    ),
}
_fully_imported: dict[str, Any] = {}


def library_of(obj: object) -> str:
    """Return the library in which this array's results are made; CuPy for an unknown one."""
    return LIBRARY_OF_TYPE.get(type(obj)) or _own_library(obj) or "cupy"


def can_be_sliced(array: object) -> bool:
    """Whether this is one of the libraries' own arrays. Others need have nothing but a protocol."""
    return type(array) in LIBRARY_OF_TYPE or _own_library(array) is not None


def _own_library(obj: object) -> str | None:
    for name, library in LIBRARIES.items():
        if isinstance(obj, base := loaded_type(*library.array_type)):
            if base[0] in type(obj).__mro__:  # which is not so of a proxy or a tracer
                LIBRARY_OF_TYPE[type(obj)] = name
            return name
    return None


def export(
    obj: Any, library: str, consumer_stream: Callable[[], int], writable: bool, stream: int = 0
) -> Export:
    """Describe a device array. `consumer_stream` is called only where DLPack is the way.

    With a `stream`, that is the export's only one, and DLPack's producers order their work on it.
    """
    if library == "torch":
        return torch_arrays.export(obj, writable, stream)
    if library == "cupy" and can_be_sliced(obj):
        exported = cupy_arrays.export(obj, stream)
    elif stream:
        exported = _export_other(obj, library, _giving(stream), writable)
        exported = exported._replace(streams=(stream,))
    else:
        exported = _export_other(obj, library, consumer_stream, writable)
    if writable and exported.read_only:
        raise ValueError(f"out is a read-only {type(obj).__name__}; pass a writable array")
    return exported


def _giving(stream: int) -> Callable[[], int]:
    return lambda: stream


def _export_other(
    obj: Any, library: str, consumer_stream: Callable[[], int], writable: bool
) -> Export:
    if library == "jax":
        return jax_arrays.export(obj, consumer_stream, writable)
    interface = getattr(obj, "__cuda_array_interface__", None)
    if interface is None:
        return export_dlpack(obj, consumer_stream())
    if library == "numba":
        return numba_arrays.export(obj, interface)
    return read_interface(obj, interface)


def streams_for(handle: int) -> dict[str, object]:
    """Return the ``streams`` with which `allocate` uses this one stream for every library."""
    return dict.fromkeys(LIBRARIES, Handle(handle))


def allocate(
    library: str,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    bfloat16: bool,
    device: int,
    streams: Mapping[str, object] | None,
    consumer_stream: Callable[[], int],
) -> tuple[Any, Export]:
    """Allocate a C-contiguous array, to be written through its export.

    Its memory may have been freed by work that is still queued, so the export's streams count.
    Have the device's context current. Otherwise CuPy starts the device that it goes back to, and
    Numba, on first use, drops the context that was current.
    """
    module = _imported(library)
    stream: Any = streams.get(library) if streams else None
    if library == "torch":
        return torch_arrays.allocate(module, shape, dtype, bfloat16, device, stream)
    if bfloat16:
        dtype = numpy_bfloat16()
    if library == "cupy":
        return cupy_arrays.allocate(module, shape, dtype, device, stream)
    handle = stream.on_this_thread() if isinstance(stream, Handle) else 0
    if library == "jax":
        consumer_stream = _giving(handle) if handle else consumer_stream
        return jax_arrays.allocate(module, shape, dtype, device, consumer_stream)
    array, exported = numba_arrays.allocate(module, shape, dtype, device)
    # Numba's memory comes from the driver, with no work queued on it.
    return array, exported._replace(streams=(handle,)) if handle else exported


def _imported(library: str) -> Any:
    name, _, package = LIBRARIES[library]
    module = sys.modules.get(name)
    if module is not None and module is _fully_imported.get(name):
        return module
    try:
        module = _fully_imported[name] = importlib.import_module(name)
    except ImportError as error:
        raise ConfigError(
            f"the result is a device array of {library}: pip install {package} ({error})"
        ) from error
    return module
