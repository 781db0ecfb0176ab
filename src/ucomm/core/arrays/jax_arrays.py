"""Describes and allocates JAX's device arrays."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ucomm.core.arrays.exports import Export, export_dlpack
from ucomm.core.arrays.host_arrays import jax_exports, loaded_type
from ucomm.errors import ConfigError

PACKAGE = "'jax[cuda12]' or 'jax[cuda13]'"


def export(array: Any, consumer_stream: Callable[[], int], writable: bool) -> Export:
    if writable:
        raise ValueError("out is a read-only JAX array; pass a writable array")
    if not issubclass(type(array), loaded_type("jax._src.array", "ArrayImpl")):
        raise TypeError(f"a {type(array).__name__} has no memory: it is traced, or a random key")
    if (count := len(array.devices())) != 1:
        raise BufferError(f"this JAX array is sharded over {count} devices; pass one shard's data")
    if not jax_exports(array):
        raise TypeError(f"device arrays of {array.dtype} are not supported; pass an integer view")
    return export_dlpack(array, consumer_stream())._replace(read_only=True)


@functools.cache
def _zeros(jax: Any, device: int) -> Any:
    """A compiled function without operands, whose result can share memory with nothing."""
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError as error:
        raise ConfigError(f"JAX cannot use CUDA: pip install {PACKAGE} ({error})") from error
    for candidate in devices:
        if candidate.local_hardware_id == device:
            sharding = jax.sharding.SingleDeviceSharding(candidate)
            return jax.jit(jax.numpy.zeros, static_argnums=(0, 1), out_shardings=sharding)
    raise ConfigError(f"CUDA device {device} is not among JAX's local devices {devices}")


def allocate(
    jax: Any,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    device: int,
    consumer_stream: Callable[[], int],
) -> tuple[Any, Export]:
    """Allocate a JAX array. Writing to it is sound as long as nobody else has seen it."""
    if (narrowed := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
        raise TypeError(f"JAX would cut {dtype} down to {narrowed}; set jax_enable_x64")
    zeros = _zeros(jax, device)
    try:
        array = zeros(tuple(shape), dtype)
        return array, export_dlpack(array, consumer_stream())
    except (RuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            raise MemoryError(str(error)) from None
        raise
