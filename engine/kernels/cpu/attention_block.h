/* The steps of flash attention on one KV head's block of keys, with a key in each lane.
 *
 * With `is_paired`, both products are bfloat16 dot products. Each operand is then two features, or the weights or values
 * of two keys, in the place of one float. */

#include "kv_cache.h"

#define BLOCK_KEYS 64
#define TILE_ROWS 6 /* queries that share each load of keys or values */
/* Heads are padded with zeros to a multiple of this. */
#define DIM_STEP 32

/* One query's softmax over some of its keys. */
struct partial {
    float peak;
    float unused[15];
    float totals[16]; /* by lane */
    float weighted[];
};

struct block {
    int64_t start;        /* a position */
    struct range visible; /* to any of the queries; other places may hold a former owner's NaN */
    int64_t stride;       /* in bytes, from one key to the next */
    const char *keys[BLOCK_KEYS / PAGE_SIZE], *values[BLOCK_KEYS / PAGE_SIZE]; /* the first head's, in each page */
};

/* Fetches the next block's cache lines in their order in memory. It goes line by line, so that memory works all the time. */
struct prefetcher {
    const char **lines;
    uint64_t at, step; /* in 2^-16 of a line */
};

INLINE void prefetch_next(struct prefetcher *p) {
    __builtin_prefetch(p->lines[p->at >> 16]);
    p->at += p->step;
}

/* One head of a block, as the products read it. */
struct packed {
    float *keys, *values;
    int64_t padded_dim;
};

/* One vector of each of LANES keys and values from `first` on. It begins at feature `i`, which is `offset` bytes into
 * each, and `count` features are left. The keys become [features, BLOCK_KEYS], and the values [keys, padded_dim]. */
INLINE void pack_part(const struct block *b, struct packed to, struct prefetcher *ahead, int64_t first, int64_t offset, int64_t i,
                      int64_t count, int itemsize, int is_paired) {
    const int64_t stride = b->stride, within = first % PAGE_SIZE * stride + offset;
    const char *key = b->keys[first / PAGE_SIZE] + within, *value = b->values[first / PAGE_SIZE] + within;
    floats rows[LANES];
    UNROLL for (int j = 0; j < LANES; j++, key += stride) {
        prefetch_next(ahead);
        rows[j] = load_cached(key, count, itemsize, is_paired);
        __asm__("" : "+r"(key)); /* or GCC keeps all the addresses on the stack */
    }
    transpose(rows);
    UNROLL for (int j = 0; j < LANES; j++) store(to.keys + ((i >> is_paired) + j) * BLOCK_KEYS + first, rows[j]);
    UNROLL for (int j = 0; j < LANES; j++, value += stride) {
        prefetch_next(ahead);
        rows[j] = load_cached(value, count, itemsize, is_paired);
        __asm__("" : "+r"(value));
    }
    if (first < b->visible.first || first + LANES > b->visible.end)
        UNROLL for (int j = 0; j < LANES; j++)
            rows[j] = (floats)((ints)rows[j] & -(first + j >= b->visible.first && first + j < b->visible.end));
    words lane = (words)lane_numbers();
    half_pairs interleaved = (half_pairs)(lane | (lane + 2 * LANES) << 16);
    float *values = to.values + (first >> is_paired) * to.padded_dim + i;
    UNROLL for (int j = 0; j < LANES; j += 1 + is_paired, values += to.padded_dim) {
        if (is_paired) {
            store(values, (floats)__builtin_shuffle((half_pairs)rows[j], (half_pairs)rows[j + 1], interleaved));
            store(values + LANES, (floats)__builtin_shuffle((half_pairs)rows[j], (half_pairs)rows[j + 1], interleaved + LANES));
        } else {
            store(values, rows[j]);
        }
        __asm__("" : "+r"(values));
    }
}

static __attribute__((noinline)) void pack_last_part(const struct block *b, struct packed to, struct prefetcher *ahead, int64_t first,
                                                     int64_t offset, int64_t i, int64_t count, int itemsize, int is_paired) {
    pack_part(b, to, ahead, first, offset, i, count, itemsize, is_paired);
}

/* The block's keys and values up to the last visible one. Prefetches twice for each vector of a key. */
INLINE void pack(const struct block *b, struct packed to, struct prefetcher *ahead, int64_t head, int64_t dim, int itemsize, int is_paired) {
    const int64_t step = LANES << is_paired;
    for (int64_t first = 0, i; first < b->visible.end; first += LANES) {
        struct prefetcher own = *ahead; /* the stores may alias it */
        for (i = 0; i + step <= dim; i += step) pack_part(b, to, &own, first, (head * dim + i) * itemsize, i, step, itemsize, is_paired);
        ahead->at = own.at;
        for (; i < to.padded_dim; i += step) pack_last_part(b, to, ahead, first, (head * dim + i) * itemsize, i, dim - i, itemsize, is_paired);
    }
}

INLINE floats multiply_add(floats sums, floats a, floats b, __attribute__((unused)) int is_paired) {
#ifdef DOT_BFLOAT16
    if (is_paired) return DOT_BFLOAT16(sums, (words)a, (words)b);
#endif
    return sums + a * b;
}

/* out = out * fades + left right. Without `fades`, out is overwritten. */
struct product {
    float *out;         /* [rows, columns] */
    const float *fades; /* [rows] */
    const float *left;  /* [rows, depth] */
    const float *right; /* [depth, columns] */
    int64_t out_stride, left_stride, right_stride, depth, columns;
};

INLINE int64_t count_prefetches(const struct product *p) { return p->depth * ceil_div(p->columns, 2 * LANES); }

INLINE void multiply_columns(const struct product *p, struct prefetcher *ahead, int64_t first, int rows, int vectors, int is_paired) {
    floats sums[TILE_ROWS][4], parts[4];
    UNROLL for (int row = 0; row < rows; row++)
        UNROLL for (int v = 0; v < vectors; v++) {
            sums[row][v] = splat(0);
            if (p->fades) sums[row][v] = load(p->out + row * p->out_stride + first + v * LANES) * p->fades[row];
        }
    for (int64_t j = 0; j < p->depth; j++) {
        UNROLL for (int v = 0; v < vectors; v += 2) prefetch_next(ahead);
        UNROLL for (int v = 0; v < vectors; v++) parts[v] = in_register(load(p->right + j * p->right_stride + first + v * LANES));
        UNROLL for (int row = 0; row < rows; row++) {
            floats scalar = (floats)(((const word *)p->left)[row * p->left_stride + j] + (words){0});
            UNROLL for (int v = 0; v < vectors; v++) sums[row][v] = multiply_add(sums[row][v], scalar, parts[v], is_paired);
        }
    }
    UNROLL for (int row = 0; row < rows; row++)
        UNROLL for (int v = 0; v < vectors; v++) store(p->out + row * p->out_stride + first + v * LANES, sums[row][v]);
}

INLINE void multiply_rows(const struct product *p, struct prefetcher *ahead, int rows, int is_paired) {
    int64_t first = 0;
    if (LANES == 16 || rows <= 2) /* or the registers are too few */
        for (; first + 4 * LANES <= p->columns; first += 4 * LANES) multiply_columns(p, ahead, first, rows, 4, is_paired);
    for (; first < p->columns; first += 2 * LANES) multiply_columns(p, ahead, first, rows, 2, is_paired);
}

/* With constant rows, the sums stay in registers. */
#define ROWS(count) case count: is_paired ? multiply_rows(&p, &own, count, 1) : multiply_rows(&p, &own, count, 0); break;
static __attribute__((noinline)) void multiply(const struct product *product, struct prefetcher *ahead, int rows, int is_paired) {
    const struct product p = *product; /* the stores may alias them */
    struct prefetcher own = *ahead;
    switch (rows) { ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6) }
    ahead->at = own.at;
}

/* Hides the keys that are not `visible`, and returns the highest of the other scores and `peak`. */
INLINE float mask_scores(float *scores, struct range visible, float peak) {
    if (visible.first > 0 || visible.end < BLOCK_KEYS)
        for (int at = 0; at < BLOCK_KEYS; at += LANES) {
            ints key = lane_numbers() + at, is_visible = (key >= (int32_t)visible.first) & (key < (int32_t)visible.end);
            store(scores + at, where(is_visible, load(scores + at), splat(-INFINITY)));
        }
    floats peaks = splat(peak);
    UNROLL for (int at = 0; at < BLOCK_KEYS; at += LANES) peaks = larger(load(scores + at), peaks);
    return largest_lane(peaks)[0];
}

/* Turns scores into weights relative to the partial's new peak, in place. `fade` is the factor for its earlier sums. */
INLINE void weigh_scores(float *scores, struct partial *p, float fade, int is_paired) {
    floats total = splat(0), peak = splat(p->peak);
    UNROLL for (int at = 0; at < BLOCK_KEYS; at += LANES) {
        floats weights = exp_negative(load(scores + at) - peak);
        total += weights;
        if (is_paired) store_bfloat16(scores + at / 2, weights);
        else store(scores + at, weights);
    }
    store(p->totals, load(p->totals) * fade + total);
}

static __attribute__((noinline)) void merge_partials(struct partial *into, const struct partial *from, int64_t dim) {
    float peak = from->peak > into->peak ? from->peak : into->peak;
    floats fades = exp_negative((floats){into->peak, from->peak} - peak);
    into->peak = peak;
    store(into->totals, load(into->totals) * fades[0] + load(from->totals) * fades[1]);
    for (int64_t i = 0; i < dim; i += LANES) store(into->weighted + i, load(into->weighted + i) * fades[0] + load(from->weighted + i) * fades[1]);
}
