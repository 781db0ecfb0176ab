"""Builds ucomm in an environment that also sees this interpreter's packages, and changes none."""

import argparse
import importlib.util
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib.metadata import distributions
from pathlib import Path

from bench.gpu.limited import ROOT

_FOR_TESTS = ["pytest", "pytest-timeout", "hypothesis", "ml_dtypes", "scikit-learn"]


def create(folder: Path) -> None:
    """venv's own system packages would be the base interpreter's, if this one is in a venv."""
    venv.create(folder, clear=True, symlinks=True, with_pip=not importlib.util.find_spec("pip"))
    sites = [*site.getsitepackages(), *[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE)]
    own = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    lines = []
    for packages in filter(os.path.isdir, sites):
        lines.append(packages)
        _mirror(Path(packages, "nvidia"), own / "nvidia")
        # numba-cuda needs its hook, but that of an editable ucomm would hide the new build.
        hooks = sorted(path.name for path in Path(packages).glob("*.pth"))
        lines += [
            f"import site; site.addpackage({packages!r}, {hook!r}, None)"
            for hook in hooks
            if "ucomm" not in hook
        ]
    (own / "inherited.pth").write_text("\n".join(lines) + "\n")


def _mirror(source: Path, target: Path) -> None:
    """cuda-bindings and CuPy seek NVIDIA's libraries in the environment itself, not on sys.path.

    Each file gets a link of its own, since pip would write through a link to a folder.
    """
    for file in source.rglob("*"):
        link = target / file.relative_to(source)
        if file.is_file() and not link.exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)


def pip_install(folder: Path, wheels: Path | None, *arguments: object) -> bool:
    """Install what is not there yet; with ``wheels``, from that folder alone."""
    source = [] if wheels is None else ["--no-index", "--find-links", wheels]
    pip = [folder / "bin/python", "-m", "pip", "--disable-pip-version-check", "install", "--quiet"]
    return subprocess.run(list(map(str, [*pip, *source, *arguments]))).returncode == 0


def _cuda_requirements() -> list[str]:
    """Those of the extra for the CUDA version that is installed already, or else of cuda13."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    is_12 = any(found.version.startswith("12.") for found in distributions(name="cuda-bindings"))
    return project["optional-dependencies"]["cuda12" if is_12 else "cuda13"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--wheels", type=Path)
    parser.add_argument("--rehearse", action="store_true", help="leave out CuPy, PyTorch and NCCL")
    options = parser.parse_args()
    folder, wheels = options.folder, options.wheels
    create(folder)
    os.environ["PATH"] = os.pathsep.join(
        [str(folder / "bin"), sysconfig.get_path("scripts"), *os.get_exec_path()]
    )
    needed = [*_cuda_requirements(), "torch", "cloudpickle>=3", *_FOR_TESTS]
    # A PyTorch or a CUDA toolkit that did not come from pip has these under no such name.
    wanted = [name for name in needed if name.startswith(("nvidia-nccl", "nvidia-cuda-runtime"))]
    needed = [name for name in needed if name not in wanted]
    if options.rehearse:
        needed, wanted = [name for name in needed if not name.startswith(("cupy", "torch"))], []
    if not pip_install(folder, wheels, "-r", ROOT / "requirements/build.txt", *needed):
        sys.exit("a package that the check needs is neither installed nor to be had")
    mpi = ["mpi4py"] if shutil.which("mpiexec") else ["mpi4py", "mpich"]
    for packages in filter(None, [wanted, mpi]):
        if not pip_install(folder, wheels, *packages):
            print(f"going on without {' and '.join(packages)}")
    if not pip_install(folder, wheels, "--no-build-isolation", "--no-deps", "-I", ROOT):
        sys.exit("ucomm does not build")


if __name__ == "__main__":
    main()
