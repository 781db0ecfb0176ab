"""Unchanged scripts under the launchers of MPICH, Open MPI and PyTorch."""

import importlib.util
import os
import sys

import pytest
from support.clusters import LISTENING, PARTS, RING, RING_ON_TWO_HOSTS, lines, wait_until
from support.networks import address, host_name

OPEN_MPI = PARTS / "cluster-openmpi"
ON_ONE_HOST = ["0 host0 0 3 shm", "1 host0 1 3 shm"]
TORCHRUN = (sys.executable, "-m", "torch.distributed.run")
CLUSTER = pytest.mark.cluster


def mpich(*flags):
    return ["mpiexec.hydra", "-localhost", address(0), *flags, sys.executable], {}


def open_mpi(*flags):
    command = [OPEN_MPI / "bin/mpiexec", "--allow-run-as-root", "--oversubscribe"]
    command += ["--bind-to", "none", *flags, sys.executable]
    return command, {"MPI4PY_LIBMPI": str(OPEN_MPI / "lib/libmpi.so.40"), "OMPI_MCA_pml": "ob1"}


def run(cluster, launcher, code):
    command, env = launcher
    try:
        job = cluster.start(0, *command, cluster.script(code), env=env).finish()
        wait_until(lambda: not cluster.pythons(), "the store's end")
    except BaseException:
        cluster.kill(cluster.pythons())  # or the next tests would fail too
        raise
    return job


def output(job):
    assert job.returncode == 0, job.out + job.err
    return lines(job.out)


@pytest.fixture(params=[mpich, pytest.param(open_mpi, marks=CLUSTER)])
def mpiexec(request):
    return request.param


@pytest.fixture(scope="module")
def ssh(real_cluster):
    path = real_cluster.folder / "ssh"
    path.write_text(f'#!/bin/sh\nexec {real_cluster.serve_ssh(1, 2)} "$@"\n')
    path.chmod(0o755)
    (real_cluster.folder / ".bashrc").unlink()
    return path


def test_mpiexec_makes_one_job_and_a_ranks_child_runs_alone(cluster, mpiexec):
    code = """
    child = "import ucomm; assert ucomm.world().size == 1"
    subprocess.run([sys.executable, "-c", child], check=True)
    assert comm.rank == int(os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
    """
    job = run(cluster, mpiexec("-n", "2"), RING + code)
    assert (output(job), job.err) == (ON_ONE_HOST, "")


@CLUSTER
@pytest.mark.parametrize("order", ["comm = join(); IMPORT", "IMPORT; comm = join()"])
def test_the_launchers_own_mpi_works_beside_ucomm(cluster, mpiexec, order):
    code = order.replace("IMPORT", "from mpi4py import MPI")
    code += "; say(comm.allreduce(2), MPI.COMM_WORLD.allreduce(3))"
    assert output(run(cluster, mpiexec("-n", "2"), code)) == ["4 6"] * 2


@CLUSTER
def test_on_one_host_open_mpis_pmix_server_is_left_to_open_mpi(cluster):
    code = """
    for name in [name for name in os.environ if name.startswith("PMIX_SERVER_URI")]:
        os.environ[name] = "unusable"
    say(join().allreduce(2), "libpmix" in open("/proc/self/maps").read())
    """
    assert output(run(cluster, open_mpi("-n", "2"), code)) == ["4 False"] * 2


@CLUSTER
def test_a_rank_that_raises_ends_mpiexecs_job(cluster, mpiexec):
    job = run(cluster, mpiexec("-n", "2"), "1 / join().rank; time.sleep(600)")
    assert job.returncode != 0 and "ZeroDivisionError" in job.err


def test_a_rank_that_raises_ends_the_job_even_if_mpichs_launcher_misses_its_exit(cluster):
    code = """
    import atexit
    if os.environ["PMI_RANK"] == "0":
        atexit.register(print, "the last line")
    if join().rank == 0:
        subprocess.Popen(["sleep", "600"], pass_fds=[int(os.environ["PMI_FD"])])
        1 / 0
    time.sleep(600)
    """
    job = run(cluster, mpich("-n", "2"), code)
    assert (job.returncode, job.out) == (1, "the last line\n")
    assert "ZeroDivisionError" in job.err


@CLUSTER
def test_mpiexec_makes_one_job_across_hosts_that_share_no_file(real_cluster, ssh, mpiexec):
    hosts = f"{address(1)}:2,{address(2)}:2"
    flags = {
        mpich: ["-launcher", "ssh", "-launcher-exec", ssh, "-hosts", hosts],
        open_mpi: [
            *("--mca", "plm_ssh_agent", ssh, "--prtemca", "plm_ssh_no_tree_spawn", "1"),
            *("--prtemca", "prte_if_include", "eth0", "--prefix", OPEN_MPI, "--host", hosts),
        ],
    }[mpiexec]
    code = "    os.environ['UCOMM_JOBS_DIR'] = '/run'" + RING
    assert output(run(real_cluster, mpiexec(*flags, "-n", "4"), code)) == RING_ON_TWO_HOSTS


def test_a_wrapper_that_closes_the_launchers_connection_is_named(cluster):
    code = "subprocess.run([sys.executable, '-c', 'import ucomm; print(ucomm.world().size)'])"
    job = run(cluster, mpich("-n", "2"), code)
    assert job.out == ""
    assert job.err.count("is not open in this process; a wrapper") == 2


@CLUSTER
def test_a_rank_of_ucomm_run_can_start_a_job_with_mpiexec(cluster):
    inner = [*map(str, mpich("-n", "2")[0]), str(cluster.script(RING))]
    command = [sys.executable, "-m", "ucomm.run", "-n", "1"], {}
    assert output(run(cluster, command, f"join(); subprocess.run({inner})")) == ON_ONE_HOST


@pytest.fixture
def torchrun(cluster):
    assert importlib.util.find_spec("torch"), "see scripts/cluster-parts"
    for host in range(3):  # for torchrun's own sake
        cluster.resolve(host, {host_name(each): address(each) for each in range(3)})
    yield lambda host, *arguments: cluster.start(host, *TORCHRUN, *arguments)
    for host in range(3):
        cluster.resolve(host, {})


@CLUSTER
def test_torchrun_makes_one_job_and_again_after_a_restart(cluster, torchrun):
    code = """
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        comm.barrier()
        sys.exit(3)
    assert "torch" not in sys.modules
    """
    flags = "--standalone", "--nproc-per-node=2", "--max-restarts=1"
    job = torchrun(0, *flags, cluster.script(RING + code)).finish()
    assert output(job) == sorted(ON_ONE_HOST * 2)


@CLUSTER
def test_torchrun_makes_one_job_across_hosts_beside_pytorchs_own(cluster, torchrun):
    before = "    os.environ |= {'GLOO_SOCKET_IFNAME': 'eth0'}"
    after = """
    import torch, torch.distributed as dist
    for backend in "ucomm", "gloo":
        dist.init_process_group(backend)
        dist.all_reduce(total := torch.ones(1))
        assert total.item() == 2
        dist.destroy_process_group()
    """
    script = cluster.script(before + RING + after)
    flags = "--nnodes=2", f"--master-addr={address(1)}"
    jobs = [torchrun(node + 1, *flags, f"--node-rank={node}", script) for node in (1, 0)]
    assert [output(job.finish()) for job in jobs] == [["1 host2 0 3 tcp"], ["0 host1 0 3 tcp"]]


@CLUSTER
@pytest.mark.parametrize(
    "secret", [{}, {"UCOMM_TOKEN": "mine", "UCOMM_JOBS_DIR": "/run"}], ids=["home", "given"]
)
def test_pytorchs_variables_alone_make_one_job_and_leave_no_open_store(cluster, secret):
    afterwards = """
    import torch.distributed as dist
    dist.init_process_group("ucomm")
    dist.barrier()
    """
    ranks = with_pytorchs_variables(cluster, RING + LISTENING + afterwards, secret)
    assert [rank.succeed() for rank in ranks] == [
        "0 host1 0 3 tcp\nhost1 127.0.0.1 192.0.2.2\n",
        "1 host2 0 3 tcp\nhost2 192.0.2.3\n",
    ]


@CLUSTER
@pytest.mark.parametrize("call", ["join()", "dist.init_process_group('ucomm')"])
def test_hosts_with_no_secret_in_common_are_told_the_remedy(cluster, call):
    code = f"import torch.distributed as dist; {call}"
    for rank in with_pytorchs_variables(cluster, code, {"UCOMM_JOBS_DIR": "/run"}):
        error = rank.finish().err.splitlines()[-1]
        assert "ConfigError" in error and "rank 1 has not proven" in error, rank.err
        assert "Set UCOMM_TOKEN to the same random string" in error


def with_pytorchs_variables(cluster, code, variables):
    job = {"MASTER_ADDR": address(1), "MASTER_PORT": "29500", "WORLD_SIZE": "2"} | variables
    job["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # PyTorch minds that no name resolves
    script = cluster.script(code)
    wait_until(lambda: not cluster.pythons(), "an earlier job's store to end")
    return [
        cluster.start(rank + 1, sys.executable, script, env=job | {"RANK": str(rank)})
        for rank in (0, 1)
    ]


def like_torchrun(cluster, host, rank, code, **variables):
    job = {"TORCHELASTIC_RUN_ID": "x", "MASTER_ADDR": "a", "MASTER_PORT": "1", "WORLD_SIZE": "2"}
    env = job | {"RANK": str(rank), "LOCAL_WORLD_SIZE": "2", "UCOMM_JOBS_DIR": "/run"} | variables
    return cluster.start(host, sys.executable, cluster.script(code), env=env)


@pytest.mark.lengthy
def test_the_invitation_is_private_and_one_left_by_a_killed_job_does_no_harm(cluster):
    folder = cluster.folder / "ucomm-jobs-0"
    shared = {"UCOMM_JOBS_DIR": str(cluster.folder)}
    killed = like_torchrun(cluster, 0, 0, "join()", **shared)
    wait_until(lambda: [path for path in folder.glob("*") if not path.suffix], "the invitation")
    [invitation] = folder.iterdir()
    assert (folder.stat().st_mode & 0o777, invitation.stat().st_mode & 0o777) == (0o700, 0o600)
    assert len(invitation.read_text().split(",")[1]) == 32
    killed.kill()
    wait_until(lambda: not cluster.pythons(), "the store's end")
    second = like_torchrun(cluster, 0, 1, RING, UCOMM_SLOW_WAIT="1", **shared)
    second.read_until(b"is still joining", descriptor=second.stderr.fileno())
    assert like_torchrun(cluster, 0, 0, RING, **shared).succeed() == f"{ON_ONE_HOST[0]}\n"
    assert second.finish().out == f"{ON_ONE_HOST[1]}\n"
    assert os.listdir(folder) == []


def test_a_folder_that_others_can_read_is_refused(cluster):
    cluster.shell(1, "mkdir -m 755 /run/open /run/open/ucomm-jobs-0")
    error = like_torchrun(cluster, 1, 1, "join()", UCOMM_JOBS_DIR="/run/open").finish().err
    assert "/run/open/ucomm-jobs-0 is not private" in error and "on host host1" in error
