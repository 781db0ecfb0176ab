"""How ranks are started and find each other. Uses the standard library only."""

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
