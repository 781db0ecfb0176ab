"""How the ranks of a job meet at its store and learn where each other are."""

import json
import os
import time
from typing import NamedTuple

from ucomm.bootstrap.store import Store
from ucomm.core.errors import ConfigError, TimeoutError


class Placement(NamedTuple):
    """What all ranks agree on before any starts UCX."""

    job: str
    """A name that no other job has."""
    hosts: list[int]
    """A host number for each rank."""
    crowded: list[bool]
    """For each host, whether its ranks outnumber their cores."""


def host_identity() -> str:
    """Equal for processes that can share memory and wake each other. Needs no name service."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            marks = [file.read().strip()]
        marks += [os.readlink(f"/proc/self/ns/{kind}") for kind in ("ipc", "net", "pid")]
    except OSError:
        marks = [os.uname().nodename]
    return " ".join([*marks, os.environ.get("UCOMM_HOST", "")])


class Rendezvous:
    """One rank's dealings with the store. Jobs may use one store in turn."""

    def __init__(self, store: Store, rank: int, size: int, timeout: float | None) -> None:
        self.store = store
        self._rank = rank
        self._size = size
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._turn = store.add(f"ucomm/joined/{rank}", 1, timeout=self._time_left())

    def _time_left(self) -> float | None:
        return None if self._deadline is None else max(0.01, self._deadline - time.monotonic())

    def _key(self, name: str, turn: int | None = None) -> str:
        return f"ucomm/{self._turn if turn is None else turn}/{name}"

    def _has(self, key: str) -> bool:
        return self.store.compare_and_set(key, b"", b"") is not None

    def agree_on_placement(self) -> Placement:
        """Wait for all ranks. Rank 0 reads what each has published, and tells the rest."""
        if self._turn > 1 and not self._has(self._key("placement", self._turn - 1)):
            self.store.add(f"ucomm/joined/{self._rank}", -1)
            raise ConfigError(
                f"rank {self._rank} has already joined the job at {self.store.address}; "
                "give every process its own rank"
            )
        facts = [self._size, host_identity(), sorted(os.sched_getaffinity(0))]
        self.store.set(self._key(f"rank/{self._rank}"), json.dumps(facts).encode())
        size = int(self.store.compare_and_set(self._key("size"), None, b"%d" % self._size) or 0)
        if size != self._size:
            problem = f"rank {self._rank} was given size {self._size}, but another rank {size}"
            self.store.compare_and_set(self._key("placement"), None, json.dumps(problem).encode())
            raise ConfigError(problem)
        try:
            if self._rank == 0:
                self._publish_placement()
            agreed = json.loads(self.store.get(self._key("placement"), timeout=self._time_left()))
        except TimeoutError:
            missing = [r for r in range(size) if not self._has(self._key(f"rank/{r}"))]
            self.store.delete(self._key(f"rank/{self._rank}"))
            self.store.add(f"ucomm/joined/{self._rank}", -1)
            raise TimeoutError(
                f"timed out joining the job at {self.store.address}: of its {size} ranks, "
                f"{missing} have not come"
            ) from None
        if isinstance(agreed, str):
            raise ConfigError(agreed)
        return Placement(*agreed)

    def _publish_placement(self) -> None:
        numbers: dict[str, int] = {}
        cores: dict[int, set[int]] = {}
        hosts = []
        for rank in range(self._size):
            facts = self.store.get(self._key(f"rank/{rank}"), timeout=self._time_left())
            size, identity, allowed = json.loads(facts)
            if size != self._size:
                return  # that rank says so
            hosts.append(numbers.setdefault(identity, len(numbers)))
            cores.setdefault(hosts[-1], set()).update(allowed)
        crowded = [hosts.count(host) > len(allowed) for host, allowed in cores.items()]
        placement = Placement(os.urandom(8).hex(), hosts, crowded)
        self.store.compare_and_set(self._key("placement"), None, json.dumps(placement).encode())

    def publish_address(self, address: bytes) -> None:
        """Say where this rank's worker is; nothing, if it could not start one."""
        self.store.set(self._key(f"address/{self._rank}"), address)

    def address_of(self, identity: tuple[str, int]) -> bytes:
        """The worker address of a rank, which publishes it right after the placement."""
        address = self.store.get(self._key(f"address/{identity[1]}"))
        if not address:
            raise ConfigError(f"rank {identity[1]} could not start UCX; its output says why")
        return address
