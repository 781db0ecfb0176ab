"""The description of a job: its programs, hosts and launch options.

To run one: ``Launcher(JobSpec([AppContext(command, 4)])).run()``. These are plain classes, because
importing dataclasses or typing would delay every job.
"""

from ucomm.bootstrap.launcher.output import OutputStyle

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ucomm.profiling.report.collector import Collector

DEFAULT_GRACE_SECONDS = 3.0
MAX_RANKS = 1 << 16


class AppContext:
    """A command that ``size`` consecutive ranks run: one program of an MPMD job.

    A command without a slash is looked up in the ranks' PATH.
    """

    def __init__(
        self,
        command: list[str],
        size: int,
        variables: dict[str, str] | None = None,
        directory: str | None = None,
    ) -> None:
        self.command = command
        self.size = size
        self.variables = variables or {}
        self.directory = directory  # None is the launcher's


class Host:
    """A host with room for ``slots`` consecutive ranks, or ``max_slots`` if oversubscribed."""

    def __init__(
        self, name: str, slots: int = 1, max_slots: int = MAX_RANKS, *, is_counted: bool = True
    ) -> None:
        self.name = name  # as ssh takes it, so perhaps with "user@"
        self.slots = slots
        self.max_slots = max_slots
        self.is_counted = is_counted  # false if it was listed by its name alone


class Binding:
    """How the ranks of a host are bound to CPUs.

    ``policy`` is that of ``--bind``. With a ``unit``, such as "core" or "package", each rank gets
    ``width`` of those instead. The ranks are then divided evenly among the units ``within``, or
    fill them with ``per_unit`` each. ``cores`` are the indices of the only cores to use.
    """

    def __init__(
        self,
        policy: str = "auto",
        *,
        unit: str = "",
        width: int = 1,
        within: str = "node",
        per_unit: int = 0,
        cores: list[int] | None = None,
        report: bool = False,
    ) -> None:
        self.policy = policy
        self.unit = unit
        self.width = width
        self.within = within
        self.per_unit = per_unit
        self.cores = cores
        self.report = report  # whether each rank's CPUs are written to its stderr


class JobSpec:
    """Everything that a launcher needs to know of a job.

    The ranks are numbered through ``programs``, and fill ``hosts`` in order. Without hosts, all run
    here. A host may be listed more than once. Every rank gets ``variables``, but those of its
    program take precedence.

    ``gpus`` are this host's devices, as CUDA names them. With ``gpu_request`` instead, which is
    "all" or numbers such as "0,2", each host finds its own. ``ssh`` is the command line that logs
    in to other hosts, ``python`` runs ucomm there, and ``store`` is where the store listens.
    With ``exports_all``, those hosts get each variable of the launcher that their login lacks;
    with ``overrides_login``, also the others, unless they describe the host or the account.
    The job is ended after ``timeout`` seconds, unless that is 0.
    """

    def __init__(
        self,
        programs: list[AppContext],
        *,
        hosts: list[Host] | None = None,
        variables: dict[str, str] | None = None,
        exports_all: bool = False,
        overrides_login: bool = False,
        output: OutputStyle | None = None,
        bind: Binding | None = None,
        timeout: int = 0,
        grace: float = DEFAULT_GRACE_SECONDS,
        gpus: list[str] | None = None,
        gpu_request: str = "",
        keep_going: bool = False,
        ssh: str = "",
        python: str = "",
        store: str = "",
    ) -> None:
        self.programs = programs
        self.hosts = hosts or []
        self.variables = variables or {}
        self.exports_all = exports_all
        self.overrides_login = overrides_login
        self.output = output or OutputStyle()
        self.bind = bind or Binding()
        self.timeout = timeout
        self.grace = grace
        self.gpus = gpus or []
        self.gpu_request = gpu_request
        self.keep_going = keep_going
        self.ssh = ssh
        self.python = python
        self.store = store
        self.collector: Collector | None = None  # runs in the process that serves the store

    @property
    def size(self) -> int:
        return sum(program.size for program in self.programs)

    def program_index(self, rank: int) -> int:
        """The index of the program that a rank runs, which is its MPI_APPNUM."""
        for index, program in enumerate(self.programs):
            rank -= program.size
            if rank < 0:
                return index
        raise IndexError("a rank beyond the job's size")

    def visible_gpus(self, local_rank: int) -> str:
        """The CUDA_VISIBLE_DEVICES of a rank: its own GPU, and then the others.

        The others stay visible because CUDA IPC needs them.
        """
        own = local_rank % len(self.gpus)
        return ",".join(dict.fromkeys(self.gpus[own:] + self.gpus[:own]))
