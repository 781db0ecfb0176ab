"""The warning for ranks that import the real mpi4py, and the hook that gives it."""

import pytest
from support.mpich import SETTINGS


@pytest.mark.parametrize(
    ("size", "importers", "variables", "warnings"),
    [
        (3, [1, 2], {}, 1),
        (1, [0], {}, 0),
        (2, [0], {"UCOMM_ALLOW_MPI_IN": "h5py,mpi4py"}, 0),
        (2, [], {}, 0),
    ],
)
def test_a_job_of_several_ranks_says_so_once(launch, size, importers, variables, warnings):
    code = f"""
        import mpi4py
        if rank in {importers}:
            from mpi4py import MPI
            assert MPI.COMM_WORLD.size == 1
    """
    job = launch(size, code, env=SETTINGS | variables).finish()
    assert job.returncode == 0, job.err
    assert len(job.err.splitlines()) == job.err.count("Add --mpi4py") == warnings


def test_a_python_without_ucomm_says_so_too(start, tmp_path):
    (tmp_path / "mpi4py").mkdir()
    for name in "__init__.py", "MPI.py":
        (tmp_path / "mpi4py" / name).touch()
    code = "import sys; sys.modules['ucomm'] = None; from mpi4py import MPI"
    job = start("-m", "ucomm.run", "-n", 2, "-c", code, cwd=tmp_path).finish()
    assert job.returncode == 0 and job.err.count("Add --mpi4py") == 1, job.err


def test_the_hook_leaves_the_paths_and_the_users_sitecustomize_as_they_were(launch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = True")
    code = """
        mine = getattr(sys.modules.get("sitecustomize"), "MINE", False)
        print(os.environ.get("PYTHONPATH"), mine, sys.path[1:])
    """
    for env in {}, {"PYTHONPATH": f"{tmp_path}::/nowhere"}:
        alone = launch(1, code, env=env).succeed()  # which has no hook
        assert launch(2, code, env=env).succeed() == 2 * alone
        assert (" True " in alone) == bool(env)
