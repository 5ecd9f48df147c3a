/* Conversions between float32 and the 16-bit types. */

#include "kernel.h"

#if defined __AVX512BF16__ && LANES == 16 && !defined DOT_BFLOAT16
#define DOT_BFLOAT16 dot_bfloat16
INLINE floats dot_bfloat16(floats sums, words a, words b) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b)); /* with the intrinsic, GCC spills some of 24 sums */
    return sums;
}
#endif

typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef uint16_t half_pairs __attribute__((vector_size(4 * LANES), aligned(2), may_alias));

INLINE floats widen_float16(const char *from) {
#if defined __AVX512F__ && LANES == 16
    return (floats)_mm512_cvtph_ps(_mm256_loadu_si256((const void *)from));
#elif defined __F16C__ && LANES == 8
    return (floats)_mm256_cvtph_ps(_mm_loadu_si128((const void *)from));
#else
    ints bits = (ints)(__builtin_convertvector(*(const halves *)from, words) << 16) >> 3;
    return (floats)((words)bits & 0x8fffe000) * 0x1p112f; /* the product corrects the exponent's bias */
#endif
}

INLINE floats widen_bfloat16(const char *from) {
#if defined __AVX512F__ && LANES == 16 /* GCC would move them in parts */
    words bits = (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from));
#elif defined __AVX2__ && LANES == 8
    words bits = (words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)from));
#else
    words bits = __builtin_convertvector(*(const halves *)from, words);
#endif
    return (floats)(bits << 16);
}

INLINE uint32_t to_bfloat16(float value) {
    union { float value; uint32_t bits; } x = {value};
    return value != value ? 0x7fc0 : (x.bits + 0x7fff + (x.bits >> 16 & 1)) >> 16;
}

/* Ties round away from zero. */
INLINE void store_bfloat16(void *to, floats value) { *(halves *)to = __builtin_convertvector(((words)value + 0x8000) >> 16, halves); }
