/* y += x A^T B^T, with each token's own adapter. ../low_rank.py has the same in torch.
 *
 * A slot is read from start to end, in blocks of LORA_PANEL columns: first each part's A as [max_rank / RANK_STEP, blocks,
 * RANK_STEP, LORA_PANEL], and then each part's B^T as [blocks, max_rank, LORA_PANEL]. */

#include "half.h"

#define LORA_PANEL 64
#define RANK_STEP 4
#define TILE_TOKENS (LANES == 16 ? 6 : 3)     /* with four sums for each, a tile fills the registers */
#define AHEAD (HOST_HAS_AVX512 ? 8192 : 2048) /* bytes that are prefetched */

struct add_low_rank_args {
    const float *x;             /* [tokens, inputs] */
    float *y;                   /* [tokens, outputs] */
    float *reduced;             /* [tokens, parts, ceil_div(max_rank, RANK_STEP) * RANK_STEP]: room for x A^T */
    const int64_t *token_slots; /* [tokens] */
    const char *weights;        /* [slots, parts * ceil_div(inputs, LORA_PANEL) + panels, max_rank, LORA_PANEL * itemsize] */
    const int64_t *ranks;       /* [slots, parts] */
    const int64_t *widths;      /* [parts] */
    int64_t tokens, inputs, outputs, slots, parts, panels, max_rank;
    int64_t itemsize;           /* 4 for float32, 2 for float16 */
};

/* Some tokens that have the same adapter. */
struct tile {
    int64_t slot, count, tokens[TILE_TOKENS];
};

INLINE floats load_weights(const char *from, int itemsize) { return itemsize == 4 ? load((const float *)from) : widen_float16(from); }

/* In each quad: a0 + a2, b0 + b2, a1 + a3, b1 + b3. */
INLINE floats add_interleaved(floats a, floats b) {
    ints lane = lane_numbers(), low = (lane & ~3) + (lane >> 1 & 1) + (lane & 1) * LANES;
    return __builtin_shuffle(a, b, low) + __builtin_shuffle(a, b, low + 2);
}

INLINE quad sum_each(const floats sums[4]) {
    return fold(add_interleaved(add_interleaved(sums[0], sums[2]), add_interleaved(sums[1], sums[3])));
}

/* Adds a vector of each token's inputs, from `at` on, of which `left` are left. */
INLINE void reduce_step(floats sums[][RANK_STEP], const float **x, const char *weights, uint64_t at, int64_t left, int count, int itemsize) {
    UNROLL for (int line = 0; line < RANK_STEP * LANES * itemsize; line += CACHE_LINE)
        __builtin_prefetch(weights + RANK_STEP * at * itemsize + AHEAD + line);
    floats inputs[TILE_TOKENS];
    UNROLL for (int i = 0; i < count; i++) inputs[i] = in_register(load_some(x[i] + at, left));
    UNROLL for (int r = 0; r < RANK_STEP; r++) {
        int64_t item = (at / LORA_PANEL * RANK_STEP + r) * LORA_PANEL + at % LORA_PANEL;
        floats own = in_register(load_weights(weights + item * itemsize, itemsize));
        UNROLL for (int i = 0; i < count; i++) sums[i][r] += own * inputs[i];
    }
}

/* RANK_STEP rows of A. The results go to `column` of each token's `reduced`. */
INLINE void reduce(const struct add_low_rank_args *a, const struct tile *t, const char *weights, int64_t column, int count, int itemsize) {
    const float *x[TILE_TOKENS];
    floats sums[TILE_TOKENS][RANK_STEP];
    UNROLL for (int i = 0; i < count; i++) {
        x[i] = a->x + t->tokens[i] * a->inputs;
        UNROLL for (int r = 0; r < RANK_STEP; r++) sums[i][r] = splat(0);
    }
    int64_t at = 0;
    for (; at + LANES <= a->inputs; at += LANES) reduce_step(sums, x, weights, at, LANES, count, itemsize);
    if (at < a->inputs) reduce_step(sums, x, weights, at, a->inputs - at, count, itemsize);
    UNROLL for (int i = 0; i < count; i++) *(quad *)(a->reduced + t->tokens[i] * a->parts * a->max_rank + column) = sum_each(sums[i]);
}

/* Four vectors of one part's columns of y from `first` on, of which `left` are left. */
INLINE void expand(const struct add_low_rank_args *a, const struct tile *t, const char *weights, int64_t part, int64_t first, int64_t left,
                   int count, int itemsize) {
    const float *reduced[TILE_TOKENS];
    float *y[TILE_TOKENS];
    floats sums[TILE_TOKENS][4], factors[TILE_TOKENS];
    UNROLL for (int i = 0; i < count; i++) {
        reduced[i] = a->reduced + (t->tokens[i] * a->parts + part) * a->max_rank, y[i] = a->y + t->tokens[i] * a->outputs + first;
        UNROLL for (int v = 0; v < 4; v++) sums[i][v] = load_some(y[i] + v * LANES, left - v * LANES);
        UNROLL for (int line = 0; line < 4 * LANES; line += CACHE_LINE / 4) __builtin_prefetch(y[i] + 2 * LORA_PANEL + line, 1);
    }
    for (int64_t r = 0, rank = a->ranks[t->slot * a->parts + part]; r < rank; r++, weights += LORA_PANEL * itemsize) {
        UNROLL for (int line = 0; line < 4 * LANES * itemsize; line += CACHE_LINE) __builtin_prefetch(weights + AHEAD + line);
        UNROLL for (int i = 0; i < count; i++) factors[i] = splat(reduced[i][r]);
        UNROLL for (int v = 0; v < 4; v++) {
            floats own = in_register(load_weights(weights + v * LANES * itemsize, itemsize));
            UNROLL for (int i = 0; i < count; i++) sums[i][v] += own * factors[i];
        }
    }
    UNROLL for (int i = 0; i < count; i++)
        UNROLL for (int v = 0; v < 4; v++) store_some(y[i] + v * LANES, sums[i][v], left - v * LANES);
}

/* The end of a part, one token at a time. */
static __attribute__((noinline)) void expand_last(const struct add_low_rank_args *a, const struct tile *t, const char *weights,
                                                  int64_t part, int64_t first, int64_t left) {
    for (int64_t i = 0; i < t->count; i++) expand(a, &(struct tile){t->slot, 1, {t->tokens[i]}}, weights, part, first, left, 1, a->itemsize);
}

/* This worker's share of one of the two products, in every part. */
INLINE void multiply(const struct add_low_rank_args *a, const struct tile *t, const struct worker *w, int expands, int count, int itemsize) {
    const int64_t input_panels = ceil_div(a->inputs, LORA_PANEL), panel_bytes = a->max_rank * LORA_PANEL * itemsize;
    const char *weights = a->weights + (t->slot * (a->parts * input_panels + a->panels) + expands * a->parts * input_panels) * panel_bytes;
    for (int64_t part = 0, column = 0; part < a->parts; column += a->widths[part++]) {
        int64_t rank = a->ranks[t->slot * a->parts + part], width = a->widths[part];
        int64_t num_panels = expands ? ceil_div(width, LORA_PANEL) : input_panels;
        struct range own = share(w, expands && rank ? num_panels : ceil_div(rank, RANK_STEP));
        for (int64_t i = own.first; i < own.end && !expands; i++)
            reduce(a, t, weights + i * RANK_STEP * input_panels * LORA_PANEL * itemsize, part * a->max_rank + i * RANK_STEP, count, itemsize);
        for (int64_t at = own.first * LORA_PANEL; at < min(own.end * LORA_PANEL, width) && expands; at += 4 * LANES) {
            const char *block = weights + at / LORA_PANEL * panel_bytes + at % LORA_PANEL * itemsize;
            if (width - at >= 4 * LANES) expand(a, t, block, part, column + at, 4 * LANES, count, itemsize);
            else expand_last(a, t, block, part, column + at, width - at);
        }
        weights += num_panels * panel_bytes;
    }
}

/* With a constant count and type, the sums stay in registers. */
#define TOKENS(count) \
    case count: \
        if (count <= TILE_TOKENS) a->itemsize == 4 ? multiply(a, t, w, expands, count, 4) : multiply(a, t, w, expands, count, 2); \
        break;
static void multiply_tile(const struct add_low_rank_args *a, const struct tile *t, const struct worker *w, int expands) {
    switch (t->count) { TOKENS(1) TOKENS(2) TOKENS(3) TOKENS(4) TOKENS(5) TOKENS(6) }
}

/* Moves on to the next tile, and returns whether there is one. They go slot by slot, so an adapter comes from memory once. */
static int next_tile(const struct add_low_rank_args *a, struct tile *t) {
    int64_t token = t->count ? t->tokens[t->count - 1] + 1 : 0;
    for (t->count = 0; t->slot < a->slots; t->slot++, token = 0) {
        for (; token < a->tokens && t->count < TILE_TOKENS; token++)
            if (a->token_slots[token] == t->slot) t->tokens[t->count++] = token;
        if (t->count) return 1;
    }
    return 0;
}

void add_low_rank(const struct add_low_rank_args *a, struct worker *w) {
    int64_t num_tiles = 0, num_adapters = 0, last_slot = -1, number = 0;
    for (struct tile t = {0}; next_tile(a, &t); last_slot = t.slot) num_tiles++, num_adapters += t.slot != last_slot;
    if (num_tiles >= 4 * w->count || (num_tiles % w->count == 0 && num_adapters >= w->count)) {
        const struct worker alone = {.count = 1};
        struct range own = share(w, num_tiles);
        for (struct tile t = {0}; number < own.end && next_tile(a, &t); number++)
            for (int expands = 0; expands < 2 && number >= own.first; expands++) multiply_tile(a, &t, &alone, expands);
        return;
    }
    /* Memory bounds few tokens, so the threads divide the weights. */
    for (struct tile t = {0}; next_tile(a, &t);) multiply_tile(a, &t, w, 0);
    if (num_tiles) barrier(w);
    for (struct tile t = {0}; next_tile(a, &t);) multiply_tile(a, &t, w, 1);
}
