"""Which host each rank gets. No job starts here, so no host is contacted."""

import os
import shlex

import pytest

from ucomm.bootstrap.launcher import allocation, cpu_binding
from ucomm.dropin.mpiexec import options, policy
from ucomm.dropin.mpiexec.placement import Placement
from ucomm.errors import ConfigError

CORES = [[0, 4], [1, 5], [2, 6], [3, 7]]  # the first two are one package
FILES = {
    "even": "a slots=2\nb slots=2\n",
    "uneven": "a:3\nb:1\n",
    "capped": "a slots=1 max_slots=1\nb slots=1\n",
    "bare": "a\nb\n",
    "grouped": "a\na\nb\nb\n",
    "mixed": "a\nb\na\nb\n",
    "sge": "a 2 all.q@a UNDEFINED\nb 1 all.q@b UNDEFINED\n",
    "programs": "\ufeff# two\r\n-n 1 -host b 'my program'\r\n\r\n-n 2 -host a x # more\r\n",
}


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """A folder of hostfiles, on a host with two packages and in no batch job."""
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    for index, core in enumerate(CORES):
        for cpu in core:
            (tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
            (tmp_path / f"cpu{cpu}/topology/physical_package_id").write_text(str(index // 2))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cpu_binding, "_CPU_FOLDER", f"{tmp_path}/cpu")
    monkeypatch.setattr(cpu_binding, "allowed_cores", lambda: CORES)
    for name in list(os.environ):
        if name.startswith(("SLURM_", "PBS_", "PE_", "LSB_", "OMPI_", "PRTE_", "HYDRA_")):
            monkeypatch.delenv(name)


def layout(line):
    """The last letter of each rank's host, and a dot for this host."""
    sections, job = options.parse([*shlex.split(line), *([] if "programs" in line else ["x"])])
    host_of = Placement(sections, job, policy.Policy(job)).host_of
    return "".join("." if name == os.uname().nodename else name[-1] for name in host_of)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", "...."),
        ("--use-hwthread-cpus", "........"),
        ("-npersocket 3", "......"),
        ("--cpu-set 1-2", ".."),
        ("x :", ".."),
        ("--hostfile bare", "aaaabbbb"),
        ("--hostfile mixed", "aabb"),
        ("--host a,b,a", "aab"),
        ("-H a -H b:2", "abb"),
        ("-np 2 --hostfile even --host b:2", "bb"),
        ("-np 4 --hostfile uneven --map-by node", "abaa"),
        ("-np 6 --hostfile uneven --map-by NODE:oversub", "ababab"),
        ("-np 6 --hostfile even --oversubscribe", "aaabbb"),
        ("-np 4 --hostfile capped --bynode", "abbb"),
        ("-np 4 --hostfile capped", "abbb"),
        ("--hostfile grouped -npernode 1", "ab"),
        ("-np 3 --hostfile even -N 2", "aab"),
        ("--hostfile even --map-by ppr:1:socket", "aabb"),
        ("--hostfile even --map-by ppr:2:node --rank-by node", "abab"),
        ("--hostfile even --map-by node --rank-by slot", "aabb"),
        ("--hostfile mixed --map-by seq", "abab"),
        ("--hostfile bare --map-by slot:PE=2", "aabb"),
        ("--host localhost,a --nolocal", "a"),
        ("--hostfile even --mca rmaps_base_mapping_policy node", "abab"),
        ("--hostfile even -np 1 x : -np 2", "aab"),
        ("--hostfile even --map-by node -np 1 x : -np 3", "aabb"),
        ("-np 1 --host a,b x : -np 1 --host c", "ac"),
        ("--hostfile even -np 2 x : --host c -np 1 x : -np 1", "aacb"),
        ("-n 1 x : -f bare -n 1", "ab"),
        ("-n 1 x : -hosts a,b -n 1 x : -host c -n 1", "abc"),
        ("-n 1 x : -host c -n 1", ".c"),
        ("-f bare", "ab"),
        ("-machinefile mixed -n 3", "aba"),
        ("-f uneven -n 6", "aaabaa"),
        ("-f grouped -ppn 1 -n 4", "abab"),
        ("-hosts a,b -ppn 2 -n 7", "aabbaab"),
        ("-hosts a,b -n 1 x : -n 2", "aba"),
        ("-hosts a,b -launcher fork", ".."),
        ("-configfile programs", "baa"),
    ],
)
def test_ranks_go_where_the_options_say(line, expected):
    assert layout(line) == expected


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_JOB_NODELIST": "a,b", "SLURM_TASKS_PER_NODE": "2,1"},
        {
            "SLURM_NODELIST": "a,b",
            "SLURM_TASKS_PER_NODE": "1",
            "SLURM_JOB_CPUS_PER_NODE": "2(x1),1",
        },
        {"PBS_NODEFILE": "nodes"},
        {"PE_HOSTFILE": "sge"},
        {"LSB_MCPU_HOSTS": "a 2 b 1 "},
        {"LSB_HOSTS": "a a b"},
        {"LSB_DJOB_HOSTFILE": "nodes"},
    ],
    ids=lambda variables: next(iter(variables)),
)
def test_a_batch_jobs_allocation_is_the_default(monkeypatch, tmp_path, variables):
    (tmp_path / "nodes").write_text("a\na\nb\n")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    lines = "", "-np 2", "-npernode 1", "--map-by node", "--hostfile bare", "-host b", "-rmk user"
    assert [*map(layout, lines)] == ["aab", "aa", "ab", "aba", "aab", "b", "...."]


def test_open_mpis_hosts_must_lie_within_an_allocation(monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_JOB_NODELIST", "a,b,c")
    monkeypatch.setenv("SLURM_TASKS_PER_NODE", "2,3,1")
    (tmp_path / "large").write_text("c slots=4\na slots=5\n")
    for line, expected in {
        "--host b,a": "ba",
        "--host b:2": "bb",
        "--host me@B.lab,192.0.2.7": "b7",
        "--hostfile large": "caa",
        "--hostfile large --oversubscribe": "ccccaaaaa",
        "--hostfile even --host c": "c",
        "--host z -rmk user": "z",
        "-hosts z,b:4": "zbbbb",
    }.items():
        assert layout(line) == expected, line
    (tmp_path / "other").write_text("b\nz\n")
    for line, text in {
        "--host b,z": "host z is not in this job's allocation",
        "--hostfile other": "host z is not in this job's allocation",
        "--host b:4": "host b is given more slots",
        "--host c,c": "host c is given more slots",
    }.items():
        with pytest.raises(ConfigError, match=text):
            layout(line)


def test_slurms_only_node_is_this_host_under_any_name(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_NODELIST", "alias")
    monkeypatch.setenv("SLURMD_NODENAME", "alias")
    monkeypatch.setenv("SLURM_TASKS_PER_NODE", "3")
    assert layout("") == "..."
    assert layout("--host alias,localhost") == "st"


def test_slurms_ranges_and_counts_are_expanded_and_checked(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_NODELIST", "cn[09-10],gpu[1,3]")
    monkeypatch.setenv("SLURM_TASKS_PER_NODE", "4(x3),2")
    found = [(host.name, host.slots) for host in allocation.allocated_hosts()]
    assert found == [("cn09", 4), ("cn10", 4), ("gpu1", 4), ("gpu3", 2)]
    for counts, text in (("4(x3)", "4 nodes, but SLURM_TASKS_PER_NODE has 3"), ("4x", "no count")):
        monkeypatch.setenv("SLURM_TASKS_PER_NODE", counts)
        with pytest.raises(ConfigError, match=f"allocation in SLURM_JOB_NODELIST: .*{text}"):
            allocation.allocated_hosts()


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("-np 3 --hostfile even -N 1", "room for only 2 of 3"),
        ("-np 5 --hostfile even --nooversubscribe", "room for only 4 of 5"),
        ("-np 3 --hostfile even --map-by seq", "room for only 2 of 3"),
        ("--hostfile capped -N 2", "host a has room for only 1 of 2"),
        ("--nolocal", "no host"),
        ("-ppn 1 -N 1", "only one of"),
        ("--map-by core:span", "'span' in --map-by"),
        ("--map-by rankfile:file=x", "'rankfile' in --map-by"),
        ("--map-by ppr:2", "ppr:N:node"),
        ("--rank-by span", "'span' in --rank-by"),
        ("--cpu-set 9", "no core 9"),
        ("--mca rmaps seq", "--mca rmaps"),
        ("--rankfile x", "no option '--rankfile'"),
        ("--oversubscribe=0", "takes no value"),
        ("-N 1 x : -N 2", "a different -map-by for each program"),
        ("-envnone x :", "for one program"),
        ("-rmk slurm", "needs an allocation, but SLURM_JOB_NODELIST"),
        ("-rmk cobalt", "'cobalt' in -rmk"),
        ("-configfile programs x", "belong in that file"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(line, text):
    with pytest.raises(ConfigError, match=text):
        layout(line)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--bind-to core", [{0, 4}, {1, 5}]),
        ("--bind-to hwthread", [{0}, {4}, {1}]),
        ("--bind-to socket", [{0, 1, 4, 5}, {2, 3, 6, 7}]),
        ("--map-by core --bind-to socket", [{0, 1, 4, 5}] * 2),
        ("--map-by socket", [{0, 1, 4, 5}, {2, 3, 6, 7}]),
        ("--map-by socket --bind-to core", [{0, 4}, {1, 5}, {2, 6}]),
        ("--map-by ppr:2:socket --bind-to core", [{0, 4}, {1, 5}]),
        ("--map-by node:PE=2", [{0, 1, 4, 5}, {2, 3, 6, 7}]),
        ("-bind-to core:2", [{0, 1, 4, 5}, {2, 3, 6, 7}]),
        ("--cpu-set 1,3 --bind-to core", [{1, 5}, {3, 7}, {1, 5}]),
    ],
)
def test_ranks_are_bound_to_the_units_that_the_options_name(line, expected):
    binding = policy.Policy(options.parse(line.split())[1]).binding(report=False)
    cores = cpu_binding.chosen_cores(binding.cores)
    assert [*map(set, cpu_binding.assign_units(cores, len(expected), binding))] == expected


def test_an_options_mapping_replaces_that_of_a_variable(monkeypatch):
    monkeypatch.setenv("OMPI_MCA_rmaps_base_mapping_policy", "ppr:1:node")
    given = "", "--oversubscribe", "--map-by slot", "-N 3 --map-by slot"
    assert [layout(f"--hostfile even {each}") for each in given] == ["ab", "ab", "aabb", "aaabbb"]


def test_variables_are_obeyed_or_refused_as_their_options_are(monkeypatch):
    monkeypatch.setenv("OMPI_MCA_btl", "self")
    monkeypatch.setenv("OMPI_MCA_rmaps_base_n_pernode", "1")
    monkeypatch.setenv("HYDRA_BINDING", "core")
    assert layout("--hostfile even") == "ab"
    assert policy.Policy(options.parse([])[1]).binding(report=False).unit == "core"
    for name in "OMPI_MCA_orte_default_dash_host", "PRTE_MCA_rmaps_rank_file_path":
        monkeypatch.setenv(name, "a")
        with pytest.raises(ConfigError, match=name):
            layout("")
        assert "version" in options.parse(["--version"])[1]
        monkeypatch.delenv(name)
