"""Payloads that raise a signal while they are unpickled."""

import signal

import pytest

signals_due = []


class Alarm(Exception):
    pass


def ring(*_):
    raise Alarm


def loaded(value):
    if signals_due:
        signal.raise_signal(signals_due.pop())
    return value


class Loud:
    """Unpickles as its value, after raising a signal that is due."""

    def __init__(self, value):
        self.value = value

    def __reduce__(self):
        return loaded, (self.value,)


def interruptions():
    """Ctrl-C, and a handler's own exception."""
    for handler, error in (signal.default_int_handler, KeyboardInterrupt), (ring, Alarm):
        previous = signal.signal(signal.SIGUSR2, handler)
        try:
            yield error
        finally:
            signal.signal(signal.SIGUSR2, previous)


def interrupt_of(error, call, *arguments, **options):
    with pytest.raises(error) as caught:
        signals_due.append(signal.SIGUSR2)
        call(*arguments, **options)
    return caught.value
