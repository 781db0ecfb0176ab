"""Gives each test of ``ucomm.aio`` a fresh start."""

import pytest

from ucomm import aio


@pytest.fixture(autouse=True)
def fresh_start(monkeypatch):
    for name in "UCOMM_AIO_HOST", "UCOMM_AIO_TOKEN", "UCXPY_IFNAME":
        monkeypatch.delenv(name, raising=False)
    yield
    monkeypatch.undo()
    aio.reset()
