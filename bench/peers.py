"""Installs mpi4py with one MPI library per environment, since their files collide."""

import subprocess
import sys
import venv
from importlib.metadata import distributions, version
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INSTALL_SECONDS = 900


def prefix(package: str) -> Path:
    """The environment of the MPI library in a PyPI package."""
    return ROOT / ".envs" / package


def install(package: str) -> None:
    """Make that environment, with our own NumPy version, unless it is there."""
    requirements = ["mpi4py", package, f"numpy=={version('numpy')}"]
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
