"""The engine. Its public part is put and get between any processes, with no communicator."""

TYPE_CHECKING = False  # importing typing would delay the launcher
if TYPE_CHECKING:
    from ucomm.core.remote import MemoryHandle, RemoteKey

__all__ = ["MemoryHandle", "RemoteKey"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'ucomm.core' has no attribute {name!r}")
    from ucomm.core import ucx_library

    ucx_library.load()
    from ucomm.core import remote

    return getattr(remote, name)
