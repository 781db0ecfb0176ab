"""Streams, events and graphs. Unlike CuPy's, a stream is never destroyed."""

import os
import threading
import warnings

import stand_in
from cuda.bindings import driver

_IS_PER_THREAD = int(os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "0")) != 0


class _PerThread(threading.local):
    def __init__(self):
        self.entered, self.current = [], {}


_thread = _PerThread()


def _call(name, *arguments, device=-1):
    with stand_in.on_device(stand_in.current_device() if device == -1 else device):
        return stand_in.call(name, *arguments)


def _is_done(name, handle, device=-1):
    with stand_in.on_device(stand_in.current_device() if device == -1 else device):
        (status,) = getattr(driver, name)(handle)
    if status not in (0, driver.CUresult.CUDA_ERROR_NOT_READY):
        raise RuntimeError(f"{name}: {status.name}")
    return status == 0


def _default_stream():
    return Stream.ptds if _IS_PER_THREAD else Stream.null


def get_current_stream(device_id=-1):
    device = stand_in.current_device() if device_id == -1 else device_id
    return _thread.current.get(device) or _default_stream()


def working_stream(device_id=-1):
    """Where work goes. With a default stream for each thread, Stream.null stands for that too."""
    return get_current_stream(device_id).ptr or _default_stream().ptr


class Event:
    def __init__(self, block=False, disable_timing=False):
        self.ptr = int(_call("cuEventCreate", block | disable_timing << 1))

    def __del__(self, destroy=driver.cuEventDestroy):
        destroy(self.ptr)

    done = property(lambda self: _is_done("cuEventQuery", self.ptr))

    def record(self, stream=None):
        _call("cuEventRecord", self.ptr, working_stream() if stream is None else stream.ptr)

    def synchronize(self):
        _call("cuEventSynchronize", self.ptr)


class Graph:
    def __init__(self, graph, device):
        self.graph = int(graph)
        self.graphExec = 0  # in case the next line fails
        self.graphExec = int(_call("cuGraphInstantiate", graph, 0, device=device))

    def __del__(self, destroy=driver.cuGraphDestroy, destroy_exec=driver.cuGraphExecDestroy):
        destroy(self.graph)
        if self.graphExec:
            destroy_exec(self.graphExec)

    def launch(self, stream=None):
        _call("cuGraphLaunch", self.graphExec, working_stream() if stream is None else stream.ptr)


class _BaseStream:
    def __init__(self, ptr, device_id):
        self.ptr, self.device_id = ptr, device_id

    def __eq__(self, other):
        return isinstance(other, _BaseStream) and self.ptr == other.ptr

    def __hash__(self):
        return self.ptr

    def __cuda_stream__(self):
        return 0, self.ptr

    def use(self):
        device = stand_in.current_device()
        if self.device_id not in (-1, device):
            raise RuntimeError("the stream was not created on the current device")
        _thread.current[device] = self
        return self

    def __enter__(self):
        self.use()
        _thread.entered.append((stand_in.current_device(), self))
        return self

    def __exit__(self, *_):
        """Goes back to the enclosing block's stream, and so forgets any use()."""
        device, _ = _thread.entered.pop()
        _thread.current[device] = dict(_thread.entered).get(device)

    done = property(lambda self: _is_done("cuStreamQuery", self.ptr, self.device_id))

    def synchronize(self):
        _call("cuStreamSynchronize", self.ptr, device=self.device_id)

    def record(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        _call("cuStreamWaitEvent", self.ptr, event.ptr, 0, device=self.device_id)

    def begin_capture(self, mode=None):
        if self.ptr in (0, 1):
            raise RuntimeError("cannot capture on the default (legacy) stream")
        mode = driver.CUstreamCaptureMode(2 if mode is None else mode)  # relaxed, as in CuPy
        _call("cuStreamBeginCapture", self.ptr, mode, device=self.device_id)

    def end_capture(self):
        return Graph(_call("cuStreamEndCapture", self.ptr, device=self.device_id), self.device_id)

    def is_capturing(self):
        status = int(_call("cuStreamIsCapturing", self.ptr, device=self.device_id))
        if status == 2:
            raise RuntimeError("the stream was capturing, but an error has invalidated the capture")
        return status == 1


class Stream(_BaseStream):
    def __init__(self, null=False, non_blocking=False, ptds=False):
        if null or ptds:
            super().__init__(0 if null else stand_in.PER_THREAD_STREAM, -1)
        else:
            device = stand_in.current_device()
            super().__init__(stand_in.new_stream(device, non_blocking), device)

    @classmethod
    def from_external(cls, obj):
        stream = cls.__new__(cls)
        _BaseStream.__init__(stream, obj.__cuda_stream__()[1], -1)
        stream._foreign_stream_ref = obj
        return stream


class ExternalStream(_BaseStream):
    def __init__(self, ptr, device_id=-1):
        warnings.warn("ExternalStream is deprecated", DeprecationWarning, stacklevel=2)
        super().__init__(ptr, device_id)


Stream.null, Stream.ptds = Stream(null=True), Stream(ptds=True)
