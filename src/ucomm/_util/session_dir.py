"""Folders that no other user can read or write."""

import hashlib
import os
import stat

from ucomm._util import env_vars
from ucomm.errors import ConfigError


def make_private_folder(folder: str, contents: str, variable: str) -> None:
    """Make it, or check the one that is there. ``variable`` is how the user moves it."""
    remedy = f"set {variable} to a folder of your own"
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        status = os.lstat(folder)
    except OSError as error:
        raise ConfigError(
            f"cannot keep {contents} in {folder} ({error.strerror}); {remedy}"
        ) from None
    if status.st_uid != os.getuid() or status.st_mode & 0o77 or not stat.S_ISDIR(status.st_mode):
        raise ConfigError(f"{folder} is not private, so it cannot hold {contents}; {remedy}")


def invitation_place(job: str, is_one_host: bool) -> tuple[str, str]:
    """The private folder for invitations, which this makes, and the name of a job's file in it."""
    # Not TMPDIR, which may differ by rank.
    default = "/tmp" if is_one_host else os.path.expanduser("~/.ucomm")
    parent = os.environ.get(env_vars.JOBS_DIR) or default
    folder = os.path.join(parent, f"ucomm-jobs-{os.getuid()}")
    make_private_folder(folder, "invitations", env_vars.JOBS_DIR)
    return folder, hashlib.sha256(os.fsencode(job)).hexdigest()[:32]
