"""Every call into CuPy, PyTorch, JAX and Numba that concerns device arrays.

A library is "cupy", "torch", "jax" or "numba", and a device is a CUDA ordinal. Streams are the
driver's handles, never 0. Nothing here waits for a device.
"""

import contextlib
import functools
import importlib
import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ucomm.core.arrays import _is_dense, _loaded_type, jax_exports, numpy_bfloat16
from ucomm.core.cuda.library_streams import LEGACY_STREAM as LEGACY_STREAM
from ucomm.core.cuda.library_streams import Handle, as_cupy_stream, as_torch_stream
from ucomm.core.cuda.library_streams import current_streams as current_streams
from ucomm.core.cuda.library_streams import stream_handle as stream_handle
from ucomm.core.cuda.library_streams import streams_for as streams_for
from ucomm.core.errors import ConfigError

_NUMBA_ARRAYS = "numba.cuda.cudadrv.devicearray"
_BFLOAT16_BITS = np.dtype(np.uint16)
_TORCH_DTYPES: dict[str, np.dtype[Any]] = {
    f"torch.{np.dtype(code)}": np.dtype(code) for code in "?bBhHiIlLefdFD"
} | {"torch.bfloat16": _BFLOAT16_BITS}
_MODULES_AND_PACKAGES = {
    "cupy": ("cupy", "'ucomm-ucx[cuda12]' or 'ucomm-ucx[cuda13]'"),
    "torch": ("torch", "torch"),
    "jax": ("jax", "'jax[cuda12]' or 'jax[cuda13]'"),
    "numba": ("numba.cuda", "numba-cuda"),
}


class Export(NamedTuple):
    """Where an array lies. If there is a DLPack capsule, it replaces the first six fields."""

    pointer: int = 0
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] | None = None
    """In bytes; None for C order."""
    dtype: np.dtype[Any] | None = None
    """uint16 for bfloat16."""
    bfloat16: bool = False
    read_only: bool = False
    streams: tuple[int, ...] = ()
    """What is queued on these must finish before the memory is touched."""
    capsule: object = None
    owner: object = None
    """Keeps the memory."""


def library_of(obj: object) -> str:
    """The library of results that stand for this array. Unknown exporters get CuPy's."""
    if isinstance(obj, _loaded_type("torch", "Tensor")):
        return "torch"
    if isinstance(obj, _loaded_type("jax", "Array")):
        return "jax"
    if isinstance(obj, _loaded_type(_NUMBA_ARRAYS, "DeviceNDArrayBase")):
        return "numba"
    return "cupy"


def can_be_sliced(array: object) -> bool:
    """Whether this is one of the libraries' own arrays. Others need have nothing but a protocol."""
    return library_of(array) != "cupy" or isinstance(array, _loaded_type("cupy", "ndarray"))


def export(
    obj: Any, library: str, consumer_stream: Callable[[], int], writable: bool, stream: int = 0
) -> Export:
    """Describe a device array. `consumer_stream` is called only where DLPack is the way.

    With a `stream`, that is the export's only one, and DLPack's producers order their work on it.
    """
    if stream:
        return export(obj, library, lambda: stream, writable)._replace(streams=(stream,))
    if library == "torch":
        return _export_torch(obj, writable)
    if library == "jax":
        return _export_jax(obj, consumer_stream, writable)
    interface = getattr(obj, "__cuda_array_interface__", None)
    if interface is None:
        return _export_dlpack(obj, consumer_stream())
    if library == "numba":
        exported = _export_numba(obj, interface)
    elif isinstance(obj, _loaded_type("cupy", "ndarray")):
        exported = _export_cupy(obj, interface)
    else:
        exported = _read_interface(obj, interface)
    if writable and exported.read_only:
        raise ValueError(f"out is a read-only {type(obj).__name__}; pass a writable array")
    return exported


def allocate(
    library: str,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    bfloat16: bool,
    device: int,
    streams: Mapping[str, object] | None,
    consumer_stream: Callable[[], int],
) -> tuple[Any, Export]:
    """A new C-contiguous array, to be written through its export.

    Its memory may have been freed by work that is still queued, so the export's streams count.
    Have the device's context current. Otherwise CuPy starts the device that it goes back to, and
    Numba, on first use, drops the context that was current.
    """
    module = _imported(library)
    stream = streams.get(library) if streams else None
    if library == "torch":
        if isinstance(stream, Handle):
            stream = as_torch_stream(module, stream, device)
        return _allocate_torch(module, shape, "bfloat16" if bfloat16 else dtype, device, stream)
    if bfloat16:
        dtype = numpy_bfloat16()
    if library == "jax":
        if isinstance(stream, Handle):
            return _allocate_jax(module, shape, dtype, device, lambda: stream.ptr)
        return _allocate_jax(module, shape, dtype, device, consumer_stream)
    if library == "numba":
        array, exported = _allocate_numba(module, shape, dtype, device)
        if isinstance(stream, Handle):  # Numba's memory comes from the driver, with no work queued
            exported = exported._replace(streams=(stream.ptr,))
        return array, exported
    if isinstance(stream, Handle):
        stream = as_cupy_stream(module, stream)
    return _allocate_cupy(module, shape, dtype, device, stream)


def _imported(library: str) -> Any:
    module, package = _MODULES_AND_PACKAGES[library]
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"the result is a device array of {library}: pip install {package} ({error})"
        ) from error


# ---- The protocols ----


def _export_dlpack(obj: Any, stream: int) -> Export:
    if not hasattr(obj, "__dlpack__"):
        raise TypeError(f"{type(obj).__name__} has neither __cuda_array_interface__ nor __dlpack__")
    try:
        capsule = obj.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        capsule = obj.__dlpack__(stream=stream)
    if capsule is None:
        raise BufferError(f"{type(obj).__name__}.__dlpack__ returned None, not a DLPack capsule")
    return Export(streams=(stream,), capsule=capsule, owner=obj)


def _read_interface(obj: object, interface: object) -> Export:
    where = f"{type(obj).__name__}.__cuda_array_interface__"
    if not isinstance(interface, Mapping):
        raise TypeError(f"{where} is a {type(interface).__name__}, not a dict")
    for key in ("version", "shape", "typestr", "data"):
        if key not in interface:
            raise BufferError(f"{where} has no {key!r}")
    version = _integer(interface["version"], where, "version")
    if not 0 <= version <= 3:
        raise BufferError(f"{where} has version {version}; ucomm reads versions 0 to 3")
    if interface.get("mask") is not None:
        raise BufferError(f"{where} has a mask; pass the data and the mask as two arrays")

    shape = _integers(interface["shape"], where, "shape")
    if shape and min(shape) < 0:
        raise BufferError(f"{where} has a negative dimension in its shape {shape}")
    strides = interface.get("strides")
    if strides is not None:
        strides = _integers(strides, where, "strides")
        if len(strides) != len(shape):
            raise BufferError(f"{where} has {len(strides)} strides for {len(shape)} dimensions")

    data = interface["data"]
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise TypeError(f"{where} needs (pointer, read_only) for its data, not {data!r}")
    # Before version 2, an empty array could have None.
    pointer = 0 if data[0] is None else _integer(data[0], where, "pointer")
    if pointer < 0:
        raise BufferError(f"{where} has the negative pointer {pointer}")
    if pointer == 0 and 0 not in shape:
        raise BufferError(f"{where} has items but a null pointer")

    # The typestr of bfloat16 says only that it has two bytes.
    bfloat16 = interface["typestr"] == "<V2" and str(getattr(obj, "dtype", "")) == "bfloat16"
    dtype = _BFLOAT16_BITS if bfloat16 else _interface_dtype(interface, where)
    streams = _interface_streams(interface.get("stream"), version, where)
    return Export(pointer, shape, strides, dtype, bfloat16, bool(data[1]), streams, None, obj)


def _interface_dtype(interface: Mapping[str, Any], where: str) -> np.dtype[Any]:
    typestr, descr = interface["typestr"], interface.get("descr")
    try:
        dtype = np.dtype(typestr) if isinstance(typestr, str) else None
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None:
        raise TypeError(f"{where} has the invalid typestr {typestr!r}")
    if dtype.hasobject:
        raise TypeError(f"{where} has the object dtype, which device memory cannot hold")
    if not dtype.isnative:
        raise TypeError(f"{where} has the typestr {typestr!r}, which is not in native byte order")
    match descr:
        case None | [("", _)]:
            pass
        case _:
            raise TypeError(f"{where} has the structured descr {descr!r}; pass each field alone")
    if dtype.kind not in "biufcmM":
        raise TypeError(f"{where} has the typestr {typestr!r}, which is no type of number")
    return dtype


def _interface_streams(stream: object, version: int, where: str) -> tuple[int, ...]:
    if stream is None:
        # From version 3 on this means that the data is ready. Before, it means nothing.
        return () if version == 3 else (LEGACY_STREAM,)
    handle = _integer(stream, where, "stream")
    if handle <= 0:
        raise BufferError(f"{where} names stream {handle}; the default streams are 1 and 2")
    return (handle,)


def _integers(values: object, where: str, what: str) -> tuple[int, ...]:
    if not isinstance(values, tuple | list):
        raise TypeError(f"{where} needs a tuple for its {what}, not {values!r}")
    return tuple([_integer(value, where, what) for value in values])


def _integer(value: Any, where: str, what: str) -> int:
    try:
        integer = operator.index(value)
    except TypeError:
        raise TypeError(f"{where} has {value!r} in its {what}, which is no integer") from None
    if not -(2**63) <= integer < 2**63:
        raise BufferError(f"{where} has {integer} in its {what}, which is out of range")
    return integer


# ---- CuPy ----


def _export_cupy(array: Any, interface: Mapping[str, Any]) -> Export:
    # The interface names the current device's stream, even for an array on another device.
    stream = sys.modules["cupy.cuda"].get_current_stream(array.device.id).ptr
    return _read_interface(array, {**interface, "stream": stream or LEGACY_STREAM})


def _allocate_cupy(
    cupy: Any, shape: tuple[int, ...], dtype: np.dtype[Any], device: int, stream: Any
) -> tuple[Any, Export]:
    with cupy.cuda.Device(device), contextlib.ExitStack() as stack:
        # Leaving a stream's block would undo an earlier Stream.use(), so use() goes both ways.
        if stream is not None:
            stack.callback(cupy.cuda.get_current_stream(device).use)
            stream.use()
        array = cupy.empty(shape, dtype)  # its OutOfMemoryError is a MemoryError
        return array, _export_cupy(array, array.__cuda_array_interface__)


# ---- PyTorch ----


def _export_torch(tensor: Any, writable: bool) -> Export:
    """Reads the tensor itself: its interface names no stream, and refuses if it requires grad."""
    if not _is_dense(tensor):
        raise BufferError("this tensor is sparse, nested or quantized; pass a dense one")
    if not tensor.is_cuda:
        raise BufferError(f"this tensor is on {tensor.device}, which is no CUDA device")
    name = str(tensor.dtype)
    if name not in _TORCH_DTYPES:
        raise TypeError(f"device arrays of {name} are not supported; pass an integer view")
    tensor = tensor.detach()  # which keeps this storage even if the original is given another
    if tensor.is_conj() or tensor.is_neg():
        if writable:
            raise ValueError("out is a lazily conjugated or negated view; pass a plain tensor")
        tensor = tensor.resolve_conj().resolve_neg()
    dtype, shape, pointer = _TORCH_DTYPES[name], tuple(tensor.shape), tensor.data_ptr()
    if pointer == 0 and 0 not in shape:
        raise BufferError(f"this {type(tensor).__name__} has items but no memory of its own")
    strides = None
    if not tensor.is_contiguous():
        strides = tuple([stride * dtype.itemsize for stride in tensor.stride()])
    stream = sys.modules["torch.cuda"].current_stream(tensor.device.index).cuda_stream
    streams = (stream or LEGACY_STREAM,)
    bfloat16 = name == "torch.bfloat16"
    return Export(pointer, shape, strides, dtype, bfloat16, False, streams, None, tensor)


def _allocate_torch(
    torch: Any, shape: tuple[int, ...], dtype: object, device: int, stream: object
) -> tuple[Any, Export]:
    if f"torch.{dtype}" not in _TORCH_DTYPES:
        raise TypeError(f"PyTorch has no dtype {dtype}")
    if not torch.cuda.is_initialized() and not torch.cuda.is_available():
        raise ConfigError("the result is a CUDA tensor: install a build of PyTorch with CUDA")
    try:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            place = torch.device("cuda", device)
            tensor = torch.empty(shape, dtype=getattr(torch, str(dtype)), device=place)
            return tensor, _export_torch(tensor, writable=True)
    except torch.cuda.OutOfMemoryError as error:
        raise MemoryError(str(error)) from None


# ---- JAX ----


def _export_jax(array: Any, consumer_stream: Callable[[], int], writable: bool) -> Export:
    if writable:
        raise ValueError("out is a read-only JAX array; pass a writable array")
    if not issubclass(type(array), _loaded_type("jax._src.array", "ArrayImpl")):
        raise TypeError(f"a {type(array).__name__} has no memory: it is traced, or a random key")
    if (count := len(array.devices())) != 1:
        raise BufferError(f"this JAX array is sharded over {count} devices; pass one shard's data")
    if not jax_exports(array):
        raise TypeError(f"device arrays of {array.dtype} are not supported; pass an integer view")
    return _export_dlpack(array, consumer_stream())._replace(read_only=True)


@functools.cache
def _jax_zeros(jax: Any, device: int) -> Any:
    """A compiled function without operands, whose result can share memory with nothing."""
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError as error:
        package = _MODULES_AND_PACKAGES["jax"][1]
        raise ConfigError(f"JAX cannot use CUDA: pip install {package} ({error})") from error
    for candidate in devices:
        if candidate.local_hardware_id == device:
            sharding = jax.sharding.SingleDeviceSharding(candidate)
            return jax.jit(jax.numpy.zeros, static_argnums=(0, 1), out_shardings=sharding)
    raise ConfigError(f"CUDA device {device} is not among JAX's local devices {devices}")


def _allocate_jax(
    jax: Any,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    device: int,
    consumer_stream: Callable[[], int],
) -> tuple[Any, Export]:
    """Writing to the array is sound as long as nobody else has seen it."""
    if (narrowed := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
        raise TypeError(f"JAX would cut {dtype} down to {narrowed}; set jax_enable_x64")
    zeros = _jax_zeros(jax, device)
    try:
        array = zeros(tuple(shape), dtype)
        return array, _export_dlpack(array, consumer_stream())
    except (RuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            raise MemoryError(str(error)) from None
        raise


# ---- Numba ----


def _export_numba(array: Any, interface: Mapping[str, Any]) -> Export:
    # Its interface may give 0 for the default stream, and omits the strides of a broadcast array.
    stream = interface.get("stream") or LEGACY_STREAM
    strides = array.strides if 0 in array.strides else interface["strides"]
    exported = _read_interface(array, {**interface, "stream": stream, "strides": strides})
    # Kernels run on the default stream unless told otherwise, whichever the array is bound to.
    return exported._replace(streams=tuple({LEGACY_STREAM, *exported.streams}))


def _allocate_numba(
    cuda: Any, shape: tuple[int, ...], dtype: np.dtype[Any], device: int
) -> tuple[Any, Export]:
    try:
        with cuda.gpus[device]:
            array = cuda.device_array(shape, dtype)
            return array, _export_numba(array, array.__cuda_array_interface__)
    except Exception as error:  # whose class depends on Numba's version and memory manager
        if "CUDA_ERROR_OUT_OF_MEMORY" in str(error):
            raise MemoryError(str(error)) from None
        raise
