/* y = x W^T + bias, for a W that stays in 4 bits.
 *
 * Each group of x is rounded to 16-bit integers, which is off by at most 2^-16 of the group's largest value. Then one
 * instruction multiplies twice as many values as in float32, and the codes need no conversion. A lane has one row of W,
 * so no sum crosses lanes. With AVX-512's VNNI, x may be rounded to 8 bits instead, which halves the instructions again. */

#include "matmul.h"
#include "four_bit.h"

#define PANEL FOUR_BIT_PANEL
#define TILE_PANELS (LANES == 16 ? 2 : 1) /* so that each input that is loaded serves two products */
#define VECTORS (TILE_PANELS * PANEL / LANES)
#define TILE_TOKENS (LANES == 16 ? 8 : 4)
#define BLOCK_TOKENS 64 /* their part of x stays in the L2 cache */
#define MAX_GROUP 128
#define AHEAD (HOST_HAS_AVX512 ? 4096 : 2048) /* bytes */

typedef int16_t shorts __attribute__((vector_size(4 * LANES), may_alias));
typedef uint16_t unsigned_shorts __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t int_quad __attribute__((vector_size(16), aligned(4), may_alias));
typedef int8_t byte_quads __attribute__((vector_size(16), aligned(4), may_alias));

#define EVEN_THEN_ODD ((byte_quads){0, 8, 16, 24, 4, 12, 20, 28}) /* the low bytes of eight 32-bit integers */

/* In 8 bits, the codes are shifted so that all rows have this zero. It then costs no instruction for each token. */
#define COMMON_ZERO 16

/* A group of x becomes integers that are worth `step` each. For each tile of tokens and each group, `rounded` has one of
 * these for each token, and then the integers as [words of codes, tokens, `parts_of_a_word`]. */
struct __attribute__((may_alias)) rounded_group {
    float step;
    union {
        float sum;         /* in 16 bits */
        int32_t first_sum; /* in 8 bits: what takes COMMON_ZERO off again */
    };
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
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b)); /* with the intrinsic, GCC copies the sums about */
    return sums;
#elif defined INTRINSIC
    return sums + (ints)INTRINSIC(madd_epi16, a, b);
#else
    return sums + ((ints)((words)a << 16) >> 16) * ((ints)((words)b << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
}

#if defined __AVX512VNNI__ && LANES == 16
#define HAS_BYTE_PRODUCTS 1
#else
#define HAS_BYTE_PRODUCTS 0
#endif

enum codes { WHOLE_BY_16_BITS, WHOLE_BY_8_BITS, FP4 }; /* what they are, and what they are multiplied by */

INLINE enum codes codes_of(const struct four_bit_args *a) {
    if (a->scale_format == SCALES_MXFP4) return FP4;
    return HAS_BYTE_PRODUCTS && a->allows_8_bits ? WHOLE_BY_8_BITS : WHOLE_BY_16_BITS;
}

/* The 32-bit parts of x that one word of codes is multiplied by. */
INLINE int parts_of_a_word(enum codes kind) { return kind == WHOLE_BY_8_BITS ? 2 : 4; }

/* Adds, in each lane, the products of four unsigned bytes and four signed ones. */
INLINE ints add_byte_products(ints sums, ints codes, ints inputs) {
#if HAS_BYTE_PRODUCTS
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(inputs));
#else
    (void)codes, (void)inputs;
#endif
    return sums;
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

INLINE words load_zeros(const struct four_bit_args *a, int64_t at) {
    if (a->zeros) return load_bytes(a->zeros + at);
    return 8 + (words){0};
}

INLINE floats load_scales(const char *scales, int64_t at, enum scale_format format) {
    switch (format) {
    case SCALES_BFLOAT16: return widen_bfloat16(scales + 2 * at);
    case SCALES_FLOAT16: return widen_float16(scales + 2 * at);
    case SCALES_FLOAT32: return load((const float *)scales + at);
    default: return (floats)(load_bytes(scales + at) << 23) * 0.5f; /* for doubled values */
    }
}

/* A word's halves hold the codes of columns 0 to 3 and 4 to 7, so column j is paired with j + 4.
 * Its bytes' low halves hold the even columns, so in 8 bits those are the first part, and the odd ones the second. */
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
    const int in_bytes = codes_of(a) == WHOLE_BY_8_BITS, parts = parts_of_a_word(codes_of(a));
    const float peak = largest_lane(peaks)[0], most = in_bytes ? 127 : 32767;
    int32_t whole[MAX_GROUP];
    for (int64_t i = 0; i < size; i += LANES) {
        floats shifted = load(x + i) * (most / peak) + 12582912.0f; /* the low bits are now the nearest integer */
        *(ints *)(whole + i) = (ints)shifted;
        sums += shifted - 12582912.0f;
    }
    int64_t place = token % TILE_TOKENS, tokens = min(a->tokens - (token - place), TILE_TOKENS);
    int32_t *tile = a->rounded + ((token - place) * (a->width / size) + group * tokens) * (size / 8 * parts + 2), *own = tile + 2 * tokens + parts * place;
    struct rounded_group *to = (struct rounded_group *)tile + place;
    const float sum = sum_lanes(sums);
    to->step = peak / most + 0 * sum; /* NaN stays NaN */
    if (in_bytes) to->first_sum = isnan(sum) ? 0 : -COMMON_ZERO * sum;
    else to->sum = sum;
    for (int64_t i = 0; i < size; i += 8, own += parts * tokens) {
        int_quad low = *(int_quad *)(whole + i), high = *(int_quad *)(whole + i + 4);
        byte_quads bytes = __builtin_shuffle((byte_quads)low, (byte_quads)high, EVEN_THEN_ODD);
        if (in_bytes) memcpy(own, &bytes, 8);
        else *(int_quad *)own = (low & 0xffff) | (high & 0xffff) << 16;
    }
}

/* TILE_PANELS panels by up to TILE_TOKENS tokens. Past the matrix's end, the last panel is done again. */
INLINE void multiply_tile(const struct four_bit_args *a, int64_t panel, int64_t first_token, int tokens, enum codes kind) {
    const int is_fp4 = kind == FP4, in_bytes = kind == WHOLE_BY_8_BITS, parts = parts_of_a_word(kind);
    const int64_t num_groups = a->width / a->group, group_parts = a->group / 8 * parts;
    const int64_t to_second = TILE_PANELS > 1 && (panel + 1) * PANEL < a->rows; /* in panels */
    const int64_t codes_apart = TILE_PANELS > 1 ? to_second * (a->width / 8) : 1;
    const int64_t scales_apart = TILE_PANELS > 1 ? to_second * num_groups * PANEL : LANES;
    const words *codes = (const words *)(a->codes + panel * (a->width / 8) * PANEL);
    const char *ahead = (const char *)codes + (TILE_PANELS > 1 ? TILE_PANELS * (a->width / 8) * CACHE_LINE : AHEAD);
    const int32_t *x = a->rounded + first_token * num_groups * (group_parts + 2);
    floats totals[TILE_TOKENS][VECTORS];
    UNROLL for (int token = 0; token < tokens; token++) UNROLL for (int v = 0; v < VECTORS; v++) totals[token][v] = splat(0);
    for (int64_t at = panel * num_groups * PANEL, end = at + num_groups * PANEL; at < end; at += PANEL) {
        const struct rounded_group *groups = (const struct rounded_group *)x;
        UNROLL for (int i = 0; i < TILE_PANELS; i++)
            __builtin_prefetch(a->scales + (at + i * scales_apart + 32 * PANEL) * scale_bytes(a->scale_format));
        ints sums[TILE_TOKENS][VECTORS];
        UNROLL for (int token = 0; token < tokens; token++)
            UNROLL for (int v = 0; v < VECTORS; v++) sums[token][v] = (in_bytes ? groups[token].first_sum : 0) + (ints){0};
        words shifts[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) shifts[v] = (COMMON_ZERO - load_zeros(a, at + v * scales_apart)) * 0x01010101;
        x += 2 * tokens;
        for (const int32_t *last = x + group_parts * tokens; x < last; x += parts * tokens, codes += PANEL / LANES) {
            UNROLL for (int i = 0; i < TILE_PANELS; i++, ahead += CACHE_LINE) __builtin_prefetch(ahead);
            UNROLL for (int part = 0; part < parts; part++) {
                ints weights[VECTORS];
                UNROLL for (int v = 0; v < VECTORS; v++) {
                    unsigned_shorts own = (unsigned_shorts)codes[v * codes_apart] >> 4 * part;
                    own = in_bytes ? (own & 0x0f0f) + (unsigned_shorts)shifts[v] : own & 15;
                    weights[v] = is_fp4 ? doubled_fp4(own) : (ints)own;
                }
                UNROLL for (int token = 0; token < tokens; token++) {
                    ints inputs = x[parts * token + part] + (ints){0};
                    UNROLL for (int v = 0; v < VECTORS; v++) {
                        if (in_bytes) sums[token][v] = add_byte_products(sums[token][v], weights[v], inputs);
                        else sums[token][v] = add_products(sums[token][v], weights[v], inputs);
#ifdef INTRINSIC
                        __asm__("" : "+v"(sums[token][v])); /* GCC would reorder the additions, and spill */
#endif
                    }
                }
            }
        }
        UNROLL for (int v = 0; v < VECTORS; v++) {
            floats scales = load_scales(a->scales, at + v * scales_apart, is_fp4 ? SCALES_MXFP4 : a->scale_format);
            floats zeros = __builtin_convertvector((ints)load_zeros(a, at + v * scales_apart), floats);
            UNROLL for (int token = 0; token < tokens; token++) {
                floats sum = __builtin_convertvector(sums[token][v], floats);
                if (kind == WHOLE_BY_16_BITS) sum -= zeros * groups[token].sum;
                totals[token][v] += sum * (scales * groups[token].step);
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
        if (codes_of(a) == FP4) multiply_tile(a, panel, token, count, FP4); \
        else if (codes_of(a) == WHOLE_BY_8_BITS) multiply_tile(a, panel, token, count, WHOLE_BY_8_BITS); \
        else multiply_tile(a, panel, token, count, WHOLE_BY_16_BITS); \
        break;

static void multiply_block(const struct four_bit_args *a, struct range tokens, int64_t panel) {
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
    /* With several blocks, a thread's own share has the tokens that it has just rounded. */
    int64_t num_tiles = ceil_div(a->rows, TILE_PANELS * PANEL), num_blocks = ceil_div(a->tokens, BLOCK_TOKENS);
    for (int64_t item; (item = next_item(w, num_blocks * num_tiles)) >= 0;) {
        int64_t first = item / num_tiles * BLOCK_TOKENS;
        multiply_block(a, (struct range){first, min(first + BLOCK_TOKENS, a->tokens)}, item % num_tiles * TILE_PANELS);
    }
}
