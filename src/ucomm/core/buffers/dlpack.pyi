from typing import Any

from numpy.typing import NDArray

def borrow_capsule(capsule: object, exporter: object) -> tuple[NDArray[Any], bool]: ...
