/* What other kernels use of matmul.c. */

#include "half.h"

struct matmul_args {
    const float *x;
    const char *weights;
    const float *bias;
    float *y;
    uint32_t *rounded; /* room for x in bfloat16, with BFLOAT16_DOT */
    int64_t rows, pairs, columns, format;
};

void matmul(const struct matmul_args *a, struct worker *w);
