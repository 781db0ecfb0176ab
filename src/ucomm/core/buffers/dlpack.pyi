from typing import Any, final

from numpy.typing import NDArray

@final
class ImportedTensor: ...

def borrow_capsule(capsule: object, exporter: object) -> tuple[NDArray[Any], bool]: ...
