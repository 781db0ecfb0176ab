"""Allocators. Each takes a size, and gives memory that is freed once nothing refers to it."""

import collections
import contextlib
import dataclasses
import threading
import weakref

import stand_in
from stand_in import GRANULE

from cupy.cuda.stream import get_current_stream, working_stream


class OutOfMemoryError(MemoryError):
    pass


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id


class Memory:
    def __init__(self, ptr, device_id, free=lambda: None):
        self.ptr, self.device_id = ptr, device_id
        weakref.finalize(self, free).atexit = False


@dataclasses.dataclass(eq=False)
class _Chunk:
    arena: tuple
    """The device, and which stream may have the chunk next."""
    base: int
    whole: int
    """The size that was allocated at the base."""
    start: int
    size: int


class MemoryPool:
    """Freed memory goes to the next request on its stream, whatever is still queued.

    A request takes the smallest free chunk that will do, and leaves the rest of it to others.
    """

    def __init__(self):
        self._lock = threading.RLock()
        self._free = []
        self._dropped = collections.deque()  # the collector may run while the lock is held
        self._total = collections.Counter()

    def malloc(self, size):
        device, size = stand_in.current_device(), -(-size // GRANULE) * GRANULE
        arena = device, stand_in.stream_identity(working_stream())
        with self._lock:
            self._take_back()
            fitting = [free for free in self._free if free.arena == arena and free.size >= size]
            if fitting:
                chunk = min(reversed(fitting), key=lambda free: free.size)
                self._free.remove(chunk)
            else:
                chunk = self._new_chunk(arena, size)
            if chunk.size > size:
                rest = dataclasses.replace(chunk, start=chunk.start + size, size=chunk.size - size)
                self._free.append(rest)
                chunk.size = size
        return MemoryPointer(Memory(chunk.start, device, lambda: self._dropped.append(chunk)), 0)

    def _new_chunk(self, arena, size):
        """It does not start at its base, so that code which assumes so fails at once."""
        with stand_in.on_device(arena[0]):
            try:
                base = int(stand_in.call("cuMemAlloc", GRANULE + size))
            except MemoryError:
                self.free_all_blocks()
                base = int(stand_in.call("cuMemAlloc", GRANULE + size))
        self._total[arena[0]] += size
        return _Chunk(arena, base, size, base + GRANULE, size)

    def _take_back(self):
        while self._dropped:
            chunk = self._dropped.popleft()
            for free in [free for free in self._free if free.base == chunk.base]:
                if free.start + free.size == chunk.start or chunk.start + chunk.size == free.start:
                    self._free.remove(free)
                    chunk.start, chunk.size = min(chunk.start, free.start), chunk.size + free.size
            self._free.append(chunk)

    def free_all_blocks(self):
        """Those of the current device, unless a part of them is in use."""
        device = stand_in.current_device()
        with self._lock, stand_in.on_device(device):
            self._take_back()
            for chunk in list(self._free):
                if chunk.arena[0] == device and chunk.size == chunk.whole:
                    self._free.remove(chunk)
                    self._total[device] -= chunk.size
                    stand_in.call("cuMemFree", chunk.base)
        stand_in.Block.free_unused()  # the stand-in's own, for uploads

    def _leave_no_room(self):
        """For tests of a full device: what cannot be freed is withheld until a neighbour is."""
        with self._lock:
            self.free_all_blocks()
            for chunk in self._free:
                chunk.arena = chunk.arena[0], "withheld"

    def total_bytes(self):
        return self._total[stand_in.current_device()]

    def free_bytes(self):
        device = stand_in.current_device()
        with self._lock:
            self._take_back()
            return sum(chunk.size for chunk in self._free if chunk.arena[0] == device)

    def used_bytes(self):
        return self.total_bytes() - self.free_bytes()


def malloc_managed(size):
    """Unlike CuPy's it is cached, since freeing would wait for streams that tests hold."""
    device = stand_in.current_device()
    block = stand_in.Block(size, device, working_stream(), managed=True)
    memory = Memory(block.__array_interface__["data"][0], device)
    memory.block = block
    return MemoryPointer(memory, 0)


def malloc_async(size):
    """The driver's own stream-ordered memory, which has no IPC handle."""
    device, allocated_on = stand_in.current_device(), weakref.ref(get_current_stream())
    with stand_in.on_device(device):
        pointer = int(stand_in.call("cuMemAllocAsync", size, allocated_on().ptr))

    def free():
        with stand_in.on_device(device):
            stand_in.call("cuMemFreeAsync", pointer, (allocated_on() or get_current_stream()).ptr)

    return MemoryPointer(Memory(pointer, device, free), 0)


default_pool = MemoryPool()
stand_in.OTHER_CACHES.append(default_pool._leave_no_room)
_allocator = default_pool.malloc
_thread = threading.local()


def set_allocator(allocator):
    global _allocator
    _allocator = allocator


def get_allocator():
    return getattr(_thread, "allocator", None) or _allocator


@contextlib.contextmanager
def using_allocator(allocator):
    """For this thread alone."""
    previous, _thread.allocator = getattr(_thread, "allocator", None), allocator
    try:
        yield
    finally:
        _thread.allocator = previous
