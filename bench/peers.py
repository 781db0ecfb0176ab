"""Installs each contender in an environment of its own, since the MPI libraries' files collide."""

import compileall
import shutil
import subprocess
import sys
import venv
from importlib.metadata import distributions, version
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OURS = "ucomm"
INSTALL_SECONDS = 900


def prefix(package: str) -> Path:
    """The environment of ucomm, or of the MPI library in a PyPI package."""
    return ROOT / ".envs" / package


def install(package: str) -> None:
    """Make that environment, with our own NumPy version, unless it is there."""
    if package == OURS:
        _install_ours()
    else:
        _install(package, ["mpi4py", package, _pinned("numpy")])


def _pinned(name: str) -> str:
    return f"{name}=={version(name)}"


def _install_ours() -> None:
    """Lay out the current build as pip would, bytecode included.

    In the development environment, other packages' start-up hooks would count against ucomm.
    """
    _install(OURS, [_pinned(name) for name in ("numpy", "cloudpickle", "libucx-cu12")])
    target = Path(import_path(OURS)[0], OURS)
    shutil.rmtree(target, ignore_errors=True)
    spec = find_spec(OURS)
    for folder in (spec and spec.submodule_search_locations) or ():
        shutil.copytree(folder, target, dirs_exist_ok=True, ignore=lambda *_: ["__pycache__"])
    compileall.compile_dir(target, quiet=1)


def _install(package: str, requirements: list[str]) -> None:
    wanted = "\n".join([sys.version, *requirements])
    stamp = prefix(package) / "bench-requirements.txt"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"installing {' '.join(requirements)}", file=sys.stderr)
    venv.create(prefix(package), clear=True, symlinks=True, with_pip=True)
    pip = [str(prefix(package) / "bin/python"), "-m", "pip", "--disable-pip-version-check"]
    command = [*pip, "install", "--quiet", "--only-binary=:all:", *requirements]
    subprocess.run(command, check=True, timeout=INSTALL_SECONDS, stdout=sys.stderr)
    stamp.write_text(wanted)


def import_path(package: str) -> list[str]:
    """Where that environment keeps its distributions."""
    return [str(folder) for folder in prefix(package).glob("lib/python*/site-packages")]


def versions(names: list[str], path: list[str]) -> dict[str, str]:
    """The versions of those of the distributions that are installed on a path."""
    return {name: found.version for name in names for found in distributions(name=name, path=path)}
