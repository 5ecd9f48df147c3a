/* y = x W^T + bias, with float32 sums. linear.py packs W into panels of PANEL columns of y, each of which is read from
 * start to end, two inputs a step. One kernel serves a single row, which memory bounds, and a prefill. */

#include "matmul.h"

#define PANEL (2 * LANES)
#define TILE_ROWS (LANES == 16 ? 8 : 6) /* two registers of sums for each */
#define BLOCK_ROWS 96                   /* with BLOCK_PAIRS, a part of x that stays in the L2 cache */
#define BLOCK_PAIRS 512
#ifndef AHEAD
#define AHEAD 2048 /* bytes; the processor's own prefetcher stops at each small page's end */
#endif

/* A step is [PANEL, 2] in bfloat16, and [2, PANEL] otherwise. BFLOAT16_DOT has x in bfloat16 too. */
enum format { BFLOAT16, FLOAT16, FLOAT32, BFLOAT16_DOT };

#if defined __AVX512BF16__ && LANES == 16 && !defined DOT_BFLOAT16
#define DOT_BFLOAT16(sums, a, b) (floats) _mm512_dpbf16_ps((__m512)(sums), (__m512bh)(a), (__m512bh)(b))
#endif

const int64_t panel_width = PANEL;
#ifdef DOT_BFLOAT16
const int64_t has_bfloat16_dot = 1;
#else
const int64_t has_bfloat16_dot = 0;
#endif

/* Up to TILE_ROWS rows by one panel. */
struct tile {
    const void *x;
    const char *weights;
    const float *start; /* what the sums start from, if anything */
    float *y;
    int64_t x_stride, start_stride, y_stride, pairs, columns;
    const char *ahead; /* to be prefetched, `ahead_step` bytes for each line of weights that is read */
    int64_t ahead_step;
};

INLINE int64_t step_bytes(enum format format) { return (format == FLOAT32 ? 8 : 4) * PANEL; }

/* Half a panel's weights for one input of a step. */
INLINE floats load_weights(enum format format, const char *step, int input, int half) {
    if (format == FLOAT32) return load((const float *)step + input * PANEL + half * LANES);
    if (format == FLOAT16) return widen_float16(step + 2 * (input * PANEL + half * LANES));
    words pairs = ((const words *)step)[half];
    static const volatile uint32_t high_half = 0xffff0000; /* loaded each time, since no register is free */
    return input ? (floats)(pairs & high_half) : (floats)(pairs << 16);
}

INLINE void multiply_tile(const struct tile *t, enum format format, int rows) {
    /* With few rows, each input of a step has its own sums, or every addition would wait for the last. */
    const int chains = rows <= 2 ? 2 : 1;
    floats sums[2][TILE_ROWS][2];
    UNROLL for (int row = 0; row < rows; row++) sums[0][row][0] = sums[0][row][1] = sums[1][row][0] = sums[1][row][1] = splat(0);
    const char *step = t->weights, *ahead = t->ahead;
    int64_t stride = t->x_stride, ahead_step = t->ahead_step;
    for (int64_t pair = 0; pair < t->pairs; pair++, step += step_bytes(format)) {
        UNROLL for (int line = 0; line < step_bytes(format); line += CACHE_LINE) {
            __builtin_prefetch(ahead);
            ahead += ahead_step;
        }
#ifdef DOT_BFLOAT16
        if (format == BFLOAT16_DOT) {
            UNROLL for (int row = 0; row < rows; row++) {
                words x = ((const uint32_t *)t->x)[row * stride + pair] + (words){0};
                UNROLL for (int half = 0; half < 2; half++)
                    sums[0][row][half] = DOT_BFLOAT16(sums[0][row][half], ((const words *)step)[half], x);
            }
            continue;
        }
#endif
        UNROLL for (int input = 0; input < 2; input++) {
            __asm__("" : "+r"(step)); /* load the weights again: no register is free to keep them */
            floats left = load_weights(format, step, input, 0), right = load_weights(format, step, input, 1);
            UNROLL for (int row = 0; row < rows; row++) {
                float x = ((const float *)t->x)[row * stride + 2 * pair + input];
                sums[input % chains][row][0] += left * x;
                sums[input % chains][row][1] += right * x;
            }
        }
    }
    float result[TILE_ROWS][PANEL];
    UNROLL for (int row = 0; row < rows; row++)
        UNROLL for (int half = 0; half < 2; half++) {
            if (chains == 2) sums[0][row][half] += sums[1][row][half];
            store(result[row] + half * LANES, sums[0][row][half]);
        }
    _Pragma("GCC unroll 1") for (int row = 0; row < rows; row++)
        for (int at = 0; at < PANEL; at += LANES) {
            floats sum = load(result[row] + at);
            if (t->start) sum += load_some(t->start + row * t->start_stride + at, t->columns - at);
            store_some(t->y + row * t->y_stride + at, sum, t->columns - at);
        }
}

/* With constant rows and format, the sums stay in registers. */
#define ROWS(format, count) case count: if (count <= TILE_ROWS) multiply_tile(t, format, count); break;
#define TILES(name, format) \
    static void name(const struct tile *t, int rows) { \
        switch (rows) { \
            ROWS(format, 1) ROWS(format, 2) ROWS(format, 3) ROWS(format, 4) \
            ROWS(format, 5) ROWS(format, 6) ROWS(format, 7) ROWS(format, 8) \
        } \
    }
TILES(bfloat16_tile, BFLOAT16)
TILES(float16_tile, FLOAT16)
TILES(float32_tile, FLOAT32)
#ifdef DOT_BFLOAT16
TILES(bfloat16_dot_tile, BFLOAT16_DOT)
#else
#define bfloat16_dot_tile 0
#endif

static void (*const TILE_FOR[])(const struct tile *, int) = {bfloat16_tile, float16_tile, float32_tile, bfloat16_dot_tile};

static void multiply_block(const struct matmul_args *a, struct range rows, struct range panels) {
    int64_t num_rows = rows.end - rows.first, num_tiles = ceil_div(num_rows, TILE_ROWS), step = step_bytes(a->format);
    int64_t num_passes = num_tiles == 1 ? 1 : ceil_div(a->pairs, BLOCK_PAIRS), panel_bytes = a->pairs * step;
    int64_t fewest_rows = num_rows / num_tiles, num_larger = num_rows % num_tiles;
    int is_rounded = a->format == BFLOAT16_DOT;
    struct tile t = {.x_stride = is_rounded ? a->pairs : 2 * a->pairs, .y_stride = a->columns};
    t.ahead_step = ceil_div(min(step, CACHE_LINE), num_tiles);
    for (int64_t pass = 0; pass < num_passes; pass++) {
        struct range pairs = even_part(a->pairs, pass, num_passes);
        t.pairs = pairs.end - pairs.first;
        t.start_stride = pass ? a->columns : 0;
        for (int64_t panel = panels.first; panel < panels.end; panel++) {
            t.weights = a->weights + panel * panel_bytes + pairs.first * step;
            t.columns = a->columns - panel * PANEL;
            /* Several tiles fetch the next panel between them, so that memory works for as long as they do. */
            t.ahead = t.weights + (num_tiles == 1 ? AHEAD : panel_bytes);
            for (int64_t tile = 0, row = rows.first; tile < num_tiles; tile++) {
                int64_t count = fewest_rows + (tile < num_larger), pair = row * a->pairs + pairs.first;
                t.x = is_rounded ? (const void *)(a->rounded + pair) : a->x + 2 * pair;
                t.y = a->y + row * a->columns + panel * PANEL;
                t.start = pass ? t.y : a->bias ? a->bias + panel * PANEL : 0;
                TILE_FOR[a->format](&t, count);
                t.ahead += t.pairs * ceil_div(step, CACHE_LINE) * t.ahead_step;
                row += count;
            }
        }
    }
}

INLINE uint32_t to_bfloat16(float value) {
    union { float value; uint32_t bits; } x = {value};
    return value != value ? 0x7fc0 : (x.bits + 0x7fff + (x.bits >> 16 & 1)) >> 16;
}

void matmul(const struct matmul_args *a, struct worker *w) {
    if (a->format == BFLOAT16_DOT) {
        struct range own = share(w, a->rows * a->pairs);
        for (int64_t i = own.first; i < own.end; i++) a->rounded[i] = to_bfloat16(a->x[2 * i]) | to_bfloat16(a->x[2 * i + 1]) << 16;
        barrier(w);
    }
    int64_t num_panels = ceil_div(a->columns, PANEL), num_blocks = ceil_div(a->rows, BLOCK_ROWS);
    /* Several tasks for each thread, so that others take over from one that has lost its core for a while. */
    int64_t work = num_panels * a->pairs * PANEL * (min(a->rows, BLOCK_ROWS) + 8);
#ifndef TASK_WORK
#define TASK_WORK (1 << 20)
#endif
    int64_t num_parts = min(num_panels, w->count * min(ceil_div(work, w->count * TASK_WORK), 16));
    for (int64_t task; (task = next_task(w)) < num_blocks * num_parts;)
        multiply_block(a, even_part(a->rows, task / num_parts, num_blocks), even_part(num_panels, task % num_parts, num_parts));
}
