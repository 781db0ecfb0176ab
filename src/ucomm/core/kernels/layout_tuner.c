/* Writes a peer's shared memory, with ordinary or non-temporal ("streaming") stores, whichever
 * is measured to be faster at the moment. */
#include "copy.h"
#include "layout.h"
#include "sys/system.h"

enum {
    /* Below this, the fence after streaming costs more than streaming can save. */
    MIN_STREAMED_BYTES = 4096,
    BOUNCED_BYTES = 16384,
    /* A shorter trial would time little but the fences. */
    MIN_TRIAL_BYTES = 8192,
    TRIAL_BYTES = 16384,
    BYTES_BETWEEN_TRIALS = 1 << 20,
    /* It takes this many trials to reverse a firm choice, since an interrupt can spoil one. */
    MAX_SCORE = 3,
};

/* Streaming also makes the reader go to memory, so it must win by a margin. */
static const double STREAMING_MARGIN = 1.25;

/* Packs with long copies only, gathering short runs in a bounce buffer first. Only a long copy
 * replaces whole cache lines without fetching them from their last reader. A loop of ordinary
 * stores fetches them anyway, so there the gathering is skipped. */
static void pack_by_long_copies(bool streaming, char *packed, const char *base, const Node *node,
                                int64_t offset, int64_t nbytes)
{
    if (ucomm_copies_by_loop() && !streaming) {
        ucomm_pack(packed, base, node, offset, nbytes);
        return;
    }
    _Alignas(LINE_BYTES) char bounce[BOUNCED_BYTES];
    for (int64_t length; nbytes > 0; packed += length, offset += length, nbytes -= length) {
        const char *run = ucomm_contiguous_run((char *)base, node, offset, &length);
        length = lesser(length, nbytes);
        if (length < MIN_STREAMED_BYTES && length < nbytes) {
            length = lesser(nbytes, BOUNCED_BYTES);
            ucomm_pack(bounce, base, node, offset, length);
            run = bounce;
        }
        (streaming ? ucomm_stream_unfenced : ucomm_copy_long)(packed, run, length);
    }
    if (streaming)
        ucomm_fence_stores();
}

/* Times one half of the data with each kind of store, and moves the tuner towards the faster.
 * The packing is not timed. */
static void run_trial(CopyTuner *tuner, char *packed, const char *base, const Node *node,
                       int64_t offset, int64_t nbytes)
{
    _Alignas(LINE_BYTES) char bounce[TRIAL_BYTES];
    const int64_t half = nbytes / 2;
    ucomm_pack(bounce, base, node, offset, nbytes);
    full_fence();
    const double start = now();
    ucomm_copy_long(packed, bounce, half);
    full_fence();
    const double middle = now();
    ucomm_stream_copy(packed + half, bounce + half, nbytes - half);
    full_fence();
    const double end = now();
    if (middle - start > STREAMING_MARGIN * (end - middle))
        tuner->score += tuner->score < MAX_SCORE;
    else
        tuner->score -= tuner->score > 1 - MAX_SCORE;
    tuner->until_trial = BYTES_BETWEEN_TRIALS;
}

void ucomm_pack_for_peer(CopyTuner *tuner, char *packed, const char *base, const Node *node,
                         int64_t offset, int64_t nbytes)
{
    if (nbytes < MIN_STREAMED_BYTES) {
        ucomm_pack(packed, base, node, offset, nbytes);
        return;
    }
    const bool is_due = tuner->until_trial <= 0 && nbytes >= MIN_TRIAL_BYTES;
    const int64_t tried = is_due ? lesser(nbytes, TRIAL_BYTES) : 0;
    if (is_due)
        run_trial(tuner, packed, base, node, offset, tried);
    tuner->until_trial -= nbytes;
    pack_by_long_copies(tuner->score > 0, packed + tried, base, node, offset + tried,
                        nbytes - tried);
}
