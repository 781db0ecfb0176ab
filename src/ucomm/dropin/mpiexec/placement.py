"""Decides how many ranks each program has, and on which host each of them runs.

Open MPI and MPICH read one list of hosts differently, so the options' spelling decides whose rules
hold. Open MPI joins the entries of a host, and counts its cores if a hostfile gives no slots.
"""

import itertools
import os
from collections import Counter

from ucomm.bootstrap.launcher import hostfile
from ucomm.bootstrap.launcher.allocation import SYSTEMS, allocated_hosts
from ucomm.bootstrap.launcher.job_spec import MAX_RANKS, Host
from ucomm.dropin.mpiexec.options import Section, Settings, count, keyword
from ucomm.dropin.mpiexec.policy import Policy
from ucomm.errors import ConfigError


class Placement:
    """The ``sizes`` of a job's programs, and ``host_of``, the name of each rank's host."""

    def __init__(self, sections: list[Section], job: Settings, policy: Policy) -> None:
        self.sizes: list[int] = []
        self.host_of: list[str] = []
        self.slots: dict[str, int] = {}  # of every host that the job may use
        self._job, self._policy = job, policy
        has_mapping = any(each in job for each in ("map-by", "default map-by", "rank-by"))
        spelling = job.last("spelling", "Open MPI" if has_mapping else "MPICH")
        self._as_open_mpi = spelling == "Open MPI" and not policy.ppn
        here = os.uname().nodename
        lists = [self._listed_hosts(section) for section in sections]
        shared = [] if all(lists) else self._shared_hosts(sections, lists) or self._default_hosts()
        for section, own in zip(sections, lists, strict=True):
            hosts = self._usable(own or shared or [Host(here, policy.count_units(policy.cpu))])
            if "size" in section:
                size = count("-n", section.last("size"))
            elif own or shared or policy.ppn or policy.per_unit or len(sections) == 1:
                size = count("the job", str(sum(host.slots for host in hosts)))
            else:
                size = 1
            count("the job", str(len(self.host_of) + size))
            self.sizes.append(size)
            self.host_of += self._place(hosts, size)
            self.slots |= {host.name: host.slots for host in _joined(hosts)}
        if job.last("launcher") == "fork":
            self.host_of = [here] * len(self.host_of)

    def _listed_hosts(self, section: Section) -> list[Host]:
        """The hosts that a section names. As in Open MPI, a list overrides a hostfile."""
        if "hosts" in section:
            hosts = hostfile.parse_hosts(",".join(section.all("hosts")))
            return self._within_allocation(hosts, is_list=True)
        return self._hosts_in_files(section)

    def _hosts_in_files(self, section: Section) -> list[Host]:
        hosts = [host for path in section.all("hostfile") for host in self._read(path)]
        return self._within_allocation(hosts, is_list=False)

    def _within_allocation(self, hosts: list[Host], *, is_list: bool) -> list[Host]:
        """Limit hosts to a batch job's nodes and slots, as Open MPI does.

        A hostfile's surplus slots are dropped, and a list's are refused.
        """
        allocation = self._allocation() if hosts and self._as_open_mpi else []
        if not allocation:
            return hosts
        node_of = _nodes_by_name([host.name for host in hosts + allocation])
        left: Counter[str] = Counter()
        for host in allocation:
            left[node_of[host.name]] += host.slots
        remedy = "to ignore the allocation, give -rmk user"
        for host in hosts:
            node = node_of[host.name]
            if not node:
                continue
            if node not in left:
                raise ConfigError(f"host {host.name} is not in this job's allocation; {remedy}")
            if "oversubscribe" in self._policy.qualifiers or self._policy.map_by == "seq":
                continue
            if is_list and host.slots > left[node]:
                raise ConfigError(
                    f"host {host.name} is given more slots than it has in this job's allocation; "
                    f"add --oversubscribe, or {remedy}"
                )
            host.slots = min(host.slots, left[node])
            left[node] -= host.slots
        return hosts

    def _shared_hosts(self, sections: list[Section], lists: list[list[Host]]) -> list[Host]:
        """The hosts that the options give to the programs without a list of their own."""
        if not any(lists[1:]):
            return lists[0]
        pairs = zip(sections, lists, strict=True)
        of_mpich = (own for section, own in pairs if "MPICH" in section.all("spelling"))
        return self._hosts_in_files(sections[0]) or next(of_mpich, [])

    def _default_hosts(self) -> list[Host]:
        path = self._job.last("default hostfile")
        return self._allocation() or (self._read(path) if path else [])

    def _allocation(self) -> list[Host]:
        if "rmk" not in self._job:
            return allocated_hosts()
        system = keyword("-rmk", self._job.last("rmk"), ("user", *SYSTEMS))
        if system == "user":
            return []
        if hosts := allocated_hosts(system):
            return hosts
        raise ConfigError(f"-rmk {system} needs an allocation, but {SYSTEMS[system][0]} is not set")

    def _read(self, path: str) -> list[Host]:
        hosts = hostfile.read_hostfile(path)
        entries = Counter(host.name for host in hosts)
        bare = [host for host in hosts if not host.is_counted and entries[host.name] == 1]
        if self._as_open_mpi and bare:
            allocated = {host.name: host.slots for host in _joined(self._allocation())}
            cpus = self._policy.count_units(self._policy.cpu)
            for host in bare:
                host.slots = allocated.get(host.name, cpus)
        return hosts

    def _usable(self, hosts: list[Host]) -> list[Host]:
        """The hosts that the policy allows, with as many slots as it gives them ranks."""
        policy = self._policy
        hosts = [host for host in hosts if host.slots]
        if "nolocal" in policy.qualifiers:
            local = hostfile.local_names([host.name for host in hosts])
            hosts = [host for host in hosts if host.name not in local]
        if not hosts:
            raise ConfigError("no host with a slot is left to run the job")
        if policy.map_by == "seq":
            return [Host(host.name, 1) for host in hosts]
        if policy.ppn:  # MPICH joins only neighbours
            runs = itertools.groupby(hosts, lambda host: host.name)
            hosts = [host for _, run in runs for host in _joined(list(run))]
        elif self._as_open_mpi or policy.per_unit or policy.map_by == "node":
            hosts = _joined(hosts)
        per_host = policy.ppn or policy.per_unit * policy.count_units(policy.unit)
        room = max(policy.count_units(policy.cpu) // policy.width, 1) if policy.width else MAX_RANKS
        usable = []
        for host in hosts:
            limit = host.slots if "nooversubscribe" in policy.qualifiers else host.max_slots
            if per_host > limit:
                raise ConfigError(f"host {host.name} has room for only {limit} of {per_host} ranks")
            if policy.per_unit:
                limit = per_host
            usable.append(Host(host.name, per_host or min(host.slots, room), limit))
        return usable

    def _place(self, hosts: list[Host], size: int) -> list[str]:
        """The hosts of the next ``size`` ranks, in the slots that earlier programs have left."""
        names = {host.name for host in hosts}
        used = Counter(name for name in self.host_of if name in names)
        chosen = []
        for name in self._fill(hosts, used.total() + size):
            used[name] -= 1
            if used[name] < 0:
                chosen.append(name)
        del chosen[size:]
        rank_by = self._policy.rank_by or ("node" if self._policy.map_by == "node" else "")
        if not rank_by:
            return chosen
        counts = Counter(chosen)
        taken = [Host(host.name, counts[host.name]) for host in _joined(hosts)]
        if rank_by == "node":
            return _deal(taken, size)
        return [host.name for host in taken for _ in range(host.slots)]

    def _fill(self, hosts: list[Host], size: int) -> list[str]:
        """The hosts of ``size`` ranks, in the order in which the policy takes their slots."""
        slots = sum(host.slots for host in hosts)
        room = slots if self._policy.map_by == "seq" else sum(host.max_slots for host in hosts)
        if size > room:
            raise ConfigError(f"the hosts have room for only {room} of {size} ranks")
        if self._policy.map_by == "node":
            unlimited = [Host(host.name, host.max_slots) for host in hosts]
            return _deal(hosts if size <= slots else unlimited, size)
        if size > slots and "oversubscribe" in self._policy.qualifiers:
            ranks_of = hostfile.map_ranks(_joined(hosts), size)
            return [name for name, ranks in ranks_of.items() for _ in ranks]
        chosen: list[str] = []
        left = [host.max_slots for host in hosts]
        for index in itertools.cycle(range(len(hosts))):  # MPICH goes round the list
            taken = min(hosts[index].slots, left[index], size - len(chosen))
            left[index] -= taken
            chosen += [hosts[index].name] * taken
            if len(chosen) == size:
                break
        return chosen


def _nodes_by_name(names: list[str]) -> dict[str, str]:
    """A key that a node's names share. It is empty for an address, which may be any node's."""
    local = hostfile.local_names(names) | {os.environ.get("SLURMD_NODENAME")}
    nodes = {}
    for name in names:
        host = (os.uname().nodename if name in local else name.rpartition("@")[2]).lower()
        nodes[name] = "" if hostfile.as_ip(host) else host.partition(".")[0]
    return nodes


def _joined(hosts: list[Host]) -> list[Host]:
    """One entry for each name, with the slots of all its entries."""
    joined: dict[str, Host] = {}
    for host in hosts:
        total = joined.setdefault(host.name, Host(host.name, 0, 0))
        total.slots += host.slots
        total.max_slots += host.max_slots
    return list(joined.values())


def _deal(hosts: list[Host], size: int) -> list[str]:
    """The first ``size`` slots, if one is taken from each host in turn."""
    turns = itertools.zip_longest(*(itertools.repeat(host.name, host.slots) for host in hosts))
    return list(itertools.islice(filter(None, itertools.chain.from_iterable(turns)), size))
