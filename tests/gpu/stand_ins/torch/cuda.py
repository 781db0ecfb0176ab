import contextlib

import stand_in

_current = stand_in.CurrentStreams()
_initialized = False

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


def current_device():
    return _ordinal(None)


def set_device(place):
    stand_in.set_device(_ordinal(place))


def device(place):
    return stand_in.on_device(_ordinal(place))


class Stream:
    def __init__(self, device=None, *, _default=False):
        self.device_index = _ordinal(device)
        self.cuda_stream = 0 if _default else stand_in.new_stream(self.device_index, True)

    def synchronize(self):
        stand_in.synchronize(self.device_index, self.cuda_stream)

    def __eq__(self, other):
        return vars(self) == vars(other)


def current_stream(device=None):
    return _current.by_device.get(_ordinal(device)) or Stream(device, _default=True)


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
