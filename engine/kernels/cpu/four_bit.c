/* y = x W^T + bias, for a W that stays in 4 bits.
 *
 * Each group of x is rounded to 16-bit integers, which is off by at most 2^-16 of the group's largest value. Then one
 * instruction multiplies twice as many values as in float32, and the codes need no conversion. A lane has one row of W,
 * so no sum crosses lanes. */

#include "matmul.h"
#include "four_bit.h"

#define PANEL FOUR_BIT_PANEL
#define VECTORS (PANEL / LANES)
#define TILE_TOKENS (LANES == 16 ? 8 : 4)
#define BLOCK_TOKENS 64 /* their part of x stays in the L2 cache */
#define MAX_GROUP 128
#define AHEAD (HOST_HAS_AVX512 ? 4096 : 2048) /* bytes */
#define TASK_WORK (1 << 21) /* multiplications, about */

typedef int16_t shorts __attribute__((vector_size(4 * LANES), may_alias));
typedef uint16_t unsigned_shorts __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t int_quad __attribute__((vector_size(16), aligned(4), may_alias));

/* A group of x: pairs of 16-bit integers that are worth `step` each. */
struct __attribute__((may_alias)) rounded_group {
    float step, sum;
    int32_t pairs[];
};

#if defined __AVX512BW__ && LANES == 16
#define INTRINSIC(name, a, b) _mm512_##name((__m512i)(a), (__m512i)(b))
#elif defined __AVX2__ && LANES == 8
#define INTRINSIC(name, a, b) _mm256_##name((__m256i)(a), (__m256i)(b))
#elif defined __SSSE3__ && LANES == 4
#define INTRINSIC(name, a, b) _mm_##name((__m128i)(a), (__m128i)(b))
#endif

/* Adds, in each lane, the product of the low halves and that of the high ones. */
INLINE ints add_products(ints sums, ints a, ints b) {
#if defined __AVX512VNNI__ && LANES == 16
    return (ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#elif defined INTRINSIC
    return sums + (ints)INTRINSIC(madd_epi16, a, b);
#else
    return sums + ((ints)((words)a << 16) >> 16) * ((ints)((words)b << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
}

/* Twice the value of each FP4 code, which is a whole number. */
INLINE ints doubled_fp4(unsigned_shorts codes) {
#ifdef INTRINSIC
#define DOUBLED 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12
    static const int8_t table[64] = {DOUBLED, DOUBLED, DOUBLED, DOUBLED};
    return (ints)((shorts)INTRINSIC(shuffle_epi8, *(const ints *)table, codes << 8) >> 8);
#else
    shorts low = (shorts)codes & 7, is_negative = (shorts)(codes << 12) >> 15;
    shorts magnitude = low + (low & 3 & -(low >> 2)) + 2 * ((low + 1) >> 3); /* 5, 6 and 7 stand for 6, 8 and 12 */
    return (ints)((magnitude ^ is_negative) - is_negative);
#endif
}

INLINE words load_bytes(const void *from) {
#if defined __AVX2__ && LANES == 8 /* GCC would move them one by one */
    return (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from));
#elif defined __AVX512F__ && LANES == 16
    return (words)_mm512_cvtepu8_epi32(_mm_loadu_si128(from));
#else
    typedef uint8_t bytes __attribute__((vector_size(LANES), aligned(1), may_alias));
    return __builtin_convertvector(*(const bytes *)from, words);
#endif
}

INLINE floats load_scales(const char *scales, int64_t at, enum scale_format format) {
    switch (format) {
    case SCALES_BFLOAT16: return widen_bfloat16(scales + 2 * at);
    case SCALES_FLOAT16: return widen_float16(scales + 2 * at);
    case SCALES_FLOAT32: return load((const float *)scales + at);
    default: return (floats)(load_bytes(scales + at) << 23) * 0.5f; /* for doubled values */
    }
}

INLINE struct rounded_group *rounded_at(const struct four_bit_args *a, int64_t token, int64_t group) {
    return (struct rounded_group *)(a->rounded + (token * (a->width / a->group) + group) * (a->group / 2 + 2));
}

/* A word's halves hold the codes of columns 0 to 3 and 4 to 7, so column j is paired with j + 4. */
static void round_group(const struct four_bit_args *a, int64_t token, int64_t group) {
    const int64_t size = a->group, first = group * size;
    const float *row = a->x + token * a->x_width, *x = row + first;
    float gathered[MAX_GROUP];
    if (a->columns) {
        for (int64_t i = 0; i < size; i++) gathered[i] = row[a->columns[first + i]];
        x = gathered;
    }
    floats peaks = splat(0x1p-100f), sums = splat(0);
    for (int64_t i = 0; i < size; i += LANES) peaks = larger(-negative_abs(load(x + i)), peaks);
    float peak = largest_lane(peaks)[0];
    int32_t whole[MAX_GROUP];
    for (int64_t i = 0; i < size; i += LANES) {
        floats shifted = load(x + i) * (32767 / peak) + 12582912.0f; /* the low bits are now the nearest integer */
        *(ints *)(whole + i) = (ints)shifted;
        sums += shifted - 12582912.0f;
    }
    struct rounded_group *to = rounded_at(a, token, group);
    to->sum = sum_lanes(sums);
    to->step = peak / 32767 + 0 * to->sum; /* NaN stays NaN */
    for (int64_t i = 0; i < size; i += 8)
        *(int_quad *)(to->pairs + i / 2) = (*(int_quad *)(whole + i) & 0xffff) | (*(int_quad *)(whole + i + 4) & 0xffff) << 16;
}

/* One panel by up to TILE_TOKENS tokens. */
INLINE void multiply_tile(const struct four_bit_args *a, int64_t panel, int64_t first_token, int tokens, int is_fp4) {
    const int64_t num_groups = a->width / a->group, group_pairs = a->group / 2, stride = num_groups * (group_pairs + 2);
    const words *codes = (const words *)(a->codes + panel * (a->width / 8) * PANEL);
    const int32_t *x = (const int32_t *)rounded_at(a, first_token, 0);
    floats totals[TILE_TOKENS][VECTORS] = {0};
    for (int64_t at = panel * num_groups * PANEL, end = at + num_groups * PANEL; at < end; at += PANEL) {
        const int32_t *group = x;
        __builtin_prefetch(a->scales + (at + 32 * PANEL) * scale_bytes(a->scale_format));
        ints sums[TILE_TOKENS][VECTORS] = {0};
        for (x += 2; x < group + 2 + group_pairs; x += 4, codes += VECTORS) {
            __builtin_prefetch((const char *)codes + AHEAD);
            UNROLL for (int pair = 0; pair < 4; pair++) {
                ints weights[VECTORS];
                UNROLL for (int v = 0; v < VECTORS; v++) {
                    unsigned_shorts own = (unsigned_shorts)codes[v] >> 4 * pair & 15;
                    weights[v] = is_fp4 ? doubled_fp4(own) : (ints)own;
                }
                UNROLL for (int token = 0; token < tokens; token++) {
                    ints inputs = x[token * stride + pair] + (ints){0};
                    UNROLL for (int v = 0; v < VECTORS; v++) {
                        sums[token][v] = add_products(sums[token][v], weights[v], inputs);
#ifdef INTRINSIC
                        __asm__("" : "+v"(sums[token][v])); /* GCC would reorder the additions, and spill */
#endif
                    }
                }
            }
        }
        UNROLL for (int v = 0; v < VECTORS; v++) {
            floats scales = load_scales(a->scales, at + v * LANES, is_fp4 ? SCALES_MXFP4 : a->scale_format);
            floats zeros = splat(is_fp4 ? 0 : 8);
            if (!is_fp4 && a->zeros) zeros = __builtin_convertvector((ints)load_bytes(a->zeros + at + v * LANES), floats);
            UNROLL for (int token = 0; token < tokens; token++) {
                const struct rounded_group *own = (const struct rounded_group *)(group + token * stride);
                totals[token][v] += (__builtin_convertvector(sums[token][v], floats) - zeros * own->sum) * (scales * own->step);
            }
        }
    }
    _Pragma("GCC unroll 1") for (int token = 0; token < tokens; token++)
        for (int64_t v = 0, row = panel * PANEL; v < VECTORS; v++, row += LANES) {
            floats total = totals[token][v];
            if (a->bias) total += load_some(a->bias + row, a->rows - row);
            store_some(a->y + (first_token + token) * a->rows + row, total, a->rows - row);
        }
}

/* With a constant number of tokens, the sums stay in registers. */
#define TOKENS(count) \
    case count: \
        if (count > TILE_TOKENS) break; \
        if (a->scale_format == SCALES_MXFP4) multiply_tile(a, panel, token, count, 1); \
        else multiply_tile(a, panel, token, count, 0); \
        break;

static void multiply_block(const struct four_bit_args *a, struct range tokens, struct range panels) {
    for (int64_t panel = panels.first; panel < panels.end; panel++)
        for (int64_t token = tokens.first; token < tokens.end; token += TILE_TOKENS)
            switch (min(tokens.end - token, TILE_TOKENS)) {
                TOKENS(1) TOKENS(2) TOKENS(3) TOKENS(4) TOKENS(5) TOKENS(6) TOKENS(7) TOKENS(8)
            }
}

void four_bit_matmul(const struct four_bit_args *a, struct worker *w) {
    int64_t num_groups = a->width / a->group;
    struct range own = share(w, a->tokens * num_groups);
    for (int64_t i = own.first; i < own.end; i++) round_group(a, i / num_groups, i % num_groups);
    barrier(w);
    int64_t num_panels = ceil_div(a->rows, PANEL), num_blocks = ceil_div(a->tokens, BLOCK_TOKENS);
    /* Several tasks for each thread, so that others take over from one that has lost its core for a while. */
    int64_t work = a->rows * a->width * min(a->tokens, BLOCK_TOKENS);
    int64_t num_parts = min(num_panels, w->count * min(ceil_div(work, w->count * TASK_WORK), 16));
    for (int64_t task; (task = next_task(w)) < num_blocks * num_parts;) {
        int64_t first = task / num_parts * BLOCK_TOKENS;
        struct range tokens = {first, min(first + BLOCK_TOKENS, a->tokens)};
        multiply_block(a, tokens, even_part(num_panels, task % num_parts, num_parts));
    }
}
