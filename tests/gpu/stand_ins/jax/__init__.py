"""A stand-in for the little of JAX that ucomm and its tests use. It has only CUDA devices."""

import threading
from types import SimpleNamespace

import numpy as np
import stand_in

from jax._src.array import ArrayImpl, Device

Array = ArrayImpl

_NARROWED = {np.dtype(wide): np.dtype(narrow) for wide, narrow in ("li", "LI", "df", "DF")}
_running = threading.local()


def _canonicalize_dtype(dtype):
    dtype = np.dtype(dtype)
    return dtype if config.jax_enable_x64 else _NARROWED.get(dtype, dtype)


def _zeros(shape, dtype=float):
    device = getattr(_running, "device", Device(0))
    return ArrayImpl._empty(shape, _canonicalize_dtype(dtype), device.id)._write(0)


config = SimpleNamespace(jax_enable_x64=False, update=lambda *item: setattr(config, *item))
dtypes = SimpleNamespace(canonicalize_dtype=_canonicalize_dtype)
numpy = SimpleNamespace(zeros=_zeros)
sharding = SimpleNamespace(SingleDeviceSharding=lambda device: SimpleNamespace(_device=device))


def devices(backend=None):
    if backend not in (None, "gpu", "cuda"):
        raise RuntimeError(f"Unknown backend {backend}")
    return [Device(ordinal) for ordinal in range(stand_in.device_count())]


def local_devices(*, backend=None):
    return devices(backend)


def device_put(values, device=None):
    host = np.asarray(values)
    return ArrayImpl._from_host(
        host.astype(_canonicalize_dtype(host.dtype)), (device or Device(0)).id
    )


def jit(function, *, static_argnums, out_shardings):
    def compiled(*arguments):
        hash(tuple(arguments[position] for position in static_argnums))
        _running.device = out_shardings._device
        try:
            return function(*arguments)
        finally:
            del _running.device

    return compiled
