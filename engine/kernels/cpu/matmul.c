/* y = x W^T + bias, with float32 sums. pack.c packs W into panels of PANEL columns of y, each of which is read from
 * start to end, two inputs a step. One kernel serves a single row, which memory bounds, and a prefill.
 *
 * Each sum is one chain, from the bias through the inputs in order. So a row's result doesn't depend on the other rows. */

#include "matmul.h"

#define PANEL MATMUL_PANEL
#define TILE_ROWS (LANES == 16 ? 8 : 6) /* two registers of sums for each */
#define MAX_TILE_ROWS 12 /* of a lone tile in a _DOT format: two smaller ones would wait for their sums */
#define BLOCK_ROWS (LANES == 16 ? 128 : 96) /* with BLOCK_PAIRS, a part of x that stays in the L2 cache */
#define BLOCK_PAIRS 384
#define DOT_BLOCK_PAIRS 1536 /* x has half the bytes, and no panel is widened */
#define PASS_PANELS 6
#define MIN_TILES_TO_WIDEN 3
#define TASK_PRODUCTS (1 << 24)
/* These suit a processor's memory system, whichever instructions the build uses. The first pair is tuned on Zen 5, where
 * the other decodes a fifth slower, and the second on Zen 3. */
#define MAX_STREAMS (HOST_HAS_AVX512 ? 2 : 4)
#define AHEAD (HOST_HAS_AVX512 ? 8192 : 2048) /* bytes that are prefetched, in all streams together */

/* The _DOT formats have x in bfloat16. A step is [PANEL, 2] in those and in BFLOAT16, and [2, PANEL] otherwise. */
enum format { BFLOAT16, FLOAT16, FLOAT32, BFLOAT16_DOT, INT8, INT8_DOT };

INLINE int is_dot(enum format format) { return format == BFLOAT16_DOT || format == INT8_DOT; }

const int64_t panel_width = PANEL;
#ifdef DOT_BFLOAT16
const int64_t has_bfloat16_dot = 1;
#else
const int64_t has_bfloat16_dot = 0;
#endif

/* Some rows by one panel of each stream. */
struct tile {
    const void *x;
    const char *weights[MAX_STREAMS];
    int64_t columns[MAX_STREAMS]; /* where each panel begins */
    const float *start;           /* what the sums start from, if anything */
    float *y;
    int64_t x_stride, start_stride, width, pairs;
    const char *ahead; /* a single stream prefetches from here, `ahead_step` bytes for each line that it reads */
    int64_t ahead_step;
    float *widened; /* where a widening tile leaves its panel in float32 */
};

/* A core may read memory a third faster from several distant places at once. Few rows leave the registers for that.
 * The tiles of a larger block are at least half full, so they have one stream. */
INLINE int num_streams(int64_t rows) { return rows < (TILE_ROWS + 1) / 2 ? min(TILE_ROWS / rows, MAX_STREAMS) : 1; }

INLINE int most_rows(enum format format) { return is_dot(format) ? MAX_TILE_ROWS : TILE_ROWS; }

INLINE int64_t step_bytes(enum format format) { return (format == FLOAT32 ? 8 : format == INT8 || format == INT8_DOT ? 2 : 4) * PANEL; }

INLINE floats widen_int8(const void *from) {
#if defined __AVX512F__ && LANES == 16 /* GCC would move them one by one */
    ints whole = (ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from));
#elif defined __AVX2__ && LANES == 8
    ints whole = (ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from));
#else
    typedef int8_t bytes __attribute__((vector_size(LANES), aligned(1), may_alias));
    ints whole = __builtin_convertvector(*(const bytes *)from, ints);
#endif
    return __builtin_convertvector(whole, floats);
}

/* Half a panel's weights for one input of a step. */
INLINE floats load_weights(enum format format, const char *step, int input, int half) {
    if (format == FLOAT32) return load((const float *)step + input * PANEL + half * LANES);
    if (format == FLOAT16) return widen_float16(step + 2 * (input * PANEL + half * LANES));
    if (format == INT8) return widen_int8(step + input * PANEL + half * LANES);
    words pairs = ((const words *)step)[half];
    static const volatile uint32_t high_half = 0xffff0000; /* loaded each time, since no register is free */
    return input ? (floats)(pairs & high_half) : (floats)(pairs << 16);
}

/* The same for both inputs, in bfloat16, which holds any 8-bit integer exactly. */
INLINE words load_pairs(enum format format, const char *step, int half) {
    if (format == BFLOAT16_DOT) return ((const words *)step)[half];
    half_pairs upper_halves = (half_pairs)((words)lane_numbers() * 0x40004 + 0x30001);
    step += half * 2 * LANES;
    return (words)__builtin_shuffle((half_pairs)widen_int8(step), (half_pairs)widen_int8(step + LANES), upper_halves);
}

/* For a loop whose sums take nearly all registers. GCC would move them from one to another, and spill some. */
INLINE floats fma_in_place(floats sums, floats a, floats b) {
#if defined __FMA__ && LANES == 8
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
#else
    return sums + a * b;
#endif
}

/* Adds one step of one panel. `x` is at that step. */
INLINE void multiply_step(floats sums[][2], enum format format, int rows, const char *step, const void *x, int64_t stride,
                          int widens, float *widened) {
#ifdef DOT_BFLOAT16
    if (is_dot(format)) {
        words left = load_pairs(format, step, 0), right = load_pairs(format, step, 1);
        if (rows > TILE_ROWS) __asm__ volatile("" : "+r"(x)); /* or GCC spills the rows' addresses */
        UNROLL for (int row = 0; row < rows; row++) {
            words pair = ((const uint32_t *)x)[row * stride] + (words){0};
            sums[row][0] = DOT_BFLOAT16(sums[row][0], left, pair), sums[row][1] = DOT_BFLOAT16(sums[row][1], right, pair);
        }
        return;
    }
#endif
    UNROLL for (int input = 0; input < 2; input++) {
        __asm__("" : "+r"(step)); /* load the weights again: no register is free to keep them */
        floats left = load_weights(format, step, input, 0), right = load_weights(format, step, input, 1);
        if (widens) store(widened + input * PANEL, left), store(widened + input * PANEL + LANES, right);
        const float *column = (const float *)x + input;
        __asm__ volatile("" : "+r"(column)); /* or GCC keeps offsets and values of x for later, and spills */
        UNROLL for (int row = 0; row < rows; row++) {
            floats value = splat(column[row * stride]);
            sums[row][0] = fma_in_place(sums[row][0], left, value);
            sums[row][1] = fma_in_place(sums[row][1], right, value);
        }
    }
}

static __attribute__((noinline)) void read_sums(const struct tile *t, float sums[][PANEL], int rows, int streams) {
    for (int stream = 0; stream < streams; stream++)
        for (int row = 0; row < rows; row++, sums++)
            UNROLL for (int at = 0; at < PANEL; at += LANES) {
                int64_t column = t->columns[stream] + at;
                store(*sums + at, load_some(t->start + row * t->start_stride + column, t->width - column));
            }
}

static __attribute__((noinline)) void write_sums(const struct tile *t, float sums[][PANEL], int rows, int streams) {
    for (int stream = 0; stream < streams; stream++)
        for (int row = 0; row < rows; row++, sums++)
            UNROLL for (int at = 0; at < PANEL; at += LANES) {
                int64_t column = t->columns[stream] + at;
                store_some(t->y + row * t->width + column, load(*sums + at), t->width - column);
            }
}

INLINE void multiply_tile(const struct tile *t, enum format format, int rows, int widens) {
    const int streams = num_streams(rows);
    float staged[MAX_TILE_ROWS][PANEL];
    floats sums[MAX_TILE_ROWS][2];
    UNROLL for (int i = 0; i < streams * rows; i++) sums[i][0] = sums[i][1] = splat(0);
    if (t->start) {
        read_sums(t, staged, rows, streams);
        UNROLL for (int i = 0; i < streams * rows; i++) sums[i][0] = load(staged[i]), sums[i][1] = load(staged[i] + LANES);
    }
    UNROLL for (int row = 0; row < rows; row++) __builtin_prefetch(t->y + row * t->width + t->columns[0], 1);
    const char *ahead = t->ahead, *x = t->x;
    const struct tile own = *t; /* the stores may alias it */
#if LANES == 16 /* AVX2 has too few registers, and the sums would spill */
#pragma GCC unroll 2
#endif
    for (int64_t pair = 0; pair < own.pairs; pair++, x += is_dot(format) ? 4 : 8)
        UNROLL for (int stream = 0; stream < streams; stream++) {
            const char *step = own.weights[stream] + pair * step_bytes(format);
            UNROLL for (int line = 0; line < step_bytes(format); line += CACHE_LINE, ahead += own.ahead_step)
                __builtin_prefetch(streams == 1 ? ahead : step + line + AHEAD / streams);
            float *widened = widens ? own.widened + pair * 2 * PANEL : 0;
            multiply_step(sums + stream * rows, format, rows, step, x, own.x_stride, widens, widened);
        }
    UNROLL for (int i = 0; i < streams * rows; i++) store(staged[i], sums[i][0]), store(staged[i] + LANES, sums[i][1]);
    write_sums(t, staged, rows, streams);
}

/* With constant rows and format, the sums stay in registers. */
#define ROWS(format, count) case count: if (count <= most_rows(format)) multiply_tile(t, format, count, 0); break;
#define TILES(name, format) \
    static void name(const struct tile *t, int rows) { \
        switch (rows) { \
            ROWS(format, 1) ROWS(format, 2) ROWS(format, 3) ROWS(format, 4) \
            ROWS(format, 5) ROWS(format, 6) ROWS(format, 7) ROWS(format, 8) \
            ROWS(format, 9) ROWS(format, 10) ROWS(format, 11) ROWS(format, 12) \
        } \
    }
TILES(bfloat16_tile, BFLOAT16)
TILES(float16_tile, FLOAT16)
TILES(float32_tile, FLOAT32)
TILES(int8_tile, INT8)
#ifdef DOT_BFLOAT16
TILES(bfloat16_dot_tile, BFLOAT16_DOT)
TILES(int8_dot_tile, INT8_DOT)
#else
#define bfloat16_dot_tile 0
#define int8_dot_tile 0
#endif

static void (*const TILE_FOR[])(const struct tile *, int) = {bfloat16_tile, float16_tile, float32_tile, bfloat16_dot_tile, int8_tile, int8_dot_tile};

/* A full tile that widens the panel for the tiles after it, while its products keep other units busy. */
static void widening_tile(const struct tile *t, enum format format) {
    if (format == BFLOAT16) multiply_tile(t, BFLOAT16, TILE_ROWS, 1);
    else if (format == FLOAT16) multiply_tile(t, FLOAT16, TILE_ROWS, 1);
    else multiply_tile(t, INT8, TILE_ROWS, 1);
}

/* A tile at `row` and `pair`, still without its panels. */
INLINE void place_tile(struct tile *t, const struct matmul_args *a, int64_t row, int64_t pair) {
    int is_rounded = is_dot(a->format);
    t->x_stride = is_rounded ? a->pairs : 2 * a->pairs;
    t->x = is_rounded ? (const void *)(a->rounded + row * a->pairs + pair) : a->x + 2 * (row * a->pairs + pair);
    t->y = a->y + row * a->columns, t->width = a->columns;
    t->start = pair ? t->y : a->bias, t->start_stride = pair ? a->columns : 0;
}

/* All rows fit one tile, and memory bounds the work. */
static void multiply_few_rows(const struct matmul_args *a, struct range panels) {
    int64_t streams = num_streams(a->rows), length = ceil_div(panels.end - panels.first, streams), step = step_bytes(a->format);
    struct tile t = {.pairs = a->pairs, .ahead_step = min(step, CACHE_LINE)};
    place_tile(&t, a, 0, 0);
    for (int64_t i = 0; i < length; i++) {
        for (int stream = 0; stream < streams; stream++) {
            int64_t panel = min(panels.first + stream * length + i, panels.end - 1); /* the last may be done twice */
            t.weights[stream] = a->weights + panel * a->pairs * step, t.columns[stream] = panel * PANEL;
        }
        t.ahead = t.weights[0] + AHEAD;
        TILE_FOR[a->format](&t, a->rows);
    }
}

INLINE int64_t count_passes(const struct matmul_args *a) {
    return ceil_div(a->pairs, is_dot(a->format) ? DOT_BLOCK_PAIRS : BLOCK_PAIRS);
}

/* `next` is the panel that this thread is likely to do afterwards. */
static void multiply_block(const struct matmul_args *a, struct range rows, struct range panels, int64_t next) {
    _Alignas(CACHE_LINE) float widened[BLOCK_PAIRS * 2 * PANEL];
    int64_t num_tiles = ceil_div(rows.end - rows.first, TILE_ROWS), num_passes = count_passes(a);
    /* Widening competes with the products for the same units, so many tiles share one. */
    int widens = a->format != FLOAT32 && !is_dot(a->format) && num_tiles >= MIN_TILES_TO_WIDEN;
    enum format format = widens ? FLOAT32 : a->format;
    int64_t step = step_bytes(a->format), lines_per_step = ceil_div(step_bytes(format), CACHE_LINE);
    int64_t num_plain = num_tiles - widens, plain_rows = rows.end - rows.first - widens * TILE_ROWS;
    int64_t fewest_rows = plain_rows / num_plain, num_larger = plain_rows % num_plain;
    int64_t all_lines = lines_per_step * num_plain + widens * ceil_div(step, CACHE_LINE);
    struct tile t = {.ahead_step = ceil_div(step, all_lines), .widened = widened};
    for (int64_t pass = 0; pass < num_passes; pass++) {
        struct range pairs = even_part(a->pairs, pass, num_passes);
        int64_t after_pass = pass + 1 < num_passes ? panels.first * a->pairs + pairs.end : next * a->pairs;
        t.pairs = pairs.end - pairs.first;
        for (int64_t panel = panels.first; panel < panels.end; panel++) {
            const char *weights = a->weights + (panel * a->pairs + pairs.first) * step;
            t.ahead = weights + a->pairs * step; /* the tiles fetch the next panel between them */
            if (panel + 1 == panels.end) t.ahead = a->weights + after_pass * step;
            int64_t row = rows.first;
            t.weights[0] = weights, t.columns[0] = panel * PANEL;
            if (widens) {
                place_tile(&t, a, row, pairs.first);
                widening_tile(&t, a->format);
                t.ahead += t.pairs * ceil_div(step, CACHE_LINE) * t.ahead_step;
                t.weights[0] = (const char *)widened, row += TILE_ROWS;
            }
            for (int64_t tile = 0; tile < num_plain; tile++) {
                int64_t count = fewest_rows + (tile < num_larger);
                place_tile(&t, a, row, pairs.first);
                TILE_FOR[format](&t, count);
                t.ahead += t.pairs * lines_per_step * t.ahead_step;
                row += count;
            }
        }
    }
}

static void multiply_blocks(const struct matmul_args *a, struct worker *w) {
    int64_t num_panels = ceil_div(a->columns, PANEL), num_blocks = ceil_div(a->rows, BLOCK_ROWS);
    /* Each pass brings another part of x into the cache, which pays only for several panels. */
    int64_t length = count_passes(a) > 1 && a->rows > 32 ? max(min(num_panels / w->count, PASS_PANELS), 1) : 1;
    int64_t num_parts = ceil_div(num_panels, length), total = num_blocks * num_parts, own_end = share(w, total).end;
    for (int64_t item; (item = next_item(w, total)) >= 0;) {
        struct range panels = even_part(num_panels, item % num_parts, num_parts);
        int64_t next = item + 1 == own_end ? panels.end - 1 : panels.end % num_panels;
        multiply_block(a, even_part(a->rows, item / num_parts, num_blocks), panels, next);
    }
}

void matmul(const struct matmul_args *a, struct worker *w) {
    if (!a->rows) return;
    if (is_dot(a->format)) {
        struct range own = share(w, a->rows * a->pairs);
        for (int64_t i = own.first; i < own.end; i++) a->rounded[i] = to_bfloat16(a->x[2 * i]) | to_bfloat16(a->x[2 * i + 1]) << 16;
        barrier(w);
    }
    if (a->rows > most_rows(a->format)) return multiply_blocks(a, w);
    /* Long work is cut finer, so that other threads take over from one that has lost its core for a while. */
    int64_t num_panels = ceil_div(a->columns, PANEL);
    int64_t products = num_panels * a->pairs * PANEL * (a->rows + 8); /* reading costs about 8 rows */
    int64_t num_parts = min(num_panels, w->count * min(ceil_div(products, w->count * TASK_PRODUCTS), 16));
    for (int64_t task; (task = next_task(w)) < num_parts;) multiply_few_rows(a, even_part(num_panels, task, num_parts));
}
