"""Per-user private folders and files, through which processes pass secrets to each other."""

import os
import stat
from contextlib import suppress

from ucomm._util import env_vars
from ucomm.errors import ConfigError

_SECRET = "secret"
_SECRET_BYTES = 32


def make_private_folder(folder: str, contents: str, variable: str) -> None:
    """Create a folder that only this user can access, or check that the existing one is so.

    Error messages name its ``contents``, and the ``variable`` by which the user can move it.
    """
    remedy = f"set {variable} to a folder of your own"
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        status = os.lstat(folder)
    except OSError as error:
        raise ConfigError(
            f"cannot keep {contents} in {folder} ({error.strerror}); {remedy}"
        ) from None
    if not _is_private(status):
        raise ConfigError(f"{folder} is not private, so it cannot hold {contents}; {remedy}")


def _is_private(status: os.stat_result) -> bool:
    is_own = status.st_uid == os.getuid() and not status.st_mode & 0o77
    return is_own and stat.S_ISDIR(status.st_mode)


def pmix_session_folder() -> str | None:
    """The private folder that a PMIx launcher has made on this host, if this process sees it."""
    folder = os.environ.get("PMIX_SERVER_TMPDIR", "")
    with suppress(OSError):
        if _is_private(os.lstat(folder)):
            return folder
    return None


def jobs_folder(is_one_host: bool, parent: str | None = None) -> str:
    """Create and return the private folder in which ranks leave files for each other."""
    # Not TMPDIR, which may differ by rank.
    default = "/tmp" if is_one_host else os.path.expanduser("~/.ucomm")
    parent = parent or os.environ.get(env_vars.JOBS_DIR) or default
    folder = os.path.join(parent, f"ucomm-jobs-{os.getuid()}")
    make_private_folder(folder, "invitations", env_vars.JOBS_DIR)
    return folder


def create_private_file(path: str, contents: bytes) -> None:
    """Write a new file that only its owner can read."""
    with open(path, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.write(contents)
        file.flush()
        os.fsync(file.fileno())


def user_secret() -> tuple[bytes, str]:
    """Return this user's secret for all jobs, and its path. The first call creates it.

    It is kept in the home, which other hosts may share, or else on this host.
    """
    try:
        return _secret_in(jobs_folder(is_one_host=False))
    except ConfigError:  # a container's home is often read-only
        return _secret_in(jobs_folder(is_one_host=True))


def _secret_in(folder: str) -> tuple[bytes, str]:
    path = os.path.join(folder, _SECRET)
    temporary = f"{path}.{os.urandom(8).hex()}"
    try:
        if _SECRET not in os.listdir(folder):  # NFS would remember a failed open
            create_private_file(temporary, os.urandom(_SECRET_BYTES))
            with suppress(FileExistsError):
                os.link(temporary, path)  # of ranks that race, one wins
        with open(path, "rb") as file:
            secret = file.read()
    except OSError as error:
        raise ConfigError(f"cannot keep a secret in folder {folder}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            os.unlink(temporary)
    if len(secret) != _SECRET_BYTES:
        raise ConfigError(f"{path} is damaged; remove it")
    return secret, path
