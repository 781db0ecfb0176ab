"""How sends are planned for the lanes of an RDMA network, which the test's host need not have."""

import numpy as np
import pytest

import ucomm
from ucomm.core.ucx import worker_settings

UD_PACKET = 950  # what RoCE leaves at Ethernet's usual MTU


@pytest.fixture
def plan():
    assert ucomm.Comm  # which loads UCX, as the following modules need
    from ucomm.core.transport.ucx_endpoint import plan_send
    from ucomm.core.worker.worker import Worker

    settings = worker_settings.worker_defaults(
        one_host=True, loopback_only=True, failure_seconds=60
    )
    worker = Worker(None, settings, False, 60)
    assert not worker.has_rma
    worker.leave()
    return lambda lanes, x, rendezvous=True: plan_send(
        lanes.split(), UD_PACKET, x.ctypes.data, x.nbytes, rendezvous
    )


@pytest.mark.parametrize(
    ("lanes", "transport", "fragment"),
    [
        ("rc_mlx5 sysv cma", "shm", UD_PACKET),
        ("posix rc_verbs", "shm", UD_PACKET),
        ("rc_mlx5 tcp", "rc_mlx5", 8064),
        ("dc_mlx5", "dc_mlx5", 8064),
        ("ud_verbs", "ud_verbs", UD_PACKET),
        ("tcp sysv", "tcp", UD_PACKET),
    ],
)
def test_messages_are_cut_for_the_lane_that_carries_them(plan, lanes, transport, fragment):
    assert plan(lanes, np.ones(1))[:2] == (transport, fragment)


def test_only_memory_that_rdma_cannot_register_is_packed(plan, tmp_path):
    writable = np.arange(100_001, dtype=np.uint8)[1:]
    np.save(tmp_path / "x.npy", writable)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    for lanes in "rc_mlx5", "ud_verbs", "sysv rc_mlx5":
        assert [plan(lanes, x)[2] for x in (writable, mapped)] == [False, True]
    assert plan("rc_mlx5", mapped, rendezvous=False)[2]
    assert not plan("tcp", mapped)[2] and not plan("sysv cma", mapped)[2]
    assert np.array_equal(writable, mapped)


def test_a_segment_size_of_the_users_is_not_assumed(monkeypatch):
    monkeypatch.setenv("UCX_IB_SEG_SIZE", "2k")
    assert worker_settings.rc_segment_size() == 0


@pytest.mark.parametrize(
    ("transports", "ports", "expected"),
    [("rc,sm", ["mlx5_0:1"], True), ("all", ["mlx5_0:1"], False), ("^tcp", [], False)],
)
def test_ucx_has_rma_only_with_rdma_and_without_tcp(monkeypatch, transports, ports, expected):
    monkeypatch.setenv("UCX_TLS", transports)
    monkeypatch.setattr(worker_settings, "_rdma_ports", lambda: ports)
    settings = worker_settings.worker_defaults(
        one_host=False, loopback_only=False, failure_seconds=60
    )
    assert worker_settings.wants_rma(settings) == expected
