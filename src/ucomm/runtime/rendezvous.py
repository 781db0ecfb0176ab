"""The first step of joining: ranks register with the store, and learn where the others run.

They then publish their addresses there, for peers to look up on first use.
"""

import hmac
import itertools
import json
import os
import socket
import zlib
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any, NamedTuple, Never

from ucomm._util.auth import token_key
from ucomm._util.format import name_ranks, warn
from ucomm._util.host_id import host_identity, machine_of, memory_domain
from ucomm._util.timeouts import failure_seconds, slow_wait_seconds, time_left
from ucomm._util.version import VERSION, describe_mismatch
from ucomm.bootstrap.store.address import is_loopback
from ucomm.bootstrap.store.client import Store
from ucomm.bootstrap.store.monitor_client import MonitorClient
from ucomm.bootstrap.store.protocol import MAX_RANGE
from ucomm.errors import ConfigError, Error, RankFailedError, TimeoutError

_TURN = "ucomm/turn"
_LOOK_UP_SECONDS = 0.25
_RELEASE_SECONDS = 1


class JobMap(NamedTuple):
    """Each rank's host, and facts about the hosts. The ranks agree on it before UCX starts."""

    job: str
    """A name that no other job has."""
    hosts: list[int]
    """A host number for each rank."""
    oversubscribed: list[bool]
    """For each host, whether its ranks, or all ranks on its machine, outnumber their cores."""
    domains: list[int | None]
    """For each host, the first of the hosts that its rings reach; None if it has no rings."""
    distant_ip: str = ""
    """The address of some rank that reaches the store over a network, if any does."""

    def has_rings(self, rank: int) -> bool:
        """Whether a rank's host has shared memory for messages."""
        return self.domains[self.hosts[rank]] is not None

    def ring_peers(self, rank: int) -> list[int]:
        """Return the other ranks that one can reach through shared memory."""
        domain = self.domains[self.hosts[rank]]
        return [
            other
            for other, host in enumerate(self.hosts)
            if other != rank and domain is not None and self.domains[host] == domain
        ]

    def pack(self) -> str:
        """Return the map as text. Every rank fetches it, so regular maps stay small at any size."""
        steps = [after - before for before, after in itertools.pairwise([0, *self.hosts])]
        regular = self._replace(hosts=steps, domains=_counted_back(self.domains))
        return zlib.compress(json.dumps(regular).encode()).hex()

    @classmethod
    def unpack(cls, packed: str) -> "JobMap":
        """The inverse of `pack`."""
        job_map = cls(*json.loads(zlib.decompress(bytes.fromhex(packed))))
        hosts = list(itertools.accumulate(job_map.hosts))
        return job_map._replace(hosts=hosts, domains=_counted_back(job_map.domains))


def _counted_back(domains: list[int | None]) -> list[int | None]:
    """Count each host's domain back from the host, which mostly gives 0. Twice gives the same."""
    return [None if domain is None else host - domain for host, domain in enumerate(domains)]


class Timeouts(NamedTuple):
    """The seconds until a silent host is taken for dead, and until a wait is logged."""

    failure: float
    slow_wait: float

    @classmethod
    def from_environment(cls) -> "Timeouts":
        """Read the timeouts. Raises ConfigError for a bad setting."""
        return cls(failure_seconds(), slow_wait_seconds())


def _find_oversubscribed(
    identities: list[str], ranks: Counter[int], cores: dict[int, set[int]]
) -> list[bool]:
    """Compute `JobMap.oversubscribed`. Containers count as hosts, but compete for the cores."""
    machines = list(map(machine_of, identities))
    all_ranks: Counter[str] = Counter()
    all_cores: dict[str, set[int]] = defaultdict(set)
    for host, machine in enumerate(machines):
        all_ranks[machine] += ranks[host]
        all_cores[machine] |= cores[host]
    return [
        ranks[host] > len(cores[host]) or all_ranks[machine] > len(all_cores[machine])
        for host, machine in enumerate(machines)
    ]


class Rendezvous:
    """One rank's registration with the store. Jobs may use one store in turn.

    Each rank claims its number, and the last to do so publishes the turn's outcome: the `JobMap`,
    or why there can be none.
    """

    def __init__(self, store: Store, rank: int, size: int, deadline: float | None) -> None:
        self.store = store
        self._rank = rank
        self._size = size
        self._deadline = deadline
        self.turn = store.add(_TURN, 0, timeout=time_left(deadline))
        self.monitor = MonitorClient(store, str(self.turn), rank)
        self._name = f"rank {rank} on host {os.uname().nodename}"
        self._salt = ""
        self._listener = socket.socket(socket.AF_UNIX)
        self._fetched = range(0)  # the ranks whose addresses were asked for last
        self._addresses: dict[int, bytes | None] = {}

    def close(self) -> None:
        """Close the store's connection, and the liveness listener unless it has been detached."""
        self._listener.close()
        self.store.close()

    def _key(self, name: str) -> str:
        return f"ucomm/{self.turn}/{name}"

    def _facts_of_all(self) -> list[bytes | None]:
        return self.store._peek_range(self._key("rank/"), range(self._size))

    def agree_on_map(self, timeouts: Timeouts, has_memory: bool) -> JobMap:
        """Wait for all ranks, and return the map. After a timeout or an interrupt, try again.

        ``has_memory`` says whether this rank can share memory with the others of its host.
        """
        self.store._keep_alive(timeouts.failure)
        self._compare_with_first()
        self._claim_rank(timeouts.failure, has_memory)
        try:
            self._listener.setblocking(False)
            self._listener.bind(self._liveness_address(self._rank))
            self._listener.listen(65535)
            if self.store.add(self._key("present"), 1) >= self._size:
                self._publish_map()
            outcome = json.loads(self._await_outcome(timeouts.slow_wait))
        except TimeoutError:
            text = f"timed out {self._describe_wait()}"
            self._release_rank()
            raise TimeoutError(text) from None
        except BaseException:
            self._release_rank()
            raise
        if "absent" in outcome:  # from the launcher
            raise RankFailedError(
                f"rank {outcome['absent']} has finished without joining the job; "
                "every rank must call ucomm.world()",
                [outcome["absent"]],
            )
        if "problem" in outcome:
            raise ConfigError(outcome["problem"])
        return JobMap.unpack(outcome["job_map"])

    def _await_outcome(self, slow_seconds: float) -> bytes:
        left = time_left(self._deadline)
        if left is None or left > slow_seconds:
            with suppress(TimeoutError):
                return self.store.get(self._key("outcome"), timeout=slow_seconds)
            warn(f"rank {self._rank} has spent {slow_seconds:g} s {self._describe_wait()}")
        return self.store.get(self._key("outcome"), timeout=time_left(self._deadline))

    def _describe_wait(self) -> str:
        missing = [rank for rank, facts in enumerate(self._facts_of_all()) if not facts]
        return (
            f"joining the job of {self._size} at {self.store.address}, "
            f"waiting for {name_ranks(missing) if missing else 'its last rank'}"
        )

    def _liveness_address(self, rank: int) -> str:
        """The abstract Unix socket that is open while a rank is in the job. Nobody can guess it."""
        seed = f"liveness {self._salt} {rank}".encode()
        return f"\0ucomm-{hmac.digest(token_key(self.store.token), seed, 'sha256')[:8].hex()}"

    def _claim(self, name: str, ours: list[Any]) -> list[Any]:
        """Store a value unless another rank has, and return the one that is stored."""
        return list(json.loads(self.store._setdefault(self._key(name), json.dumps(ours).encode())))

    def _stop_job(self, problem: str) -> Never:
        """Raise ConfigError, here and on every rank that is joining."""
        self._publish_outcome({"problem": problem})
        raise ConfigError(problem)

    def _compare_with_first(self) -> None:
        """Check that this rank has the same version and job size as the first to arrive."""
        # Every version must be able to read this key.
        version, first, self._salt = self._claim(
            "version", [VERSION, self._name, os.urandom(8).hex()]
        )
        if version != VERSION:
            self._stop_job(describe_mismatch(first, version, self._name))
        first, size = self._claim("size", [self._name, self._size])
        if size != self._size:
            self._stop_job(
                f"the ranks at {self.store.address} disagree about the job's size: "
                f"{first} was given {size}, but {self._name} was given {self._size}"
            )

    def _claim_rank(self, timeout: float, has_memory: bool) -> None:
        """Store facts about this rank under its number, and register with the monitor."""
        claimant = f"process {os.getpid()} on host {os.uname().nodename}"
        cores = sorted(os.sched_getaffinity(0))
        facts = [host_identity(), cores, has_memory, self.store.local_ip]
        nonce = os.urandom(8).hex()  # threads of one process have all else in common
        holder, held, *_ = self._claim(f"rank/{self._rank}", [claimant, nonce, *facts])
        if held != nonce:
            self._stop_job(
                f"rank {self._rank} has come to the job at {self.store.address} twice, as {holder} "
                f"and as {claimant}; give every process its own rank"
            )
        self.monitor.register(self._size, timeout, time_left(self._deadline))

    def _release_rank(self) -> None:
        """Undo `_claim_rank`, so that this rank can try again."""
        with suppress(Error):
            self.store.delete(self._key(f"rank/{self._rank}"), timeout=_RELEASE_SECONDS)
            if self.store.add(self._key("present"), -1, timeout=_RELEASE_SECONDS) == 0:
                self.store.delete(self._key("size"), timeout=_RELEASE_SECONDS)

    def _publish_map(self) -> None:
        """Build the map from all ranks' facts. The last rank to arrive calls this."""
        numbers: dict[str, int] = {}
        cores: dict[int, set[int]] = {}
        lacking: set[str] = set()
        hosts, distant_ip = [], ""
        for facts in self._facts_of_all():
            if facts is None:
                return  # it has just given up
            _, _, identity, allowed, has_memory, ip = json.loads(facts)
            hosts.append(numbers.setdefault(identity, len(numbers)))
            cores.setdefault(hosts[-1], set()).update(allowed)
            if not has_memory:
                lacking.add(identity)
            distant_ip = distant_ip if is_loopback(ip) else ip
        oversubscribed = _find_oversubscribed(list(numbers), Counter(hosts), cores)
        first_hosts: dict[str, int] = {}
        domains = [
            None if identity in lacking else first_hosts.setdefault(memory_domain(identity), host)
            for identity, host in numbers.items()
        ]
        job_map = JobMap(os.urandom(8).hex(), hosts, oversubscribed, domains, distant_ip)
        self.store._close_unused_listeners()
        self._publish_outcome({"job_map": job_map.pack()})

    def _publish_outcome(self, outcome: dict[str, object]) -> None:
        # The turn ends first, so that a rank that joins again at once is in the next one.
        self.store.compare_and_set(_TURN, b"%d" % self.turn, b"%d" % (self.turn + 1))
        self.store.compare_and_set(self._key("outcome"), None, json.dumps(outcome).encode())

    def detach_liveness_sockets(self, job_map: JobMap) -> tuple[int, dict[int, int]]:
        """Return the descriptors of our listener, and of a socket to each other rank on this host.

        A rank that has ended already is left out, since only the store knows how it ended.
        """
        sockets: dict[int, int] = {}
        for rank, host in enumerate(job_map.hosts):
            if rank != self._rank and host == job_map.hosts[self._rank]:
                # Should descriptors or the backlog run out, the store's reports remain.
                with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
                    connection.setblocking(False)
                    connection.connect(self._liveness_address(rank))
                    sockets[rank] = connection.detach()
        return self._listener.detach(), sockets

    def publish_address(self, address: bytes) -> None:
        """Store this rank's address. An empty one says that it could not start UCX."""
        self.store.set(self._key(f"address/{self._rank}"), address)

    def address_of(self, identity: tuple[str, int]) -> bytes | None:
        """The worker address of a rank, or None if it is slow to publish one."""
        rank = identity[1]
        if rank not in self._fetched:
            self._read_ahead(rank)
        try:
            address = self._addresses.get(rank) or self.store.get(
                self._key(f"address/{rank}"), timeout=_LOOK_UP_SECONDS
            )
        except TimeoutError:
            return None
        if not address:
            raise RankFailedError(
                f"rank {rank} could not start UCX; its output may say why", [rank]
            )
        return address

    def _read_ahead(self, rank: int) -> None:
        """Fetch the addresses from a rank on, twice as many each time, if they are used in order.

        So a rank that contacts everyone makes few requests, and one with few peers fetches little.
        """
        last = self._fetched
        count = 2 * len(last) if 0 <= rank - last.stop < len(last) else 1
        ranks = range(rank, min(rank + min(count, MAX_RANGE), self._size))
        if count > 1:
            with suppress(TimeoutError):
                found = self.store._peek_range(self._key("address/"), ranks, _LOOK_UP_SECONDS)
                self._addresses = dict(zip(ranks, found, strict=True))
        self._fetched = ranks
