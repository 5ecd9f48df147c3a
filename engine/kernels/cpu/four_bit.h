/* The arguments of four_bit.c's product. The tensors are those of `Panels` in four_bit.py. */

#define FOUR_BIT_PANEL 16

enum scale_format { SCALES_BFLOAT16, SCALES_FLOAT16, SCALES_FLOAT32, SCALES_MXFP4 };

struct four_bit_args {
    const float *x;         /* [tokens, x_width] */
    const uint32_t *codes;  /* [_, ceil_div(rows, FOUR_BIT_PANEL), width / 8, FOUR_BIT_PANEL] */
    const char *scales;     /* [_, ceil_div(rows, FOUR_BIT_PANEL), width / group, _] */
    const uint8_t *zeros;   /* [_, ceil_div(rows, FOUR_BIT_PANEL), width / group, FOUR_BIT_PANEL] or null */
    const int64_t *columns; /* [_, width] or null */
    const float *bias;      /* [..., rows] or null */
    float *y;               /* [tokens, rows] */
    int32_t *rounded;       /* [tokens, width / 2 + 2 * width / group] */
    int64_t tokens, x_width, width, rows, group, scale_format;
    int64_t allows_8_bits; /* for x, where that is faster */
};

INLINE int64_t scale_bytes(enum scale_format format) {
    return format == SCALES_MXFP4 ? 1 : format == SCALES_FLOAT32 ? 4 : 2;
}

void four_bit_matmul(const struct four_bit_args *a, struct worker *w);
