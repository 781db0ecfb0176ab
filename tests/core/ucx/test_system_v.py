"""Who can attach a job's System V segments, and which ranks must do without them."""

import sys

import pytest
from support.networks import ISOLATED, require_namespaces

from ucomm._util.host_id import share_ipc_across_pid_namespaces

MODES = """
    def modes():
        rows = [line.split() for line in open("/proc/sysvipc/shm")]
        return {row[2][-3:] for row in rows if row[4] == str(os.getpid())}
"""


def test_a_ranks_segments_are_its_users_alone(launch):
    code = """
    import ucomm
    comm = ucomm.world()
    comm.dup().barrier()
    window = comm.allocate_window(1)
    print(*modes())
    """
    assert launch(2, MODES + code).succeed() == "700\n" * 2


def test_so_are_an_endpoints_with_a_ucx_that_was_loaded_before(python):
    code = """
    import asyncio, ctypes, importlib.util, os
    folder = os.path.dirname(importlib.util.find_spec("libucx").origin)
    for name in "stp":
        ctypes.CDLL(f"{folder}/lib/libuc{name}.so.0")
    import ucomm.aio as ucp
    async def main():
        with ucp.create_listener(id) as listener:
            print((await ucp.create_endpoint(listener.ip, listener.port)).transport, *modes())
    asyncio.run(main())
    """
    assert python(MODES + code).succeed() == "shm 700\n"


def test_a_ucx_whose_segments_cannot_be_made_private_makes_none(launch):
    code = """
    from ucomm.core.ucx import hooks
    hooks.make_private = lambda _: False
    import ucomm
    comm = ucomm.world()
    comm.barrier()
    print(*modes(), comm.counters()["barrier.shm"])
    """
    assert launch(2, MODES + code).succeed() == "1\n" * 2


def test_just_the_hosts_that_differ_within_one_ipc_namespace_do_without():
    hosts = [
        "first ipc:[1] net:[1] pid:[1] ",
        "first ipc:[1] net:[2] pid:[2] ",
        "first ipc:[2] net:[1] pid:[3] one label",
        "first ipc:[2] net:[1] pid:[3] another",
        "second ipc:[1] net:[1] pid:[4] ",
        "a-name ",
    ]
    assert share_ipc_across_pid_namespaces(hosts) == [0, 1]


@pytest.mark.parametrize("variables", [{}, {"UCX_TLS": "sm,tcp,self"}])
def test_containers_that_share_ipc_use_tcp_between_them_and_memory_within(python, variables):
    require_namespaces()
    rank = """
import numpy as np, ucomm
comm = ucomm.world()
greetings = [comm.isend(comm.rank, other) for other in range(3)]
assert [comm.recv(other) for other in range(3)] == [0, 1, 2]
assert comm.allreduce(np.ones(10**5)).sum() == 3 * 10**5
if comm.rank == 0:
    print(*sorted(name for name in comm.counters() if name.startswith("endpoints")))
"""
    code = f"""
        import subprocess, sys
        start = 'UCOMM_RANK=$r "$0" -c "$1"'
        scripts = [
            f"r=0; {{start}} & r=1; {{start}} && wait $!",
            "/bin/true; " * 50 + f"r=2; {{start}}; exit $?",  # a pid that the other lacks
        ]
        own_pids = ["unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c"]
        containers = [
            subprocess.Popen([*own_pids, script, {sys.executable!r}, sys.argv[1]])
            for script in scripts
        ]
        sys.exit(max(each.wait() for each in containers))
    """
    job = {"UCOMM_STORE": "127.0.0.1:29400", "UCOMM_SIZE": "3", "UCOMM_TOKEN": "secret"}
    process = python(code, rank, before=ISOLATED, env=job | variables)
    assert process.succeed() == "endpoints.shm endpoints.tcp\n"
