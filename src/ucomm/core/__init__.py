"""The engine. Its public part is put and get between any processes, with no communicator."""

TYPE_CHECKING = False  # importing typing would delay the launcher
if TYPE_CHECKING:
    from ucomm.core.rma.rkey import MemoryHandle, RemoteKey

__all__ = ["MemoryHandle", "RemoteKey"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'ucomm.core' has no attribute {name!r}")
    from ucomm.core.ucx import loader

    loader.load()
    from ucomm.core.rma import rkey

    return getattr(rkey, name)
