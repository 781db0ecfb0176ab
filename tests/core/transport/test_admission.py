"""Whom a worker hears. All traffic stays on loopback or in namespaces."""

import contextlib
import ctypes
import os
import socket
import time
from types import SimpleNamespace

import pytest
from support import forgery, garbling
from support.jobs import TESTS
from support.networks import Network
from support.processes import LIMIT

import ucomm
from ucomm.core.ucx import loader, worker_settings
from ucomm.core.ucx.tls import allows_network, beside_rings, narrow

PROOF_BYTES = 272


def listening_ports():
    sockets = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            sockets.add(os.readlink(f"/proc/self/fd/{name}"))
    with open("/proc/self/net/tcp") as table:
        rows = [line.split() for line in table]
    return {int(r[1][-4:], 16) for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in sockets}


@pytest.fixture
def settings(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    return worker_settings.worker_defaults(one_host=True, loopback_only=True, failure_seconds=60)


@pytest.fixture
def rank(settings):
    """Make one of two ranks, which takes its ``peer`` for the other's address."""
    assert ucomm.Comm  # which loads UCX, as the following modules need
    from ucomm.collectives.tasks.team import Team
    from ucomm.comm.communicator import comm_of
    from ucomm.core.transport.admission import without_key
    from ucomm.core.worker.worker import Worker

    workers = []

    def rank(index, key):
        made, earlier = SimpleNamespace(), listening_ports()
        worker = Worker(lambda _: made.peer, settings, True, 60, key=key * 16)
        workers.append(worker)
        worker.add_job("pair", 2, index)
        job = SimpleNamespace(watchdog=SimpleNamespace(gather_answers=lambda *_: {}))
        made.comm = comm_of(Team(job, worker, 0, range(2), index, [0, 1], {}))
        made.address, made.bare_address = worker.address, without_key(worker.address)
        (made.port,) = listening_ports() - earlier
        return made

    yield rank
    for worker in workers:
        worker.leave_soon()


@pytest.mark.parametrize(("key", "told"), [(b"a", "bare_address"), (b"b", "address")])
def test_a_key_that_either_has_of_the_other_admits_both_ways(rank, key, told):
    first, second = rank(0, b"a"), rank(1, key)
    second.peer, first.peer = getattr(first, told), second.bare_address
    arrival, answer = first.comm.irecv(), second.comm.irecv()
    second.comm.send("there", 0)
    assert arrival.wait(LIMIT) == "there"
    first.comm.send("back", 1)
    assert answer.wait(LIMIT) == "back"


def test_a_worker_with_another_key_is_not_heard(rank):
    member, stranger = rank(0, b"a"), rank(1, b"b")
    stranger.peer = member.bare_address
    arrival = member.comm.irecv()
    with pytest.raises(ucomm.RankFailedError):
        stranger.comm.send("posing", 0)
        stranger.comm.recv(0, timeout=5)
    assert not arrival.test() and arrival.cancel()


def await_hang_up(connection):
    connection.settimeout(5)
    with contextlib.suppress(ConnectionResetError):
        while connection.recv(4096):
            pass


def test_a_false_listener_is_dropped_and_gains_nothing(rank):
    member, caller = rank(0, b"a"), rank(1, b"a")
    arrival = member.comm.irecv()
    with socket.create_server(("127.0.0.1", 0)) as false:
        ports = member.port, false.getsockname()[1]
        head, _, tail = member.bare_address.rpartition(ports[0].to_bytes(2))
        caller.peer = head + ports[1].to_bytes(2) + tail
        answer = caller.comm.irecv(0)
        with false.accept()[0] as call:
            overheard = call.recv(4096)
            call.sendall(bytes(16))
            assert len(overheard) > PROOF_BYTES
            await_hang_up(call)
    with pytest.raises(ucomm.RankFailedError):
        answer.wait(LIMIT)
    for opening in overheard, overheard[PROOF_BYTES:].ljust(PROOF_BYTES, b"\0"):
        with socket.create_connection(("127.0.0.1", member.port)) as call:
            call.sendall(opening)
            await_hang_up(call)
    assert arrival.cancel()


class BareWorker(forgery.Forger):
    """A UCX worker of another library's, which counts the envelopes that it gets."""

    def __init__(self):
        self._ucp = loader.load()
        self._ucp.ucp_am_send_nbx.restype = ctypes.c_ssize_t
        self._worker, self._endpoint = ctypes.c_void_p(), ctypes.c_void_p()
        self.heard = []
        self._kept = [ctypes.CFUNCTYPE(ctypes.c_int8)(lambda: self.heard.append(1) or 0)]
        self.address = ctypes.create_string_buffer(self._open())

    def connect(self, other):
        remote = forgery._parameters("QP", 1, ctypes.addressof(other.address))
        self._call("ucp_ep_create", self._worker, remote, ctypes.byref(self._endpoint))

    def destroy(self):
        self._ucp.ucp_worker_destroy(self._worker)


def test_other_users_of_ucx_in_the_process_need_no_key(rank, settings):
    rank(0, b"a")
    with loader.defaults_applied(settings):
        sender, receiver = BareWorker(), BareWorker()
    sender.connect(receiver)
    sender.send(forgery.ENVELOPE, b"header")
    deadline = time.monotonic() + LIMIT
    while not receiver.heard:
        assert time.monotonic() < deadline
        sender.progress()
        receiver.progress()
    sender.destroy()
    receiver.destroy()


def test_a_memory_handle_admits_its_key_from_another_host():
    code = """
        import ucomm.core
        array = np.zeros(100_000)
        handle = ucomm.core.MemoryHandle(array, network=True)
        key = ucomm.core.RemoteKey(comm.allgather(handle.pack())[1 - rank])
        key.put(np.full(100_000, rank + 1.0))
        comm.barrier()
        print(set(array.tolist()))
    """
    with Network(2) as network:
        ranks = network.start_job([0, 1], code, limit=LIMIT)
        assert [each.succeed() for each in ranks] == ["{2.0}\n", "{1.0}\n"]


@pytest.mark.parametrize("transports", ["tcp", "sysv,tcp"])
def test_a_stranger_that_the_transport_admits_is_not_heard(python, transports):
    """Shared memory stands in for RDMA, which proves no key either."""
    code = "from core.transport.test_admission import pose_as_ranks; pose_as_ranks()"
    assert python(code, env={"UCX_TLS": transports, "PYTHONPATH": str(TESTS)}).succeed() == "kept\n"


def pose_as_ranks():
    target = garbling.Target(4, one_host=False)
    forger, comm = target.forger, target.comm
    assert f"endpoints.{'shm' if 'sysv' in os.environ['UCX_TLS'] else 'tcp'}" in comm.counters()
    (_, greeting), password = forger.heard[0], forger.password
    assert len(password) == 8 and forger.secret not in greeting and password not in greeting
    posted = comm.irecv(2)
    messages = [message for case in garbling.well_formed(2) for message in case]
    messages += [garbling.control(2, forgery.ABORTING), (forgery.ENVELOPE, b"", b"")]
    near = [password[:k] + bytes([password[k] ^ 1]) + password[k + 1 :] for k in range(8)]
    for forger.password in b"", bytes(8), password[:4], password + b"\0", *near:
        for message in messages:
            forger.send(*message)
    forger.password = password
    target.deliver([])
    assert not posted.test() and comm.probe(block=False) is None
    target.deliver([(forgery.ENVELOPE, garbling.envelope(2, 4), b"kept")])
    print(target.finish(posted).tobytes().decode(), flush=True)
    os._exit(0)  # the rank's peers would never answer its leaving


@pytest.mark.parametrize("transports", [None, "rc,sm", "ud", "srd", "^tcp", "^tcp,rc,ud", "^ib"])
def test_any_network_calls_for_a_password(transports):
    assert allows_network(transports)


def test_a_job_in_shared_memory_needs_no_password():
    for given in None, "^cuda", "sm,self,cuda_copy", "tcp,posix":
        assert not allows_network(narrow(given, one_host=True, lacking=()))
        assert not allows_network(beside_rings(given, one_host=True))


def test_a_job_on_a_network_and_one_on_none_hear_each_other(launch):
    code = """
        if "UCOMM_PARENT" in os.environ:
            del os.environ["UCOMM_REACHABLE_AT"]
        from ucomm import MPI
        parent = MPI.Comm.Get_parent()
        bridge = parent or MPI.COMM_WORLD.Spawn(sys.executable, [__file__], 1)
        comm = bridge.Merge(bool(parent)).to_ucomm()
        has_secret = any(comm._team.job.worker.address[:16])
        for size in 1, 100_000, 1_000_000:
            other = 1 - comm.rank
            assert comm.sendrecv(bytes(size), dest=other, source=other) == bytes(size)
        everyone = comm.gather(has_secret)
        if not parent:
            print(everyone)
    """
    assert launch(1, code, env={"UCOMM_REACHABLE_AT": "127.0.0.1"}).succeed() == "[True, False]\n"
