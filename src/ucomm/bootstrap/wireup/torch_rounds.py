"""Passes an invitation from rank 0 to the other ranks through PyTorch's store.

Rank 0 opens a round, each other rank answers, and rank 0 replies to each. The store may still hold
the rounds of a destroyed group, or of the processes that torchrun has restarted. So each round has
a random name, and a rank accepts only a reply that came after its own answer. Anybody can read
the store, so the replies are encrypted; see ``key_exchange``.
"""

import json
import os
from contextlib import suppress
from datetime import timedelta
from typing import Any

from ucomm._util.format import name_ranks
from ucomm._util.timeouts import time_left
from ucomm.bootstrap.wireup.key_exchange import KeyExchange
from ucomm.errors import ConfigError, TimeoutError

_ROUND = "ucomm/round"
_INVITED = b"invited"  # the outcome of a round, unless that is rank 0's problem


class Leader:
    """Rank 0's side of the exchange. Creating one opens a new round."""

    def __init__(self, store: Any, size: int, is_one_host: bool) -> None:
        self._store = store
        self._size = size
        self._exchange = KeyExchange(is_one_host)
        self._requests: dict[int, bytes] = {}
        self._name = f"ucomm/{os.urandom(8).hex()}"
        store.set(_ROUND, self._name)

    def gather(self, deadline: float | None) -> list[str]:
        """Wait for every other rank's answer, and return their notes, from rank 1 on."""
        keys = {rank: f"{self._name}/{rank}" for rank in range(1, self._size)}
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
            try:
                request, note = json.loads(self._store.get(key))
                self._requests[rank] = bytes.fromhex(request)
            except (TypeError, ValueError):
                raise ConfigError(
                    f"the entry of rank {rank} in PyTorch's store is malformed"
                ) from None
            notes.append(str(note))
        return notes

    def invite(self, text: str) -> None:
        """Send the text, encrypted, to each rank that has answered."""
        for rank, request in self._requests.items():
            reply = self._exchange.encrypt(text, rank, request)
            self._store.set(f"{self._name}/{rank}/reply", reply)
        self._store.set(self._name, _INVITED)

    def close(self, problem: str) -> None:
        """End the round. A rank that still waits raises an error with this text."""
        with suppress(RuntimeError):  # the store is lost, which that rank sees too
            self._store.set(self._name, problem)


class Follower:
    """Another rank's side of the exchange. It answers every open round, with its ``note``."""

    def __init__(self, store: Any, rank: int, size: int, is_one_host: bool, note: str = "") -> None:
        self._store = store
        self._rank = rank
        self._size = size
        self._exchange = KeyExchange(is_one_host)
        self._answer = json.dumps([self._exchange.request(rank).hex(), note])
        self.answered = ""
        """The name of the latest round that it has answered."""

    def poll(self) -> str | None:
        """Return rank 0's text, or None if it is not there yet.

        This polls, because PyTorch's store can wait for a key to appear, but not for it to change.
        """
        store = self._store
        if self.answered and store.check([self.answered]):
            outcome, key = bytes(store.get(self.answered)), f"{self.answered}/{self._rank}/reply"
            if outcome != _INVITED:
                problem = outcome.decode(errors="replace")
                raise ConfigError(f"rank 0 could not form the group: {problem}")
            reply = bytes(store.get(key)) if store.check([key]) else b""
            return self._exchange.decrypt(self._rank, reply)
        name = store.get(_ROUND).decode(errors="replace") if store.check([_ROUND]) else ""
        if name not in ("", self.answered) and not store.check([name]):
            store.set(f"{name}/{self._rank}", self._answer)
            self.answered = name
        return None

    def timeout(self) -> TimeoutError:
        """The error that names the ranks for which the round waits."""
        ranks = range(1, self._size if self.answered else 0)
        absent = [rank for rank in ranks if not self._store.check([f"{self.answered}/{rank}"])]
        return _timeout_error(self._size, absent or [0])


def _timeout_error(size: int, ranks: list[int]) -> TimeoutError:
    return TimeoutError(f"timed out forming a group of {size}, waiting for {name_ranks(ranks)}")
