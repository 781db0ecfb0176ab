"""Out-of-band exchanges, by which rank 0 passes one short text to the other ranks.

They serve jobs that another launcher has started, before the ranks have a store. ``pmi.py`` and
``pmix.py`` have two more, and ``store_exchange.py`` chooses among them.
"""

import hashlib
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from ucomm._util import env_vars
from ucomm._util.session_dir import create_private_file, jobs_folder
from ucomm._util.timeouts import time_left
from ucomm.bootstrap.store.client import Store
from ucomm.bootstrap.wireup.launcher_env import ExternalRankInfo
from ucomm.bootstrap.wireup.torch_rounds import Follower, Leader
from ucomm.errors import ConfigError, TimeoutError

KEY = "ucomm-invitation"
NOT_ALL_JOINED = "not all ranks have called ucomm.world() in time"


class OobExchange(ABC):
    """The interface of an exchange: rank 0 calls `put`, and the other ranks poll `get`.

    Methods raise ConfigError with only a reason, to which the caller adds the context.
    """

    location: str
    """For messages: where the text is."""
    advice = "every rank must call ucomm.world()"
    is_per_job = True
    """Whether it is private to this job. If not, the text may be left over from an earlier one."""

    @abstractmethod
    def put(self, text: str, deadline: float) -> None:
        """On rank 0: publish the text, which has no spaces."""

    @abstractmethod
    def get(self, deadline: float) -> str | None:
        """On the other ranks: return the text, or None if it is not there yet."""

    def known_token(self) -> str:
        """The token, if the ranks know it without its being sent. Others than 0 `get` first."""
        return os.environ.get(env_vars.TOKEN, "")

    def on_connected(self, store: Store, deadline: float) -> None:  # noqa: B027
        """On every rank: called once it has reached the job's store, before it joins."""

    def clear(self) -> None:  # noqa: B027
        """On rank 0: remove the text, once all ranks have read it."""


class PrivateFile(OobExchange):
    """An exchange through a file that only this user can read, in a folder that all ranks see."""

    is_per_job = False

    def __init__(self, info: ExternalRankInfo, parent_folder: str | None = None) -> None:
        job_id = [os.environ.get(name, "") for name in info.launcher.job]
        if not any(job_id):
            raise ConfigError("it has given no connection to itself, and no name for the job")
        if info.is_one_host:
            with suppress(OSError):  # containers may share the folder, but not their ports
                job_id += [os.uname().nodename, os.readlink("/proc/self/ns/net")]
        self._folder = jobs_folder(info.is_one_host, parent_folder)
        self._name = hashlib.sha256(os.fsencode("\0".join(job_id))).hexdigest()[:32]
        self._path = os.path.join(self._folder, self._name)
        self.location = f"folder {self._folder}"
        self.advice += f", and see that folder; {env_vars.JOBS_DIR} moves it to one that all share"

    def put(self, text: str, deadline: float) -> None:
        temporary = f"{self._path}.{os.urandom(4).hex()}"
        try:
            create_private_file(temporary, text.encode())
            os.rename(temporary, self._path)
        except OSError as error:
            raise ConfigError(f"cannot write to {self.location}: {error.strerror}") from None

    def get(self, deadline: float) -> str | None:
        with suppress(OSError):
            if self._name in os.listdir(self._folder):  # NFS would remember a failed open
                with open(self._path, errors="replace") as file:
                    return file.read()
        return None

    def clear(self) -> None:
        with suppress(OSError):
            os.unlink(self._path)


class TorchStore(OobExchange):
    """An exchange through torchrun's TCPStore. Anybody can use that, so no token is sent."""

    _problem = "it has stopped waiting"

    def __init__(self, info: ExternalRankInfo, deadline: float) -> None:
        self.location = "PyTorch's store at {MASTER_ADDR}:{MASTER_PORT}".format_map(os.environ)
        import torch.distributed

        self._size = info.size
        try:
            timeout = timedelta(seconds=max(deadline - time.monotonic(), 1))
            store = next(torch.distributed.rendezvous("env://", timeout=timeout))[0]
            self._side: Leader | Follower | None = (
                Follower(store, info.rank, info.size) if info.rank else Leader(store, info.size)
            )
        except (RuntimeError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise ConfigError(f"cannot use {self.location} ({reason})") from None

    def known_token(self) -> str:
        assert self._side is not None
        return self._side.token

    def put(self, text: str, deadline: float) -> None:
        assert isinstance(self._side, Leader)
        try:
            with self._store_errors():
                self._side.gather(deadline)
                self._side.invite(text)
        except ConfigError as error:
            self._problem = str(error)
            raise

    def get(self, deadline: float) -> str | None:
        assert isinstance(self._side, Follower)
        with self._store_errors():
            return self._side.poll()

    def on_connected(self, store: Store, deadline: float) -> None:
        """Let go of PyTorch's store, since rank 0 may be serving it on every interface.

        That server ends before the job forms, so it is not in the way of the program's own.
        """
        try:
            with self._store_errors():
                store.barrier(KEY, self._size, timeout=time_left(deadline))
        except BaseException:
            store.close()
            raise
        self.clear()
        self._side = None

    def clear(self) -> None:
        if isinstance(self._side, Leader):
            self._side.close(self._problem)

    @contextmanager
    def _store_errors(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError as error:
            raise ConfigError(f"{NOT_ALL_JOINED} ({error})") from None
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise ConfigError(f"lost {self.location} ({reason})") from None
