import collections
import contextlib
import itertools

import stand_in
from cuda.bindings import driver

STREAMS_IN_A_POOL = 32
CAPTURE_MODES = "global", "thread_local", "relaxed"

_current = stand_in.CurrentStreams()
_initialized = False
_pools = {}
_turns = collections.defaultdict(itertools.count)
_in_use = []  # memory that ``record_stream`` keeps from being handed out again
_graphs_being_captured = []

device_count = stand_in.device_count


class OutOfMemoryError(RuntimeError):
    pass


def is_available():
    return device_count() > 0


def is_initialized():
    return _initialized


def _ordinal(place):
    """Like nearly every call in the real module, this initialises it."""
    global _initialized
    _initialized = True
    index = getattr(place, "index", place)
    return stand_in.current_device() if index is None else index


def _call(ordinal, name, *arguments):
    with stand_in.on_device(ordinal):
        return stand_in.call(name, *arguments)


def _is_ready(ordinal, query, handle):
    with stand_in.on_device(ordinal):
        (status,) = getattr(driver, query)(handle)
    if status not in (0, driver.CUresult.CUDA_ERROR_NOT_READY):
        raise RuntimeError(f"{query}: {status.name}")
    return status == 0


def current_device():
    return _ordinal(None)


def set_device(place):
    stand_in.set_device(_ordinal(place))


def device(place):
    return stand_in.on_device(_ordinal(place))


def synchronize(device=None):
    finished = len(_in_use)
    _call(_ordinal(device), "cuCtxSynchronize")
    del _in_use[:finished]


class Stream:
    """As in PyTorch, these are dealt in turn from a pool for each device and priority."""

    def __init__(self, device=None, priority=0):
        self.device_index = _ordinal(device)
        pool = self.device_index, priority < 0
        place = pool, next(_turns[pool]) % STREAMS_IN_A_POOL
        if place not in _pools:
            _pools[place] = stand_in.new_stream(self.device_index, True)
        self.cuda_stream = _pools[place]

    @property
    def device(self):
        import torch

        return torch.device("cuda", self.device_index)

    def synchronize(self):
        stand_in.synchronize(self.device_index, self.cuda_stream)

    def query(self):
        return _is_ready(self.device_index, "cuStreamQuery", self.cuda_stream)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def __cuda_stream__(self):
        return 0, self.cuda_stream

    def __eq__(self, other):
        return isinstance(other, Stream) and vars(self) == vars(other)

    def __hash__(self):
        return hash((self.device_index, self.cuda_stream))


class ExternalStream(Stream):
    def __init__(self, stream_ptr, device=None):
        self.device_index, self.cuda_stream = _ordinal(device), stream_ptr


class Event:
    """It is made when it is first recorded. Until then it counts as complete."""

    _handle = None

    def record(self, stream=None):
        stream = stream or current_stream()
        if self._handle is None:
            self._device, untimed = stream.device_index, 2
            self._handle = _call(self._device, "cuEventCreate", untimed)
        _call(self._device, "cuEventRecord", self._handle, stream.cuda_stream)

    def wait(self, stream=None):
        stream = stream or current_stream()
        if self._handle is not None:
            _call(stream.device_index, "cuStreamWaitEvent", stream.cuda_stream, self._handle, 0)

    def query(self):
        return self._handle is None or _is_ready(self._device, "cuEventQuery", self._handle)

    def synchronize(self):
        if self._handle is not None:
            _call(self._device, "cuEventSynchronize", self._handle)

    def __del__(self, destroy=driver.cuEventDestroy):
        if self._handle is not None:
            destroy(self._handle)


def default_stream(device=None):
    return ExternalStream(0, device)


def current_stream(device=None):
    return _current.by_device.get(_ordinal(device)) or default_stream(device)


@contextlib.contextmanager
def stream(chosen):
    """Also makes the stream's device current. None changes nothing."""
    if chosen is None:
        yield
        return
    previous = current_stream(chosen.device_index)
    _current.by_device[chosen.device_index] = chosen
    try:
        with device(chosen.device_index):
            yield
    finally:
        _current.by_device[chosen.device_index] = previous
        stand_in.primary_context(current_device())  # going back to a device starts it


_on_stream = stream


def is_current_stream_capturing():
    current = current_stream()
    return _call(current.device_index, "cuStreamIsCapturing", current.cuda_stream) != 0


@contextlib.contextmanager
def _allocating():
    """Gives a list for what is allocated. A graph keeps that, and its capture allows it."""
    if not (_graphs_being_captured and is_current_stream_capturing()):
        yield []
        return
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    mode = stand_in.call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield _graphs_being_captured[-1]._memory
    finally:
        stand_in.call("cuThreadExchangeStreamCaptureMode", mode)


class CUDAGraph:
    _executable = None

    def capture_begin(self, capture_error_mode="global"):
        self._stream, self._memory = current_stream(), []
        if not self._stream.cuda_stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        mode = driver.CUstreamCaptureMode(CAPTURE_MODES.index(capture_error_mode))
        _call(self._stream.device_index, "cuStreamBeginCapture", self._stream.cuda_stream, mode)
        _graphs_being_captured.append(self)

    def capture_end(self):
        _graphs_being_captured.remove(self)
        ordinal = self._stream.device_index
        captured = _call(ordinal, "cuStreamEndCapture", self._stream.cuda_stream)
        self._executable = _call(ordinal, "cuGraphInstantiate", captured, 0)
        _call(ordinal, "cuGraphDestroy", captured)

    def replay(self):
        current = current_stream(self._stream.device_index)
        _call(current.device_index, "cuGraphLaunch", self._executable, current.cuda_stream)

    def reset(self, destroy=driver.cuGraphExecDestroy):
        if self._executable is not None:
            destroy(self._executable)
            self._executable = None

    __del__ = reset


@contextlib.contextmanager
def graph(cuda_graph, stream=None, capture_error_mode="global"):
    """Waits for the whole device first, and captures on a side stream."""
    synchronize()
    with _on_stream(stream or Stream()):
        cuda_graph.capture_begin(capture_error_mode)
        try:
            yield
        finally:
            cuda_graph.capture_end()
