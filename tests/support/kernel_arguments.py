"""Packs the arguments of the GPU kernels."""

import struct

MAX_REDUCTIONS, MOST_ADDRESSES = 80, 384


def padded(values, length):
    return [*values, *[0] * (length - len(values))]


def reduce_arguments(divisor, sources, targets, end_blocks, counts, addresses):
    return struct.pack(
        f"qiii{MAX_REDUCTIONS}I{MAX_REDUCTIONS}q{MOST_ADDRESSES}P",
        *(divisor, sources, targets, len(counts)),
        *padded(end_blocks, MAX_REDUCTIONS),
        *padded(counts, MAX_REDUCTIONS),
        *padded(addresses, MOST_ADDRESSES),
    )
