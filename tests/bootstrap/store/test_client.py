"""The store, through its public client."""

import os
import pickle
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ucomm.bootstrap import Store
from ucomm.bootstrap.store import protocol
from ucomm.errors import ClosedError, ConfigError, TimeoutError, TransportError


@pytest.fixture
def pool(store):
    with ThreadPoolExecutor(8) as pool:
        yield pool
        store.close()  # ends calls that a failed test left waiting


def arrivals(store, name, count):
    """How many wait at a barrier that one more caller would not complete."""
    with pytest.raises(TimeoutError) as caught:
        store.barrier(name, count, timeout=0)
    return int(str(caught.value).split("only ")[1].split()[0]) - 1


@pytest.mark.parametrize("size", [0, 1, 70_000, protocol.MAX_VALUE_BYTES])
def test_values_come_back_whole(store, size):
    value = os.urandom(size)
    store.set("clé \0", value)
    with Store(store.address, store.token) as other:
        assert other.get("clé \0") == value
        assert other.compare_and_set("clé \0", value, value[::-1]) == value[::-1]


def test_a_range_of_keys_comes_in_order_across_requests(store):
    numbers = range(7, 2 * protocol.MAX_RANGE + 20)
    for number in range(0, numbers.stop + 5, 3):
        store.set(f"rank/{number}", b"x" * number)
    expected = [None if number % 3 else b"x" * number for number in numbers]
    assert store._peek_range("rank/", numbers) == expected


def test_a_waiting_get_does_not_block_other_threads(store, pool):
    waiting = [pool.submit(store.get, "late") for _ in range(3)]
    time.sleep(0.05)
    assert not any(future.done() for future in waiting)
    store.set("late", b"here")
    assert [future.result(30) for future in waiting] == [b"here"] * 3


def test_get_times_out_naming_the_key_and_the_store_stays_usable(store):
    with pytest.raises(TimeoutError, match=r"get\('absent'\).*0.05 s"):
        store.get("absent", timeout=0.05)
    store.set("absent", b"1")
    assert store.get("absent", timeout=0) == store.get("absent", timeout=float("inf")) == b"1"


def test_add_is_atomic(store, pool):
    assert sorted(pool.map(lambda _: store.add("n", 1), range(200))) == list(range(1, 201))
    assert store.add("n", -(2**70)) == 200 - 2**70
    assert store.get("n") == b"%d" % (200 - 2**70)


def test_add_refuses_a_value_that_is_no_number(store):
    store.set("text", b"abc")
    with pytest.raises(ValueError, match=r"'text'.*decimal integer"):
        store.add("text", 1)
    assert store.get("text") == b"abc"


def test_compare_and_set_tells_absent_from_empty(store):
    assert store.compare_and_set("k", b"", b"a") is None
    assert store.compare_and_set("k", None, b"") == b""
    assert store.compare_and_set("k", None, b"b") == b""
    assert store.compare_and_set("k", b"", b"c") == b"c"


def test_delete_says_whether_there_was_a_value(store):
    store.set("k", b"")
    assert [store.delete("k"), store.delete("k")] == [True, False]
    with pytest.raises(TimeoutError):
        store.get("k", timeout=0)


def test_a_barrier_holds_everyone_in_every_round(store, pool):
    def take_part(_):
        for lap in range(1, 21):
            store.add("arrived", 1)
            store.barrier("b", 4, timeout=30)
            assert store.add("arrived", 0) >= 4 * lap

    list(pool.map(take_part, range(4)))


def test_a_barrier_forgets_callers_that_gave_up_or_left(store, pool, eventually):
    with Store(store.address, store.token) as other:
        waiting = pool.submit(other.barrier, "b", 3)
        eventually(lambda: arrivals(store, "b", 3) == 1)
        with pytest.raises(ValueError, match=r"count is 2, .* gave 3"):
            store.barrier("b", 2)
    with pytest.raises(ClosedError):
        waiting.result(30)
    eventually(lambda: arrivals(store, "b", 3) == 0)


@pytest.mark.parametrize(
    ("call", "kind", "text"),
    [
        (lambda s: s.set(b"k", b""), TypeError, "key is a string"),
        (lambda s: s.set("k", "text"), TypeError, "value is bytes"),
        (lambda s: s.set("k", 5), TypeError, "value is bytes"),
        (lambda s: s.set("k" * 5000, b""), ValueError, "at most 4096"),
        (lambda s: s.set("k", bytes(protocol.MAX_VALUE_BYTES + 1)), ValueError, "at most"),
        (lambda s: s.add("k", 1.5), TypeError, "integer"),
        (lambda s: s.barrier("b", 0), ValueError, "positive"),
        (lambda s: s.get("k", timeout=-1), ValueError, "timeout"),
        (lambda s: s.get("k", timeout=float("nan")), ValueError, "timeout"),
        (lambda s: s.get("k", timeout="1"), TypeError, "timeout"),
        (lambda s: Store(s.address, b"t"), TypeError, "token is a string"),
        (lambda s: Store(s.address, ""), ConfigError, "token is empty"),
        (lambda s: Store(s.address, "wrong", timeout=None), ConfigError, "refused the token"),
        (lambda s: Store.serve(s.address), ConfigError, "in use"),
        (pickle.dumps, TypeError, "address and token"),
    ],
)
def test_bad_input_is_named_and_harms_nothing(store, call, kind, text):
    with pytest.raises(kind, match=text):
        call(store)
    assert store.add("k", 1) == 1


@pytest.mark.parametrize(
    "address", ["", "localhost", ":80", "::1:80", "[::1]", "h:x", "h:-1", "h:65536", "127.0.0.1:0"]
)
def test_a_malformed_address_is_quoted(address):
    with pytest.raises(ConfigError) as caught:
        Store(address, "token", timeout=0)
    assert repr(address) in str(caught.value)


def test_numeric_addresses_need_no_name_service_and_a_bad_name_fails_at_once(monkeypatch):
    def fail(*args, **kwargs):
        raise socket.gaierror(socket.EAI_NONAME, "no name service")

    for name in ("getaddrinfo", "gethostbyname", "gethostbyaddr", "getnameinfo"):
        monkeypatch.setattr(socket, name, fail)
    with Store.serve() as store:
        assert store.local_ip == "127.0.0.1"
    with pytest.raises(ConfigError, match="cannot resolve 'node7'"):
        Store("node7:1234", "token", timeout=None)


def test_a_name_is_tried_on_each_of_its_addresses(store, unused_address, monkeypatch):
    ports = [int(address.rpartition(":")[2]) for address in (unused_address, store.address)]
    found = [(socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", port)) for port in ports]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: found)
    with Store("node7:1234", store.token) as other:
        other.set("k", b"v")
    assert store.get("k", timeout=0) == b"v"


def test_ipv6_works_or_is_refused_at_once():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        with pytest.raises(ConfigError, match="::1"):
            Store.serve("[::1]:0")
        return
    with Store.serve("[::1]:0") as store, Store(store.address, store.token) as other:
        assert store.address.startswith("[::1]:")
        assert (other.local_ip, other.add("n", 2)) == ("::1", 2)


def test_a_client_may_start_before_its_store(unused_address, pool):
    with pytest.raises(TimeoutError, match=f"{unused_address}.*refused"):
        Store(unused_address, "token", timeout=0.05)
    early = pool.submit(Store, unused_address, "token")
    time.sleep(0.05)
    with Store.serve(unused_address, "token"), early.result(30) as client:
        assert client.add("n", 1) == 1


def test_losing_the_store_is_an_error_not_a_wait(store, pool, eventually):
    with Store(store.address, store.token) as other:
        waiting = pool.submit(other.barrier, "b", 3)
        eventually(lambda: arrivals(store, "b", 3) == 1)
        store.close()
        with pytest.raises(TransportError, match="barrier"):
            waiting.result(30)
        with pytest.raises(TransportError, match="refused"):
            other.get("k")
    with pytest.raises(ClosedError):
        store.get("k")


@pytest.mark.lengthy
def test_a_frozen_store_times_out_and_can_be_used_again(python, state, eventually):
    server = python("""
        from ucomm.bootstrap import Store
        print(Store.serve(token="token").address, flush=True)
        input()
    """)
    with Store(server.read_until(b"\n").decode().strip(), "token") as store:
        store.set("a", b"1")
        store.set("b", b"2")
        server.send_signal(signal.SIGSTOP)
        eventually(lambda: {state(t) for t in os.listdir(f"/proc/{server.pid}/task")} == {"T"})
        with pytest.raises(TimeoutError, match="no answer"):
            store.get("a", timeout=0.01)
        server.send_signal(signal.SIGCONT)
        assert store.get("b") == b"2"


def test_a_forked_child_lets_go_of_the_sockets_and_the_parent_carries_on(python):
    done = python("""
        import os
        from ucomm.bootstrap import Store
        from ucomm.errors import ClosedError
        before = os.listdir("/proc/self/fd")
        with Store.serve() as store:
            if os.fork() == 0:
                assert os.listdir("/proc/self/fd") == before
                try:
                    store.get("k")
                except ClosedError as error:
                    Store(store.address, store.token).set("k", str(error).encode())
            else:
                assert os.wait()[1] == 0
                print(store.get("k", timeout=0))
    """).finish()
    assert "belongs to the parent" in done.out, done.err


@pytest.mark.lengthy
def test_a_wait_ends_for_a_signal_that_another_thread_has_taken(python):
    code = """
        import signal, threading, time
        from ucomm.bootstrap import Store
        def interrupt():
            time.sleep(0.2)
            signal.raise_signal(signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with Store.serve() as store:
            threading.Thread(target=interrupt).start()
            try:
                store.get("never set", timeout=None)
            except KeyboardInterrupt:
                print("interrupted")
    """
    assert python(code).succeed() == "interrupted\n"
