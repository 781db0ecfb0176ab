"""Malformed requests and unwelcome connections end only themselves, never a job."""

import copy
import json
import random
import socket
import time
import tracemalloc
from contextlib import ExitStack, suppress

import pytest

from ucomm._util import auth
from ucomm._util.framing import ProtocolError, pack_frame, take_frame
from ucomm.bootstrap.monitor import protocol
from ucomm.bootstrap.monitor.jobs import Monitor
from ucomm.bootstrap.store import server
from ucomm.bootstrap.store.address import parse_address
from ucomm.bootstrap.store.protocol import MAGIC, MAX_FRAME_BYTES

SIZE = 4
TEAM = list(range(SIZE))
ODD_VALUES = [
    *(None, True, 0, 1, 3, -1, SIZE, 2**31, 10**400, 0.5, float("nan"), "", "0", "\ud800"),
    *([], [0], [[0]], [3, 2], [None], TEAM, {}, {"0": 1}, {"any": [0]}, {"queue": "0"}),
    json.loads("[" * 200 + "]" * 200),
]
ODD_FIELDS = [b"", b"job", b"0", b"3", b"-1", b"256", b"nan", b"9" * 5000, b"[" * 10**5, b"\xff"]
ODD_FIELDS += [b"0 4", b"1 5", b"0 2147483647", b"null", b"{}", b"[" + b"[]," * 10**6 + b"0]"]


def report(*edges, queued=0):
    queue = {"sequence": 1, "queued": queued}
    if queued:
        queue |= {"moves": 0, "needs": [2, 3], "awaits": [2, 3], "team": TEAM}
    edges = [edge | {"team": TEAM} for edge in edges]
    return {
        "waits": [{"serial": 1, "text": "a call", "edges": edges}],
        "uncertainty": "",
        "same_process": [],
        "finalizing": False,
        "receives": False,
        "queues": {"0": queue},
        "traffic": {"2": [0, 0, 0], "3": [0, 0, 0]},
    }


def damaged(document, rng):
    """The document with one value replaced or left out."""
    root = holder = [json.loads(json.dumps(document))]
    key = 0
    while isinstance(holder[key], list | dict) and holder[key] and rng.random() < 0.85:
        holder = holder[key]
        key = rng.choice(list(holder)) if isinstance(holder, dict) else rng.randrange(len(holder))
    if holder is not root and rng.random() < 0.2:
        del holder[key]
    else:
        holder[key] = copy.copy(rng.choice(ODD_VALUES))
    return json.dumps(root[0]).encode()


def odd_request(rng):
    """It may pass for one of rank 2 or 3, but never for a well-formed abort."""
    rank = rng.choice([2, 3])
    documents = [
        (protocol.REPORT, report({"any": [5 - rank]})),
        (protocol.REPORT, report({"queue": "0"}, {"agreement": "agreement"}, queued=1)),
        (protocol.REPORT, report(queued=1) | {"finalizing": True, "waits": []}),
        (protocol.AGREE, {"name": "agreement", "members": TEAM, "value": 1, "last_try": False}),
    ]
    code, document = rng.choice(documents)
    data = bytearray(pack_frame(code, [b"job", b"%d" % rank, damaged(document, rng)]))
    if rng.random() < 0.1:
        data[rng.randrange(min(len(data), 16))] = rng.choice([0, 1, 8, 9, 10, 14, 99, 255])
    elif rng.random() < 0.2:
        code = rng.choice(
            [
                protocol.REGISTER,
                protocol.SUBSCRIBE,
                protocol.DEREGISTER,
                protocol.REPORT,
                protocol.AGREE,
            ]
        )
        fields = [b"job", rng.choice(ODD_FIELDS[3:]), rng.choice(ODD_FIELDS)]
        data = bytearray(pack_frame(code, fields[: rng.choice([0, 1, 3, 3, 3])]))
    return data


class RunningJob:
    """A monitor whose clients are names, and whose clock the test moves."""

    def __init__(self, monkeypatch):
        self.clock = 0.0
        monkeypatch.setattr(time, "monotonic", lambda: self.clock)
        self.sent = {}
        self.monitor = Monitor(self.sent.__setitem__, lambda client, seconds: None)
        for rank in TEAM:
            self.monitor.handle(
                rank, (protocol.REGISTER, [b"job", b"%d %d" % (rank, SIZE), b"86400"])
            )
            self.monitor.handle(rank, (protocol.SUBSCRIBE, []))
        self.sent.clear()

    def ask(self, rank, code, document):
        self.clock += 0.1
        request = code, [b"job", b"%d" % rank, json.dumps(document).encode()]
        return json.loads(self.monitor.handle("good", request)[0])

    def is_refused(self, data):
        try:
            if request := take_frame(bytearray(data), MAX_FRAME_BYTES):
                self.monitor.handle("odd", request)
        except ProtocolError:
            self.monitor.disconnect("odd")
            return True
        return False


@pytest.mark.parametrize("seed", range(3))
def test_odd_requests_do_not_disturb_the_ranks_that_share_the_monitor(seed, monkeypatch):
    rng = random.Random(seed)
    job = RunningJob(monkeypatch)
    refusals = 0
    for turn in range(40):
        for rank in 0, 1:
            waiting = report({"any": [1 - rank]})
            waiting["waits"][0]["serial"] = turn
            job.ask(rank, protocol.REPORT, waiting)
        deadlocked = set()
        for step in range(40):
            refusals += job.is_refused(odd_request(rng))
            result = job.ask(step % 2, protocol.REPORT, None)
            if result and result["kind"] == "deadlock" and result["serials"] == [turn]:
                deadlocked.add(step % 2)
        for rank in 2, 3:  # what they were said to do may have put the verdict off
            job.ask(rank, protocol.REPORT, report() | {"waits": []})
        for step in range(12):
            result = job.ask(step % 2, protocol.REPORT, None)
            if result and result["kind"] == "deadlock":
                deadlocked.add(step % 2)
        assert deadlocked == {0, 1}
        agreement = {"name": "agreement", "members": TEAM, "value": 1, "last_try": True}
        assert "values" in job.ask(0, protocol.AGREE, agreement)
    job.clock += 1
    job.monitor.flush_if_due()
    assert not job.sent.keys() & {0, 1}, "an event went out"
    assert all(job.monitor.is_registered(rank) for rank in TEAM)
    assert 800 < refusals < 1600


@pytest.mark.parametrize(
    ("code", "fields"),
    [
        (protocol.REGISTER, [b"job", b"1 4", b"60"]),
        (protocol.REGISTER, [b"job", b"4 5", b"60"]),
        (protocol.REGISTER, [b"other", b"0 2147483647", b"60"]),
        (protocol.REGISTER, [b"other", b"0 1", b"nan"]),
        (protocol.REGISTER, [bytes(protocol.MAX_JOB_NAME_BYTES + 1), b"0 1", b"60"]),
        (protocol.ABORT, [b"job", b"4", b"1"]),
        (protocol.ABORT, [b"job", b"0", b"256"]),
        (protocol.ABORT, [b"other", b"0", b"1"]),
        (protocol.REPORT, [b"job", b"0", b"[" + b"[]," * 10**6 + b"0]"]),
    ],
    ids=range(9),
)
def test_a_request_out_of_bounds_is_refused_in_little_memory(code, fields, monkeypatch):
    job = RunningJob(monkeypatch)
    data = pack_frame(code, fields)
    tracemalloc.start()
    try:
        assert job.is_refused(data)
        assert tracemalloc.get_traced_memory()[1] < 4 * len(data) + 2**21
    finally:
        tracemalloc.stop()
    assert not job.sent and all(job.monitor.is_registered(rank) for rank in TEAM)


def test_a_job_goes_on_while_its_store_is_pestered(by_hand, unused_address):
    code = """
        print("ready", flush=True)
        input()
        assert comm.allreduce(np.arange(3.0))[2] == 6  # first contact, through the store
        assert comm.shrink().allgather(rank) == [0, 1, 2]
    """
    ranks = by_hand(3, code)
    for rank in ranks:
        rank.read_until(b"ready\n")

    def connect(key=None):
        connection = socket.create_connection(parse_address(unused_address), timeout=30)
        stack.enter_context(connection)
        greeting = connection.recv(len(MAGIC) + auth.NONCE_BYTES, socket.MSG_WAITALL)
        if key is not None:
            nonces = greeting[len(MAGIC) :], bytes(auth.NONCE_BYTES)
            connection.sendall(nonces[1] + auth.proof(key, b"client", *nonces))
        return connection

    def send_and_await_end(connection, data):
        with suppress(ConnectionError):
            connection.sendall(data)
            while connection.recv(4096):
                pass

    garbage = random.Random(0).randbytes(1 << 20)
    with ExitStack() as stack:
        assert connect(b"a guess").recv(100) == auth.REFUSED
        send_and_await_end(connect(), garbage)
        send_and_await_end(connect(b"secret"), garbage)
        send_and_await_end(connect(b"secret"), b"\xff" * 4 + garbage)
        send_and_await_end(connect(b"secret"), pack_frame(protocol.REPORT, [b"0", b"1", b"{}"]))
        send_and_await_end(connect(b"secret"), pack_frame(protocol.REGISTER, [b"0", b"1 3", b"9"]))
        silent = [connect() for _ in range(server.MAX_UNAUTHENTICATED + 20)]
        assert silent[0].recv(1) == b""
        for rank in ranks:
            rank.stdin.write(b"\n")
            rank.stdin.flush()
        for rank in ranks:
            rank.succeed()
