"""Transfers that take several messages: ``send_multi``'s lists of frames, and byte streams.

A list is a header, and a message for each large or device frame. The header holds a serial number,
the count, each frame's length (inverted if it is sent separately), and the small frames, aligned.
It is sent last, so the other frames are there when it arrives.
"""

import itertools
import os
import random
import struct
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ucomm.aio.exceptions import ConnectionLost, UCXExceedsLimitError
from ucomm.aio.peer_connection import Channel
from ucomm.aio.recv_queue import LOCK, GetBuffer, RecvTicket
from ucomm.aio.tags import Key, Kind, channel_of, context_of
from ucomm.aio.transport import (
    ProbedMessage,
    finish_output,
    host_bytes,
    is_on_device,
    pack_into,
    raw_input,
    size_of,
)
from ucomm.core.buffers.buffer import Buffer

_HEAD = struct.Struct("<qq")
_PACKED_BELOW = 16 << 10
_SHARED_BELOW = 64 << 10  # bytes of a header that its small frames may be views of
_ALIGNMENT = 16
_FEW_FRAMES = 1 << 20
_BYTES_PER_FRAME = 256  # of Python's objects, which count towards the limit where there are more

_random = random.Random()  # frames with forced tags share a context with other senders'
os.register_at_fork(after_in_child=_random.seed)


def _check_size(call: str, nbytes: int, limit: int) -> None:
    if nbytes > limit:
        raise UCXExceedsLimitError(
            f"{call}: the other side announces {nbytes} bytes, but max_message_size is {limit}. "
            "Nothing was allocated, and the message is still there."
        )


def with_size_limit(call: str, limit: int, allocate: GetBuffer | None = None) -> GetBuffer:
    """Wrap ``allocate``, by default one of host bytes, so that it refuses too large a message."""

    def get_buffer(message: ProbedMessage) -> Buffer:
        _check_size(call, message.nbytes, limit)
        return host_bytes(message.nbytes) if allocate is None else allocate(message)

    return get_buffer


def _offsets(lengths: Sequence[int]) -> list[int]:
    """Return each frame's offset in the header, followed by the header's size."""
    sizes = [_HEAD.size + 8 * len(lengths), *lengths]
    return list(itertools.accumulate(max(size, 0) + _ALIGNMENT - 1 & -_ALIGNMENT for size in sizes))


def _frame_key(key: Key, serial: int) -> Key:
    return context_of(channel_of(key[0]), Kind.FRAME), serial


def messages_for(frames: Sequence[Any], key: Key) -> list[tuple[int, int, Buffer]]:
    """Return the context id, tag and buffer of each message that carries a list of frames."""
    if not isinstance(frames, list | tuple):
        raise TypeError(f"send_multi takes a list or tuple of buffers, not {type(frames).__name__}")
    buffers = [raw_input(frame) for frame in frames]
    lengths = [
        ~size if (size := size_of(buffer)) >= _PACKED_BELOW or is_on_device(buffer) else size
        for buffer in buffers
    ]
    serial, offsets = _random.getrandbits(63), _offsets(lengths)
    header = bytearray(offsets[-1])
    struct.pack_into(f"<qq{len(lengths)}q", header, 0, serial, len(lengths), *lengths)
    messages = []
    for buffer, length, offset in zip(buffers, lengths, offsets, strict=False):
        if length < 0:
            messages.append((*_frame_key(key, serial), buffer))
        else:
            pack_into(header, offset, buffer)
    return [*messages, (*key, raw_input(np.frombuffer(header, np.uint8)))]


def _protocol_error(ticket: RecvTicket) -> ConnectionLost:
    """Abort the endpoint that has sent a malformed header, and return the error to raise."""
    if isinstance(ticket.channel, Channel):
        ticket.channel.release(abort=True)
    ticket.queue.pop_matched(ticket.key)
    return ConnectionLost(f"{ticket.call}: the other side has sent a malformed list of buffers")


def _read_header(
    ticket: RecvTicket, header: Any, limit: int
) -> tuple[int, Sequence[int], list[int]]:
    serial, count = _HEAD.unpack_from(header) if len(header) >= _HEAD.size else (-1, 0)
    if serial < 0 or not 0 <= count <= (len(header) - _HEAD.size) // 8:
        raise _protocol_error(ticket)
    if count > _FEW_FRAMES:
        _check_size(ticket.call, len(header) + count * _BYTES_PER_FRAME, limit)
    lengths = struct.unpack_from(f"<{count}q", header, _HEAD.size)
    offsets = _offsets(lengths)
    if offsets[-1] != len(header):
        raise _protocol_error(ticket)
    return serial, lengths, offsets


def _packed_frame(header: Any, offset: int, length: int) -> Any:
    """Return a frame of the header: a view, or a copy if a view would pin a large header."""
    frame = header[offset : offset + length]
    return frame if len(header) < _SHARED_BELOW else frame.copy()


async def receive_frames(ticket: RecvTicket, limit: int) -> list[Any]:
    """Receive a list of frames, as arrays of bytes."""

    def frame_buffer(announced: int, message: ProbedMessage) -> Buffer:
        if message.nbytes != announced:
            raise _protocol_error(ticket)
        return message.new_bytes()

    with ticket:
        first = await ticket.match(0, with_size_limit(ticket.call, limit))
        await ticket.wait_complete(first)
        header = first.result()
        serial, lengths, offsets = _read_header(ticket, header, limit)
        key = _frame_key(ticket.key, serial)
        sizes = [~length for length in lengths if length < 0]
        _check_size(ticket.call, first.nbytes + sum(sizes), limit)
        messages = []
        for index, size in enumerate(sizes):
            if (message := ticket.try_match(key, index, partial(frame_buffer, size))) is None:
                raise _protocol_error(ticket)
            messages.append(message)
        for message in messages:
            await ticket.wait_complete(message)
        separate = iter([ticket.result_of(each, ProbedMessage.new_bytes) for each in messages])
        frames = [
            next(separate) if length < 0 else _packed_frame(header, offset, length)
            for length, offset in zip(lengths, offsets, strict=False)
        ]
        with LOCK:
            ticket.queue.matched.pop(key, None)
            ticket.queue.pop_matched(ticket.key)
        return frames


async def fill_from_stream(ticket: RecvTicket, target: Buffer, limit: int) -> None:
    """Fill ``target`` from a byte stream.

    Nothing is consumed until enough has arrived, so cancelling loses no bytes. A message that is
    partly read stays queued, and ``consumed`` says how far.
    """
    with ticket:
        wanted, gathered = size_of(target), 0
        messages: list[ProbedMessage] = []
        while gathered < wanted:
            messages.append(await ticket.match(len(messages), with_size_limit(ticket.call, limit)))
            await ticket.wait_complete(messages[-1])
            gathered += messages[-1].nbytes - messages[-1].consumed
        offset = 0
        for message in messages:
            length = min(message.nbytes - message.consumed, wanted - offset)
            message.copy_range(message.consumed, length, target, offset)
            offset += length
            message.consumed += length
            if message.consumed == message.nbytes:
                ticket.queue.pop_matched(ticket.key)
        finish_output(target)
