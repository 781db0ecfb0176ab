"""How a process learns, from its environment, whether it is a rank."""

import os

import pytest

from ucomm.bootstrap.environment import Membership, read_membership
from ucomm.core.errors import ConfigError

BY_HAND = {"UCOMM_STORE": "[::1]:7", "UCOMM_RANK": "1", "UCOMM_SIZE": "3", "UCOMM_TOKEN": "t"}

FAMILY = """
    import multiprocessing, os, subprocess, sys
    from ucomm.bootstrap.environment import read_membership

    def report(who):
        membership = read_membership()
        print(who, membership and membership.rank, flush=True)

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


@pytest.fixture
def read(monkeypatch):
    def read(**variables):
        monkeypatch.setattr(os, "environ", variables)
        return read_membership()

    return read


def test_variables_set_by_hand_are_read_and_outrank_a_foreign_launcher(read):
    assert read(**BY_HAND, PMI_SIZE="4") == Membership("[::1]:7", 1, 3, "t")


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


@pytest.mark.parametrize(
    ("launcher", "variables"),
    [
        ("Open MPI", {"OMPI_COMM_WORLD_SIZE": "4"}),
        ("MPICH", {"PMI_SIZE": "4", "PMI_RANK": "0"}),
        ("srun", {"SLURM_STEP_NUM_TASKS": "4"}),
        ("srun", {"SLURM_NTASKS": "4", "SLURM_STEP_ID": "0"}),
        ("torchrun", {"WORLD_SIZE": "4", "RANK": "2"}),
    ],
)
def test_a_foreign_launchers_ranks_do_not_run_alone(read, launcher, variables):
    with pytest.raises(ConfigError, match=f"{launcher}.*'ucomm.run -n 4'"):
        read(**variables)


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"OMPI_COMM_WORLD_SIZE": "1"},
        {"WORLD_SIZE": "4"},
        {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"},
        {"SLURM_NTASKS": "4", "SLURM_STEP_ID": "4294967290"},
        {"SLURM_NTASKS": "4", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "1"},
    ],
)
def test_a_single_process_runs_alone(read, variables):
    assert read(**variables) is None


def test_children_of_a_launched_rank_run_alone(launch):
    done = launch(1, FAMILY).finish()
    assert (done.out, done.err) == (("child None\n" * 3 + "rank 0\n") * 2, "")


def test_children_of_a_rank_started_by_hand_run_alone(start, tmp_path):
    script = tmp_path / "family.py"
    script.write_text("if True:" + FAMILY)
    done = start(script, env=BY_HAND, before=["sh", "-c", '"$@"; true', "wrapper"]).finish()
    assert done.out == ("child None\n" * 3 + "rank 1\n") * 2
    assert done.err.count("RuntimeWarning: running as a job of one") == 3


def test_a_rank_can_start_another_rank_by_hand(launch):
    code = f"""
        show = "from ucomm.bootstrap.environment import *; print(read_membership().rank)"
        subprocess.run([sys.executable, "-c", show], env=os.environ | {BY_HAND})
    """
    assert launch(1, code).finish().out == "1\n"
