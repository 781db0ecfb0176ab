"""Packs the arguments of the GPU kernels."""

import struct

MOST_FOLDS, MOST_ADDRESSES = 80, 384


def padded(values, length):
    return [*values, *[0] * (length - len(values))]


def fold_arguments(divisor, sources, targets, end_blocks, counts, addresses):
    return struct.pack(
        f"qiii{MOST_FOLDS}I{MOST_FOLDS}q{MOST_ADDRESSES}P",
        *(divisor, sources, targets, len(counts)),
        *padded(end_blocks, MOST_FOLDS),
        *padded(counts, MOST_FOLDS),
        *padded(addresses, MOST_ADDRESSES),
    )
