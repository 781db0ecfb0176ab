"""The variables that ranks get in torchrun's and mpiexec's place, and what their children see."""

import ast
import sys

import pytest
from support.mpich import MPIEXEC, SETTINGS

from ucomm.bootstrap.launcher.rank_environment import Node, add_launcher_variables

PLACE = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
OPEN_MPI = [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
MPICH = "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"
SHOW = "import os; os.write(1, f'{ascii(dict(os.environ))}\\n'.encode())"
JOIN = "import os, ucomm; c = ucomm.world(); os.write(1, b'%d/%d ' % (c.rank, c.size))"
REAL_MPI = (
    "import os; from mpi4py import MPI; c = MPI.COMM_WORLD; assert MPI.get_vendor()[0] == 'MPICH';"
    "os.write(1, b'%d/%d ' % (c.rank, c.size))"
)


def environments(job):
    found = map(ast.literal_eval, job.succeed().splitlines())
    return sorted(found, key=lambda each: each["RANK"])


def values(ranks, names):
    return [" ".join(each.get(name, "-") for name in names) for each in ranks]


@pytest.mark.lengthy
def test_ranks_get_torchruns_variables_and_only_with_the_flag_mpiexecs(launch):
    plain, flagged = (environments(launch(2, SHOW, *flags)) for flags in ([], ["--mpi4py"]))
    for ranks, names in (plain, PLACE), (flagged, PLACE), (flagged, OPEN_MPI), (flagged, MPICH):
        assert values(ranks, names) == ["0 2 0 2", "1 2 1 2"]
    assert not plain[0].keys() & {*OPEN_MPI, *MPICH}
    assert values(plain, ["MASTER_ADDR", "GROUP_RANK", "GROUP_WORLD_SIZE"]) == ["127.0.0.1 0 1"] * 2
    assert len(set(values(plain, ["MASTER_PORT", "TORCHELASTIC_RUN_ID"]))) == 1


def test_a_hosts_ranks_need_not_be_consecutive():
    environment = {"UCOMM_RANK": "4", "UCOMM_MPIEXEC_PYTHON": "python", "MASTER_ADDR": "stale"}
    add_launcher_variables(environment, {}, Node(1, 3, "192.0.2.1", 7), [1, 4, 7], 8)
    for names in PLACE, OPEN_MPI, MPICH:
        assert values([environment], names) == ["4 8 1 3"]
    names = "GROUP_RANK", "GROUP_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
    assert values([environment], names) == ["1 3 192.0.2.1 7"]


def test_the_users_variables_are_kept_and_an_outer_launchers_are_not(launch):
    master = {"MASTER_ADDR": "localhost", "MASTER_PORT": "7", "RANK": "5"}
    kept = environments(launch(1, SHOW, "--env", "ROLE_NAME=a b", env=master))
    assert values(kept, [*master, "ROLE_NAME"]) == ["localhost 7 0 a b"]
    stale = ["TORCHELASTIC_USE_AGENT_STORE", "PMI_FD", "PMIX_RANK", "MV2_COMM_WORLD_SIZE"]
    outer = master | dict.fromkeys([*stale, "TORCHELASTIC_RUN_ID", "PMI_SIZE"], "9")
    replaced = environments(launch(1, SHOW, "--mpi4py", env=outer))
    assert values(replaced, ["MASTER_ADDR", "PMI_SIZE", *stale]) == ["127.0.0.1 1 - - - -"]
    assert replaced[0]["MASTER_PORT"] != "7"


def test_mpis_variables_reach_a_wrapped_rank_and_outlast_exec_but_reach_no_child(launch):
    code = """
        if sys.argv[1:]:
            assert os.environ["PMI_SIZE"] == os.environ["OMPI_COMM_WORLD_SIZE"] == "1"
            subprocess.run("echo child $PMI_SIZE $OMPI_COMM_WORLD_SIZE", shell=True)
            wrapper = 'echo $PMI_SIZE; "$0" -c "$1"; true'
            show = "import os; print(os.environ['OMPI_COMM_WORLD_SIZE'])"
            subprocess.run(["mpiexec", "-n", "2", "sh", "-c", wrapper, sys.executable, show])
        else:
            os.execv(sys.executable, [sys.executable, __file__, "again"])
    """
    assert launch(1, code, "--mpi4py").succeed().split() == ["child", *"2222"]


@pytest.fixture
def from_rank_0(launch):
    """The sorted words that each command prints, when rank 0 of 2 runs it under --mpi4py."""

    def run(*commands):
        code = f"""
            for command in {commands!r} if rank == 0 else ():
                subprocess.run(command, check=True, env=dict(os.environ))
                print(end=";")
        """
        output = launch(2, code, "--mpi4py", env=SETTINGS).succeed()
        return [sorted(line.split()) for line in output.split(";")[:-1]]

    return run


@pytest.mark.lengthy
def test_children_run_alone_and_nested_launchers_make_jobs_of_their_own(from_rank_0):
    child = [sys.executable, "-c", JOIN]
    agree = JOIN + "; import sys; assert {*map(os.getenv, sys.argv[1:])} - {None} == {str(c.rank)}"
    agree = ["-c", agree, "OMPI_COMM_WORLD_RANK", "PMI_RANK"]
    printed = from_rank_0(
        child,
        ["sh", "-c", 'unset $(env | grep -o "^UCOMM_[A-Z_]*"); exec "$@"', "sh", *child],
        [sys.executable, "-m", "ucomm.run", "-n", "3", *agree, "RANK"],
        [*MPIEXEC, "-n", "2", sys.executable, *agree],
        [*MPIEXEC, "-n", "2", sys.executable, "-E", "-c", JOIN],
    )
    assert printed == [["0/1"], ["0/1"], ["0/3", "1/3", "2/3"], ["0/2", "1/2"], ["0/2", "1/2"]]


def test_a_real_mpi_in_a_child_is_not_misled(from_rank_0):
    child = [sys.executable, "-E", "-c", REAL_MPI]
    assert from_rank_0(child, [*MPIEXEC, "-n", "2", *child]) == [["0/1"], ["0/2", "1/2"]]


@pytest.mark.lengthy
def test_spawned_ranks_get_their_own_numbers(launch):
    child = "from mpi4py import MPI; MPI.Comm.Get_parent().Disconnect();" + SHOW
    code = f"""
        from mpi4py import MPI
        MPI.COMM_WORLD.Spawn(sys.executable, ["-c", {child!r}], 2).Disconnect()
    """
    children = environments(launch(1, code, "--mpi4py"))
    for names in PLACE, OPEN_MPI, MPICH:
        assert values(children, names) == ["0 2 0 2", "1 2 1 2"]
