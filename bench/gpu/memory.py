"""Where the benchmark's float32 arrays lie. The host serves to try the peers without a GPU."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.gpu import machine

Floats = NDArray[np.float32]


class Host:
    """NumPy's arrays."""

    on_device = is_simulated = False

    def use_device_for(self, rank: int) -> None:
        """Make the rank's device current."""

    def empty(self, count: int) -> Any:
        return np.empty(count, np.float32)

    def empty_for_staging(self, count: int) -> Floats:
        return np.empty(count, np.float32)

    def upload(self, array: Any, values: Floats) -> None:
        np.copyto(array, values)

    def download(self, array: Any, values: Floats) -> None:
        np.copyto(values, array)

    def read(self, array: Any) -> Floats:
        values = np.empty(len(array), np.float32)
        self.download(array, values)
        return values

    def copy(self, target: Any, source: Any) -> None:
        np.copyto(target, source)

    def finish(self) -> None:
        """Wait for what is queued on the current stream."""


class Cuda(Host):
    """CuPy's arrays."""

    on_device = True

    def __init__(self) -> None:
        import cupy

        self._cupy = cupy
        self.device_count: int = cupy.cuda.runtime.getDeviceCount()
        self.is_simulated = machine.is_simulated()

    def use_device_for(self, rank: int) -> None:
        self._cupy.cuda.Device(rank % self.device_count).use()
        self._small, self._other = (self._cupy.zeros(4, np.float32) for _ in range(2))
        self.finish()

    def use_new_stream(self) -> Any:
        self.finish()
        stream = self._cupy.cuda.Stream(non_blocking=True)
        stream.use()
        return stream

    def use_default_stream(self) -> None:
        self.finish()
        self._cupy.cuda.Stream.null.use()

    def run_small_kernel(self) -> None:
        if self.is_simulated:  # the stand-in for CuPy computes on the host
            self.copy(self._small, self._other)
        else:
            self._small += 1

    def empty(self, count: int) -> Any:
        return self._cupy.empty(count, np.float32)

    def empty_for_staging(self, count: int) -> Floats:
        return np.frombuffer(self._cupy.cuda.alloc_pinned_memory(4 * count), np.float32, count)

    def upload(self, array: Any, values: Floats) -> None:
        array.set(values)

    def download(self, array: Any, values: Floats) -> None:
        array.get(out=values)

    def copy(self, target: Any, source: Any) -> None:
        self._cupy.copyto(target, source)

    def finish(self) -> None:
        self._cupy.cuda.get_current_stream().synchronize()
