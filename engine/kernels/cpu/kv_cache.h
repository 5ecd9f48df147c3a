/* Writes and reads the items of a KV cache. Their `itemsize` is 4 for float32, 2 for bfloat16 and 1 for FP8 (e4m3). */

#include "half.h"

#define FP8_MAX 448.0f

/* To the nearest, with ties to even. Beyond FP8_MAX it clamps. */
INLINE uint8_t to_fp8(float value) {
    union { float value; uint32_t bits; } x = {value}, magnitude = {fabsf(value) > FP8_MAX ? FP8_MAX : fabsf(value)};
    union { float value; uint32_t bits; } subnormal = {magnitude.value + 0x1p14f}; /* its last bit is worth 2^-9 */
    uint32_t normal = (magnitude.bits - (120 << 23) + 0x7ffff + (magnitude.bits >> 20 & 1)) >> 20;
    uint32_t code = magnitude.value < 0x1p-6f ? subnormal.bits & 15 : normal;
    return (value != value ? 0x7f : code) | (x.bits >> 24 & 0x80);
}

INLINE void store_cached(void *cache, int64_t at, const float *restrict from, int64_t count, int64_t itemsize) {
    if (itemsize == 4) memcpy((float *)cache + at, from, count * sizeof(float));
    else if (itemsize == 2) for (int64_t i = 0; i < count; i++) ((uint16_t *)cache)[at + i] = to_bfloat16(from[i]);
    else for (int64_t i = 0; i < count; i++) ((uint8_t *)cache)[at + i] = to_fp8(from[i]);
}

/* The bits of an FP8 value, moved into a float16, are worth 2^-8 of it. */
INLINE floats widen_fp8(const char *from) {
#if defined __AVX2__ && LANES == 16 /* GCC would move them in parts */
    halves extended = (halves)_mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)from));
#elif defined __AVX2__ && LANES == 8
    halves extended = (halves)_mm_cvtepi8_epi16(_mm_loadl_epi64((const void *)from));
#else
    typedef int8_t bytes __attribute__((vector_size(LANES), aligned(1), may_alias));
    halves extended = __builtin_convertvector(*(const bytes *)from, halves);
#endif
    halves bits = extended << 7 & 0xbf80;
    return widen_float16((const char *)&bits) * 256;
}

/* 2 * LANES values. Bfloat16 holds each exactly. */
INLINE half_pairs fp8_to_bfloat16(const char *from) {
#if defined __AVX512BW__ && LANES == 16
    half_pairs extended = (half_pairs)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)from));
#else
    typedef int8_t bytes __attribute__((vector_size(2 * LANES), aligned(1), may_alias));
    half_pairs extended = __builtin_convertvector(*(const bytes *)from, half_pairs);
#endif
    const half_pairs subnormals = {0, 0x3b00, 0x3b80, 0x3bc0, 0x3c00, 0x3c20, 0x3c40, 0x3c60};
    half_pairs code = extended & 0x7f, is_subnormal = (half_pairs)(code < 8), normal = (code << 4) + (120 << 7);
    return (extended & 0x8000) | (is_subnormal & __builtin_shuffle(subnormals, code)) | (~is_subnormal & normal);
}

/* A vector of floats, or with `is_paired` of pairs of bfloat16. Only `count` items are left in the row. */
INLINE floats load_cached(const char *from, int64_t count, int itemsize, int is_paired) {
    char some[4 * LANES];
    if (__builtin_expect(count < LANES << is_paired, 0)) {
        memset(some, 0, sizeof some);
        from = memcpy(some, from, max(count, 0) * itemsize);
    }
    if (is_paired) return (floats)(itemsize == 2 ? *(const half_pairs *)from : fp8_to_bfloat16(from));
    return itemsize == 4 ? load((const float *)from) : itemsize == 2 ? widen_bfloat16(from) : widen_fp8(from);
}
