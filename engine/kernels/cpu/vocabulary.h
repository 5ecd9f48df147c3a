/* A row of logits, in blocks. Searches look at the blocks' peaks first. */

#include "kernel.h"

#define VOCABULARY_BLOCK 256
#define BLOCK VOCABULARY_BLOCK

INLINE int64_t padded_vocab(int64_t vocab) { return ceil_div(vocab, BLOCK) * BLOCK; }

/* Copies a row, and fills its last block. */
INLINE void copy_logits(float *scores, const float *logits, int64_t vocab) {
    memcpy(scores, logits, vocab * sizeof(float));
    for (int64_t i = vocab; i < padded_vocab(vocab); i++) scores[i] = -INFINITY;
}

/* NaN is passed over. */
INLINE float peak_of_block(const float *scores) {
    floats peaks = splat(-INFINITY);
    UNROLL for (int i = 0; i < BLOCK; i += LANES) peaks = larger(load(scores + i), peaks);
    return largest_lane(peaks)[0];
}

/* The first of the best, or 0 if there is none. */
INLINE int64_t argmax(const float *values, int64_t count) {
    int64_t best = 0;
    for (int64_t i = 1; i < count; i++)
        if (values[i] > values[best]) best = i;
    return best;
}

INLINE int64_t likeliest(const float *scores, const float *peaks, int64_t num_blocks) {
    int64_t first = argmax(peaks, num_blocks) * BLOCK;
    return first + argmax(scores + first, BLOCK);
}
