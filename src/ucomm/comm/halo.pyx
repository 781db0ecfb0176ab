"""The halo exchange, which fills the ghost cells of a grid from its neighbours.

A stencil code exchanges the same faces at every step, so they are planned once for each shape.

The two faces across the last axis take a few bytes of every row, and mostly share their cache
lines. So one pass copies both into a staging array, and one pass copies both ghosts back.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcpy

from ucomm.collectives.base.free_list cimport FreeList, new_free_list, take_from
from ucomm.collectives.base.signature cimport HALO_EXCHANGE
from ucomm.collectives.calls.peers cimport Neighbors, open_exchange
from ucomm.collectives.tasks.request cimport (
    Exchange, copy_view, incoming, outgoing, release_blocks)
from ucomm.collectives.tasks.team cimport Team
from ucomm.core.buffers.buffer cimport Buffer, as_output, require_intact
from ucomm.core.buffers.serialize cimport does_not_fit
from ucomm.core.datatype.layout cimport Layout, pack, strided_layout, unpack
from ucomm.core.datatype.view cimport BufferView

import numpy as np

from ucomm._util.arguments import as_integer, as_integers
from ucomm._util.caches import remember

cnp.import_array()

cdef enum:
    CACHED_PLANS = 32
    CACHE_LINE = 64
    MOST_STAGED = 4194304  # bytes of one face


cdef inline void move_block(BufferView* view, const char* base) noexcept:
    view.data = <char*>(<size_t>base + <size_t>view.data)  # as integers, since it may be negative


@cython.final
cdef class FacePair:
    """Two faces of the array, interleaved row by row."""

    cdef Layout layout
    cdef int64_t offset


@cython.final
cdef class HaloPlan:
    """The blocks of a halo exchange, for any array of one shape, dtype and strides."""

    cdef Neighbors neighbors
    cdef bytes views  # with their data as offsets into the array, or into the staging array
    cdef list layouts
    cdef list ghosts  # the index of each face that is filled
    cdef uint32_t detail  # of the signature
    cdef FacePair sent  # None unless the last two transfers are staged
    cdef FacePair received


@cython.final
cdef class Halo(Exchange):
    """The task of one halo exchange."""

    cdef HaloPlan faces
    cdef cnp.ndarray staging

    cdef object finalize(self):
        cdef const BufferView* planned = (
            <const BufferView*><const char*>self.faces.views + self.state.sends)
        cdef FacePair pair = self.faces.received
        cdef Buffer grid = <Buffer>self.target
        cdef BufferView* view
        cdef int index
        self.raise_failure()
        for index in range(self.state.receives):
            view = incoming(self, index)
            if view.owns_data:
                raise does_not_fit(f"halo_exchange, face from rank {view.peer}", &view.descriptor,
                                   &planned[index].descriptor)
        require_intact(&grid.view)
        if pair is not None:
            unpack(grid.view.data + pair.offset, pair.layout.node, 0,
                   self.staging.data + pair.layout.nbytes, pair.layout.nbytes)
        if grid.original is not None:  # the caller may have written the interior meanwhile
            for face in self.faces.ghosts:
                grid.original[face] = grid.array[face]
        return grid.source


cdef FreeList halos = new_free_list(Halo, release_blocks)


cdef bint is_worth_staging(Buffer array, list transfers, list widths, bint corners) except -1:
    cdef int axis = len(widths) - 1
    if corners or axis < 1 or not widths[
            axis] or len(transfers) < 2 or array.device_buffer is not None:
        return False
    last = transfers[len(transfers) - 1]
    cdef Buffer face = array.cut(last.send)
    # With both neighbours there, the last two transfers are down and up this axis.
    return (
        last.send[axis] != last.receive[axis] and None not in (last.source, last.dest)
        and 0 < widths[axis] * array.array.strides[axis] < CACHE_LINE
        and 0 < face.view.descriptor.nbytes <= MOST_STAGED)


cdef FacePair pair_up(Buffer array, int axis, first_index, second_index):
    cdef Buffer first = array.cut(first_index)
    cdef Buffer second = array.cut(second_index)
    cdef cnp.ndarray shape = np.insert(np.shape(first.array), axis, 2)
    cdef cnp.ndarray strides = np.insert(
        (<object>array.array).strides, axis, second.view.data - first.view.data)
    cdef FacePair pair = FacePair.__new__(FacePair)
    pair.offset = first.view.data - array.view.data
    pair.layout = strided_layout(
        len(shape), <int64_t*>shape.data, <int64_t*>strides.data, cnp.PyArray_ITEMSIZE(array.array))
    return pair


cdef int add_face(HaloPlan plan, Exchange model, int index, bint sent, Buffer whole, key) except -1:
    cdef Buffer face = whole.cut(key)
    plan.layouts.append(face.layout)
    face.view.data = <char*>(<size_t>face.view.data - <size_t>whole.view.data)
    copy_view(outgoing(model, index) if sent else incoming(model, index), &face.view)
    return 0


cdef HaloPlan plan_halo(Team team, grid, Buffer array, width, bint corners):
    cdef list transfers = grid.halo_transfers(np.shape(array.array), width, corners)
    cdef list widths = np.broadcast_to(width, len(grid.dims)).tolist()
    cdef HaloPlan plan = HaloPlan.__new__(HaloPlan)
    cdef Exchange model = Exchange.__new__(Exchange)
    cdef int direct = len(transfers)
    cdef int axis = len(widths) - 1
    cdef Buffer staging
    cdef cnp.ndarray shape
    cdef int index
    plan.neighbors = Neighbors(
        [transfer.dest for transfer in transfers], [transfer.source for transfer in transfers],
        3 ** len(grid.dims) if corners else 2 * len(grid.dims))
    plan.layouts = []
    plan.ghosts = [transfer.receive for transfer in transfers if transfer.source is not None]
    plan.detail = hash((*widths, corners)) & 0xffffffff
    open_exchange(model, team, HALO_EXCHANGE, -1, plan.neighbors)
    if array.array.ndim < 32 and is_worth_staging(array, transfers, widths, corners):
        direct -= 2
        down, up = transfers[direct], transfers[direct + 1]
        plan.sent = pair_up(array, axis, down.send, up.send)
        plan.received = pair_up(array, axis, down.receive, up.receive)
        shape = np.insert(np.shape(array.array[down.send]), [0, axis], 2)
        staging = array.new_like(len(shape), <int64_t*>shape.data)
        for index in range(2):
            place = tuple([slice(None) for _ in range(axis)] + [index])
            add_face(plan, model, direct + index, True, staging, (0, *place))
            add_face(plan, model, direct + index, False, staging, (1, *place))
    for index in range(direct):
        add_face(plan, model, index, True, array, transfers[index].send)
        add_face(plan, model, index, False, array, transfers[index].receive)
    plan.views = (<char*>model.state.views)[:model.state.capacity * sizeof(BufferView)]
    return plan


cdef inline bint is_exact(width) noexcept:
    """Whether an argument can be a cache key. A tensor may change, and 1.0 would pass for 1."""
    if type(width) is not tuple:
        return type(width) is int
    for item in <tuple>width:
        if type(item) is not int:
            return False
    return True


cdef HaloPlan cached_plan(Team team, grid, dict plans, Buffer array, width, bint corners):
    cdef object view = array.array
    if not is_exact(width):
        width = tuple(as_integers(width, "halo_exchange", "width")) if np.iterable(width) else (
            as_integer(width, "halo_exchange", "width"))
    key = (view.shape, view.strides, view.dtype, array.view.descriptor.dtype, width, corners,
           array.view.descriptor.flags)
    cdef HaloPlan plan = plans.get(key)
    if plan is None:
        plan = remember(plans, key, plan_halo(team, grid, array, width, corners), CACHED_PLANS)
    return plan


def init_halo_exchange(Team team not None, grid, dict plans, array, width, bint corners):
    """Return the task of ``halo_exchange``. ``plans`` holds the communicator's recent ones."""
    cdef Buffer target = as_output(array, "grid")
    cdef HaloPlan plan = cached_plan(team, grid, plans, target, width, corners)
    cdef Halo request = <Halo>take_from(halos)
    open_exchange(request, team, HALO_EXCHANGE, -1, plan.neighbors)
    request.faces = plan
    request.target = target
    request.finalizes_early = target.original is not None or plan.sent is not None
    request.task.signature.detail = plan.detail
    memcpy(request.state.views, <const char*>plan.views, len(plan.views))

    cdef int count = request.state.sends
    cdef int direct = count
    cdef cnp.npy_intp staged_bytes
    if plan.sent is not None:
        direct -= 2
        staged_bytes = 2 * plan.sent.layout.nbytes
        request.staging = cnp.PyArray_EMPTY(1, &staged_bytes, cnp.NPY_UINT8, 0)
        pack(request.staging.data, target.view.data + plan.sent.offset, plan.sent.layout.node, 0,
             plan.sent.layout.nbytes)
    cdef char* base
    cdef int index
    for index in range(count):
        base = target.view.data if index < direct else request.staging.data
        move_block(&request.state.views[index], base)
        move_block(&request.state.views[count + index], base)
        request.state.views[index].mem_info = target.view.mem_info
        request.state.views[count + index].mem_info = target.view.mem_info
    return request
