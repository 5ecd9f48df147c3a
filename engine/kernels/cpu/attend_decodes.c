/* One new token for each sequence. Memory bounds this, so a task reads whole pages, for all heads at once. A sequence's
 * pages are split between tasks, whose partial softmaxes are then merged. */

#include "attention.h"

/* `partials` is [decodes, splits, heads, dim + 2]. */
struct partial {
    float peak, total, weighted[];
};

INLINE struct partial *partial_of(const struct attention_args *a, int64_t task, int64_t head) {
    return (struct partial *)(a->partials + (task * a->num_heads + head) * (a->dim + 2));
}

INLINE quad dot_four_keys(const float *query, const float *keys, int64_t stride, int64_t dim) {
    typedef int32_t order __attribute__((vector_size(16)));
    floats sums[4] = {0};
    for (int64_t i = 0; i < dim; i += LANES) {
        floats part = load_some(query + i, dim - i);
        UNROLL for (int key = 0; key < 4; key++) sums[key] += part * load_some(keys + key * stride + i, dim - i);
    }
    quad a = fold(sums[0]), b = fold(sums[1]), c = fold(sums[2]), d = fold(sums[3]);
    order evens = {0, 2, 4, 6}, odds = {1, 3, 5, 7};
    quad ab = __builtin_shuffle(a, b, evens) + __builtin_shuffle(a, b, odds);
    quad cd = __builtin_shuffle(c, d, evens) + __builtin_shuffle(c, d, odds);
    return __builtin_shuffle(ab, cd, evens) + __builtin_shuffle(ab, cd, odds);
}

/* One head against the `visible` places of one page. Others may hold a former owner's NaN. */
INLINE void attend_page(const struct attention_args *a, struct partial *p, const float *query, const float *keys,
                        const float *values, struct range visible, int64_t dim) {
    int64_t stride = a->kv_heads * dim;
    float weights[PAGE_SIZE], peak = p->peak;
    for (int key = 0; key < PAGE_SIZE; key += 4)
        *(quad *)(weights + key) = dot_four_keys(query, keys + key * stride, stride, dim) * (float)a->scale;
    for (int64_t key = 0; key < visible.first; key++) weights[key] = -INFINITY;
    for (int64_t key = visible.end; key < PAGE_SIZE; key++) weights[key] = -INFINITY;
    UNROLL for (int key = 0; key < PAGE_SIZE; key++) peak = weights[key] > peak ? weights[key] : peak;
    floats total = {0}, fade = peak > p->peak ? exp_negative(splat(p->peak - peak)) : splat(1);
    UNROLL for (int key = 0; key < PAGE_SIZE; key += LANES) {
        floats part = exp_negative(load(weights + key) - peak);
        store(weights + key, part);
        total += part;
    }
    p->peak = peak, p->total = p->total * fade[0] + sum_lanes(total);
    for (int64_t i = 0; i < dim; i += 4 * LANES) {
        floats sums[4];
        UNROLL for (int j = 0; j < 4; j++) sums[j] = fade * load_some(p->weighted + i + j * LANES, dim - i - j * LANES);
        for (int64_t key = visible.first; key < visible.end; key++)
            UNROLL for (int j = 0; j < 4; j++)
                sums[j] += weights[key] * load_some(values + key * stride + i + j * LANES, dim - i - j * LANES);
        UNROLL for (int j = 0; j < 4; j++) store_some(p->weighted + i + j * LANES, sums[j], dim - i - j * LANES);
    }
}

INLINE void attend_split(const struct attention_args *a, int64_t task, int64_t dim) {
    int64_t sequence = task / a->num_splits, last = a->starts[sequence], first = first_visible(a, last);
    int64_t first_page = first / PAGE_SIZE, group = a->num_heads / a->kv_heads;
    int64_t lines_per_head = ceil_div(PAGE_SIZE * dim * sizeof(float), group * CACHE_LINE);
    struct range pages = even_part(last / PAGE_SIZE + 1 - first_page, task % a->num_splits, a->num_splits);
    memset(partial_of(a, task, 0), 0, a->num_heads * (dim + 2) * sizeof(float));
    for (int64_t head = 0; head < a->num_heads; head++) partial_of(a, task, head)->peak = NO_PEAK;
    for (int64_t page = pages.first; page < pages.end; page++) {
        int64_t position = (first_page + page) * PAGE_SIZE, at = cache_offset(a, sequence, position);
        int64_t ahead = page + 1 < pages.end ? cache_offset(a, sequence, position + PAGE_SIZE) : at;
        struct range visible = {max(first - position, 0), min(last + 1 - position, PAGE_SIZE)};
        for (int64_t head = 0; head < a->num_heads; head++) {
            for (int64_t line = 0; line < lines_per_head; line++, ahead += CACHE_LINE / sizeof(float)) {
                __builtin_prefetch(a->keys + ahead, 0, 2);
                __builtin_prefetch(a->values + ahead, 0, 2);
            }
            const float *query = a->queries + (sequence * a->num_heads + head) * dim;
            int64_t own = at + head / group * dim;
            attend_page(a, partial_of(a, task, head), query, a->keys + own, a->values + own, visible, dim);
        }
    }
}

static void merge_splits(const struct attention_args *a, int64_t sequence, int64_t head) {
    float *restrict result = a->result + (sequence * a->num_heads + head) * a->dim;
    int64_t first = sequence * a->num_splits, end = first + a->num_splits, dim = a->dim;
    float peak = a->sinks ? a->sinks[head] : NO_PEAK;
    for (int64_t task = first; task < end; task++) peak = fmaxf(peak, partial_of(a, task, head)->peak);
    float total = a->sinks ? expf(a->sinks[head] - peak) : 0;
    memset(result, 0, dim * sizeof(float));
    for (int64_t task = first; task < end; task++) {
        const struct partial *p = partial_of(a, task, head);
        float fade = exp_negative(splat(p->peak - peak))[0];
        total += fade * p->total;
        for (int64_t i = 0; i < dim; i++) result[i] += fade * p->weighted[i];
    }
    for (int64_t i = 0; i < dim; i++) result[i] /= total;
}

void attend_decodes(const struct attention_args *a, struct worker *w) {
    for (int64_t task; (task = next_task(w)) < a->num_decodes * a->num_splits;) {
        if (a->dim == 64) attend_split(a, task, 64); /* a constant size unrolls the loops */
        else if (a->dim == 128) attend_split(a, task, 128);
        else attend_split(a, task, a->dim);
    }
    barrier(w);
    struct range own = share(w, a->num_decodes * a->num_heads);
    for (int64_t i = own.first; i < own.end; i++) merge_splits(a, i / a->num_heads, i % a->num_heads);
}
