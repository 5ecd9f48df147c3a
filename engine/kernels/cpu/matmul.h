/* What other kernels use of matmul.c. */

#include "kernel.h"

#if defined __SSE2__
#include <immintrin.h>
#endif

struct matmul_args {
    const float *x;
    const char *weights;
    const float *bias;
    float *y;
    uint32_t *rounded; /* room for x in bfloat16, with BFLOAT16_DOT */
    int64_t rows, pairs, columns, format;
};

void matmul(const struct matmul_args *a, struct worker *w);

INLINE floats widen_float16(const char *from) {
#if defined __AVX512F__ && LANES == 16
    return (floats)_mm512_cvtph_ps(_mm256_loadu_si256((const void *)from));
#elif defined __F16C__ && LANES == 8
    return (floats)_mm256_cvtph_ps(_mm_loadu_si128((const void *)from));
#else
    typedef int16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
    words bits = (words) __builtin_convertvector(*(const halves *)from, ints) << 13;
    return (floats)(bits & 0x8fffe000) * 0x1p112f; /* the product corrects the exponent's bias */
#endif
}
