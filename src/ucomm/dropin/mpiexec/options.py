"""Parses mpiexec's command line, and the variables and files that stand for parts of it.

It parses by hand, because argparse cannot take these options: they have one dash or two, and start
anew after each colon.
"""

import os
import re

from ucomm._util import env_vars
from ucomm._util.format import parse_natural
from ucomm.bootstrap.launcher.job_spec import MAX_RANKS
from ucomm.bootstrap.launcher.output import print_error
from ucomm.errors import ConfigError

# Each option's spellings, how many values follow it, and the setting that it makes. "{}" stands
# for its value. Open MPI's older options are short for a --map-by, --bind-to or --output.
_TABLE = (
    ("n np c", 1, "size", "{}"),
    ("H host hosts hostlist", 1, "hosts", "{}"),
    ("f hostfile machinefile", 1, "hostfile", "{}"),
    ("default-hostfile", 1, "default hostfile", "{}"),
    ("ppn perhost grr", 1, "ppn", "{}"),
    ("map-by", 1, "map-by", "{}"),
    ("N npernode", 1, "map-by", "ppr:{}:node"),
    ("pernode", 0, "map-by", "ppr:1:node"),
    ("npersocket", 1, "map-by", "ppr:{}:package"),
    ("ppr", 1, "map-by", "ppr:{}"),
    ("bynode", 0, "map-by", "node"),
    ("byslot", 0, "map-by", "slot"),
    ("bycore", 0, "map-by", "core"),
    ("bysocket", 0, "map-by", "package"),
    ("cpus-per-proc cpus-per-rank", 1, "map-by", ":pe={}"),
    ("cpu-set cpu-list", 1, "map-by", ":pe-list={}"),
    ("oversubscribe", 0, "map-by", ":oversubscribe"),
    ("nooversubscribe", 0, "map-by", ":nooversubscribe"),
    ("nolocal skip-launch-node", 0, "map-by", ":nolocal"),
    ("use-hwthread-cpus", 0, "map-by", ":hwtcpus"),
    ("rank-by", 1, "rank-by", "{}"),
    ("bind-to binding", 1, "bind-to", "{}"),
    ("bind-to-core", 0, "bind-to", "core"),
    ("bind-to-socket", 0, "bind-to", "package"),
    ("bind-to-none", 0, "bind-to", "none"),
    ("rmk", 1, "rmk", "{}"),
    ("launcher bootstrap", 1, "launcher", "{}"),
    ("localonly", 0, "launcher", "fork"),
    ("launcher-exec bootstrap-exec", 1, "ssh", "{}"),
    ("iface", 1, "interface", "{}"),
    ("x", 1, "export", "{}"),
    ("envlist genvlist", 1, "passed", "{}"),
    ("envnone genvnone", 0, "passed", ""),
    ("envall genvall", 0, "passed", "*"),
    ("env", 2, "variable", "{}={}"),
    ("genv", 2, "export", "{}={}"),
    ("wd wdir", 1, "directory", "{}"),
    ("path", 1, "path", "{}"),
    ("usize", 1, "universe", "{}"),
    ("output", 1, "output", "{}"),
    ("tag-output", 0, "output", "tag"),
    ("timestamp-output", 0, "output", "timestamp"),
    ("merge-stderr-to-stdout", 0, "output", "merge-stderr-to-stdout"),
    ("output-filename", 1, "output file", "{}"),
    ("output-directory", 1, "output directory", "{}"),
    ("l prepend-rank", 0, "prefix", "[%r] "),
    ("prepend-pattern", 1, "prefix", "{}"),
    ("outfile-pattern outfile", 1, "stdout", "{}"),
    ("errfile-pattern errfile", 1, "stderr", "{}"),
    ("stdin", 1, "stdin", "{}"),
    ("display", 1, "display", "{}"),
    ("display-map", 0, "display", "map"),
    ("display-allocation", 0, "display", "allocation"),
    ("report-bindings", 0, "display", "bindings"),
    ("print-all-exitcodes", 0, "exit codes", ""),
    ("timeout", 1, "timeout", "{}"),
    ("with-ft", 1, "tolerance", "{}"),
    ("disable-auto-cleanup enable-recovery", 0, "tolerance", "ulfm"),
    ("configfile app", 1, "file", "{}"),
    ("mca gmca omca gomca pmixmca gpmixmca prtemca", 2, "mca", "{}={}"),
    ("h help", 0, "help", ""),
    ("V version info", 0, "version", ""),
    ("allow-run-as-root noprefix disable-x disable-hostname-propagation", 0, "", ""),
    ("q quiet v verbose", 0, "", ""),
    ("prefix demux topolib", 1, "", ""),
)
_OPTIONS = {spelling: row[1:] for row in _TABLE for spelling in row[0].split()}

# Open MPI's parameters that stand for an option. A pattern without "{}" is for a true value.
_PARAMETERS = {
    name: (setting, pattern)
    for names, setting, pattern in (
        ("plm_rsh_agent plm_ssh_agent orte_rsh_agent", "ssh", "{}"),
        ("plm_rsh_args plm_ssh_args", "ssh arguments", "{}"),
        ("orte_default_hostfile prte_default_hostfile", "default hostfile", "{}"),
        ("rmaps_base_mapping_policy rmaps_default_mapping_policy", "default map-by", "{}"),
        ("rmaps_base_ranking_policy rmaps_default_ranking_policy", "rank-by", "{}"),
        ("rmaps_base_n_pernode rmaps_ppr_n_pernode", "default map-by", "ppr:{}:node"),
        ("hwloc_base_use_hwthreads_as_cpus", "map-by", ":hwtcpus"),
        ("orte_tag_output", "output", "tag"),
        ("rmaps_base_oversubscribe", "map-by", ":oversubscribe"),
        ("rmaps_base_no_oversubscribe", "map-by", ":nooversubscribe"),
        ("hwloc_base_binding_policy hwloc_default_binding_policy", "bind-to", "{}"),
        ("hwloc_base_report_bindings", "display", "bindings"),
        ("mca_base_env_list", "exports", "{}"),
    )
    for name in names.split()
}
# Other parameters that decide places, variables or output
_REFUSED_PARAMETERS = re.compile(
    r"(?!.*verbose)(?:(?:rmaps|ras|hwloc|iof)(?:_|$)|mca_base_env_list"
    r"|[op]rte_.*(?:output|hostfile|dash_host|rankfile|slots|timeout))"
)
_VARIABLES = {
    "MPIEXEC_TIMEOUT": ("timeout", "{}"),
    "MPIEXEC_PREFIX_DEFAULT": ("prefix", "[%r] "),
    "HYDRA_BINDING": ("bind-to", "{}"),
    "HYDRA_HOST_FILE": ("default hostfile", "{}"),
    "HYDRA_LAUNCHER_EXEC": ("ssh", "{}"),
    **{f"{who}_MCA_{name}": row for name, row in _PARAMETERS.items() for who in ("OMPI", "PRTE")},
    env_vars.SSH: ("ssh", "{}"),  # the last one wins
}


class Settings:
    """What some options say: the values of each setting, in order."""

    def __init__(self) -> None:
        self.values: dict[str, list[str]] = {}

    def __contains__(self, setting: str) -> bool:
        return setting in self.values

    def add(self, setting: str, value: str) -> None:
        self.values.setdefault(setting, []).append(value)

    def add_parameter(self, setting: str, pattern: str, value: str) -> None:
        """Add what an MCA parameter or a variable says."""
        if "{}" in pattern or value.lower() not in ("0", "false", "no"):
            self.add(setting, pattern.format(value))

    def all(self, setting: str) -> list[str]:
        return self.values.get(setting, [])

    def last(self, setting: str, default: str = "") -> str:
        return self.values.get(setting, [default])[-1]


class Section(Settings):
    """The options and the command of one app context, between two colons."""

    def __init__(self, words: list[str]) -> None:
        super().__init__()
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
        count, setting, pattern = _OPTIONS[spelling]
        if equals and not count:
            raise ConfigError(f"{word.partition('=')[0]} takes no value")
        values = [attached] if equals else []
        while len(values) < count:
            if len(values) == 1 and setting != "mca" and "=" in values[0]:  # -env NAME=VALUE
                values = values[0].split("=", 1)
            elif self.command:
                values.append(self.command.pop(0))
            else:
                raise ConfigError(f"{word} needs {'a value' if count == 1 else 'two values'}")
        if setting in ("hosts", "hostfile"):
            if spelling in ("f", "hosts", "hostlist"):
                self.add("spelling", "MPICH")
            elif spelling == "H" or word.startswith("--"):
                self.add("spelling", "Open MPI")
        if setting == "passed" and spelling.startswith("env"):
            self.add("own passed", pattern.format(*values))
        if setting != "mca":
            self.add(setting, pattern.format(*values))
        elif values[0] in _PARAMETERS:
            self.add_parameter(*_PARAMETERS[values[0]], values[1])
        elif _REFUSED_PARAMETERS.match(values[0]):
            raise refusal(f"{word} {values[0]}")


def parse(arguments: list[str]) -> tuple[list[Section], Settings]:
    """Return the app contexts, and the settings of the whole job.

    Of several values for the job, the last is the first context's, and the environment's are first.
    """
    sections = _split(arguments)
    if any("file" in section for section in sections):
        given = sections[0]
        if given.command or len(sections) > 1:
            raise ConfigError("with -configfile or --app, the programs belong in that file")
        sections = _read_sections(given.last("file"))
        for setting, values in given.values.items():
            for section in sections if setting in ("size", "directory", "path") else sections[:1]:
                section.values[setting] = values + section.all(setting)
    _check_alike(sections)
    job = Settings()
    for name, (setting, pattern) in _VARIABLES.items():
        if os.environ.get(name):
            job.add_parameter(setting, pattern, os.environ[name])
    for section in reversed(sections):
        for setting, values in section.values.items():
            job.values[setting] = job.all(setting) + values
    if "help" not in job and "version" not in job:
        _check_variables()
    return sections, job


def _check_variables() -> None:
    """Refuse the variables that stand for a parameter which ``--mca`` refuses."""
    for name in filter(os.environ.get, os.environ.keys() - _VARIABLES.keys()):
        who, _, parameter = name.partition("_MCA_")
        if who in ("OMPI", "PRTE") and _REFUSED_PARAMETERS.match(parameter):
            raise refusal(f"the variable {name}", "unset it, and see mpiexec --help")


def _check_alike(sections: list[Section]) -> None:
    """Refuse programs that differ in what ucomm can set only for a whole job."""
    for setting in ("map-by", "rank-by", "bind-to", "ppn"):
        given = {tuple(v for v in each.all(setting) if not v.startswith(":")) for each in sections}
        if len(given - {()}) > 1:
            raise refusal(f"a different -{setting} for each program", "give one for the job")
    if len({tuple(each.all("own passed")) for each in sections}) > 1:
        raise refusal("-envall, -envnone or -envlist for one program", "use their -genv forms")


def _split(words: list[str]) -> list[Section]:
    parts: list[list[str]] = [[]]
    for word in words:
        if word == ":":
            parts.append([])
        else:
            parts[-1].append(word)
    return [Section(part) for part in parts]


def _read_sections(path: str) -> list[Section]:
    """Read a file that has the options and the command of an app context on each line."""
    import shlex

    from ucomm.bootstrap.launcher.hostfile import read_lines

    sections = []
    for number, line in enumerate(read_lines(path, "file of programs"), 1):
        try:
            words = shlex.split(line, comments=True)
            sections += [each for each in _split(words) if each.command or each.values]
            if any("file" in each for each in sections):
                raise ConfigError("it cannot name another file of programs")
        except (ValueError, ConfigError) as error:
            raise ConfigError(f"{path}, line {number}: {error}") from None
    if not sections:
        raise ConfigError(f"{path!r} names no program")
    return sections


def exported(items: list[str]) -> dict[str, str]:
    """The variables that ``NAME=VALUE``, ``NAME`` and ``PREFIX*`` stand for."""
    variables = {}
    for item in items:
        name, equals, value = item.partition("=")
        if not name:
            raise ConfigError(f"the variable {item!r} has no name")
        if equals:
            variables[name] = value
        elif name.endswith("*"):
            variables |= {key: os.environ[key] for key in os.environ if key.startswith(name[:-1])}
        elif name in os.environ:
            variables[name] = os.environ[name]
        else:
            print_error(f"mpiexec: {name} is not set, so it is not passed on")
    return variables


def count(what: str, text: str, things: str = "ranks") -> int:
    """The value of an option that counts something."""
    if not 1 <= parse_natural(text) <= MAX_RANKS:
        raise ConfigError(f"{what} needs a number of {things} from 1 to {MAX_RANKS}, not {text!r}")
    return int(text)


def keyword(option: str, word: str, known: tuple[str, ...]) -> str:
    """The known word that ``word`` stands for. Open MPI takes any case, and abbreviations."""
    lower = word.lower()
    matches = [lower] if lower in known else [each for each in known if each.startswith(lower)]
    if len(matches) != 1:
        raise refusal(f"{word!r} in {option}", f"it takes {', '.join(known)}")
    return matches[0]


def refusal(what: str, advice: str = "see mpiexec --help") -> ConfigError:
    return ConfigError(f"ucomm's mpiexec cannot obey {what}; {advice}")
