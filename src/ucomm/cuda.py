"""What this process can do with CUDA. Device arrays themselves go to the ordinary calls."""

from ucomm.core.ucx import loader
from ucomm.errors import Error

__all__ = ["available"]


def available() -> bool:
    """Whether calls take device arrays: the packages, a driver and a GPU are all there.

    This makes no CUDA context. If it is False, passing a device array says what is missing.
    """
    try:
        loader.load()
        from ucomm.core.cuda import driver

        driver.load()
    except Error:
        return False
    return True
