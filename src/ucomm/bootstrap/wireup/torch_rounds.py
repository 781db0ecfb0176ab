"""Passes an invitation from rank 0 to the other ranks through PyTorch's store.

Rank 0 opens a round, each other rank answers, and rank 0 replies to each. The store may still hold
the rounds of a destroyed group, or of the processes that torchrun has restarted. So each round has
a random name, and each answer a nonce that its reply must match.

Anybody can read and write the store. So answers and replies are signed with a secret that the ranks
have in common, and the job's token is derived from that secret and the round's name.
"""

import hmac
import json
import os
from contextlib import suppress
from datetime import timedelta
from typing import Any

from ucomm._util import env_vars
from ucomm._util.auth import PROOF_BYTES, token_key
from ucomm._util.format import name_ranks
from ucomm._util.session_dir import user_secret
from ucomm._util.timeouts import time_left
from ucomm.errors import ConfigError, TimeoutError

_ROUND = "ucomm/round"
_INVITED = b"invited"  # the outcome of a round, unless that is rank 0's problem


def innermost(store: Any) -> Any:
    """The store beneath any of PyTorch's ``PrefixStore`` wrappers."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store


class _Side:
    """What all ranks of a round have: the store, and the secret by which they sign."""

    def __init__(self, store: Any, size: int) -> None:
        self._store = store
        self._size = size
        # The secret serves all of a user's jobs. This tells apart those whose stores share a host.
        self._job = size, getattr(innermost(store), "port", 0)
        given = os.environ.get(env_vars.TOKEN)
        self._secret, self._source = (token_key(given), env_vars.TOKEN) if given else user_secret()
        self.round = ""
        """The name of the latest round that this rank has opened or answered."""

    @property
    def token(self) -> str:
        """The token of the job that this round forms."""
        return self._tag("token", b"")[:16].hex()

    def _tag(self, purpose: str, message: bytes) -> bytes:
        context = json.dumps(["ucomm round", self.round, *self._job, purpose])
        return hmac.digest(self._secret, context.encode() + message, "sha256")

    def _signed(self, purpose: str, message: bytes) -> bytes:
        return self._tag(purpose, message) + message

    def _verified(self, purpose: str, signed: bytes, sender: int) -> bytes:
        """The message that `_signed` was given. Raises ConfigError if it was another's."""
        if not hmac.compare_digest(signed, self._signed(purpose, signed[PROOF_BYTES:])):
            raise ConfigError(
                f"rank {sender} has not proven the secret that host {os.uname().nodename} has in "
                f"{self._source}: it has another, or a stranger has claimed its place. Set "
                f"{env_vars.TOKEN} to the same random string for all ranks, or "
                f"{env_vars.JOBS_DIR} to a folder that all of them see"
            )
        return signed[PROOF_BYTES:]


class Leader(_Side):
    """Rank 0's side of the exchange. Creating one opens a new round."""

    def __init__(self, store: Any, size: int) -> None:
        super().__init__(store, size)
        self._nonces: dict[int, str] = {}
        self.round = f"ucomm/{os.urandom(16).hex()}"
        store.set(_ROUND, self.round)

    def gather(self, deadline: float | None) -> list[str]:
        """Wait for every other rank's answer, and return their notes, from rank 1 on."""
        keys = {rank: f"{self.round}/{rank}" for rank in range(1, self._size)}
        seconds = time_left(deadline)
        try:
            if keys:
                limit = timedelta(seconds=0 if seconds is None else max(seconds, 0.001))
                self._store.wait(list(keys.values()), limit)
        except RuntimeError as error:
            if missing := [rank for rank, key in keys.items() if not self._store.check([key])]:
                raise _timeout_error(self._size, missing) from error
        notes = []
        for rank, key in keys.items():
            answer = self._verified(f"from {rank}", bytes(self._store.get(key)), rank)
            self._nonces[rank], note = json.loads(answer)
            notes.append(note)
        return notes

    def invite(self, text: str) -> None:
        """Send the text to each rank that has answered. Anybody can read it."""
        for rank, nonce in self._nonces.items():
            reply = self._signed(f"to {rank} {nonce}", text.encode())
            self._store.set(f"{self.round}/{rank}/reply", reply)
        self._store.set(self.round, _INVITED)

    def close(self, problem: str) -> None:
        """End the round. A rank that still waits raises an error with this text."""
        with suppress(RuntimeError):  # the store is lost, which that rank sees too
            self._store.set(self.round, problem)


class Follower(_Side):
    """Another rank's side of the exchange. It answers every open round, with its ``note``."""

    def __init__(self, store: Any, rank: int, size: int, note: str = "") -> None:
        super().__init__(store, size)
        self._rank = rank
        self._nonce = os.urandom(16).hex()
        self._answer = json.dumps([self._nonce, note]).encode()

    def poll(self) -> str | None:
        """Return rank 0's text, or None if it is not there yet.

        This polls, because PyTorch's store can wait for a key to appear, but not for it to change.
        """
        store = self._store
        if self.round and store.check([self.round]):
            outcome, key = bytes(store.get(self.round)), f"{self.round}/{self._rank}/reply"
            if outcome != _INVITED:
                problem = outcome.decode(errors="replace")
                raise ConfigError(f"rank 0 could not form the group: {problem}")
            reply = bytes(store.get(key)) if store.check([key]) else b""
            return self._verified(f"to {self._rank} {self._nonce}", reply, 0).decode()
        name = store.get(_ROUND).decode(errors="replace") if store.check([_ROUND]) else ""
        if name not in ("", self.round) and not store.check([name]):
            self.round = name
            store.set(f"{name}/{self._rank}", self._signed(f"from {self._rank}", self._answer))
        return None

    def timeout(self) -> TimeoutError:
        """The error that names the ranks for which the round waits."""
        ranks = range(1, self._size if self.round else 0)
        absent = [rank for rank in ranks if not self._store.check([f"{self.round}/{rank}"])]
        return _timeout_error(self._size, absent or [0])


def _timeout_error(size: int, ranks: list[int]) -> TimeoutError:
    return TimeoutError(f"timed out forming a group of {size}, waiting for {name_ranks(ranks)}")
