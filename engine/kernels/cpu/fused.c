/* The steps between a layer's matrix products. ../fused.py has the same in torch. */

#include "kv_cache.h"

struct add_and_norm_args {
    float *x;            /* [tokens, width] */
    const float *delta;  /* [tokens, width] or null */
    const float *weight; /* [width] */
    float *result;       /* [tokens, width] */
    int64_t tokens, width;
    double eps;
};

void add_and_norm(const struct add_and_norm_args *a, struct worker *w) {
    struct range own = share(w, a->tokens);
    int64_t width = a->width;
    for (int64_t token = own.first; token < own.end; token++) {
        float *restrict row = a->x + token * width, *restrict result = a->result + token * width;
        if (a->delta)
            for (int64_t i = 0; i < width; i++) row[i] += a->delta[token * width + i];
        floats squares = {0};
        for (int64_t i = 0; i < width; i += LANES) {
            floats part = load_some(row + i, width - i);
            squares += part * part;
        }
        float scale = 1 / sqrtf(sum_lanes(squares) / width + (float)a->eps);
        for (int64_t i = 0; i < width; i++) result[i] = row[i] * scale * a->weight[i];
    }
}

static void rotate(const float *restrict head, const float *restrict cos, float *restrict to, int64_t dim) {
    if (!cos) {
        memcpy(to, head, dim * sizeof(float));
        return;
    }
    const float *sin = cos + dim;
    int64_t half = dim / 2;
    for (int64_t i = 0; i < half; i++) to[i] = head[i] * cos[i] + head[i + half] * sin[i];
    for (int64_t i = half; i < dim; i++) to[i] = head[i] * cos[i] + head[i - half] * sin[i];
}

struct rotate_and_store_args {
    const float *heads;    /* [tokens, num_heads + 2 * kv_heads, dim] */
    const float *rotation; /* [tokens, 2, dim] or null */
    const int64_t *slots;  /* [tokens] */
    float *queries;        /* [tokens, num_heads, dim] */
    void *keys, *values;   /* [_, PAGE_SIZE, kv_heads, dim * itemsize] */
    int64_t tokens, num_heads, kv_heads, dim;
    int64_t itemsize;      /* of the cache, as in kv_cache.h */
};

void rotate_and_store(const struct rotate_and_store_args *a, struct worker *w) {
    struct range own = share(w, a->tokens);
    int64_t dim = a->dim, kv_width = a->kv_heads * dim;
    float keys[kv_width];
    for (int64_t token = own.first; token < own.end; token++) {
        const float *head = a->heads + token * (a->num_heads + 2 * a->kv_heads) * dim;
        const float *turn = a->rotation ? a->rotation + token * 2 * dim : 0;
        float *queries = a->queries + token * a->num_heads * dim;
        int64_t slot = a->slots[token] * kv_width;
        for (int64_t h = 0; h < a->num_heads; h++, head += dim) rotate(head, turn, queries + h * dim, dim);
        for (int64_t h = 0; h < a->kv_heads; h++, head += dim) rotate(head, turn, keys + h * dim, dim);
        store_cached(a->keys, slot, keys, kv_width, a->itemsize);
        store_cached(a->values, slot, head, kv_width, a->itemsize);
    }
}

struct gate_args {
    const float *gates_and_ups; /* [tokens, 2 * width] */
    float *result;              /* [tokens, width] */
    int64_t tokens, width;
};

void gate(const struct gate_args *a, struct worker *w) {
    int64_t width = a->width;
    struct range tokens = {0, a->tokens}, own = {0, ceil_div(width, LANES)};
    if (a->tokens >= 4 * w->count) tokens = share(w, a->tokens);
    else own = share(w, own.end); /* by columns, so that one token is shared too */
    for (int64_t token = tokens.first; token < tokens.end; token++) {
        const float *row = a->gates_and_ups + token * 2 * width;
        for (int64_t i = own.first * LANES; i < own.end * LANES; i += LANES) {
            floats gates = load_some(row + i, width - i), ups = load_some(row + width + i, width - i);
            store_some(a->result + token * width + i, gates * sigmoid(gates) * ups, width - i);
        }
    }
}
