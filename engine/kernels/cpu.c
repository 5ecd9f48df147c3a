/* The steps of fused.py, and attention for decodes, in float32. Shapes are in cpu_kernels.py.
 *
 * Between two matrix products the weights have swept the caches, and each torch operator then costs far more than
 * its arithmetic. Plain loops, which the compiler vectorises for the machine that it runs on. */

#include <math.h>
#include <stdint.h>
#include <string.h>

#define WORTH_THREADS 16384 /* values */

/* Good to float32's last digits for x from -87 to 88. Unlike libm's it vectorises without -ffast-math, which would change the
 * whole process's rounding. NaN stays NaN. */
static inline float quick_exp(float x) {
    x = x < -87.0f ? -87.0f : x > 88.0f ? 88.0f : x;
    union { float value; uint32_t bits; } shifted = {x * 1.44269504f + 12582912.0f}, power;
    float whole = shifted.value - 12582912.0f;
    float r = x - whole * 0.693359375f + whole * 2.12194440e-4f; /* ln 2 in two parts */
    float series = 1 + r * (1 + r * (0.5f + r * (1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r / 5040))))));
    power.bits = (shifted.bits + 127) << 23;
    return series * power.value;
}

static inline float dot(const float *a, const float *b, int64_t count) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < count; i++) sum += a[i] * b[i];
    return sum;
}

void add_and_norm(float *x, const float *delta, const float *weight, float *result, int64_t tokens, int64_t width,
                  float eps) {
#pragma omp parallel for if (tokens * width > WORTH_THREADS)
    for (int64_t token = 0; token < tokens; token++) {
        float *row = x + token * width;
        if (delta)
            for (int64_t i = 0; i < width; i++) row[i] += delta[token * width + i];
        float scale = 1 / sqrtf(dot(row, row, width) / width + eps);
        for (int64_t i = 0; i < width; i++) result[token * width + i] = row[i] * scale * weight[i];
    }
}

static inline void rotate(const float *restrict head, const float *restrict cos, float *restrict to, int64_t dim) {
    if (!cos) {
        memcpy(to, head, dim * sizeof(float));
        return;
    }
    const float *sin = cos + dim;
    for (int64_t i = 0, j = dim / 2; j < dim; i++, j++) {
        to[i] = head[i] * cos[i] + head[j] * sin[i];
        to[j] = head[j] * cos[j] + head[i] * sin[j];
    }
}

void rotate_and_store(const float *heads, const float *rotation, const int64_t *slots, float *queries, float *keys,
                      float *values, int64_t tokens, int64_t num_heads, int64_t kv_heads, int64_t dim) {
#pragma omp parallel for if (tokens * num_heads * dim > WORTH_THREADS)
    for (int64_t token = 0; token < tokens; token++) {
        const float *head = heads + token * (num_heads + 2 * kv_heads) * dim;
        const float *turn = rotation ? rotation + token * 2 * dim : 0;
        int64_t slot = slots[token] * kv_heads * dim;
        for (int64_t h = 0; h < num_heads; h++, head += dim) rotate(head, turn, queries + (token * num_heads + h) * dim, dim);
        for (int64_t h = 0; h < kv_heads; h++, head += dim) rotate(head, turn, keys + slot + h * dim, dim);
        memcpy(values + slot, head, kv_heads * dim * sizeof(float));
    }
}

void gate(const float *restrict gates_and_ups, float *restrict result, int64_t tokens, int64_t width) {
#pragma omp parallel for if (tokens * width > WORTH_THREADS)
    for (int64_t token = 0; token < tokens; token++) {
        const float *gates = gates_and_ups + token * 2 * width;
#pragma omp simd
        for (int64_t i = 0; i < width; i++) result[token * width + i] = gates[i] / (1 + quick_exp(-gates[i])) * gates[width + i];
    }
}

/* One query against keys first..last, by an online softmax over pages, which it reads where they lie. */
__attribute__((always_inline))
static inline void attend(const float *restrict query, const float *keys, const float *values, const int64_t *pages,
                          float *restrict result, int64_t first, int64_t last, int64_t stride, int64_t dim) {
    float peak = -INFINITY, total = 0, scale = 1 / sqrtf(dim), weighted[dim];
    memset(weighted, 0, sizeof weighted);
    for (int64_t position = first; position <= last;) {
        int64_t place = position % PAGE_SIZE, at = (pages[position / PAGE_SIZE] * PAGE_SIZE + place) * stride;
        int64_t count = PAGE_SIZE - place < last + 1 - position ? PAGE_SIZE - place : last + 1 - position;
        float weights[PAGE_SIZE] = {0}, new_peak = peak;
        for (int64_t k = 0; k < count; k++) {
            weights[k] = dot(query, keys + at + k * stride, dim) * scale;
            new_peak = weights[k] > new_peak ? weights[k] : new_peak;
        }
        if (new_peak > peak) {
            float fade = quick_exp(peak - new_peak);
            for (int64_t i = 0; i < dim; i++) weighted[i] *= fade;
            total *= fade, peak = new_peak;
        }
#pragma omp simd
        for (int64_t k = 0; k < PAGE_SIZE; k++) weights[k] = quick_exp(weights[k] - peak);
        for (int64_t k = 0; k < count; k++) {
            total += weights[k];
            for (int64_t i = 0; i < dim; i++) weighted[i] += weights[k] * values[at + k * stride + i];
        }
        position += count;
    }
    for (int64_t i = 0; i < dim; i++) result[i] = weighted[i] / total;
}

void attend_decodes(const float *queries, const float *keys, const float *values, float *result,
                    const int64_t *page_table, const int64_t *rows, const int64_t *starts, int64_t table_width,
                    int64_t sequences, int64_t num_heads, int64_t kv_heads, int64_t dim, int64_t window) {
    int64_t group = num_heads / kv_heads, stride = kv_heads * dim;
    /* The heads of a group follow each other on one thread, and find their keys in its cache. */
#pragma omp parallel for schedule(dynamic, sequences > 1 ? group : 1)
    for (int64_t head = 0; head < sequences * num_heads; head++) {
        int64_t sequence = head / num_heads, offset = head % num_heads / group * dim, last = starts[sequence];
        int64_t first = window && last >= window ? last + 1 - window : 0;
        const int64_t *pages = page_table + rows[sequence] * table_width;
#define ATTEND(dim) attend(queries + head * dim, keys + offset, values + offset, pages, result + head * dim, first, last, stride, dim)
        if (dim == 64) ATTEND(64); /* with a constant size, the sums stay in registers */
        else if (dim == 128) ATTEND(128);
        else ATTEND(dim);
    }
}
