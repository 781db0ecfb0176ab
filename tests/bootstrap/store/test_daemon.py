"""The store that rank 0 starts when there is no launcher."""

import errno
import os
import select
import socket

import pytest

from ucomm.bootstrap import Store
from ucomm.bootstrap.store import daemon
from ucomm.bootstrap.store.address import AddressInUseError, listen
from ucomm.bootstrap.store.daemon import start_store_process
from ucomm.bootstrap.store.monitor_client import MonitorClient
from ucomm.errors import ConfigError


def is_free(address):
    try:
        listen(address).close()
    except AddressInUseError:
        return False
    return True


def test_it_outlives_its_starter_and_ends_with_its_last_client(python, unused_address, eventually):
    read_end, write_end = os.pipe()
    starter = python(
        """
        import os, sys
        from ucomm.bootstrap.store.daemon import start_store_process
        print(start_store_process(sys.argv[1], "token"), flush=True)
        try:
            os.wait()
        except ChildProcessError:
            os.killpg(0, 9)
        """,
        unused_address,
        pass_fds=[write_end],
        start_new_session=True,
    ).finish()  # returns only if the store holds none of the starter's pipes
    os.close(write_end)
    with open(read_end, "rb") as inherited:
        assert inherited.read() == b""
    assert (starter.returncode, starter.out) == (-9, f"{unused_address}\n")
    with pytest.raises(ConfigError, match="token"):
        Store(unused_address, "wrong")
    with Store(unused_address, "token") as last:
        with Store(unused_address, "token") as first:
            first.set("k", b"v")
        assert last.get("k") == b"v"
    eventually(lambda: is_free(unused_address))
    with Store(start_store_process(unused_address, "new"), "new") as store:
        assert store.delete("k") is False


def test_of_its_further_addresses_it_keeps_those_that_a_client_has_used():
    more_ips = ["127.0.0.2", "127.0.0.3", "127.0.0.4", "127.0.0.2"]
    port = start_store_process("127.0.0.1:0", "token", more_ips=more_ips).partition(":")[2]
    addresses = [f"127.0.0.{number}:{port}" for number in (1, 2, 3, 4)]
    with Store(addresses[1], "token") as store:
        with pytest.raises(ConfigError, match="token"):
            Store(addresses[2], "wrong")
        assert not any(map(is_free, addresses))
        store._close_unused_listeners()
        assert list(map(is_free, addresses)) == [False, False, True, True]
        Store(addresses[1], "token").close()


def test_it_gives_up_if_nobody_comes(monkeypatch, eventually):
    monkeypatch.setattr(daemon, "FIRST_CLIENT_SECONDS", 0.1)
    address = start_store_process("127.0.0.1:0", "token")
    eventually(lambda: is_free(address))


def test_it_tells_when_the_ranks_have_left_and_serves_on():
    waiting_end, ranks_done_fd = os.pipe()
    address = start_store_process("127.0.0.1:0", "token", ranks_done_fd)
    os.close(ranks_done_fd)
    with open(waiting_end, "rb") as pipe, Store(address, "token") as store:
        with Store(address, "token") as rank:
            MonitorClient(rank, "job", 0).register(1, 60, None)
            assert not select.select([pipe], [], [], 0.05)[0]
        assert pipe.read() == b""
        assert store.add("key", 1) == 1


def test_a_port_in_use_has_its_own_error(store):
    with pytest.raises(AddressInUseError, match=store.address):
        start_store_process(store.address, "token")


def test_another_hosts_address_is_refused(monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EADDRNOTAVAIL, os.strerror(errno.EADDRNOTAVAIL))

    monkeypatch.setattr(socket, "create_server", refuse)
    with pytest.raises(ConfigError, match="not an address of this host") as caught:
        start_store_process("127.0.0.1:1234", "token")
    assert not isinstance(caught.value, AddressInUseError)


def test_its_only_client_can_be_interrupted_and_carry_on(python):
    done = python("""
        import signal, time
        from ucomm.bootstrap import Store
        from ucomm.bootstrap.store.daemon import start_store_process
        store = Store(start_store_process("127.0.0.1:0", "token"), "token")
        store.set("k", b"kept")
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            store.barrier("b", 2)
        except KeyboardInterrupt:
            time.sleep(0.1)
            print(store.get("k"))
        store.barrier("b", 2, timeout=0)
    """).finish()
    assert done.out == "b'kept'\n"
    assert "only 1 of 2 arrived" in done.err


@pytest.mark.parametrize(
    ("module", "call"),
    [
        (
            "bootstrap.launcher.node_rendezvous",
            "starter.NodeRendezvous(address, 'token', 0, 2)._serve([])",
        ),
        ("runtime.init", "starter._open_store(address, 'token', True, None)"),
    ],
    ids=["node", "rank"],
)
def test_it_waits_for_a_starter_that_others_have_overtaken(python, unused_address, module, call):
    code = f"""
        import sys, time
        from ucomm.bootstrap import Store
        from ucomm.core.ucx import loader
        loader.load()
        import ucomm.{module} as starter

        def overtaken(address, token, timeout=None):
            with Store(address, token) as other:
                other.set("why", b"the job has stopped")
            time.sleep(0.2)
            return Store(address, token, timeout=0)

        address, starter.Store = sys.argv[1], overtaken
        print({call}.get("why", timeout=0))
    """
    assert python(code, unused_address).succeed() == "b'the job has stopped'\n"
