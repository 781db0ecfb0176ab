import ctypes
import types

import stand_in

from cupy.cuda import memory as memory
from cupy.cuda.device import Device as Device
from cupy.cuda.memory import MemoryPool as MemoryPool
from cupy.cuda.memory import get_allocator as get_allocator
from cupy.cuda.memory import malloc_async as malloc_async
from cupy.cuda.memory import malloc_managed as malloc_managed
from cupy.cuda.memory import set_allocator as set_allocator
from cupy.cuda.memory import using_allocator as using_allocator
from cupy.cuda.stream import Event as Event
from cupy.cuda.stream import ExternalStream as ExternalStream
from cupy.cuda.stream import Graph as Graph
from cupy.cuda.stream import Stream as Stream
from cupy.cuda.stream import get_current_stream as get_current_stream

runtime = types.SimpleNamespace(
    getDevice=stand_in.current_device,
    getDeviceCount=stand_in.device_count,
    deviceSynchronize=lambda: Device().synchronize(),
    streamCaptureModeGlobal=0,
    streamCaptureModeThreadLocal=1,
    streamCaptureModeRelaxed=2,
)


def alloc_pinned_memory(size):
    """It is never freed."""
    with stand_in.on_device(stand_in.current_device()):
        return (ctypes.c_char * size).from_address(int(stand_in.call("cuMemHostAlloc", size, 1)))
