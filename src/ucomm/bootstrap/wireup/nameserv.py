"""Published names, for all jobs of one user that see the same folder.

Each is a file that holds a port's name. Its publisher keeps it locked, so it ends with that
process. Jobs that run side by side may publish the same name, and each finds its own first.
"""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress

from ucomm._util import env_vars
from ucomm._util.session_dir import make_private_folder

_locked_files: dict[str, int] = {}  # descriptors, by path


def publish(service: str, port: str, family: str) -> None:
    """``family`` names a job together with those that it spawns."""
    list(_entries(""))  # which sweeps
    path = os.path.join(_folder(), f"{_prefix(service)}{family}-{os.urandom(4).hex()}")
    descriptor = os.open(temporary := f"{path}.new", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    os.write(descriptor, port.encode())
    os.rename(temporary, path)
    _locked_files[path] = descriptor


def look_up(service: str, family: str, *, anywhere: bool) -> str | None:
    """The family's own port; failing that and ``anywhere``, the one published last."""
    own = [port for _, port in _entries(_prefix(service) + family)]
    found = own or [port for _, port in (_entries(_prefix(service)) if anywhere else ())]
    return found[-1] if found else None


def unpublish(service: str, port: str) -> bool:
    """Whether there was such an entry."""
    paths = [path for path, published in _entries(_prefix(service)) if published == port]
    for path in paths:
        with suppress(FileNotFoundError):
            os.unlink(path)
        if path in _locked_files:
            os.close(_locked_files.pop(path))
    return bool(paths)


def _prefix(service: str) -> str:
    return hashlib.sha256(service.encode(errors="surrogatepass")).hexdigest()[:32] + "-"


def _entries(prefix: str) -> Iterator[tuple[str, str]]:
    """Paths and ports, oldest first. Entries whose publishers are gone are removed."""
    folder = _folder()
    found = []
    for name in os.listdir(folder):
        if name.startswith(prefix) and not name.endswith(".new"):
            path = os.path.join(folder, name)
            with suppress(FileNotFoundError), open(path) as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    os.unlink(path)
                except BlockingIOError:
                    found.append((os.fstat(file.fileno()).st_mtime_ns, path, file.read()))
    return ((path, port) for _, path, port in sorted(found))


def _folder() -> str:
    """Not under TMPDIR, which batch systems give each job its own of."""
    parent = os.environ.get(env_vars.NAMES_DIR) or "/tmp"
    folder = os.path.join(parent, f"ucomm-names-{os.getuid()}")
    make_private_folder(folder, "names", env_vars.NAMES_DIR)
    return folder
