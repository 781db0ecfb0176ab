/* SipHash-2-4 with 128 bits of output, for messages of whole little-endian words. */
#ifndef UCOMM_SIPHASH_H
#define UCOMM_SIPHASH_H

#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint64_t low, high;
} Bits128;

static inline uint64_t rotate_left(uint64_t word, int count)
{
    return word << count | word >> (64 - count);
}

static void sip_rounds(uint64_t v[4], int count)
{
    while (count--) {
        v[0] += v[1], v[1] = rotate_left(v[1], 13) ^ v[0], v[0] = rotate_left(v[0], 32);
        v[2] += v[3], v[3] = rotate_left(v[3], 16) ^ v[2];
        v[0] += v[3], v[3] = rotate_left(v[3], 21) ^ v[0];
        v[2] += v[1], v[1] = rotate_left(v[1], 17) ^ v[2], v[2] = rotate_left(v[2], 32);
    }
}

static Bits128 siphash(Bits128 key, const uint64_t *words, size_t count)
{
    uint64_t v[4] = {key.low ^ 0x736f6d6570736575, key.high ^ 0x646f72616e646f6d ^ 0xee,
                     key.low ^ 0x6c7967656e657261, key.high ^ 0x7465646279746573};
    Bits128 result;
    for (size_t index = 0; index <= count; index++) {
        uint64_t word = index < count ? words[index] : (uint64_t)(8 * count) << 56;
        v[3] ^= word;
        sip_rounds(v, 2);
        v[0] ^= word;
    }
    v[2] ^= 0xee;
    sip_rounds(v, 4);
    result.low = v[0] ^ v[1] ^ v[2] ^ v[3];
    v[1] ^= 0xdd;
    sip_rounds(v, 4);
    result.high = v[0] ^ v[1] ^ v[2] ^ v[3];
    return result;
}

#endif
