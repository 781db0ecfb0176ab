"""What the measurements need from a communication library."""

from collections.abc import Mapping
from timeit import Timer
from typing import Protocol

from bench.cases import Case
from bench.workloads import Array, Workload


def compile_call(statement: str, **names: object) -> Timer:
    """Put a statement in the one timing loop.

    A statement rather than a function, because a Python frame would cost a good part of the
    fastest calls.
    """
    return Timer(statement, globals=names)


class Library(Protocol):
    """One rank's connection to the job."""

    rank: int
    size: int

    def barrier(self) -> None:
        """Wait for every rank."""

    def maxima(self, values: Array) -> Array:
        """The greatest of the ranks' values, element by element."""

    def calls(self, case: Case, work: Workload) -> Mapping[str, Timer]:
        """The ways to do an operation, by name. The name is empty if there is only one."""

    def end_case(self) -> None:
        """Free what `calls` has made."""

    def call_counts(self, operation: str) -> Mapping[str, int]:
        """How often each of the operation's algorithms has run, if the library says."""

    def algorithms(self, operation: str) -> list[str]:
        """The algorithms that can be forced."""

    def force(self, operation: str, algorithm: str | None) -> None:
        """Force one of `algorithms`, or with `None` let the library choose."""
