"""Who can attach a job's segments, how many there are, and which ranks can share them."""

import sys

import pytest
from support.networks import ISOLATED, require_namespaces

from ucomm._util.host_id import memory_domain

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


def test_a_ucx_whose_segments_cannot_be_made_private_makes_none(python):
    code = """
    from ucomm.core.ucx import hooks
    hooks.make_private = lambda _: False
    import asyncio, os, ucomm.aio as ucp
    async def main():
        with ucp.create_listener(id) as listener:
            print((await ucp.create_endpoint(listener.ip, listener.port)).transport, *modes())
    asyncio.run(main())
    """
    assert python(MODES + code, env={"UCX_TLS": "sm"}).succeed() == "shm\n"


@pytest.mark.lengthy
def test_a_rank_makes_one_segment_for_all_its_messages_and_ucx_none(launch):
    code = """
    import numpy as np, ucomm
    comm = ucomm.world()
    sends = [comm.isend(np.ones(10**5), other) for other in range(size)]
    assert all(comm.recv(other).all() for other in range(size))
    rows = [line.split() for line in open("/proc/sysvipc/shm")]
    maps = open("/proc/self/maps").read()
    print(sum(row[4] == str(os.getpid()) for row in rows), "ucx_shm" in maps)
    meet()
    """
    assert launch(4, code).succeed() == "1 False\n" * 4


def test_rings_need_one_kernel_and_the_same_ipc_and_network_namespaces():
    hosts = [
        "first ipc:[1] net:[1] pid:[1] ",
        "first ipc:[1] net:[2] pid:[2] ",
        "first ipc:[2] net:[1] pid:[3] one label",
        "first ipc:[2] net:[1] pid:[3] another",
        "second ipc:[1] net:[1] pid:[4] ",
        "a-name ",
        "a-name and a label",
        "first ipc:[1] net:[1] pid:[5] ",
    ]
    domains = list(map(memory_domain, hosts))
    assert list(map(domains.index, domains)) == [0, 1, 2, 2, 4, 5, 5, 0]


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("variables", "routes"),
    [({}, "endpoints.shm"), ({"UCX_TLS": "posix,tcp,self"}, "endpoints.shm endpoints.tcp")],
    ids=["by System V", "by TCP, since a memfd is reached through its process"],
)
def test_containers_with_process_ids_of_their_own_talk(python, variables, routes):
    require_namespaces()
    rank = """
import numpy as np, ucomm
comm = ucomm.world()
greetings = [comm.isend(comm.rank, other) for other in range(3)]
assert [comm.recv(other) for other in range(3)] == [0, 1, 2]
assert comm.allreduce(np.ones(10**6)).sum() == 3 * 10**6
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
    assert process.succeed() == routes + "\n"
