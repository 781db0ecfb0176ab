"""How a process learns, from its environment, whether it is a rank."""

import os
import sys
import time

import pytest

from ucomm.bootstrap.wireup.environment import RankInfo, read_rank_info
from ucomm.bootstrap.wireup.store_exchange import connect_to_store
from ucomm.errors import ConfigError

BY_HAND = {"UCOMM_STORE": "[::1]:7", "UCOMM_RANK": "1", "UCOMM_SIZE": "3", "UCOMM_TOKEN": "t"}

FAMILY = """
    import multiprocessing, os, subprocess, sys
    from ucomm.bootstrap.wireup.environment import read_rank_info

    def report(who):
        info = read_rank_info()
        print(who, info and info.rank, flush=True)

    def start_children():
        subprocess.run(["sh", "-c", '"$0" "$1" child; true', sys.executable, __file__])
        for method in ("fork", "spawn"):
            child = multiprocessing.get_context(method).Process(target=report, args=["child"])
            child.start()
            child.join()

    if __name__ == "__main__":
        if sys.argv[1:]:
            report("child")
        else:
            start_children()
            report("rank")
            start_children()
            report("rank")
"""

SPAWNER = """
    import multiprocessing, os
    from ucomm.bootstrap.wireup.environment import read_rank_info

    def report(variables):
        os.environ.update(variables)
        info = read_rank_info()
        print(info and info[1:], flush=True)

    if __name__ == "__main__":
        place = {"RANK": "1", "WORLD_SIZE": "2"}
        for _ in "set in the child", "inherited":
            child = multiprocessing.get_context("spawn").Process(target=report, args=[place])
            child.start()
            child.join()
            os.environ.update(place)
"""


@pytest.fixture
def read(monkeypatch):
    def read(**variables):
        monkeypatch.setattr(os, "environ", variables)
        return read_rank_info()

    return read


def test_variables_set_by_hand_are_read_and_outrank_a_foreign_launcher(read):
    assert read(**BY_HAND, PMI_SIZE="4") == RankInfo("[::1]:7", 1, 3, "t")


@pytest.mark.parametrize("name", BY_HAND)
def test_a_missing_variable_is_named(read, name):
    with pytest.raises(ConfigError, match=f"no value for {name}:"):
        read(**{key: value for key, value in BY_HAND.items() if key != name})


@pytest.mark.parametrize(
    "setting",
    ["RANK=3", "RANK=-1", "RANK=one", "RANK=²", "SIZE=0", "SIZE=2.5", "STORE=host", "TOKEN="],
)
def test_a_bad_value_is_named(read, setting):
    name, _, value = f"UCOMM_{setting}".partition("=")
    with pytest.raises(ConfigError, match=f"^(no value for )?{name}"):
        read(**BY_HAND | {name: value})


SRUN = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "2"}
TORCHRUN = {"WORLD_SIZE": "4", "RANK": "2", "TORCHELASTIC_RUN_ID": "none"}
OTHER_STEP = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"}


@pytest.mark.parametrize(
    ("launcher", "variables"),
    [
        ("Open MPI", {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "2"} | OTHER_STEP),
        ("MPICH", {"PMI_SIZE": "4", "PMI_RANK": "2", "PMI_FD": "9"} | OTHER_STEP),
        ("torchrun", TORCHRUN | OTHER_STEP),
        ("srun", SRUN | {"WORLD_SIZE": "8", "RANK": "0"}),
        ("srun", {"SLURM_NTASKS": "4", "SLURM_STEP_ID": "0", "SLURM_PROCID": "2"}),
        ("torchrun or its like", {"WORLD_SIZE": "4", "RANK": "2"}),
    ],
)
def test_the_innermost_foreign_launcher_gives_the_rank(read, launcher, variables):
    member = read(**variables)
    assert launcher in member.launcher.name and (member.rank, member.size) == (2, 4)
    assert read(**variables, UCOMM_STORE="a:1", UCOMM_TOKEN="t") == RankInfo("a:1", 2, 4, "t")


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"OMPI_COMM_WORLD_SIZE": "4"}, "OMPI_COMM_WORLD_RANK is not set"),
        (SRUN | {"SLURM_PROCID": "4"}, "SLURM_PROCID is '4'"),
        (SRUN, "no name for the job"),
        ({"PMI_SIZE": "4", "PMI_RANK": "0"}, "no connection to itself"),
        ({"PMI_SIZE": "4", "PMI_RANK": "0", "PMI_FD": "x"}, "PMI_FD=x, is not open"),
        ({"MV2_COMM_WORLD_SIZE": "4", "MV2_COMM_WORLD_RANK": "1"}, "MVAPICH"),
        (TORCHRUN, "MASTER_ADDR and MASTER_PORT are not set"),
        ({"PMI_ID": "0", "PMI_PORT": "a:1"}, "not how many there are"),
    ],
)
def test_a_foreign_launchers_ranks_that_cannot_meet_say_why(read, variables, reason):
    with (
        pytest.raises(ConfigError, match=f"{reason}.*ucomm.run"),
        connect_to_store(read(**variables), time.monotonic() + 1, None),
    ):
        pass


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"OMPI_COMM_WORLD_SIZE": "1"},
        {"WORLD_SIZE": "4"},
        TORCHRUN | SRUN | {"WORLD_SIZE": "1", "RANK": "0", "UCOMM_TOKEN": "t"},
        {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"},
        {"SLURM_NTASKS": "4", "SLURM_STEP_ID": "4294967290"},
        {"SLURM_NTASKS": "4", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "1"},
    ],
)
def test_a_single_process_runs_alone(read, variables):
    assert read(**variables) is None


@pytest.mark.parametrize("tasks", ["1", "2"])
def test_a_task_of_srun_may_start_more_ranks_with_pytorchs_variables(python, tasks):
    code = "from ucomm.bootstrap.wireup.environment import *; print(*read_rank_info()[1:])"
    task = ["sh", "-c", 'for r in 2 3; do RANK=$r WORLD_SIZE=4 "$@"; done; true', "task"]
    step = {"SLURM_STEP_NUM_TASKS": tasks, "SLURM_PROCID": "0"}
    assert python(code, before=task, env=step).succeed() == "2 4\n3 4\n"


def test_a_child_of_multiprocessing_is_a_rank_only_if_it_says_so_itself(start, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"if True:{SPAWNER}")
    assert start(script).succeed() == "(1, 2)\nNone\n"


def test_children_of_a_launched_rank_run_alone(launch):
    done = launch(1, FAMILY).finish()
    assert (done.out, done.err) == (("child None\n" * 3 + "rank 0\n") * 2, "")


def test_children_of_a_rank_started_by_hand_run_alone(start, tmp_path):
    script = tmp_path / "family.py"
    script.write_text("if True:" + FAMILY)
    done = start(script, env=BY_HAND, before=["sh", "-c", '"$@"; true', "wrapper"]).finish()
    assert done.out == ("child None\n" * 3 + "rank 1\n") * 2
    assert done.err.count("ucomm: running as a job of one") == 3


def test_a_rank_can_start_another_rank_by_hand(launch):
    code = f"""
        show = "from ucomm.bootstrap.wireup.environment import *; print(read_rank_info().rank)"
        subprocess.run([sys.executable, "-c", show], env=os.environ | {BY_HAND})
    """
    assert launch(1, code).finish().out == "1\n"


SHOW = "from ucomm.bootstrap.wireup.environment import *; i = read_rank_info(); print(i and i.size)"


WRAPPER = "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))"


@pytest.mark.lengthy
def test_the_program_that_ends_a_pythons_command_line_is_the_rank(start, tmp_path):
    (tmp_path / "show.py").write_text(f"{SHOW}; import os; print(os.getenv('PMI_SIZE'))")
    launcher = "-m", "ucomm.run", "--mpi4py", "-n", "1"
    program = sys.executable, "-W", "error", "show.py", "-c", "a b"
    shell = "sh", "-c", '"$@"; true', "sh"
    by_name = "import subprocess, sys; subprocess.run([sys.executable, '-um', *sys.argv[1:]])"
    for command, output in [
        (("-c", WRAPPER, *shell, sys.executable, "-c", WRAPPER, *program), "1 1"),
        (("-c", by_name, "show"), "1 1"),
        (("-c", f"import ucomm; ucomm.world(); {WRAPPER}", *program), "None None"),
        (("-c", f"import ucomm; {WRAPPER}", *program), "None None"),
        (("-c", f"import ucomm; {WRAPPER}", sys.executable, "-c", WRAPPER, *program), "None None"),
        (("--env", "UCOMM_ALLOW_MPI_IN=show.py", "-c", WRAPPER, *program), "None None"),
        (("-c", f"import os; os.putenv('RANK', '5'); {WRAPPER}", *program), "None None"),
    ]:
        assert start(*launcher, *command, cwd=tmp_path).succeed().split() == output.split()
    assert start("-c", WRAPPER, *program, cwd=tmp_path, env=BY_HAND).succeed() == "3\nNone\n"


@pytest.mark.parametrize("flags", [[], ["--mpi4py"]])
def test_an_mpiexec_inside_a_wrapper_outranks_ucomm_run(start, flags):
    script = 'PMI_FD=9 PMI_RANK=1 PMI_SIZE=3 "$@"; "$@"; true'
    wrapper = "sh", "-c", script, "wrapper", sys.executable, "-c", SHOW
    assert start("-m", "ucomm.run", *flags, "-n", "1", *wrapper).succeed() == "3\n1\n"
