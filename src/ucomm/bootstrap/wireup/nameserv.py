"""The name service behind MPI_Publish_name, for all jobs of one user that see the same folder.

Each entry is a file that holds a port's name. Its publisher keeps it locked, so an unlocked file is
stale. Concurrent jobs may publish the same service name, and each finds its own first.
"""

import fcntl
import hashlib
import os
from contextlib import suppress

from ucomm._util import env_vars
from ucomm._util.session_dir import make_private_folder

_locked_files: dict[str, int] = {}  # descriptors, by path


def publish(service: str, port: str, family: str) -> None:
    """Publish a port under a service name. ``family`` identifies a job and those that it spawns."""
    _entries("")  # deletes the stale entries
    path = os.path.join(_folder(), f"{_prefix(service)}{family}-{os.urandom(4).hex()}")
    descriptor = os.open(temporary := f"{path}.new", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    os.write(descriptor, port.encode())
    os.rename(temporary, path)
    _locked_files[path] = descriptor


def look_up(service: str, family: str, *, anywhere: bool) -> str | None:
    """Return the port that this family has published for a service, or None.

    With ``anywhere``, fall back on the latest port that any job has published.
    """
    found = _entries(_prefix(service) + family) or (anywhere and _entries(_prefix(service)))
    return found[-1][1] if found else None


def unpublish(service: str, port: str) -> bool:
    """Remove a service's entry for this port, and return whether there was one."""
    paths = [path for path, published in _entries(_prefix(service)) if published == port]
    for path in paths:
        with suppress(FileNotFoundError):
            os.unlink(path)
        if path in _locked_files:
            os.close(_locked_files.pop(path))
    return bool(paths)


def _prefix(service: str) -> str:
    return hashlib.sha256(service.encode(errors="surrogatepass")).hexdigest()[:32] + "-"


def _entries(prefix: str) -> list[tuple[str, str]]:
    """List the live entries as (path, port), oldest first, and delete the stale ones."""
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
    return [(path, port) for _, path, port in sorted(found)]


def _folder() -> str:
    """Create and return the folder of entries. It ignores TMPDIR, which may differ by job."""
    parent = os.environ.get(env_vars.NAMES_DIR) or "/tmp"
    folder = os.path.join(parent, f"ucomm-names-{os.getuid()}")
    make_private_folder(folder, "names", env_vars.NAMES_DIR)
    return folder
