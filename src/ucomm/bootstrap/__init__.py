"""Starts a job's ranks and lets them find each other, as Hydra and PMI do for MPICH.

From the bottom up: ``monitor`` tracks failures and deadlocks, ``store`` is the key-value server
that hosts it, ``wireup`` leads a process to its job's store, and ``launcher`` starts the processes.
They need only the standard library, so launchers start quickly and never load UCX.
"""

TYPE_CHECKING = False  # importing typing would delay the launcher
if TYPE_CHECKING:
    from ucomm.bootstrap.store.client import Store

__all__ = ["Store"]


def __getattr__(name: str) -> "type[Store]":
    if name != "Store":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ucomm.bootstrap.store.client import Store

    return Store


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
