"""What is measured, and the figure to reach. Adding a case needs only a line here."""

from dataclasses import dataclass
from typing import Literal

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

Method = Literal["time", "startup", "example", "idle", "memory"]


@dataclass(frozen=True)
class Case:
    """One operation of `workloads.py` at one size and rank count."""

    operation: str
    nbytes: int  # per peer, where each peer gets its own part
    ranks: int
    target: float | None = None  # the best peer's time over ours
    method: Method = "time"
    dtype: str = "float32"
    nonblocking: bool = False  # started, then waited for at once
    fresh: bool = False  # the inputs are rewritten before every call
    count: int = 0  # of the requests, communicators or messages in a scaling case; or partitions
    transport: str = "shm"

    @property
    def name(self) -> str:
        """The name in tables and for `--cases`, such as `allreduce-4KiB`."""
        words = [
            self.method if self.method in ("idle", "memory") else "",
            f"i{self.operation}" if self.nonblocking else self.operation,
            str(self.count or ""),
            size_label(self.nbytes) if self.nbytes else "",
            self.dtype if self.dtype != "float32" else "",
            "fresh" if self.fresh else "",
        ]
        return "-".join(filter(None, words))


def size_label(nbytes: int) -> str:
    """A byte count in the largest unit that divides it."""
    for unit, label in (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB"):
        if nbytes % unit == 0:
            return f"{nbytes // unit}{label}"
    return f"{nbytes}B"


# Figures with an upper limit in place of a ratio, each with its unit.
LIMITS = {"CPU share": (5, "%"), "wake-up delay": (1000, "µs"), "extra memory": (64, "MiB")}
FRONT_SECONDS = 0.15e-6  # that a call through ucomm.MPI may cost more than one of ucomm's own
DICT_TARGETS = {"send": 3, "pkl5": 1}  # the best peer's time that way, over ours with `send`

_ALLREDUCE_TARGETS = {8: 4, 4 * KIB: 4, 256 * KIB: 1.2, 4 * MIB: 1.5, 64 * MIB: 1.5}
_EXCHANGES = ("bcast", "allgather", "alltoall", "neighbor_alltoall")


def _collectives(ranks: int) -> list[Case]:
    return [
        *(
            Case("allreduce", nbytes, ranks, target if ranks == 2 else 1.3)
            for nbytes, target in _ALLREDUCE_TARGETS.items()
        ),
        *(Case(operation, 8, ranks, 2.5) for operation in _EXCHANGES),
        *(Case(operation, MIB, ranks, 1.0) for operation in (*_EXCHANGES, "reduce_scatter")),
        Case("alltoallv", 16 * KIB, ranks, 1.2),
        Case("alltoallw", MIB, ranks, 1.2, dtype="float64"),
        Case("halo_exchange", 8 * KIB, ranks, 1.5, dtype="float64"),
    ]


def gradient_cases(ranks: int) -> list[Case]:
    """Many arrays in one call. The size is that of the largest."""
    return [Case("gradients", nbytes, ranks, 2) for nbytes in (16 * KIB, 256 * KIB)]


# What the mpi4py program on ucomm is judged by, besides the other cases of 8 B.
FRONT_CASES = [
    Case("barrier", 0, 2),
    Case("barrier", 0, 2, nonblocking=True),
    *(
        Case(operation, 8, 2, nonblocking=True)
        for operation in ("oneway", "allreduce", "bcast", "allgather", "alltoall")
    ),
    Case("send_dict", 16 * MIB, 2),
]

SCALING = {"requests": 1000, "communicators": 50, "unexpected": 1000}
SCALING_CASES = [
    Case(operation, 0, 2, count=factor * count)
    for operation, count in SCALING.items()
    for factor in (1, 10)
]

# Few large partitions, and many small ones. The size is that of the whole message.
PARTITIONED_CASES = [
    Case("partitioned", nbytes, 2, count=count)
    for count, nbytes in ((4, 32), (4, 4 * MIB), (64, 4 * MIB), (1024, 64 * KIB), (4096, 4 * MIB))
]

EXAMPLES = ("train", "heat", "fft", "sort")


def example_cases(ranks: int) -> list[Case]:
    """The programs in `examples/` that have mpi4py versions in `bench/examples/`."""
    return [Case(name, 0, ranks, method="example") for name in EXAMPLES]


CASES = [
    Case("oneway", 8, 2, 2.5),
    Case("oneway", 64 * KIB, 2, 0.95),
    Case("oneway", 4 * MIB, 2, 0.95),
    *_collectives(2),
    *gradient_cases(2),
    *FRONT_CASES,
    *PARTITIONED_CASES,
    *(
        Case(f"{operation}{flavor}", nbytes, 2, None if flavor else target, dtype="int64")
        for flavor in ("", "_existing")
        for nbytes, target in ((8, 2), (4 * MIB, 0.95))
        for operation in ("put", "get", "fetch_and_op")[: 3 if nbytes == 8 else 2]
    ),
    *_collectives(4),
    *gradient_cases(4),
    Case("startup", 0, 4, 1.0, method="startup"),
    Case("recv", 8, 2, method="idle"),
    Case("barrier", 0, 2, method="idle"),
    Case("allreduce_in_place", GIB, 2, method="memory"),
    Case("alltoallw", GIB // 2, 2, method="memory", dtype="float64"),
]

_SWEPT = ("allreduce", "reduce", "scan", "reduce_scatter", "gather", "scatter", "alltoallv")
_SWEPT_SIZES = (8, 64, 256, *(KIB << shift for shift in range(0, 13, 2)))


def algorithm_cases(ranks: int) -> list[Case]:
    """The sweep on which `--algorithms` forces each algorithm."""
    return [
        Case("barrier", 0, ranks),
        *(Case(name, nbytes, ranks) for name in (*_SWEPT, *_EXCHANGES) for nbytes in _SWEPT_SIZES),
        *(Case("alltoallw", nbytes, ranks) for nbytes in _SWEPT_SIZES if nbytes >= 16 * KIB),
    ]
