"""Folders that no other user can read or write."""

import os
import stat

from ucomm.core.errors import ConfigError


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
