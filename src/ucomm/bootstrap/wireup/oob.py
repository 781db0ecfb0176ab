"""Places where rank 0 can leave a short text for the ranks of another launcher's job."""

import os
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from datetime import timedelta
from typing import Any, ClassVar

from ucomm._util import env_vars
from ucomm._util.session_dir import invitation_place
from ucomm.bootstrap.wireup.launcher_env import Announcement
from ucomm.errors import ConfigError

KEY = "ucomm-invitation"
NOT_ALL_CAME = "not all ranks have called ucomm.world() in time"


class Board(ABC):
    """Rank 0 posts, and the others read. Methods raise ConfigError, which gives only a reason."""

    place: str
    """For messages: where the text is."""
    advice = "every rank must call ucomm.world()"
    is_per_job = True
    """If not, what is read may be left over from an earlier job."""

    @abstractmethod
    def post(self, text: str, deadline: float) -> None:
        """Leave the text, which has no spaces."""

    @abstractmethod
    def read(self, deadline: float) -> str | None:
        """The text, or None if it is not there yet."""

    def clear(self) -> None:  # noqa: B027
        """Take the text down, once all have read it."""


class PrivateFile(Board):
    """A file that only this user can read, in a folder that all ranks see."""

    is_per_job = False

    def __init__(self, member: Announcement) -> None:
        marks = [os.environ.get(name, "") for name in member.launcher.job]
        if not any(marks):
            raise ConfigError("it has given no connection to itself, and no name for the job")
        if member.is_one_host:
            with suppress(OSError):  # containers may share the folder, but not their ports
                marks += [os.uname().nodename, os.readlink("/proc/self/ns/net")]
        self._folder, self._name = invitation_place("\0".join(marks), member.is_one_host)
        self._path = os.path.join(self._folder, self._name)
        self.place = f"folder {self._folder}"
        self.advice += f", and see that folder; {env_vars.JOBS_DIR} moves it to one that all share"

    def post(self, text: str, deadline: float) -> None:
        draft = f"{self._path}.{os.urandom(4).hex()}"
        try:
            with open(draft, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(text)
            os.rename(draft, self._path)
        except OSError as error:
            raise ConfigError(f"cannot write to {self.place}: {error.strerror}") from None

    def read(self, deadline: float) -> str | None:
        with suppress(OSError):
            if self._name in os.listdir(self._folder):  # NFS would remember a failed open
                with open(self._path, errors="replace") as file:
                    return file.read()
        return None

    def clear(self) -> None:
        with suppress(OSError):
            os.unlink(self._path)


class TorchStore(Board):
    """The store of torchrun, which outlasts its workers' restarts."""

    is_per_job = False
    _kept: ClassVar[list[object]] = []  # rank 0 may be its server, which PyTorch will want too

    def __init__(self, deadline: float) -> None:
        self.place = "PyTorch's store at {MASTER_ADDR}:{MASTER_PORT}".format_map(os.environ)
        import torch.distributed

        try:
            timeout = timedelta(seconds=max(deadline - time.monotonic(), 1))
            meeting = torch.distributed.rendezvous("env://", timeout=timeout)
            self._store: Any = next(meeting)[0]
            self._kept.append(self._store)
        except (RuntimeError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise ConfigError(f"cannot use {self.place} ({reason})") from None

    def post(self, text: str, deadline: float) -> None:
        self._ask("set", KEY, text)

    def read(self, deadline: float) -> str | None:
        # Unlike get(), this neither waits nor fails if the key has just been deleted.
        held = bytes(self._ask("compare_set", KEY, "-", "-")).decode(errors="replace")
        return None if held == "-" else held

    def clear(self) -> None:
        with suppress(ConfigError):
            self._ask("delete_key", KEY)

    def _ask(self, method: str, *arguments: str) -> Any:
        try:
            return getattr(self._store, method)(*arguments)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise ConfigError(f"lost {self.place} ({reason})") from None
