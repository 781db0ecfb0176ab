import numpy as np
from numpy.typing import NDArray

def split(memory: NDArray[np.uint8], count: int) -> list[NDArray[np.uint8]]: ...
