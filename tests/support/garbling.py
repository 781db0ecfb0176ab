"""Feeds a rank damaged message headers. It runs as a process, since the rank cannot leave."""

import os
import random
import struct
import sys
import time
from contextlib import suppress

import numpy as np

import ucomm
from support.forgery import CONTROL, CREDIT, ENVELOPE, FRAGMENT, GREETING, NOTICE, Forger

UINT8, FLOAT64, FOLLOWS, DISAGREED, ABANDONED = 5, 12, 4, 4, 9
WITNESS = 1  # the one peer that never misbehaves
ROOM = 600
EDGES = [0, 1, 2, 5, 6, 17, 127, 128, 254, 255]


def envelope(slot, nbytes, shape=None, dtype=UINT8, flags=0, tag=0, context=0, label=b""):
    shape = (nbytes,) if shape is None else shape
    descriptor = struct.pack(f"4BIq{len(shape)}q", 0, dtype, len(shape), flags, 0, nbytes, *shape)
    return struct.pack("iiQq", slot, slot, context, tag) + descriptor + label


def fragment(slot, length):
    return FRAGMENT, struct.pack("i", slot), bytes(length)


def control(slot, kind, value=0, data=b""):
    return CONTROL, struct.pack("iiq", slot, kind, value), data


def notice(slot, outcome, ranks=(1, 0), sequence=1):
    signature = struct.pack("qI4BiIqQ", 1, 0, 1, 0, FLOAT64, 2, -1, 0, 3, 4)
    return control(
        slot, NOTICE, 2 * slot, struct.pack("qqii", outcome, sequence, *ranks) + 2 * signature
    )


FAULTS = {
    "a cut envelope": lambda s: [(ENVELOPE, envelope(s, 8)[:30], bytes(8))],
    "a cut shape": lambda s: [(ENVELOPE, envelope(s, 8, (2, 2, 2))[:-4], bytes(8))],
    "a long label": lambda s: [(ENVELOPE, envelope(s, 8, tag=-5, label=bytes(1025)), bytes(8))],
    "a wildcard as a tag": lambda s: [(ENVELOPE, envelope(s, 8, tag=-1), bytes(8))],
    "more data than told": lambda s: [(ENVELOPE, envelope(s, 8), bytes(4000))],
    "a negative size": lambda s: [(ENVELOPE, envelope(s, -8), b"")],
    "a huge eager size": lambda s: [(ENVELOPE, envelope(s, 2**40), b"")],
    "a short rendezvous": lambda s: [(ENVELOPE, envelope(s, 500), bytes(100), True)],
    "a stream with data": lambda s: [(ENVELOPE, envelope(s, 8, flags=FOLLOWS), bytes(8))],
    "a stray fragment": lambda s: [fragment(s, 8)],
    "a long fragment": lambda s: [(ENVELOPE, envelope(s, 500), bytes(100)), fragment(s, 4000)],
    "a fragment left out": lambda s: [(ENVELOPE, envelope(s, 500), bytes(100))] * 2,
    "a fragment by rendezvous": lambda s: [
        (ENVELOPE, envelope(s, 500), bytes(100)),
        (*fragment(s, 400), True),
    ],
    "a cut control": lambda s: [(CONTROL, struct.pack("ii", s, CREDIT), b"")],
    "an unknown control": lambda s: [control(s, 77)],
    "credit never used": lambda s: [control(s, CREDIT, 2**62)],
    "a damaged address": lambda s: [control(s, GREETING, 0, b"\xff" * 100)],
    "a notice by rendezvous": lambda s: [(*notice(s, ABANDONED), True)],
    "a cut notice": lambda s: [control(s, NOTICE, 2 * s, bytes(20))],
    "a notice of success": lambda s: [notice(s, 1)],
    "a notice about a stranger": lambda s: [notice(s, DISAGREED, (1, 10**6))],
}


def well_formed(slot):
    return [
        [(ENVELOPE, envelope(slot, 48, (2, 3), FLOAT64), bytes(48))],
        [(ENVELOPE, envelope(slot, 500, tag=-9, label=b"key"), bytes(100)), fragment(slot, 400)],
        [(ENVELOPE, envelope(slot, 500), bytes(500), True)],
        [(ENVELOPE, envelope(slot, 0, context=2 * slot + 1, label=bytes(range(40))), b"")],
        [control(slot, CREDIT), (ENVELOPE, envelope(slot, 8), bytes(8))],
        [notice(slot, DISAGREED)],
        [notice(slot, 0)],
    ]


def damage(message, rng):
    """Change anything but the sender's slot, and the form that would have the data unpickled."""
    kind, header, data, *rendezvous = message
    parts = [bytearray(header), bytearray(data)]
    for _ in range(rng.randint(1, 3)):
        index = int(rng.random() < (0.7 if kind == CONTROL else 0.15))
        part, first = parts[index], 0 if index else 4
        if rng.random() < 0.15 or len(part) <= first:
            part[rng.randint(first, max(first, len(part))) :] = bytes(rng.choice([0, 1, 40, 2000]))
        else:
            position = rng.randrange(first, len(part))
            if (kind, index, position) != (ENVELOPE, 0, 24):
                part[position] = rng.choice(EDGES)
    return kind, *map(bytes, parts), *rendezvous


class Target:
    def __init__(self, size, one_host=True):
        self.forger = Forger(size, one_host)
        self.comm = self.forger.comm
        self.deliver([])  # so that the forger's own endpoint is paired with the witness's

    def deliver(self, messages):
        """Return once the rank has seen them, and has heard its good peer afterwards."""
        for message in [*messages, (ENVELOPE, envelope(WITNESS, 3), b"abc", True)]:
            self.forger.send(*message)
        assert self.finish(self.comm.irecv(WITNESS)).tobytes() == b"abc"

    def finish(self, request):
        deadline = time.monotonic() + 30
        while not request.test():
            assert time.monotonic() < deadline, request
            self.forger.progress()
        return request.wait()

    def try_case(self, slot, messages, posted, into_out):
        """Return what a receive from the peer gives: a value, an error, or None while it waits."""
        memory = np.full(3 * ROOM, 0xAB, np.uint8)
        out = memory[ROOM : 2 * ROOM] if into_out else None
        barrier = self.forger.comm_of([0, slot], slot).ibarrier()
        request = self.comm.irecv(slot, out=out) if posted else None
        self.deliver(messages)
        with suppress(ucomm.Error, UnicodeError):
            self.comm.probe(slot, block=False)
        request = request or self.comm.irecv(slot, out=out)
        self.deliver([])  # a rendezvous, which ends after any earlier one
        with suppress(ucomm.Error, MemoryError):
            barrier.test() and barrier.wait()
        try:
            return request.wait() if request.test() else None
        except Exception as error:
            return error
        finally:
            assert (memory[:ROOM] == 0xAB).all() and (memory[2 * ROOM :] == 0xAB).all()


def main(seed, count):
    rng = random.Random(seed)
    slots = iter(range(2, 10**6))
    target = Target(10 + 2 * len(FAULTS) + count)
    for case in range(3):
        slot = next(slots)
        result = target.try_case(slot, well_formed(slot)[case], True, False)
        assert result.nbytes == (48, 500, 500)[case] and not result.any(), result
    for name, fault in FAULTS.items():
        for posted in True, False:
            slot = next(slots)
            error = target.try_case(slot, fault(slot), posted, True)
            assert isinstance(error, ucomm.RankFailedError), (name, error)
            assert f"rank {slot} has sent a garbled message" in str(error), (name, error)
    for shape, dtype in ((10**6,), UINT8), ((1,), UINT8), ((2000,), 200), ((2**62, 4), UINT8):
        slot = next(slots)
        message = ENVELOPE, envelope(slot, 2000, shape, dtype), bytes(2000)
        error = target.try_case(slot, [message], True, False)
        assert isinstance(error, ucomm.TransportError) and "garbled" in str(error), error
    for slot in -1, 0, 10**6:
        target.deliver(
            [(ENVELOPE, envelope(slot, 8), bytes(8)), fragment(slot, 8), control(slot, 6)]
        )
    target.deliver([(kind, b"\1", b"") for kind in (ENVELOPE, FRAGMENT, CONTROL)])

    rejected = 0
    for slot, _ in zip(slots, range(count), strict=False):
        messages = rng.choice(well_formed(slot))
        index = rng.randrange(len(messages))
        messages[index] = damage(messages[index], rng)
        result = target.try_case(slot, messages, rng.random() < 0.5, rng.random() < 0.5)
        rejected += "garbled" in str(result)
    assert count / 10 < rejected < count, rejected
    print("survived", flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
