"""Reads ``--map-by``, ``--rank-by``, ``--bind-to`` and ``-ppn``: the rules for placing ranks."""

import re

from ucomm.bootstrap.launcher.cpu_binding import UNITS, chosen_cores, group_cpus
from ucomm.bootstrap.launcher.hostfile import expand_ranges
from ucomm.bootstrap.launcher.job_spec import Binding
from ucomm.dropin.mpiexec.options import Settings, count, keyword, refusal
from ucomm.errors import ConfigError

_UNITS = (*UNITS, "socket")
_QUALIFIERS = ("oversubscribe", "nooversubscribe", "nolocal", "hwtcpus", "corecpus")
_BINDING_QUALIFIERS = ("overload-allowed", "if-supported")  # which always hold


class Policy:
    """The rules by which ranks are mapped to hosts, numbered, and bound to CPUs."""

    def __init__(self, job: Settings) -> None:
        self.map_by = ""  # "slot", "seq" or a unit
        self.per_unit, self.unit = 0, "node"  # of ppr:N:UNIT
        self.width = 0  # CPUs for each rank
        self.cores: list[int] | None = None
        self.qualifiers: set[str] = set()
        for text in job.all("default map-by"):
            self._read_mapping(text)
        if any(re.match("[^:=]+(:|$)", text) for text in job.all("map-by")):
            # An option's policy replaces the default. Options add up, as in -N 2 --map-by slot.
            self.map_by, self.per_unit, self.unit, self.width = "", 0, "node", 0
        for text in job.all("map-by"):
            self._read_mapping(text)
        self.cpu = "hwthread" if "hwtcpus" in self.qualifiers else "core"
        self.ppn = count("-ppn", job.last("ppn")) if "ppn" in job else 0
        if self.ppn and self.per_unit:
            raise ConfigError("give only one of -ppn and a ppr mapping such as -npernode")
        self.rank_by = ""
        if "rank-by" in job:
            known = ("slot", "node", "fill", "core", "hwthread")
            self.rank_by = keyword("--rank-by", job.last("rank-by"), known)
        self._bind_to = job.last("bind-to")

    def count_units(self, unit: str) -> int:
        """How many of a unit a host has. As in Open MPI, all hosts are taken to be like this."""
        if unit == "node":
            return 1
        try:
            return len(group_cpus(chosen_cores(self.cores), unit))
        except ValueError as error:
            raise ConfigError(f"--cpu-set: {error}") from None

    def binding(self, *, report: bool) -> Binding:
        """How each host binds its ranks."""
        within = self.unit if self.unit != "node" else self.map_by
        within = within if within in UNITS else "node"
        word, *qualifiers = self._bind_to.split(":")
        unit = _unit(keyword("--bind-to", word, ("none", *_UNITS))) if word else ""
        width = 1
        for qualifier in qualifiers:
            if qualifier.isdigit():  # MPICH's core:2
                width = count("--bind-to", qualifier, "units")
            else:
                keyword("--bind-to", qualifier, _BINDING_QUALIFIERS)
        if self.width:
            if unit not in ("", "core", "hwthread"):
                raise ConfigError(
                    f"PE={self.width} binds to cores, so it excludes --bind-to {word}"
                )
            unit, width = unit or self.cpu, self.width
        if unit in ("none", "node"):
            return Binding("none", cores=self.cores, report=report)
        if not unit and within != "node":
            unit = within
        if not unit:
            return Binding("none" if self.cores else "auto", cores=self.cores, report=report)
        if within == "core" and width > 1:
            within = "node"
        per_unit = self.per_unit if within == self.unit else 0
        return Binding(
            unit=unit,
            width=width,
            within=within,
            per_unit=per_unit,
            cores=self.cores,
            report=report,
        )

    def _read_mapping(self, text: str) -> None:
        """Read one ``POLICY:QUALIFIER...``, of which the policy may be empty."""
        word, *qualifiers = text.split(":")
        if "=" in word:
            qualifiers.append(word)
        elif word.lower() == "ppr":
            if len(qualifiers) < 2:
                raise ConfigError(f"--map-by {text} needs the form ppr:N:node")
            self.per_unit = count(f"--map-by {text}", qualifiers.pop(0))
            self.unit = _unit(keyword("--map-by ppr", qualifiers.pop(0), _UNITS))
        elif word:
            self.map_by = _unit(keyword("--map-by", word, ("slot", "seq", *_UNITS)))
        for qualifier in filter(None, qualifiers):
            name, equals, value = qualifier.lower().partition("=")
            if name == "pe":
                self.width = count("--map-by PE=", value, "CPUs")
            elif name == "pe-list":
                try:
                    self.cores = sorted(set(map(int, expand_ranges(value))))
                except ValueError as error:
                    raise ConfigError(f"--cpu-set: {error}") from None
            elif equals:
                raise refusal(f"{qualifier!r} in --map-by")
            else:
                chosen = keyword("--map-by", qualifier, _QUALIFIERS)
                self.qualifiers -= {f"no{chosen}", chosen.removeprefix("no")}
                self.qualifiers.add(chosen)


def _unit(word: str) -> str:
    return "package" if word == "socket" else word
