"""``ucomm.run --mpi4py``: whose MPI a program gets, and what it may load."""

import os
import shutil
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest

IS_OURS = """
import sys
from mpi4py import MPI
import mpi4py.MPI, ucomm.MPI
assert MPI is mpi4py.MPI is ucomm.MPI is sys.modules["mpi4py.MPI"]
"""


def test_ranks_and_their_children_get_ucomms_mpi_under_the_installed_package(launch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.customized = True")
    code = f"""
        exec({IS_OURS!r})
        import mpi4py.util.pkl5, sitecustomize
        assert customized and sitecustomize.__file__.startswith({str(tmp_path)!r})
        assert "libmpi" not in open("/proc/self/maps").read()
        ranks = mpi4py.util.pkl5.Intracomm(MPI.COMM_WORLD).allgather(rank)
        if rank == 0:
            subprocess.run([sys.executable, "-c", {IS_OURS!r} + "print(MPI.COMM_WORLD.size)"])
            print(ranks)
    """
    job = launch(2, code, "--mpi4py", env={"PYTHONPATH": str(tmp_path)})
    assert job.succeed() == "1\n[0, 1]\n"


def test_without_the_flag_nothing_is_shadowed(launch):
    code = """
        import importlib.util, shutil
        assert "ucomm" not in (shutil.which("mpiexec") or "").split("/")[-4:]
        assert os.path.basename(importlib.util.find_spec("mpi4py.MPI").origin).startswith("MPI.")
    """
    launch(1, code).succeed()


def test_a_stand_in_serves_where_mpi4py_is_not_installed(launch, tmp_path):
    installed = sysconfig.get_path("purelib")
    for name in os.listdir(installed):
        if not name.startswith("mpi4py"):
            (tmp_path / name).symlink_to(Path(installed, name))
    code = f"""
        sys.path[sys.path.index({installed!r})] = {str(tmp_path)!r}
        import mpi4py, mpi4py.rc, pytest
        assert mpi4py.__file__.endswith("stand_in.py") and mpi4py.__version__ == "4.1.2"
        assert mpi4py.get_config() == {{}}
        with pytest.raises(TypeError, match="no option 'speed'"):
            mpi4py.rc.speed = 1
        with pytest.raises(ModuleNotFoundError, match="mpi4py.futures"):
            import mpi4py.futures
        mpi4py.rc(initialize=False)
        exec({IS_OURS!r})
        assert not MPI.Is_initialized()
    """
    launch(1, code, "--mpi4py").succeed()


EXTENSION = """
#include <Python.h>
#include <mpi.h>
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "solver"};
PyMODINIT_FUNC PyInit_solver(void) {
    int value;
    if (getenv("SERIAL")) MPI_Initialized(&value);
    else MPI_Comm_rank(MPI_COMM_WORLD, &value);  /* which would end the process */
    return PyModule_Create(&definition);
}
"""


def test_c_code_that_needs_a_real_mpi_is_refused_with_the_reason(launch, tmp_path):
    (tmp_path / "solver.c").write_text(EXTENSION)
    prefix = Path(sys.prefix)
    library = next(prefix.glob("lib/libmpi.so*"))
    build = [shutil.which("cc"), "-shared", "-fPIC", tmp_path / "solver.c", library]
    build += [f"-I{prefix}/include", f"-I{sysconfig.get_path('include')}"]
    subprocess.run([*build, f"-Wl,-rpath,{prefix}/lib", "-o", tmp_path / "solver.so"], check=True)
    code = f"""
        sys.path.append({str(tmp_path)!r})
        from mpi4py import MPI
        try:
            MPI.__pyx_capi__["PyMPIComm_Get"]
        except ImportError as error:
            print(error)
        try:
            import solver
        except ImportError as error:
            print(error)
        os.environ.update(UCOMM_ALLOW_MPI_IN="other,solver", SERIAL="1")
        import solver
    """
    of_capi, of_import = launch(1, code, "--mpi4py").succeed().splitlines()
    assert "C code cannot use ucomm's communicators" in of_capi
    assert of_import.startswith("solver cannot work under ucomm.run --mpi4py: it is compiled")


@pytest.fixture
def under_the_flag(launch, tmp_path):
    """Run shell commands from a rank, in a folder that has ``show.py``."""
    (tmp_path / "show.py").write_text(
        IS_OURS
        + textwrap.dedent("""
            import os
            world = MPI.COMM_WORLD
            facts = [world.Get_attr(MPI.APPNUM), *sys.argv[1:], os.environ.get("A")]
            for each in world.gather([*facts, os.path.basename(os.getcwd())]) or ():
                print(*each)
            if world.rank == 0:
                print(world.Get_attr(MPI.UNIVERSE_SIZE))
        """)
    )
    (tmp_path / "inner").mkdir()

    def run(commands):
        environment = {"PY": sys.executable}
        code = f"sys.exit(subprocess.call({commands!r}, shell=True))"
        return launch(1, code, "--mpi4py", cwd=tmp_path, env=environment)

    return run


def test_mpirun_takes_the_flags_of_open_mpi_and_mpich(under_the_flag, tmp_path):
    job = under_the_flag(
        "mpirun --allow-run-as-root --oversubscribe --mca btl self -host localhost:2 -usize 9 "
        "-x A='a b' -x PYTHONPATH=/nowhere -np 2 $PY show.py -n x : "
        "-n 1 -env A c -wdir inner timeout 60 $PY ../show.py wrapped"
    )
    first = f"0 -n x a b {tmp_path.name}\n"
    assert job.succeed() == 2 * first + "1 wrapped c inner\n9\n"


def test_mpiexec_explains_what_it_cannot_run_and_passes_on_a_status(under_the_flag):
    commands = ["--frobnicate true", "-n 0 true", "-n", "-n 2", "absent", "./show.py"]
    commands += ["-wdir absent true", "-n 2 sh -c 'exit 7'"]
    job = under_the_flag("".join(f"mpiexec {each}; echo $?\n" for each in commands)).finish()
    assert job.out.split() == [*"2222222", "7"]
    for text in (
        "has no option '--frobnicate'",
        "-n needs a number of ranks from 1",
        "-n needs a value",
        "there is no program to run",
        "there is no program 'absent'",
        "'./show.py' is not executable",
        "there is no working directory 'absent'",
        "exited with status 7",
    ):
        assert text in job.err
