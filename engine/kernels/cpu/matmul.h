/* What other kernels use of matmul.c. */

#include "half.h"

#define MATMUL_PANEL (2 * LANES)

struct matmul_args {
    const float *x;      /* [rows, 2 * pairs] */
    const char *weights; /* [ceil_div(columns, panel_width), _, _] */
    const float *bias;   /* [columns] or null */
    float *y;            /* [rows, columns] */
    uint32_t *rounded;   /* [rows, pairs] or null: room for x in bfloat16, in a _DOT format */
    int64_t rows, pairs, columns, format;
};

void matmul(const struct matmul_args *a, struct worker *w);
