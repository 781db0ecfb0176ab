"""Recognizes the arrays of libraries other than NumPy, and makes results of their types.

No library is imported unless the program has done so.
"""

import array as stdlib_array
import enum
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ucomm._util import caches


class Form(enum.IntEnum):
    """The kinds of object that a receiver makes of a payload, numbered as in view.pxd."""

    NUMPY = 0
    TORCH = 1
    JAX = 2
    BYTES = 3
    BYTEARRAY = 4
    ARRAY = 5
    MEMORYVIEW = 6
    OBJECT = 7


_STANDARD_FORMS: dict[type, Form] = {
    bytes: Form.BYTES,
    bytearray: Form.BYTEARRAY,
    stdlib_array.array: Form.ARRAY,
    memoryview: Form.MEMORYVIEW,
}
_DLPACK_CUDA = (2, 13)  # device and managed memory

LIBRARY_OF_TYPE: dict[type, str] = {}
"""The libraries' own array types that have been met on a device, and whose each is."""


def loaded_type(module: str, name: str) -> tuple[type, ...]:
    """Return the type in a tuple, which is empty unless its module has been imported that far."""
    found = getattr(sys.modules.get(module), name, None)
    return () if found is None else (found,)


def _is_torch_type(cls: type) -> bool:
    """Whether this is PyTorch's tensor type, or a subclass of it."""
    return issubclass(cls, loaded_type("torch", "Tensor"))


is_torch_type = caches.by_class(_is_torch_type)


def form_of(exporter: object) -> Form:
    """Return the form of results for this array. Unknown libraries get NumPy arrays."""
    if type(exporter) in _STANDARD_FORMS:
        return _STANDARD_FORMS[type(exporter)]
    if is_torch_type(type(exporter)):
        return Form.TORCH
    if isinstance(exporter, loaded_type("jax", "Array")):
        return Form.JAX
    return Form.NUMPY


def tensor_types() -> tuple[type, ...]:
    """Return the array types of the libraries in use, which would copy data into a pickle."""
    return (
        loaded_type("torch", "Tensor")
        + loaded_type("jax._src.array", "ArrayImpl")
        + loaded_type("cupy", "ndarray")
        + loaded_type("numba.cuda.cudadrv.devicearray", "DeviceNDArray")
    )


def is_on_device(obj: Any) -> bool:
    """Whether this is a CUDA array that can be read where it lies."""
    library = LIBRARY_OF_TYPE.get(type(obj))
    if library == "cupy":
        return True
    if library == "torch" or (form := form_of(obj)) == Form.TORCH:
        return bool(obj.is_cuda) and is_dense(obj)
    if form == Form.JAX:
        return jax_exports(obj) and obj.__dlpack_device__()[0] in _DLPACK_CUDA
    if form != Form.NUMPY:
        return False
    if hasattr(type(obj), "_lend_to_ucomm"):
        return bool(obj.is_cuda)
    if hasattr(type(obj), "__cuda_array_interface__"):
        return True
    if hasattr(type(obj), "__dlpack_device__") and obj.__dlpack_device__()[0] in _DLPACK_CUDA:
        return True
    try:  # this passes over ``__getattr__``, which in some classes answers to any name
        object.__getattribute__(obj, "__cuda_array_interface__")
    except AttributeError:
        return False
    return True


def device_refusal(exporter: object) -> BufferError:
    return BufferError(
        f"this {type(exporter).__name__} is in device memory, but its __dlpack_device__ names no "
        "CUDA GPU; copy it to the host first"
    )


def is_dense(tensor: Any) -> bool:
    """Whether a PyTorch tensor is an ordinary strided array with memory."""
    special = tensor.is_quantized or tensor.is_meta or tensor.is_nested
    return tensor.layout is sys.modules["torch"].strided and not special


def reduce_unknown_dtype(tensor: Any) -> Any:
    """Pickle a dense tensor as integers, since PyTorch cannot load its own pickles of float8."""
    import torch

    if not is_dense(tensor):
        return NotImplemented
    integers = getattr(torch, f"int{8 * tensor.element_size()}")
    return torch.Tensor.view, (tensor.detach().view(integers), tensor.dtype)


def dlpack_capsule(exporter: Any, **arguments: object) -> object:
    """Call ``__dlpack__``, and ask for version 1 if the exporter knows of versions."""
    try:
        return exporter.__dlpack__(**arguments, max_version=(1, 0))
    except TypeError:
        return exporter.__dlpack__(**arguments)


def torch_capsule(tensor: Any, writable: bool) -> object | None:
    """Return a DLPack capsule of a dense tensor; None for kinds that only a pickle can carry."""
    if not is_dense(tensor):
        return None
    if tensor.is_conj() or tensor.is_neg():
        if writable:
            raise ValueError("out is a lazily conjugated or negated view; pass a plain tensor")
        tensor = tensor.resolve_conj().resolve_neg()
    capsule: object = sys.modules["torch.utils.dlpack"].to_dlpack(tensor.data)
    return capsule


def jax_exports(array: Any) -> bool:
    """Whether DLPack can carry a JAX array: not random keys, narrow numbers or sharded ones."""
    dtype = array.dtype
    plain = isinstance(dtype, np.dtype) and (dtype.isbuiltin == 1 or dtype.name == "bfloat16")
    return plain and len(array.devices()) == 1


def numpy_bfloat16() -> np.dtype[Any]:
    try:
        import ml_dtypes
    except ImportError:
        raise TypeError("NumPy has no bfloat16 of its own: pip install ml_dtypes") from None
    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def host_stand_in(array: NDArray[Any], bfloat16: bool) -> Any:
    """Return the host array that replaces a device array that could not be allocated.

    bfloat16 stays as bits if no library here has it.
    """
    if not bfloat16:
        return array
    if "torch" in sys.modules and "ml_dtypes" not in sys.modules:
        return present(array, Form.TORCH, True, False)
    try:
        return array.view(numpy_bfloat16())
    except TypeError:
        return array


def present(array: NDArray[Any], form: int, bfloat16: bool, byte_swapped: bool) -> Any:
    """Turn a new array into the given form. bfloat16 may come as any 16-bit type."""
    if form == Form.TORCH:
        import torch

        if bfloat16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)
    if bfloat16:
        array = array.view(numpy_bfloat16())
    if form == Form.JAX:
        import jax

        return jax.device_put(array, jax.devices("cpu")[0])
    if form == Form.BYTES:
        return array.tobytes()
    if form == Form.BYTEARRAY:
        return bytearray(array.data)
    if form == Form.ARRAY:
        return stdlib_array.array(array.dtype.char, array.tobytes())
    if byte_swapped:
        array = array.astype(array.dtype.newbyteorder())
    return array.data if form == Form.MEMORYVIEW else array
