"""The functions of the CUDA back end that the layers below it call.

They cannot import it, so ``core.buffers.buffer.cuda_backend`` loads this module by name, with the
first device array.
"""

from ucomm.core.cuda.buffers import (
    buffer_of,
    call_on_device,
    copy,
    finished,
    fuse,
    gather_pieces,
    new_array,
    new_like,
    parse,
    pickle_apart_from,
    reduce,
    unpickle_pieces,
    wait_for,
)
from ucomm.core.cuda.driver import latest_failure
from ucomm.core.cuda.messages import start_delegates

__all__ = [
    "buffer_of",
    "call_on_device",
    "copy",
    "finished",
    "fuse",
    "gather_pieces",
    "latest_failure",
    "new_array",
    "new_like",
    "parse",
    "pickle_apart_from",
    "reduce",
    "start_delegates",
    "unpickle_pieces",
    "wait_for",
]
