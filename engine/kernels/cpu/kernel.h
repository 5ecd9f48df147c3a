/* What every kernel uses: the thread pool, and vectors of the machine's width.
 *
 * A kernel is `void name(const struct name_args *, struct worker *)`, and all threads run it at once.
 *
 * signature.py reads that struct, and launch.py packs and checks each call by it. A field is an int64_t, a double, a
 * pointer or another such struct. The comment after a pointer gives its tensor's shape, in terms of the other fields,
 * and then `or null` if it may be absent. `_` is any size, a leading `...` is any further dimensions, and the last size
 * of a `char *` or `void *` is in bytes. */

#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined __SSE2__
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define CACHE_LINE 64

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct worker {
    int64_t index, count;
    struct pool *pool;
    int64_t owner; /* whose share `next_item` takes from, counted from this thread */
};

struct range {
    int64_t first, end;
};

/* Waits for all threads. One follows every kernel. */
void barrier(struct worker *w);

/* Hands out 0, 1, 2 and so on, each to one thread. A barrier starts the count again. */
int64_t next_task(struct worker *w);

/* Hands out this thread's share of `total` items in order, then what is left of the others', then -1. So a thread can
 * prefetch its next item, and none waits long for a slower one. Use it for one total between two barriers. */
int64_t next_item(struct worker *w, int64_t total);

INLINE struct range even_part(int64_t total, int64_t index, int64_t count) {
    return (struct range){total * index / count, total * (index + 1) / count};
}

/* This thread's part of `total` items. */
INLINE struct range share(const struct worker *w, int64_t total) { return even_part(total, w->index, w->count); }

/* GCC splits vectors that are wider than the machine's, so the tests can run every width anywhere. */
#ifndef LANES
#if defined __AVX512F__
#define LANES 16
#elif defined __AVX__
#define LANES 8
#else
#define LANES 4
#endif
#endif

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t word __attribute__((may_alias));

INLINE floats load(const float *from) { return *(const floats *)from; }
INLINE void store(float *to, floats value) { *(floats *)to = value; }
INLINE floats splat(float value) { return value - (floats){0}; }
INLINE floats where(ints mask, floats a, floats b) { return (floats)((mask & (ints)a) | (~mask & (ints)b)); }
INLINE floats negative_abs(floats x) { return (floats)((words)x | 0x80000000); }

INLINE floats larger(floats a, floats b) {
#if defined __AVX512F__ && LANES == 16 /* GCC would compare and blend */
    return (floats)_mm512_max_ps((__m512)a, (__m512)b);
#elif defined __AVX__ && LANES == 8
    return (floats)_mm256_max_ps((__m256)a, (__m256)b);
#else
    return where(a > b, a, b);
#endif
}

INLINE ints lane_numbers(void) {
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(const ints *)numbers;
}

/* In every lane. */
INLINE floats largest_lane(floats x) {
    UNROLL for (int distance = 1; distance < LANES; distance *= 2) x = larger(__builtin_shuffle(x, lane_numbers() ^ distance), x);
    return x;
}

INLINE void transpose(floats rows[LANES]) {
    UNROLL for (int distance = 1; distance < LANES; distance *= 2) {
        ints lane = lane_numbers(), is_upper = (lane & distance) != 0;
        ints low = lane + (is_upper & (LANES - distance)), high = low + distance;
        UNROLL for (int i = 0; i < LANES; i++) {
            if (i & distance) continue;
            floats a = rows[i], b = rows[i + distance];
            rows[i] = __builtin_shuffle(a, b, low), rows[i + distance] = __builtin_shuffle(a, b, high);
        }
    }
}

/* For a value with several uses. GCC would load it again for each, and loads would bound the loop. */
INLINE floats in_register(floats value) {
#if defined __AVX512F__ || (defined __AVX__ && LANES <= 8)
    __asm__("" : "+v"(value));
#endif
    return value;
}

/* For the end of a row: `count` may be less than a vector. */
INLINE floats load_some(const float *from, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) return load(from);
    float some[LANES] = {0};
    memcpy(some, from, max(count, 0) * sizeof(float));
    return load(some);
}

INLINE void store_some(float *to, floats value, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) return store(to, value);
    float some[LANES];
    store(some, value);
    memcpy(to, some, max(count, 0) * sizeof(float));
}

typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));

INLINE quad fold(floats value) {
    union { floats whole; quad parts[LANES / 4]; } split = {value};
    quad sum = split.parts[0];
    UNROLL for (int i = 1; i < LANES / 4; i++) sum += split.parts[i];
    return sum;
}

INLINE float sum_lanes(floats value) {
    quad sum = fold(value);
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

/* A softmax's peak before any key. It is finite, so that a masked score less the peak is no NaN. */
#define NO_PEAK (-FLT_MAX)

/* e^x for x <= 0, good to float32's last digits. It is 0 below -60, which keeps slow subnormals out of later products.
 * NaN stays NaN. Unlike libm's it needs no -ffast-math, which would change the whole process's rounding. */
INLINE floats exp_negative(floats x) {
    floats shifted = x * 1.44269504f + 12582912.0f, whole = shifted - 12582912.0f;
    floats r = x - whole * 0.693359375f + whole * 2.12194440e-4f; /* ln 2 in two parts */
    floats series = 1 + r * (1 + r * (0.5f + r * (1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720))))));
    return where(x < -60, splat(0), series * (floats)(((words)shifted + 127) << 23));
}

INLINE floats sigmoid(floats x) {
    floats small = exp_negative(negative_abs(x));
    return where(x < 0, small, splat(1)) / (1 + small);
}
