import contextlib
import ctypes
import threading
import types

import stand_in

runtime = types.SimpleNamespace(
    getDevice=stand_in.current_device, getDeviceCount=stand_in.device_count
)
memory = types.SimpleNamespace(OutOfMemoryError=type("OutOfMemoryError", (MemoryError,), {}))
malloc_managed = object()


class _PerThread(threading.local):
    def __init__(self):
        self.allocator, self.devices, self.streams = None, [], []


_thread = _PerThread()
_current = stand_in.CurrentStreams()


class Device:
    def __init__(self, device=None):
        self.id = stand_in.current_device() if device is None else int(device)

    def use(self):
        stand_in.set_device(self.id)
        return self

    def __enter__(self):
        _thread.devices.append(stand_in.current_device())
        return self.use()

    def __exit__(self, *_):
        stand_in.set_device(_thread.devices.pop())

    def __eq__(self, other):
        return self.id == other.id


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.device_id = -1 if null else stand_in.current_device()
        self.ptr = 0 if null else stand_in.new_stream(self.device_id, non_blocking)

    def __cuda_stream__(self):
        return 0, self.ptr

    def _device(self):
        return stand_in.current_device() if self.device_id == -1 else self.device_id

    def use(self):
        if self._device() != stand_in.current_device():
            raise RuntimeError("the stream was not created on the current device")
        _current.by_device[self._device()] = self
        return self

    def __enter__(self):
        self.use()
        _thread.streams.append((self._device(), self))
        return self

    def __exit__(self, *_):
        """Goes back to the enclosing block's stream, and so forgets any use()."""
        device, _ = _thread.streams.pop()
        _current.by_device[device] = dict(_thread.streams).get(device, Stream.null)

    def synchronize(self):
        stand_in.synchronize(self._device(), self.ptr)


class ExternalStream(Stream):
    def __init__(self, ptr, device_id=-1):
        self.ptr, self.device_id = ptr, device_id


Stream.null = Stream(null=True)


def get_current_stream(device_id=-1):
    device = stand_in.current_device() if device_id == -1 else device_id
    return _current.by_device.get(device, Stream.null)


def alloc_pinned_memory(size):
    """It is never freed."""
    with stand_in.on_device(stand_in.current_device()):
        return (ctypes.c_char * size).from_address(int(stand_in.call("cuMemHostAlloc", size, 1)))


@contextlib.contextmanager
def using_allocator(allocator=None):
    previous, _thread.allocator = _thread.allocator, allocator
    try:
        yield
    finally:
        _thread.allocator = previous
