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

#define MAX_HEADS 3 /* that share each load of a key or value: twelve registers of sums */
#define SPAN (4 * LANES)

/* One page of a KV head, for some of its query heads. */
struct page {
    const float *queries;
    const char *keys, *values;
    float (*weights)[PAGE_SIZE];
    struct partial *first;
    struct range visible; /* other places may hold a former owner's NaN */
    int64_t dim, stride;
    const char *keys_ahead, *values_ahead; /* prefetched bit by bit, so that memory works all the time */
};

INLINE struct partial *next_head(struct partial *p, int heads, int64_t dim) { return (void *)((float *)p + heads * (dim + 2)); }

/* In each quad: a0 + a2, b0 + b2, a1 + a3, b1 + b3. */
INLINE floats add_interleaved(floats a, floats b) {
    ints lane = lane_numbers(), low = (lane & ~3) + (lane >> 1 & 1) + (lane & 1) * LANES;
    return __builtin_shuffle(a, b, low) + __builtin_shuffle(a, b, low + 2);
}

INLINE quad sum_each(const floats sums[4]) {
    return fold(add_interleaved(add_interleaved(sums[0], sums[2]), add_interleaved(sums[1], sums[3])));
}

/* `is_whole`: the head size is a multiple of SPAN. */
INLINE void score(struct page *p, int heads, int is_whole, int itemsize) {
    const char *ahead = p->keys_ahead;
    for (int key = 0; key < PAGE_SIZE; key += 4) {
        floats sums[MAX_HEADS][4] = {0};
        for (int64_t i = 0; i < p->dim; i += LANES) {
            int64_t count = is_whole ? LANES : p->dim - i;
            UNROLL for (int at = 0; at < SPAN * itemsize; at += CACHE_LINE) __builtin_prefetch(ahead + at);
            ahead += SPAN * itemsize;
            floats queries[MAX_HEADS];
            UNROLL for (int head = 0; head < heads; head++) queries[head] = in_register(load_some(p->queries + head * p->dim + i, count));
            UNROLL for (int j = 0; j < 4; j++) {
                floats part = in_register(load_cached(p->keys, (key + j) * p->stride + i, count, itemsize));
                UNROLL for (int head = 0; head < heads; head++) sums[head][j] += queries[head] * part;
            }
        }
        UNROLL for (int head = 0; head < heads; head++) *(quad *)(p->weights[head] + key) = sum_each(sums[head]);
    }
}

/* Turns one head's scores into weights relative to its new peak, and returns the factor for what was summed before. */
INLINE float update_softmax(const struct page *p, struct partial *own, float *weights, float scale) {
    floats scores[PAGE_SIZE / LANES], peaks = splat(own->peak), total = {0};
    UNROLL for (int i = 0; i < PAGE_SIZE / LANES; i++) {
        ints key = lane_numbers() + i * LANES, is_visible = (key >= (int32_t)p->visible.first) & (key < (int32_t)p->visible.end);
        scores[i] = where(is_visible, load(weights + i * LANES) * scale, splat(-INFINITY));
        peaks = larger(scores[i], peaks);
    }
    peaks = largest_lane(peaks);
    UNROLL for (int i = 0; i < PAGE_SIZE / LANES; i++) {
        floats part = exp_negative(scores[i] - peaks);
        store(weights + i * LANES, part);
        total += part;
    }
    float fade = exp_negative(own->peak - peaks)[0];
    own->peak = peaks[0], own->total = own->total * fade + sum_lanes(total);
    return fade;
}

INLINE void add_values(struct page *p, const float *fades, int heads, int is_whole, int itemsize) {
    const char *ahead = p->values_ahead;
    for (int64_t i = 0; i < p->dim; i += SPAN) {
        int64_t count = is_whole ? SPAN : p->dim - i;
        floats sums[MAX_HEADS][4] = {0};
        for (int64_t key = p->visible.first; key < p->visible.end; key++, ahead += SPAN * itemsize) {
            UNROLL for (int at = 0; at < SPAN * itemsize; at += CACHE_LINE) __builtin_prefetch(ahead + at);
            UNROLL for (int j = 0; j < 4; j++) {
                floats part = in_register(load_cached(p->values, key * p->stride + i + j * LANES, count - j * LANES, itemsize));
                UNROLL for (int head = 0; head < heads; head++) sums[head][j] += p->weights[head][key] * part;
            }
        }
        UNROLL for (int head = 0; head < heads; head++)
            UNROLL for (int j = 0; j < 4; j++) {
                float *to = next_head(p->first, head, p->dim)->weighted + i + j * LANES;
                store_some(to, load_some(to, count - j * LANES) * fades[head] + sums[head][j], count - j * LANES);
            }
    }
}

INLINE void attend_page(struct page *p, int heads, int is_whole, int itemsize, float scale) {
    score(p, heads, is_whole, itemsize);
    float fades[MAX_HEADS];
    UNROLL for (int head = 0; head < heads; head++)
        fades[head] = update_softmax(p, next_head(p->first, head, p->dim), p->weights[head], scale);
    add_values(p, fades, heads, is_whole, itemsize);
}

INLINE struct range pages_of(const struct attention_args *a, int64_t task) {
    int64_t last = a->starts[task / a->num_splits], first_page = first_visible(a, last) / PAGE_SIZE;
    struct range pages = even_part(last / PAGE_SIZE + 1 - first_page, task % a->num_splits, a->num_splits);
    return (struct range){first_page + pages.first, first_page + pages.end};
}

/* Returns the thread's next task, which it takes in time to prefetch its first page. */
INLINE int64_t attend_split(const struct attention_args *a, struct worker *w, int64_t task, int itemsize) {
    int64_t sequence = task / a->num_splits, last = a->starts[sequence], first = first_visible(a, last), dim = a->dim;
    int64_t group = a->num_heads / a->kv_heads, next = -1;
    struct range pages = pages_of(a, task);
    memset(partial_of(a, task, 0), 0, a->num_heads * (dim + 2) * sizeof(float));
    for (int64_t head = 0; head < a->num_heads; head++) partial_of(a, task, head)->peak = NO_PEAK;
    float weights[MAX_HEADS][PAGE_SIZE];
    struct page p = {.weights = weights, .dim = dim, .stride = a->kv_heads * dim};
    for (int64_t page = pages.first; page < pages.end; page++) {
        int64_t position = page * PAGE_SIZE, at = cache_offset(a, sequence, position), ahead = at;
        if (page + 1 < pages.end) ahead = cache_offset(a, sequence, position + PAGE_SIZE);
        else if ((next = next_task(w)) < a->num_decodes * a->num_splits)
            ahead = cache_offset(a, next / a->num_splits, pages_of(a, next).first * PAGE_SIZE);
        p.visible = (struct range){max(first - position, 0), min(last + 1 - position, PAGE_SIZE)};
        for (int64_t kv_head = 0; kv_head < a->kv_heads; kv_head++, at += dim, ahead += PAGE_SIZE * dim) {
            p.keys = a->keys + at * itemsize, p.values = a->values + at * itemsize;
            p.keys_ahead = a->keys + ahead * itemsize, p.values_ahead = a->values + ahead * itemsize;
            for (int64_t head = kv_head * group, end = head + group; head < end;) {
                p.queries = a->queries + (sequence * a->num_heads + head) * dim, p.first = partial_of(a, task, head);
                int64_t left = end - head, heads = dim % SPAN || left == 1 ? 1 : left == 2 || left == 4 ? 2 : 3;
                if (dim % SPAN) attend_page(&p, 1, 0, itemsize, a->scale);
                else if (heads == 1) attend_page(&p, 1, 1, itemsize, a->scale);
                else if (heads == 2) attend_page(&p, 2, 1, itemsize, a->scale);
                else attend_page(&p, 3, 1, itemsize, a->scale);
                head += heads;
            }
        }
    }
    return next < 0 ? next_task(w) : next;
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
    for (int64_t task = next_task(w); task < a->num_decodes * a->num_splits;)
        task = a->itemsize == sizeof(float) ? attend_split(a, w, task, 4) : attend_split(a, w, task, 2);
    barrier(w);
    struct range own = share(w, a->num_decodes * a->num_heads);
    for (int64_t i = own.first; i < own.end; i++) merge_splits(a, i / a->num_heads, i % a->num_heads);
}
