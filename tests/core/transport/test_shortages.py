"""Too little shared memory, too few descriptors, denied system calls and no name service."""

import re
import shlex
import subprocess
import sys
import textwrap

import pytest
from support.jobs import TESTS, TRANSPORTS, clean_environment
from support.networks import require_namespaces
from support.overlap import overlapping
from support.processes import LIMIT

WORK = """
import numpy as np, ucomm
comm = ucomm.world()
x = np.arange(2**19)  # 4 MiB
ahead, behind = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
assert np.array_equal(comm.sendrecv(x + comm.rank, dest=ahead, source=behind), x + behind)
assert np.array_equal(comm.allreduce(x), comm.size * x)
assert comm.alltoall([comm.rank] * comm.size) == list(range(comm.size))
if comm.rank == 0:
    routes = [name for name in comm.counters() if name.startswith(("endpoints.", "allreduce.shm"))]
    print(*sorted(name.partition(".")[2] for name in routes))
"""
IN_SHARED_MEMORY = "shm shm_sliced\n"

NO_SYSTEM_V = "echo 0 > /proc/sys/kernel/shmmni"
FILL = "{ cat /dev/zero > /dev/shm/filler; } 2> /dev/null || true"


def dev_shm(size):
    return f"mount -t tmpfs -o size={size} tmpfs /dev/shm"


def run_confined(size, preparations, before="", code=WORK, **variables):
    """Run a job in namespaces of its own, where only loopback exists, after some shell commands."""
    require_namespaces()
    program = textwrap.dedent(before) + textwrap.dedent(code)
    job = shlex.join([sys.executable, "-m", "ucomm.run", "-n", str(size), "/run/job.py"])
    script = [
        "mount -t sysfs sysfs /sys",
        "mount -t tmpfs tmpfs /run",
        "cat > /run/job.py",
        "ip link set lo up",
        *preparations,
        f"exec {job}",
    ]
    spaces = ["--map-root-user", "--mount", "--ipc", "--net", "--uts"]
    return subprocess.run(
        ["unshare", *spaces, "sh", "-ec", "\n".join(script)],
        input=program,
        env=clean_environment(**variables),
        capture_output=True,
        text=True,
        timeout=2 * LIMIT,
    )


def assert_worked(job, routes, warning=None):
    assert (job.returncode, job.stdout) == (0, routes), job.stderr
    assert re.fullmatch(f"ucomm: .*{warning}.*\n" if warning else "", job.stderr), job.stderr


NO_MEMFD = "ulimit -f 1000"
SHORTAGES = {
    "a tiny /dev/shm": (8, [dev_shm("64k")], IN_SHARED_MEMORY, None),
    "a full one, and no System V": (8, [dev_shm("16m"), FILL, NO_SYSTEM_V], IN_SHARED_MEMORY, None),
    "few segments": (3, ["echo 5 > /proc/sys/kernel/shmmni"], IN_SHARED_MEMORY, None),
    "few pages": (3, ["echo 1000 > /proc/sys/kernel/shmall"], IN_SHARED_MEMORY, None),
    "small segments": (3, ["echo 65536 > /proc/sys/kernel/shmmax"], IN_SHARED_MEMORY, None),
    "no memfd": (3, [NO_MEMFD], IN_SHARED_MEMORY, None),
    "none": (3, [NO_MEMFD, NO_SYSTEM_V], "tcp\n", "network stack.*shmmni.*ulimit -f"),
}


@pytest.mark.lengthy
@pytest.mark.parametrize("case", SHORTAGES)
@overlapping
def test_a_lack_of_shared_memory_is_worked_around(case):
    size, preparations, routes, warning = SHORTAGES[case]
    assert_worked(run_confined(size, preparations), routes, warning)


@pytest.mark.lengthy
@overlapping
def test_a_forced_transport_without_room_stops_at_start_up_with_the_remedy():
    job = run_confined(2, [NO_MEMFD], UCX_TLS="posix,self")
    assert job.returncode == 1
    assert re.search("ConfigError: .*UCX_TLS=posix.*ulimit -f", job.stderr), job.stderr


@overlapping
def test_memory_that_runs_out_while_the_job_forms_stops_it_with_the_remedy():
    before = """
        import resource
        from ucomm import Comm  # which loads UCX
        from ucomm.runtime import init
        init.can_share_memory = lambda: True
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    """
    job = run_confined(2, [NO_SYSTEM_V], before)
    assert job.returncode == 1
    assert re.search("ConfigError: rank . has no shared memory.*ulimit -f", job.stderr), job.stderr


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("limit", "routes", "warning"),
    [(-1, IN_SHARED_MEMORY, None), (4096, "shm\n", "rank 0 could not map shared memory")],
    ids=["by a memfd", "by messages, with one warning"],
)
@overlapping
def test_shared_memory_that_others_use_up_later_is_done_without(limit, routes, warning):
    before = f"""
        import resource, subprocess, ucomm
        ucomm.world().barrier()
        if ucomm.world().rank == 0:
            subprocess.run({f"{NO_SYSTEM_V}; {FILL}"!r}, shell=True, check=True)
            resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))  # which binds a memfd
        ucomm.world().barrier()
        ucomm.world().dup().barrier()
        ucomm.world = ucomm.world().dup
    """
    job = run_confined(3, [dev_shm("64m")], before)
    assert_worked(job, routes, warning)


@pytest.mark.lengthy
@pytest.mark.parametrize("preparation", ["true", "echo 100 > /proc/sys/kernel/shmmni", NO_SYSTEM_V])
@overlapping
def test_any_number_of_communicators_leaves_shared_memory_for_messages(preparation):
    code = """
        import numpy as np, ucomm
        comm, x = ucomm.world(), np.ones(40_000)
        kept = [comm.dup() for _ in range(100)]
        assert all(each.allreduce(x)[-1] == 8 for each in kept)
        sends = [comm.isend(x, rank, "key") for rank in range(8) for _ in range(3)]
        comm.barrier()
        assert all(comm.recv(rank, "key").sum() == x.size for rank in range(8) for _ in range(3))
        ucomm.wait_all(sends)
        if comm.rank == 0:
            print(*[name for name in kept[-1].counters() if name.startswith("allreduce.")])
    """
    job = run_confined(8, [dev_shm("64m"), preparation], code=code)
    assert_worked(job, "allreduce.shm_sliced\n")


@overlapping
def test_a_flood_of_large_sends_with_keys_needs_no_more_shared_memory():
    code = """
        import numpy as np, ucomm
        comm, x, count = ucomm.world(), np.arange(50_000).reshape(2, 5, -1), 15_000
        if comm.rank == 0:
            sends = [comm.isend(x, 1, f"{index:0>1000}") for index in range(count)]
        comm.sendrecv(None, dest=1 - comm.rank, source=1 - comm.rank)
        if comm.rank == 1:
            tried = (0, 17, 9000, count - 1)
            print(*[np.array_equal(comm.recv(0, f"{index:0>1000}"), x) for index in tried])
    """
    job = run_confined(2, [dev_shm("64m"), NO_SYSTEM_V], code=code)
    assert_worked(job, "True True True True\n")


@pytest.mark.parametrize("when", ["deny()", "import ucomm; ucomm.world(); deny()"])
@overlapping
def test_large_messages_need_no_cross_process_reads(when):
    before = f"from support.seccomp import deny_cross_memory as deny\n{when}\n"
    job = run_confined(2, [], before, PYTHONPATH=str(TESTS))
    assert_worked(job, IN_SHARED_MEMORY)


@pytest.mark.parametrize("transport", TRANSPORTS)
@overlapping
def test_the_fewest_descriptors_that_are_accepted_are_enough(transport):
    before = """
        import os, resource, numpy, ucomm
        ucomm.world  # loads the modules
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        taken = []
        try:
            while True:
                taken.append(os.dup(0))
        except OSError:
            pass
        while True:
            try:
                ucomm.world()
                break
            except ucomm.ConfigError as error:
                assert "ulimit -n" in str(error), error
                os.close(taken.pop())
        assert 20 < len(taken) < 80
    """
    job = run_confined(4, [], before, **TRANSPORTS[transport])
    assert_worked(job, IN_SHARED_MEMORY if transport == "shm" else "tcp\n")


@overlapping
def test_a_low_soft_limit_on_descriptors_is_raised():
    before = """
        import resource, numpy, ucomm
        resource.setrlimit(resource.RLIMIT_NOFILE, (10, 1000))
    """
    assert_worked(run_confined(2, [], before), IN_SHARED_MEMORY, "descriptors from 10 to")


@pytest.mark.parametrize("transport", TRANSPORTS)
@overlapping
def test_the_hosts_own_name_need_not_resolve(transport):
    code = f"""{WORK}
try:
    ucomm.init(store="nameless.invalid:29400", rank=comm.rank, size=2, token="secret")
except ucomm.ConfigError as error:
    assert "cannot resolve 'nameless.invalid'" in str(error), error
else:
    raise AssertionError("it resolved")
"""
    preparations = [
        "hostname nameless.invalid",
        "echo 'hosts: files' > /run/nsswitch.conf",
        "mount --bind /run/nsswitch.conf /etc/nsswitch.conf",
    ]
    job = run_confined(2, preparations, code=code, **TRANSPORTS[transport])
    assert_worked(job, IN_SHARED_MEMORY if transport == "shm" else "tcp\n")
