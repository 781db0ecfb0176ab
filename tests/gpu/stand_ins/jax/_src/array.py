import dataclasses
import functools

import numpy as np
import stand_in


@dataclasses.dataclass(frozen=True)
class Device:
    local_hardware_id: int
    platform = "gpu"
    id = property(lambda self: self.local_hardware_id)


class ArrayImpl(stand_in.DeviceArray):
    """Immutable. All work goes to a private stream, which only DLPack can order others after."""

    _out_of_memory = RuntimeError

    @staticmethod
    @functools.cache
    def _stream_on(device):
        return stand_in.new_stream(device, non_blocking=True)

    def _viewing(self, view):
        """JAX has no views: a slice is a copy, made on its stream."""
        return super()._viewing(view)._copy()

    dtype = property(lambda self: self._view.dtype)
    device = property(lambda self: Device(self._ordinal))

    def devices(self):
        return {self.device}

    @property
    def __cuda_array_interface__(self):
        self.block_until_ready()
        return self._interface(version=2) | {"data": (self._pointer, True)}

    def __dlpack__(self, *, stream=None, max_version=None):
        """The capsule is of the old kind, whatever is asked for."""
        if stream is None:
            self.block_until_ready()
        return self._capsule(stream, versioned=False)

    def block_until_ready(self):
        stand_in.synchronize(self._ordinal, self._stream)
        return self

    @functools.cached_property
    def _value(self):
        host = self._read()
        host.flags.writeable = False
        return host

    def __array__(self, dtype=None, copy=None):
        return np.array(self._value, dtype, copy=copy)

    def __setitem__(self, key, value):
        raise TypeError("JAX arrays are immutable")
