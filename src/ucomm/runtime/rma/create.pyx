"""Creates a window, for both APIs: the ranks learn of each other's memory, and how to reach it.

``wrap`` turns the finished state into the API's window. ``owner`` is the program's object whose
memory an array is. A ``disp_unit`` of None stands for the size of an item. A window is
*direct* if every rank maps all of its memory, so that an access needs no message.
"""

from libc.stdint cimport int64_t
from libc.string cimport strcmp

from ucomm.collectives.base.signature cimport ALLGATHER, WINDOW
from ucomm.collectives.calls.exchanges cimport gather_payloads
from ucomm.collectives.tasks.composite cimport new_composite
from ucomm.collectives.tasks.request cimport Collective
from ucomm.collectives.tasks.team cimport SET_UP, Team
from ucomm.core.buffers.buffer cimport Buffer, as_buffer, as_output, cuda_backend, type_fingerprint
from ucomm.core.datatype.view cimport is_plain_run
from ucomm.core.rma.state cimport Locks, Target, locks_bytes
from ucomm.core.rma.window cimport WinMemory
from ucomm.core.sys.interrupts cimport despite_interrupt
from ucomm.core.sys.shared_memory cimport SharedMemory
from ucomm.core.transport.context_ids cimport COLLECTIVE_BIT
from ucomm.core.worker.request cimport NEVER
from ucomm.core.worker.worker cimport require_endpoint
from ucomm.runtime.rma.sync cimport flush
from ucomm.runtime.rma.window cimport WindowState

import functools
from contextlib import suppress

import numpy as np

from ucomm import errors
from ucomm.core.arrays.subclasses import plain_view
from ucomm.core.buffers.alloc import checked_shape, plain_dtype, zeroed_pages
from ucomm.core.rma import ucx_rma
from ucomm.core.sys.interrupts import WeakMembers
from ucomm.runtime import finalize
from ucomm.runtime.rma.window_layout import WinInfo, place_in_segment

cdef object live_states = WeakMembers()


@finalize.at_finalize
def _free_all():
    """Free the remaining windows at exit, so that each is served until all ranks have finished."""
    cdef WindowState state
    for state in live_states:
        if state.freeing is None and not state.rma.engine.leaving:
            with suppress(errors.Error):
                state.rma.closing = True  # to daemon threads
                flush(state, "the flush at exit", -1, NEVER)
            state.free_in_background()


cdef Buffer parse_exposed(array, str call):
    """Parse an array that other ranks will access, and wait for the work queued on it."""
    cdef Buffer buffer = as_output(plain_view(array), f"{call}: the array")
    buffer.source = array
    if buffer.original is not None:
        raise ValueError(
            f"{call}: other ranks cannot reach an array in a foreign byte order, or records with "
            "gaps between their fields; pass a plain copy")
    if buffer.device_buffer is not None:
        cuda_backend().wait_for(buffer)
    return buffer


cdef int64_t attach(WindowState state, array, owner) except -1:
    """Expose an array in a dynamic window, and return its address."""
    cdef Buffer buffer = parse_exposed(array, "attach")
    cdef int64_t address = <int64_t>buffer.view.data
    if buffer.view.layout != NULL:
        raise ValueError("attach: the array must be C-contiguous, since addresses name its items")
    state.memory.attach(buffer, address, owner)
    return address


cdef int detach(WindowState state, array) except -1:
    cdef Buffer buffer = as_buffer(plain_view(array))
    if not state.dynamic or buffer is None or (
            <int64_t>buffer.view.data not in state.memory.attachments):
        raise ValueError("detach: that is not an array that was attached to this window")
    return state.memory.detach_at(<int64_t>buffer.view.data)


cdef object info_of(Buffer buffer, shape, disp_unit):
    dtype = buffer.array.dtype
    return WinInfo(shape, dtype, buffer.view.descriptor.dtype, type_fingerprint(buffer),
                   dtype.itemsize if disp_unit is None else disp_unit)


cdef Collective create_window(Team team, array, owner, disp_unit, wrap):
    cdef Buffer own = parse_exposed(np.empty(0, np.uint8) if array is None else array, "window")
    info = info_of(own, (<object>own.array).shape, disp_unit)
    return new_composite(team, WINDOW, -1, create(team, "create", info, own, owner, wrap))


cdef Collective allocate_window(
        Team team, shape, dtype, bint shared, disp_unit, wrap, alignment=1):
    dtype = plain_dtype("allocate_window", dtype)
    shape = checked_shape("allocate_window", shape, dtype)
    info = info_of(as_buffer(np.empty(0, dtype)), shape, disp_unit)._replace(alignment=alignment)
    flavor = "shared" if shared else "allocate"
    return new_composite(team, WINDOW, -1, create(team, flavor, info, None, None, wrap))


cdef Collective create_dynamic_window(Team team, wrap):
    info = info_of(as_buffer(np.empty(0, np.uint8)), (0,), None)
    return new_composite(team, WINDOW, -1, create(team, "dynamic", info, None, None, wrap))


cdef Collective allgather(Team team, value):
    return despite_interrupt(lambda: gather_payloads(team, WINDOW, ALLGATHER, value, -1))


cdef bint uses_shared_memory(Team team) except -1:
    cdef int rank
    if len(set(team.hosts)) > 1:
        return False
    for rank in range(team.queue.size):
        require_endpoint(team.worker, team.queue.peers[rank])
        if rank != team.queue.rank and strcmp(team.queue.peers[rank].transport, "shm") != 0:
            return False
    return True


cdef int raise_first_problem(list outcomes, str call) except -1:
    for rank, outcome in enumerate(outcomes):
        if isinstance(outcome, Exception):
            raise type(outcome)(f"{call}: on rank {rank}: {outcome}")
    return 0


def create(Team team, str flavor, info, Buffer own, owner, wrap):
    """Yield the collectives that create a window, and return it."""
    cdef WindowState state = WindowState.__new__(WindowState)
    cdef bint allocates = flavor in ("allocate", "shared")
    call = {"create": "window", "dynamic": "dynamic_window"}.get(flavor, "allocate_window")
    offers = yield allgather(team, despite_interrupt(lambda: (
        team.job.contexts.new(), flavor, info, allocates and uses_shared_memory(team))))
    contexts, flavors, infos, could_be_direct = map(list, zip(*offers))
    for rank, theirs in enumerate(flavors):
        if theirs != flavors[0]:
            raise errors.MismatchError(
                f"{call}: rank 0 makes a window of flavor {flavors[0]!r}, but rank {rank} one of "
                f"flavor {theirs!r}")
    state.flavor, state.infos, state.item_models = flavor, infos, [None] * len(infos)
    state.dynamic = flavor == "dynamic"
    state.team = team.of_ranks(range(team.queue.size), contexts[0])
    state.team.segment_state = SET_UP  # so that its last barrier needs no Python at exit

    if flavor == "shared" or all(could_be_direct):
        problems = yield from share_memory(team, infos, state)
        if flavor == "shared":
            raise_first_problem(problems, call)
    cdef bint direct = all(could_be_direct) and state.segment is not None
    cdef WinMemory memory = WinMemory(
        team.worker, state.team.queue.context | COLLECTIVE_BIT, team.peer_indexes, team.queue.rank)
    memory.rma.dynamic = state.dynamic
    try:
        if allocates:
            own = as_buffer(state.views[team.queue.rank] if state.segment is not None else (
                despite_interrupt(lambda: zeroed_pages(info.shape, info.dtype))))
        key = expose(memory, state, own, owner, direct)
    except (MemoryError, errors.TransportError) as error:
        key = error
    try:
        keys = yield allgather(team, key)
        raise_first_problem(keys, call)
    except errors.RankFailedError:
        state.memory, state.rma = memory, &memory.rma
        state.free_in_background()  # others may have their windows, and are served until they free
        raise
    except BaseException:
        memory.close()
        raise
    memory.kept.append(keys)
    for rank, key in enumerate(keys):
        if key and rank != team.queue.rank:
            memory.rma.targets[<int>rank].packed_key = <bytes>key
    state.memory, state.rma = memory, &memory.rma
    live_states.add(state)
    return wrap(state)


def share_memory(Team team, list infos, WindowState state):
    """Give the state one segment for its host, unless some rank cannot. Returns their problems."""
    local = [rank for rank, host in enumerate(team.hosts) if host == team.hosts[team.queue.rank]]
    offsets, nbytes = despite_interrupt(functools.partial(
        place_in_segment, [infos[rank] for rank in local], len(local) * locks_bytes(len(local)),
        adjoining=state.flavor == "shared"))
    segment = outcome = None
    try:
        if team.queue.rank == local[0]:
            segment = SharedMemory(nbytes)
            outcome = segment.identity
    except (MemoryError, OverflowError) as error:
        outcome = MemoryError(str(error))
    outcome = (yield allgather(team, outcome))[local[0]]
    try:
        if segment is None and not isinstance(outcome, Exception):
            segment = SharedMemory(nbytes, outcome)
    except MemoryError as error:
        outcome = error
    outcomes = yield allgather(team, outcome)
    if not any([isinstance(outcome, Exception) for outcome in outcomes]):
        state.segment = segment
        state.views = [None] * len(infos)
        for rank, offset in zip(local, offsets):
            state.views[rank] = np.ndarray(infos[rank].shape, infos[rank].dtype, segment, offset)
    return outcomes


cdef bytes expose(WinMemory memory, WindowState state, Buffer own, owner, bint direct):
    """Open the memory to the peers. Returns its remote key, or nothing if RDMA does not apply."""
    cdef Target* target
    cdef int size = memory.rma.size
    cdef int rank
    sizes = despite_interrupt(lambda: [info.nbytes for info in state.infos])
    for rank, info in enumerate(state.infos):
        target = &memory.rma.targets[rank]
        target.nbytes, target.itemsize = sizes[rank], info.dtype.itemsize
        target.count = target.nbytes // max(target.itemsize, 1)
        target.dtype, target.fingerprint = info.code, info.fingerprint
        if direct:
            target.data = as_buffer(state.views[rank]).view.data
            target.locks = <Locks*>((<SharedMemory>state.segment).data + rank * locks_bytes(size))
    state.own = own
    memory.kept.append(state.team)  # and with it the job
    if own is not None:
        memory.attach(own, 0, owner)
    memory.open(direct)
    if own is None or direct or size == 1 or not (
            is_plain_run(&own.view) and own.view.descriptor.nbytes):
        return b""
    try:
        registration = ucx_rma.Registration(
            memory.worker, <size_t>own.view.data, own.view.descriptor.nbytes)
    except (MemoryError, errors.TransportError):  # as under a low `ulimit -l`
        return b""
    memory.kept.append(registration)
    memory.takes_rdma = bool(registration.packed)
    return registration.packed
