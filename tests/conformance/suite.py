"""Fetches mpi4py's tests, and lists the programs that they consist of."""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

VERSION = "4.1.2"
SHA256 = "56860286dc45f20e8821e93cb06669e30462348bf866f685553fa4b712d58d02"
FOLDER = Path(__file__).resolve().parents[2] / ".downloads" / f"mpi4py-{VERSION}"


class Program(NamedTuple):
    name: str
    arguments: list[str]  # Python's

    @property
    def surroundings(self):
        """What its launcher runs in. test_dynproc listens on the address of the host's name."""
        rename = [
            "unshare",
            "--map-root-user",
            "--uts",
            "sh",
            "-c",
            'hostname localhost && exec "$@"',
        ]
        return [*rename, "sh"] if self.name == "test_dynproc" else []


def download():
    if FOLDER.exists():
        return
    print(f"Downloading mpi4py {VERSION}'s source into {FOLDER}", flush=True)
    FOLDER.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER.parent) as scratch:
        wanted = Path(scratch, "wanted.txt")
        wanted.write_text(f"mpi4py=={VERSION} --hash=sha256:{SHA256}")
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--no-binary=mpi4py", "-r", wanted, "-d", scratch], check=True)
        with tarfile.open(Path(scratch, f"{FOLDER.name}.tar.gz")) as contents:
            contents.extractall(scratch)
        Path(scratch, FOLDER.name).rename(FOLDER)


def programs():
    futures = str(FOLDER / "demo" / "futures" / "test_futures.py")
    main = [str(FOLDER / "test" / "main.py"), "--no-builddir"]
    return [
        Program("test_futures", [futures]),
        Program("test_futures_shared", ["-m", "mpi4py.futures", futures]),
        *(Program(path.stem, [*main, path.stem]) for path in sorted(FOLDER.glob("test/test_*.py"))),
    ]
