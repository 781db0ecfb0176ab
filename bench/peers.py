"""Installs each contender in an environment of its own, since the MPI libraries' files collide."""

import compileall
import shutil
import subprocess
import sys
import venv
from collections.abc import Callable
from importlib.metadata import distributions, version
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OURS = "ucomm"
CONDA = "conda-openmpi"  # conda-forge's Open MPI, which has UCC
UCXX = "ucxx-cu12"  # for bench/aio
DIGITS = "scikit-learn"  # has the training example's data; everyone borrows it from one environment
INSTALL_SECONDS = 900


def prefix(package: str) -> Path:
    """The environment of ucomm, or of the MPI library in a PyPI package."""
    return ROOT / ".envs" / package


def install(package: str) -> None:
    """Make that environment, with our own NumPy version, unless it is there."""
    if package == OURS:
        _install_ours()
    elif package == DIGITS:
        _install(package, [package, _pinned("numpy")])
    elif package == UCXX:
        _install(package, [package, "uvloop", _pinned("numpy")])
    elif package == CONDA:
        _install(package, [_pinned("numpy")], _create_with_conda)
    else:
        _install(package, ["mpi4py", package, _pinned("numpy")])


def obstacle(package: str, wheels: Path | None) -> str:
    """Why a peer's environment cannot be had, offline from ``wheels`` or else online; or ""."""
    if _stamp(package).exists():
        return ""
    if wheels is not None:
        return "" if any(wheels.glob(f"{package.replace('-', '_')}-*.whl")) else "it has no wheel"
    return "" if package != CONDA or shutil.which("micromamba") else "it needs micromamba"


def download(packages: list[str], groups: list[str], folder: Path) -> None:
    """Save the wheels of these peers, and of these files in `requirements/`."""
    pip = [sys.executable, "-m", "pip", "download", "--only-binary=:all:", "--dest", str(folder)]
    wanted = ["mpi4py", *(package for package in packages if package != CONDA)]
    files = [f"--requirement={ROOT}/requirements/{group}.txt" for group in groups]
    subprocess.run(
        [*pip, "--quiet", *files, *_ours(), *wanted], check=True, timeout=INSTALL_SECONDS
    )


def _stamp(package: str) -> Path:
    return prefix(package) / "bench-requirements.txt"


def _create_with_venv(folder: Path) -> None:
    venv.create(folder, clear=True, symlinks=True)


def _create_with_conda(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    command = ["micromamba", "create", "--quiet", "--yes", "--prefix", str(folder)]
    command += ["--override-channels", "--channel", "conda-forge", "openmpi", "ucc", "mpi4py"]
    command += [f"python={sys.version_info.major}.{sys.version_info.minor}"]
    subprocess.run(command, check=True, timeout=INSTALL_SECONDS, stdout=sys.stderr)


def _pinned(name: str) -> str:
    return f"{name}=={version(name)}"


def _ours() -> list[str]:
    return [_pinned(name) for name in ("numpy", "cloudpickle", "libucx-cu12")]


def _install_ours() -> None:
    """Lay out the current build as pip would, bytecode included.

    In the development environment, other packages' start-up hooks would count against ucomm.
    """
    _install(OURS, [*_ours(), "mpi4py"])  # for its pure-Python pkl5
    target = Path(import_path(OURS)[0], OURS)
    shutil.rmtree(target, ignore_errors=True)
    spec = find_spec(OURS)
    for folder in (spec and spec.submodule_search_locations) or ():
        shutil.copytree(folder, target, dirs_exist_ok=True, ignore=lambda *_: ["__pycache__"])
    compileall.compile_dir(target, quiet=1)


def _install(
    package: str, requirements: list[str], create: Callable[[Path], None] = _create_with_venv
) -> None:
    wanted = "\n".join([sys.version, *requirements])
    stamp = _stamp(package)
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"installing {' '.join(requirements)}", file=sys.stderr)
    create(prefix(package))
    pip = [sys.executable, "-m", "pip", "--python", str(prefix(package) / "bin/python"), "install"]
    command = [*pip, "--disable-pip-version-check", "--quiet", "--only-binary=:all:", *requirements]
    subprocess.run(command, check=True, timeout=INSTALL_SECONDS, stdout=sys.stderr)
    stamp.write_text(wanted)


def import_path(package: str) -> list[str]:
    """Where that environment keeps its distributions."""
    python = f"python{sys.version_info.major}.{sys.version_info.minor}"
    return [str(prefix(package) / "lib" / python / "site-packages")]


def conda_versions() -> dict[str, str]:
    """The versions of conda-forge's Open MPI and UCC."""
    records = (record.stem.rsplit("-", 2) for record in prefix(CONDA).glob("conda-meta/*.json"))
    return {
        f"conda-forge {name}": found for name, found, _ in records if name in ("openmpi", "ucc")
    }


def versions(names: list[str], path: list[str]) -> dict[str, str]:
    """The versions of those of the distributions that are installed on a path."""
    firsts = {name: next(iter(distributions(name=name, path=path)), None) for name in names}
    return {name: found.version for name, found in firsts.items() if found}
