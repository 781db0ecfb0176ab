"""Futures that know of streams, if they are given devices.

Completing one records an event on the current stream of each device that its value has a tensor
on. Waiting makes the current streams wait for those, and a callback runs on streams of the pool.
"""

import contextlib
import threading

from torch import Tensor, cuda


def _tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) and value.is_cuda else []


class Future:
    def __init__(self, *, devices=None):
        self._devices = devices or []
        self._lock, self._done = threading.Lock(), threading.Event()
        self._callbacks, self._events, self._tensors = [], {}, []
        self._value = self._error = None

    def done(self):
        return self._done.is_set()

    def value(self):
        assert self.done()
        if self._error is not None:
            raise self._error
        return self._value

    def wait(self):
        self._done.wait()
        self._order_current_streams()
        return self.value()

    def _order_current_streams(self):
        for device, event in self._events.items():
            cuda.current_stream(device).wait_event(event)
        for tensor in self._tensors:
            tensor.record_stream(cuda.current_stream(tensor.device))

    def set_result(self, value):
        self._tensors = _tensors_in(value) if self._devices else []
        used = {tensor.device for tensor in self._tensors}
        if not used <= set(self._devices):
            return self._complete(None, ValueError("the result has tensors on other devices"))
        self._events = {device: cuda.current_stream(device).record_event() for device in used}
        self._complete(value, None)

    def _complete(self, value, error):
        with self._lock:
            assert not self.done(), "a Future can only be marked completed once"
            self._value, self._error = value, error
            self._done.set()
            callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            self._invoke(callback)

    def _invoke(self, callback):
        with contextlib.ExitStack() as stack:
            for device in self._devices:
                stack.enter_context(cuda.stream(cuda.Stream(device)))
            self._order_current_streams()
            callback(self)

    def add_done_callback(self, callback):
        with self._lock:
            if not self.done():
                return self._callbacks.append(callback)
        self._invoke(callback)

    def then(self, callback):
        child = Future(devices=self._devices)

        def complete_child(parent):
            try:
                value = callback(parent)
            except Exception as error:
                text = f"Got the following error when running the callback: {error!r}"
                child._complete(None, RuntimeError(text))
            else:
                child.set_result(value)

        self.add_done_callback(complete_child)
        return child
