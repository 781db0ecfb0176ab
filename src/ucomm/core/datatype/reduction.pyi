from collections.abc import Iterable

from _typeshed import ReadableBuffer, WriteableBuffer

DTYPE_NAMES: tuple[str, ...]
OP_NAMES: tuple[str, ...]

def variants() -> tuple[str, ...]: ...
def active_variant() -> str: ...
def use_variant(name: str) -> None: ...
def reduce_buffers(
    op: str,
    dtype: str,
    target: WriteableBuffer,
    sources: Iterable[ReadableBuffer],
    *,
    mirror: WriteableBuffer | None = None,
    divisor: int = 1,
) -> None: ...
