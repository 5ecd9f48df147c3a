/* What attention for decodes and for chunks share. The tables are those of ../layout.py. */

#include <float.h>

#include "kernel.h"

struct attention_args {
    const float *queries, *keys, *values, *sinks;
    float *result, *partials;
    const int64_t *page_table, *rows, *offsets, *starts, *counts;
    int64_t table_width, num_decodes, num_sequences, num_splits, num_heads, kv_heads, dim, window;
    double scale;
};

/* A softmax's peak before any key. It is finite, so that a masked score less the peak is no NaN. */
#define NO_PEAK (-FLT_MAX)

INLINE int64_t first_visible(const struct attention_args *a, int64_t position) {
    return a->window ? max(position + 1 - a->window, 0) : 0;
}

/* Where a sequence's keys or values for a position begin in the cache. */
INLINE int64_t cache_offset(const struct attention_args *a, int64_t sequence, int64_t position) {
    int64_t page = a->page_table[a->rows[sequence] * a->table_width + position / PAGE_SIZE];
    return (page * PAGE_SIZE + position % PAGE_SIZE) * a->kv_heads * a->dim;
}
