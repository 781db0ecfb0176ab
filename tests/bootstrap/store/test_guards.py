"""What the store and its client do with connections that do not follow the protocol."""

import os
import socket
import threading
from contextlib import ExitStack, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ucomm._util import auth
from ucomm._util.framing import ProtocolError, pack_frame, take_frame
from ucomm.bootstrap import Store
from ucomm.bootstrap.store import protocol, server
from ucomm.bootstrap.store.address import bound_address, listen, parse_address
from ucomm.bootstrap.store.kvs import KeyValueTable
from ucomm.errors import ConfigError, TimeoutError

GREETING_BYTES = len(protocol.MAGIC) + auth.NONCE_BYTES


def connect(store):
    connection = socket.create_connection(parse_address(store.address), timeout=30)
    return connection, connection.recv(GREETING_BYTES)[len(protocol.MAGIC) :]


def answer(store, challenge):
    nonce = os.urandom(auth.NONCE_BYTES)
    return nonce + auth.proof(store.token.encode(), b"client", challenge, nonce)


def read_until_closed(connection):
    received = b""
    with connection, suppress(ConnectionResetError):
        while data := connection.recv(4096):
            received += data
    return received


def test_requests_without_the_challenge_are_not_carried_out(store):
    connection, _ = connect(store)
    connection.sendall(pack_frame(protocol.SET, [b"k", b"v"]) * 20)
    assert read_until_closed(connection) in (auth.REFUSED, b"")
    assert store.delete("k") is False


def test_an_answer_to_one_challenge_does_not_fit_another(store):
    (first, challenge), (second, _) = connect(store), connect(store)
    reply = answer(store, challenge)
    with first:
        first.sendall(reply)
        assert first.recv(1) == auth.ACCEPTED
    second.sendall(reply)
    assert read_until_closed(second) == auth.REFUSED


@pytest.mark.parametrize(
    "data",
    [
        (protocol.MAX_FRAME_BYTES + 1).to_bytes(4),
        bytes(4),
        pack_frame(99),
        pack_frame(protocol.SET, [b"only a key"]),
        pack_frame(protocol.BARRIER, [b"b", b"many"]),
        pack_frame(protocol.GET, [b"absent"]) * 2,
    ],
)
def test_a_bad_frame_ends_only_its_own_connection(store, data):
    connection, challenge = connect(store)
    connection.sendall(answer(store, challenge) + data)
    assert len(read_until_closed(connection)) == 1 + auth.PROOF_BYTES
    store.set("absent", b"")


def test_a_silent_connection_is_dropped(store, monkeypatch):
    monkeypatch.setattr(server, "HANDSHAKE_SECONDS", 0.1)
    assert read_until_closed(connect(store)[0]) == b""


def test_silent_connections_are_limited_in_number_and_keep_nobody_out(store, monkeypatch):
    monkeypatch.setattr(server, "MAX_UNAUTHENTICATED", 5)
    monkeypatch.setattr(server, "HANDSHAKE_SECONDS", 600)
    with ExitStack() as stack:
        silent = [stack.enter_context(connect(store)[0]) for _ in range(20)]
        assert [read_until_closed(connection) for connection in silent[:15]] == [b""] * 15
        with Store(store.address, store.token) as client:
            assert client.add("n", 1) == 1


def test_a_client_that_never_reads_is_not_heard_and_blocks_nobody(store, eventually):
    store.set("large", bytes(protocol.MAX_VALUE_BYTES))
    connection, challenge = connect(store)
    count_and_get = pack_frame(protocol.ADD, [b"n", b"1"]) + pack_frame(protocol.GET, [b"large"])
    with connection:
        connection.sendall(answer(store, challenge) + count_and_get * 50)
        eventually(lambda: store.add("n", 0) > 0)
        assert store.add("n", 0) < 5


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("says", "kind", "text"),
    [
        (b"220 some other service\r\n", ConfigError, "not a ucomm store"),
        (
            protocol.MAGIC + bytes(16) + auth.ACCEPTED + bytes(32),
            ConfigError,
            "could not prove",
        ),
        (b"", TimeoutError, "no answer"),
    ],
)
def test_the_client_checks_the_server_and_never_sends_the_token(says, kind, text):
    heard = []

    def serve():
        connection, _ = listener.accept()
        connection.sendall(says)
        heard.append(read_until_closed(connection))

    with listen("127.0.0.1:0") as listener:
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        with pytest.raises(kind, match=text):
            Store(bound_address(listener), "secret", timeout=30 if says else 0)
        thread.join(30)
    assert b"secret" not in heard[0]


FIELDS = st.lists(st.sampled_from([b"", b"a", b"2", b"-1"]) | st.binary(max_size=6), max_size=3)
FRAMES = st.tuples(st.integers(0, 8), FIELDS)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(FRAMES), st.integers(1, 9))
def test_frames_survive_being_cut_anywhere(frames, step):
    data = b"".join(pack_frame(*frame) for frame in frames)
    buffer, taken = bytearray(), []
    for position in range(0, len(data), step):
        buffer += data[position : position + step]
        while frame := take_frame(buffer, protocol.MAX_FRAME_BYTES):
            taken.append(frame)
    assert (taken, buffer) == (frames, b"")


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.lists(st.tuples(st.integers(0, 2), FRAMES, st.integers(0, 60), st.integers(0, 255))))
def test_damaged_requests_raise_nothing_but_protocol_errors(requests):
    table = KeyValueTable(lambda client, reply: None)
    for client, frame, position, byte in requests:
        data = bytearray(pack_frame(*frame))
        data[position : position + 1] = [byte]
        try:
            if request := take_frame(data, protocol.MAX_FRAME_BYTES):
                table.handle(client, request)
        except ProtocolError:
            table.cancel(client)
