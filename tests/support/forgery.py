"""A rank in this process whose peers are all played by a bare UCX worker, which sends any bytes."""

import ctypes
import os
import struct
import time
from types import SimpleNamespace

import ucomm
from ucomm.core.ucx import loader, worker_settings

ENVELOPE, FRAGMENT, CONTROL = range(3)
GREETING, CREDIT, NOTICE, LEAVING, DISCARDING, CLOSED, ABORTING = range(7)

_FEATURE_AM, _FIELD_FLAGS, _SEND_EAGER, _SEND_RENDEZVOUS = 1 << 6, 1 << 4, 1 << 1, 1 << 2
_ERRORS_REPORTED = 1
_KEY = os.urandom(16)
SECRET_BYTES, PASSWORD_BYTES = 16, 8
_Handler = ctypes.CFUNCTYPE(ctypes.c_int8, ctypes.c_void_p, *[ctypes.c_void_p, ctypes.c_size_t] * 2)


def _parameters(layout, *values):
    return ctypes.create_string_buffer(struct.pack(layout, *values), 512)


class Forger:
    """``comm`` is rank 0 of ``size``. The forger is each of the others.

    It ends its headers with ``password``, and keeps the headers and data that it gets in ``heard``.
    """

    password = b""

    def __init__(self, size, one_host=True):
        assert ucomm.Comm  # which loads UCX, as the following modules need
        from ucomm.core.transport.admission import open_with_key, ucx_address
        from ucomm.core.worker.worker import Worker

        self._ucp = loader.load()
        self._ucp.ucp_am_send_nbx.restype = ctypes.c_ssize_t
        self._worker, self._endpoint = ctypes.c_void_p(), ctypes.c_void_p()
        self._kept, self.heard = [_Handler(self._hear)], []
        settings = worker_settings.worker_defaults(
            one_host=one_host, loopback_only=True, failure_seconds=60, lacking=()
        )
        with loader.defaults_applied(settings):
            address = open_with_key(self._open, _KEY)
        self._rank = Worker(lambda identity: self.secret + address, settings, True, 60, key=_KEY)
        self.secret = self._rank.address[:SECRET_BYTES]  # the forger claims the same
        self._rank.add_job("forged", size, 0)
        self._kept.append(ctypes.create_string_buffer(ucx_address(self._rank.address)))
        remote = _parameters("QPi", 0b11, ctypes.addressof(self._kept[-1]), _ERRORS_REPORTED)
        self._call("ucp_ep_create", self._worker, remote, ctypes.byref(self._endpoint))
        self.comm = self.comm_of(range(size), 0)
        if any(self.secret):
            self._overhear_password()

    def _hear(self, _, header, header_length, data, length):
        self.heard.append((ctypes.string_at(header, header_length), ctypes.string_at(data, length)))
        return 0

    def _overhear_password(self):
        request, deadline = self.comm.irecv(1), time.monotonic() + 30  # which greets that peer
        while not self.heard:
            assert time.monotonic() < deadline and not request.test()
            self.progress()
        assert request.cancel()
        self.password = self.heard[0][0][-PASSWORD_BYTES:]

    def comm_of(self, slots, context):
        from ucomm.collectives.tasks.team import Team
        from ucomm.comm.communicator import comm_of

        job = SimpleNamespace(watchdog=SimpleNamespace(gather_answers=lambda *_: {}))
        return comm_of(Team(job, self._rank, context, slots, 0, slots, {}))

    def send(self, kind, header, data=b"", rendezvous=False):
        header += self.password
        self._kept += header, data
        flags = _parameters("II", _FIELD_FLAGS, _SEND_RENDEZVOUS if rendezvous else _SEND_EAGER)
        sizes = ctypes.c_size_t(len(header)), ctypes.c_size_t(len(data))
        request = self._ucp.ucp_am_send_nbx(
            self._endpoint, kind, header, sizes[0], data, sizes[1], flags
        )
        assert request >= 0, request

    def progress(self):
        self._ucp.ucp_worker_progress(self._worker)

    def _call(self, name, *arguments):
        assert ctypes.c_int8(getattr(self._ucp, name)(*arguments)).value == 0, name

    def _open(self):
        context, address, length = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t()
        features = _parameters("QQ", 1, _FEATURE_AM)
        self._call("ucp_init_version", 1, 19, features, None, ctypes.byref(context))
        self._call("ucp_worker_create", context, _parameters("Q", 0), ctypes.byref(self._worker))
        hear = ctypes.cast(self._kept[0], ctypes.c_void_p).value
        for kind in ENVELOPE, FRAGMENT, CONTROL:
            handler = _parameters("QIIP", 0b101, kind, 0, hear)
            self._call("ucp_worker_set_am_recv_handler", self._worker, handler)
        self._call("ucp_worker_get_address", self._worker, *map(ctypes.byref, (address, length)))
        return ctypes.string_at(address, length.value)
