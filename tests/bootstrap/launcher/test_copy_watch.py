"""The line that the launcher prints when ranks run as separate copies, and when it prints none."""

import os
import shlex
import subprocess
import sys

import pytest
from support.mpich import MPIEXEC, SETTINGS

# A process is found only while it runs, so these stay until the launcher has spoken.
STAY = "import os, time\nwhile os.getenv('STAY'): time.sleep(1)"
FILES = {
    "wrapper.py": "import subprocess, sys; subprocess.check_call([sys.executable, 'alone.py'])",
    "alone.py": f"import ucomm; assert ucomm.world().size == 1\n{STAY}",
    "real.py": f"from mpi4py import MPI; assert MPI.COMM_WORLD.size == 1\n{STAY}",
    "login": '#!/bin/sh\nshift; exec sh -c "$*"',
    "main.c": """
        #include <mpi.h>
        #include <stdlib.h>
        #include <unistd.h>
        int main(void) { MPI_Init(0, 0); if (getenv("STAY")) pause(); return MPI_Finalize(); }
    """,
    # MPICH's wheel has no archive, so this one has only the texts that its library has.
    "texts.c": """
        #include <stdio.h>
        int main(int count, char **_) { return count > 1 && puts("MPI_Init MPIR_CVAR_"); }
    """,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("copies")
    for name, text in FILES.items():
        (folder / name).write_text(text)
    (folder / "login").chmod(0o755)
    library = f"{sys.prefix}/lib/libmpi.so.12"
    linked = ["main.c", library, f"-I{sys.prefix}/include", f"-Wl,-rpath,{sys.prefix}/lib"]
    for arguments in [*linked, "-o", "solver"], ["texts.c", "-s", "-o", "static"]:
        subprocess.run(["cc", *arguments], cwd=folder, check=True, timeout=60)
    return folder


@pytest.fixture
def run(start, folder):
    def run(line, **variables):
        path = os.pathsep.join([os.path.dirname(sys.executable), os.defpath])
        mocks = {"UCOMM_SSH": str(folder / "login"), "UCOMM_INTERFACE": "lo", "PATH": path}
        return start("-m", *shlex.split(line), cwd=folder, env=SETTINGS | mocks | variables)

    return run


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("ucomm.run -n 2 wrapper.py", "alone.py runs as a job of one on each: the rank is"),
        ("ucomm mpiexec -hosts one,two python wrapper.py", "set UCOMM_ALLOW_MPI_IN=alone.py"),
        ("ucomm.run -n 2 ./static", "static runs as a job of one on each: it uses a real MPI"),
    ],
)
def test_a_job_that_nobody_has_joined_ends_with_one_line(run, line, text):
    job = run(line).finish()
    [warning] = job.err.splitlines()
    assert warning.startswith("ucomm.run: ranks 0, 1 have not joined") and text in warning
    assert job.returncode == 0


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("ucomm mpiexec -n 2 sh -c 'PYTHONPATH=src python real.py'", "replaces PYTHONPATH"),
        ("ucomm.run -n 2 -I real.py", "For mpi4py, add --mpi4py"),
        ("ucomm mpiexec -hosts one,two timeout 60 ./solver", "solver runs as a job of one"),
        ("ucomm.run -n 2 env -i STAY=1 {} alone.py", "has removed its UCOMM_ variables"),
    ],
)
def test_a_running_job_is_told_of_programs_that_never_reach_ucomm(run, line, text):
    job = run(line.format(sys.executable), STAY="1", UCOMM_SLOW_WAIT="1")
    assert text in job.read_until(b"\n", descriptor=job.stderr.fileno()).decode()
    job.terminate()
    assert "not joined" not in job.finish().err


@pytest.mark.parametrize(
    ("line", "allowed"),
    [
        ("sh -c 'echo $RANK; sleep 0.1'", ""),
        ("sh -c 'python wrapper.py; ./solver; python -c \"import ucomm; ucomm.world()\"'", ""),
        ("sh -c 'test $RANK = 1 || python wrapper.py'", ""),
        ("sh -c 'python wrapper.py; ./solver; python -I real.py'", "alone.py, solver,mpi4py"),
        ("./static", "static"),
        (f"sh -c '{shlex.join(MPIEXEC)} -n 1 ./solver'", ""),
    ],
    ids=["no job", "joined later", "one rank", "allowed", "allowed static", "a real mpiexec"],
)
def test_ranks_that_are_no_copies_or_may_be_get_no_line(run, line, allowed):
    run(f"ucomm.run -n 2 {line}", UCOMM_ALLOW_MPI_IN=allowed).succeed()
