/* The steps of flash attention on a tile of queries, one in each lane. Include it after kernel.h. */

#define VECTORS 3 /* of queries, times four keys: twelve registers of sums */
#define TILE_QUERIES (VECTORS * LANES)
#define BLOCK_KEYS 48

typedef struct { floats part[VECTORS]; } per_query;

/* out[i] += the sum over j of scalars[i * i_stride + j * j_stride] * in[j], for four values of i */
INLINE void multiply_four(per_query *out, const per_query *fade, const float *scalars, int64_t i_stride, int64_t j_stride,
                          const per_query *in, int64_t count) {
    floats sums[4][VECTORS];
    UNROLL for (int i = 0; i < 4; i++)
        UNROLL for (int v = 0; v < VECTORS; v++) {
            sums[i][v] = splat(0);
            if (fade) sums[i][v] = out[i].part[v] * fade->part[v];
        }
    for (int64_t j = 0; j < count; j++) {
        floats parts[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) parts[v] = in_register(in[j].part[v]);
        UNROLL for (int i = 0; i < 4; i++) {
            floats scalar = splat(scalars[i * i_stride + j * j_stride]);
            UNROLL for (int v = 0; v < VECTORS; v++) sums[i][v] += scalar * parts[v];
        }
    }
    UNROLL for (int i = 0; i < 4; i++)
        UNROLL for (int v = 0; v < VECTORS; v++) out[i].part[v] = sums[i][v];
}

/* Turns scores into weights relative to the new peak, and returns the factor for what was summed before. */
INLINE per_query update_softmax(per_query *scores, int64_t count, per_query *peak, per_query *total) {
    per_query fade, highest = *peak;
    for (int64_t key = 0; key < count; key++)
        UNROLL for (int v = 0; v < VECTORS; v++) highest.part[v] = larger(scores[key].part[v], highest.part[v]);
    for (int v = 0; v < VECTORS; v++) {
        fade.part[v] = exp_negative(peak->part[v] - highest.part[v]);
        floats sum = total->part[v] * fade.part[v];
        for (int64_t key = 0; key < count; key++) sum += scores[key].part[v] = exp_negative(scores[key].part[v] - highest.part[v]);
        total->part[v] = sum;
    }
    *peak = highest;
    return fade;
}
