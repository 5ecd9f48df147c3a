/* Sums and products of strided tensors, rounded as torch rounds them. elementwise.py builds other operators from these. */

#include "kernel.h"

struct elementwise_args {
    const float *left;    /* [_] */
    const float *right;   /* [_] */
    float *result;        /* [_] */
    const int64_t *shape; /* [dims, 4]: a size, and then the three tensors' strides, the innermost first */
    int64_t dims, multiplies;
};

struct dimension {
    int64_t size, left, right, result;
};

INLINE void compute_row(const float *left, const float *right, float *restrict result, struct dimension row, int multiplies) {
    for (int64_t i = 0; i < row.size; i++) {
        float a = left[i * row.left], b = right[i * row.right];
        result[i * row.result] = multiplies ? a * b : a + b;
    }
}

void elementwise(const struct elementwise_args *a, struct worker *w) {
    const struct dimension *shape = (const struct dimension *)a->shape, row = shape[0];
    int64_t num_rows = 1;
    for (int64_t dim = 1; dim < a->dims; dim++) num_rows *= shape[dim].size;
    struct range own = share(w, num_rows);
    for (int64_t number = own.first; number < own.end; number++) {
        const float *left = a->left, *right = a->right;
        float *result = a->result;
        for (int64_t dim = 1, rest = number; dim < a->dims; rest /= shape[dim++].size) {
            int64_t index = rest % shape[dim].size;
            left += index * shape[dim].left, right += index * shape[dim].right, result += index * shape[dim].result;
        }
        /* With constant strides, the common cases are vectorised. */
        int is_dense = row.left == 1 && row.result == 1;
        if (is_dense && row.right == 1) compute_row(left, right, result, (struct dimension){row.size, 1, 1, 1}, a->multiplies);
        else if (is_dense && row.right == 0) compute_row(left, right, result, (struct dimension){row.size, 1, 0, 1}, a->multiplies);
        else compute_row(left, right, result, row, a->multiplies);
    }
}
