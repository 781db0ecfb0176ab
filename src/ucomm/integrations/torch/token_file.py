"""The private file in which rank 0 leaves a job's token for the other ranks of its host."""

import os
from contextlib import suppress

from ucomm._util import env_vars
from ucomm._util.session_dir import invitation_place
from ucomm.errors import ConfigError


class TokenFile:
    """It lies where ``ucomm.world()`` keeps its invitations. ``name`` need not be secret."""

    def __init__(self, name: str) -> None:
        self._folder, file_name = invitation_place(name, is_one_host=True)
        self._path = os.path.join(self._folder, file_name)

    def write(self, token: str) -> None:
        """Make the file, which only its owner can read."""
        try:
            with open(self._path, "x", opener=lambda path, how: os.open(path, how, 0o600)) as file:
                file.write(token)
        except OSError as error:
            raise ConfigError(f"cannot write to folder {self._folder}: {error.strerror}") from None

    def read(self) -> str:
        """The token. Rank 0 has written it before it invites anybody."""
        try:
            with open(self._path) as file:
                return file.read()
        except OSError as error:
            raise ConfigError(
                f"cannot read the job's token in folder {self._folder} ({error.strerror}); set "
                f"{env_vars.JOBS_DIR} to a folder that all ranks see, or {env_vars.TOKEN} for all"
            ) from None

    def remove(self) -> None:
        """Remove the file, if it is there."""
        with suppress(OSError):
            os.unlink(self._path)
