"""ucomm's ``mpiexec``: runs a command line that was written for Open MPI's or MPICH's launcher.

It parses by hand, because argparse cannot take these options: they have one dash or two, and start
anew after each colon.
"""

import os
import re
import sys

from ucomm import __version__, dropin
from ucomm._util import env_vars
from ucomm._util.format import parse_natural
from ucomm.bootstrap.launcher import hostfile
from ucomm.bootstrap.launcher.comm_spawn import find_program
from ucomm.bootstrap.launcher.job import Launcher
from ucomm.bootstrap.launcher.job_spec import MAX_RANKS, AppContext, Host, JobSpec
from ucomm.bootstrap.launcher.output import print_error
from ucomm.errors import ConfigError

_USAGE = "usage: mpiexec [options] program [arguments] [: [options] program [arguments]]..."
_HELP = f"""{_USAGE}

This is ucomm's launcher, which `ucomm.run --mpi4py` has put on the PATH. Options take one dash
or two. Those that tune an MPI library, such as --mca and --oversubscribe, are ignored.

  -n N, -np N               number of ranks (default: the hosts' slots, or 1)
  -host LIST, -hostfile F   where they run; -ppn N gives each host N slots
  -x NAME[=VALUE]           a variable for the ranks; also -env and -genv NAME VALUE
  -wdir FOLDER              their working directory
  -bind-to none|core        whether they are bound to cores
  -l, --tag-output          start each line of output with its rank
  -usize N                  the value of MPI.UNIVERSE_SIZE
  --with-ft ulfm            when a rank fails, let the others go on
"""

# What each spelling means, and how many values follow it.
_OPTIONS = {
    spelling: (meaning, count)
    for meaning, count, spellings in (
        ("size", 1, "n np c"),
        ("hosts", 1, "H host hosts hostlist"),
        ("hostfile", 1, "f hostfile machinefile default-hostfile"),
        ("per host", 1, "N ppn npernode perhost"),
        ("mapping", 1, "map-by"),
        ("export", 1, "x"),
        ("exports", 1, "envlist genvlist"),
        ("variable", 2, "env"),
        ("shared variable", 2, "genv"),
        ("directory", 1, "wd wdir"),
        ("path", 1, "path"),
        ("binding", 1, "bind-to"),
        ("interface", 1, "iface"),
        ("universe", 1, "usize"),
        ("label", 0, "l prepend-rank tag-output"),
        ("tolerance", 1, "with-ft"),
        ("keep going", 0, "disable-auto-cleanup enable-recovery"),
        ("help", 0, "h help"),
        ("version", 0, "V version info"),
        ("", 0, "oversubscribe allow-run-as-root use-hwthread-cpus report-bindings q quiet"),
        ("", 0, "envall genvall localonly v verbose"),
        ("", 1, "launcher rank-by prefix"),
        ("", 2, "mca gmca omca pmixmca prtemca"),
    )
    for spelling in spellings.split()
}


class _Section:
    """The options and the command of one app context, between two colons."""

    def __init__(self, words: list[str]) -> None:
        self.options: dict[str, str] = {}
        self.variables: dict[str, str] = {}
        self.shared_variables: dict[str, str] = {}
        self.command = list(words)
        while self.command and self.command[0].startswith("-"):
            word = self.command.pop(0)
            if word == "--":
                break
            self._take(word)

    def _take(self, word: str) -> None:
        """Consume one option and its values from the front of ``command``."""
        spelling, equals, attached = word.lstrip("-").partition("=")
        if joined := re.fullmatch(r"-np?(\d+)", word):
            spelling, equals, attached = "n", "=", joined[1]
        if spelling not in _OPTIONS:
            raise ConfigError(f"ucomm's mpiexec has no option {word!r}; see mpiexec --help")
        meaning, count = _OPTIONS[spelling]
        values = [attached] if equals else []
        while len(values) < count:
            if not self.command:
                raise ConfigError(f"{word} needs {'a value' if count == 1 else 'two values'}")
            values.append(self.command.pop(0))
            if meaning.endswith("variable") and len(values) == 1:
                values = values[0].split("=", 1)
        if meaning.endswith("variable"):
            chosen = self.variables if meaning == "variable" else self.shared_variables
            chosen[values[0]] = values[1]
        elif meaning.startswith("export"):
            for item in values if meaning == "export" else values[0].split(","):
                name, has_value, value = item.partition("=")
                if has_value or name in os.environ:
                    self.variables[name] = value if has_value else os.environ[name]
                    self.shared_variables.setdefault(name, self.variables[name])
        else:
            self.options[meaning] = values[0] if values else ""

    def own_hosts(self, per_host: int | None) -> list[Host]:
        """The hosts that this section lists. ``per_host`` overrides their slots."""
        found = (
            hostfile.read_hostfile(self.options["hostfile"]) if "hostfile" in self.options else []
        )
        found = hostfile.parse_hosts(self.options["hosts"]) if "hosts" in self.options else found
        return [Host(host.name, per_host) for host in found] if per_host else found

    def program(self, default_size: int) -> AppContext:
        """This section's program, with its command found and its number of ranks decided."""
        if not self.command:
            raise ConfigError(f"there is no program to run\n{_USAGE}")
        directory = self.options.get("directory")
        name, *arguments = self.command
        path = find_program(name, directory, self.options.get("path"))
        size = _count("-n", self.options["size"]) if "size" in self.options else default_size
        return AppContext([path, *arguments], size, self.variables, directory)


def main(arguments: list[str]) -> int:
    """Run the job, and return its exit status."""
    try:
        sections = [_Section(words) for words in _split(arguments)]
        if "help" in sections[0].options or "version" in sections[0].options:
            print(_HELP if "help" in sections[0].options else f"mpiexec (ucomm) {__version__}")
            return 0
        os.environ.pop(env_vars.PARENT, None)
        status, message = Launcher(_spec(sections)).run()
    except ConfigError as error:
        status, message = 2, str(error)
    if message:
        print_error(f"mpiexec: {message}")
    return status


def _split(arguments: list[str]) -> list[list[str]]:
    sections: list[list[str]] = [[]]
    for argument in arguments:
        if argument == ":":
            sections.append([])
        else:
            sections[-1].append(argument)
    return sections


def _spec(sections: list[_Section]) -> JobSpec:
    """Combine the sections into one job. For a job-wide option, the first section wins."""
    options = {name: value for each in reversed(sections) for name, value in each.options.items()}
    if mapped := re.match(r"ppr:(\d+):node", options.get("mapping", "")):
        options.setdefault("per host", mapped[1])
    per_host = _count("-ppn", options["per host"]) if "per host" in options else None
    lists = [section.own_hosts(per_host) for section in sections]
    programs = [
        section.program(sum(host.slots for host in own) or per_host or 1)
        for section, own in zip(sections, lists, strict=True)
    ]
    hosts = lists[0]
    if any(lists[1:]):  # each program has hosts of its own
        hosts = [
            Host(name, len(ranks))
            for program, own in zip(programs, lists, strict=True)
            for name, ranks in hostfile.map_ranks(own or [Host("localhost")], program.size).items()
        ]
    shared = {name: value for each in sections for name, value in each.shared_variables.items()}
    if "universe" in options:
        shared[env_vars.UNIVERSE_SIZE] = str(_count("-usize", options["universe"]))
    if "interface" in options:
        shared[env_vars.INTERFACE] = options["interface"]
    for program in programs:  # which may have been given a PYTHONPATH or PATH of their own
        program.variables |= dropin.variables({**os.environ, **shared, **program.variables})
    spec = JobSpec(
        programs,
        hosts=hosts,
        variables={"PYTHONUNBUFFERED": "1", **shared},
        label="label" in options,
        bind={"": "auto", "none": "none"}.get(options.get("binding", ""), "core"),
        keep_going="keep going" in options or options.get("tolerance", "no") != "no",
    )
    _count("the job", str(spec.size))
    return spec


def _count(what: str, text: str) -> int:
    if not 1 <= parse_natural(text) <= MAX_RANKS:
        raise ConfigError(f"{what} needs a number of ranks from 1 to {MAX_RANKS}, not {text!r}")
    return int(text)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
