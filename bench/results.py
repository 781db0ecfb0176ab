"""The record that ranks hand to the driver, and the driver to the report."""

from dataclasses import dataclass, field
from typing import Any

from bench.cases import Case


@dataclass
class Measurement:
    """One job's samples of one figure."""

    case: Case
    figure: str  # "time", in seconds, or a key of `cases.LIMITS`, in the unit given there
    samples: list[float]
    right: bool  # whether every rank got the right result
    variant: str = ""  # the way of calling, or the forced algorithm
    algorithm: str = ""  # what ucomm's counters say ran
    distances: list[float] = field(default_factory=list)  # of the cores, for each sample
    contender: str = ""
    round: int = 0

    @property
    def label(self) -> str:
        """The contender, with the variant if there is one."""
        return f"{self.contender} ({self.variant})" if self.variant else self.contender

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Measurement":
        """The reverse of `dataclasses.asdict`."""
        return cls(**fields | {"case": Case(**fields["case"])})
