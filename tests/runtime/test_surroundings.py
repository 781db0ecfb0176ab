"""What ucomm leaves alone in its process, and which UCX it runs with."""

import importlib.util
import shutil
import signal
from pathlib import Path

import pytest

WHICH_UCX = """
    import ucomm
    assert ucomm.spawn(lambda comm: comm.allreduce(1), 1) == [ucomm.world().allreduce(1)]
    print(*{line.split()[-1].rpartition("/")[0] for line in open("/proc/self/maps")
            if "/libucp.so" in line or "/libucs.so" in line or "/libuct.so" in line})
"""


def test_importing_starts_and_loads_nothing(python):
    code = """
        import os, sys
        def held():
            return os.listdir("/proc/self/fd"), os.listdir("/proc/self/task")
        before = held()
        import ucomm
        assert held() == before
        assert "numpy" not in sys.modules and "libuc" not in open("/proc/self/maps").read()
    """
    assert python(code).succeed() == ""


def test_joining_changes_no_handler_or_variable_and_listens_only_locally(launch, transport):
    code = """
        import numpy
        def surroundings():
            status = dict(line.split(":", 1) for line in open("/proc/self/status"))
            glibc_own = 3 << 31  # signals 32 and 33, taken with the first thread
            masks = [int(status[name], 16) & ~glibc_own for name in ("SigCgt", "SigIgn", "SigBlk")]
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            return masks, handlers, dict(os.environ), subprocess.check_output("env")

        before = surroundings()
        import ucomm
        ucomm.world().iallreduce(numpy.ones(5)).wait()
        assert surroundings() == before

        own = {os.path.realpath(f"/proc/self/fd/{fd}").rpartition("/")[2]
               for fd in os.listdir("/proc/self/fd")}
        rows = [line.split() for table in ("tcp", "tcp6")
                if os.path.exists(f"/proc/net/{table}") for line in open(f"/proc/net/{table}")]
        print({row[1].split(":")[0] for row in rows
               if row[3] == "0A" and f"socket:[{row[9]}]" in own})
    """
    listening = "{'0100007F'}\n" if transport else "set()\n"
    assert launch(2, code, env=transport).succeed() == listening * 2


def test_a_hangup_ends_a_rank(launch):
    code = "import ucomm; ucomm.world(); os.kill(os.getpid(), signal.SIGHUP); time.sleep(20)"
    assert launch(1, code).finish().returncode == 128 + signal.SIGHUP


def test_the_users_settings_win(launch):
    code = """
        import ucomm
        comm = ucomm.world()
        os.kill(os.getpid(), signal.SIGHUP)  # which UCX has been told to take
        comm.barrier()
        print(comm.counters()["endpoints.tcp"], os.environ["UCX_TLS"])
    """
    job = launch(2, code, env={"UCX_TLS": "tcp,self", "UCX_DEBUG_SIGNO": "1"}).finish()
    assert (job.returncode, job.out) == (0, "1 tcp,self\n" * 2)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("UCX_TLS", "pigeon"),
        ("UCX_RNDV_THRESH", "plenty"),
        ("UCOMM_UCX_DIR", "/nowhere"),
    ],
)
def test_a_bad_setting_is_named(python, name, value):
    process = python("import ucomm; ucomm.world()", env={name: value}).finish()
    error = process.err.splitlines()[-1]
    assert process.returncode == 1
    assert "ConfigError" in error and name in error and value in error


def test_a_setting_of_ucxs_shared_memory_matters_only_to_asyncio(python):
    code = """
        import asyncio, ucomm, ucomm.aio as ucp
        print(ucomm.world().size)
        async def main():
            with ucp.create_listener(id) as listener:
                await ucp.create_endpoint(listener.ip, listener.port)
        asyncio.run(main())
    """
    process = python(code, env={"UCX_MM_SEG_SIZE": "64k"}).finish()
    assert (process.returncode, process.out) == (1, "1\n")
    assert "UCX_MM_SEG_SIZE is 64k" in process.err.splitlines()[0]


@pytest.fixture(scope="module")
def other_ucx(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ucx") / "lib"
    shutil.copytree(Path(importlib.util.find_spec("libucx").origin).parent / "lib", folder)
    yield folder
    shutil.rmtree(folder)


def test_the_ucx_that_the_user_points_to_is_used(python, other_ucx):
    process = python(WHICH_UCX, env={"UCOMM_UCX_DIR": str(other_ucx.parent)})
    assert process.succeed() == f"{other_ucx}\n"


def test_a_ucx_that_is_already_loaded_is_used(python, other_ucx):
    loading = f"""
    import ctypes
    for name in "stp":
        ctypes.CDLL(f"{other_ucx}/libuc{{name}}.so.0")"""
    assert python(loading + WHICH_UCX).succeed() == f"{other_ucx}\n"


def test_forked_children_cannot_use_or_harm_the_communicator(ranks):
    code = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
        other = 1 - rank
        comm.barrier()
        pending = comm.irecv(other, "later")
        calls = [comm.barrier, comm.dup, pending.wait, pending.test,
                 lambda: comm.send(1, other), lambda: comm.recv(other), lambda: comm.probe(other),
                 lambda: comm.allreduce(np.ones(3)), lambda: comm.bcast("x")]
        for tried in ([], calls):
            if (child := os.fork()) == 0:
                for call in tried:
                    try:
                        call()
                    except ucomm.ClosedError as error:
                        assert "forked child" in str(error)
                    else:
                        sys.exit(f"{call} worked")
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
        comm.barrier()  # the request must be pending at both forks of both ranks
        comm.send(np.arange(1e6) + rank, other, "later")
        assert np.array_equal(pending.wait(), np.arange(1e6) + other)
        assert comm.allreduce(rank) == 1
    """
    ranks(2, code).succeed()
