/* An encoder's attention, in which each token sees its whole sequence. ../whole_attention.py has the same in torch. */

#include "kernel.h"
#include "query_tile.h"

struct attend_whole_args {
    const float *heads;     /* [tokens, 3, num_heads, dim] */
    float *result;          /* [tokens, num_heads, dim] */
    const int64_t *offsets; /* [num_sequences + 1] */
    int64_t tokens, num_sequences, num_heads, dim;
    double scale;
};

/* One head's results for TILE_QUERIES of a sequence's tokens, from `first` on. */
static void attend_whole_tile(const struct attend_whole_args *a, struct range sequence, int64_t head, int64_t first) {
    int64_t dim = a->dim, padded_dim = ceil_div(dim, 4) * 4, width = a->num_heads * dim;
    int64_t num_queries = min(sequence.end - first, TILE_QUERIES);
    const float *heads = a->heads + head * dim;
    _Alignas(CACHE_LINE) per_query queries[dim], weighted[padded_dim], scores[BLOCK_KEYS], peak, total;
    _Alignas(CACHE_LINE) float keys[BLOCK_KEYS][padded_dim], values[BLOCK_KEYS][padded_dim];
    memset(queries, 0, sizeof queries);
    memset(weighted, 0, sizeof weighted);
    for (int lane = 0; lane < num_queries; lane++)
        for (int64_t i = 0; i < dim; i++) ((float *)&queries[i])[lane] = heads[(first + lane) * 3 * width + i] * (float)a->scale;
    for (int v = 0; v < VECTORS; v++) peak.part[v] = splat(NO_PEAK), total.part[v] = splat(0);
    for (int64_t start = sequence.first; start < sequence.end; start += BLOCK_KEYS) {
        int64_t count = min(sequence.end - start, BLOCK_KEYS);
        for (int64_t key = 0; key < ceil_div(count, 4) * 4; key++) { /* the last is repeated up to a whole four */
            const float *token = heads + (start + min(key, count - 1)) * 3 * width;
            for (int64_t i = 0; i < padded_dim; i += LANES) {
                store_some(keys[key] + i, load_some(token + width + i, dim - i), padded_dim - i);
                store_some(values[key] + i, load_some(token + 2 * width + i, dim - i), padded_dim - i);
            }
        }
        for (int64_t key = 0; key < count; key += 4) multiply_four(scores + key, 0, keys[key], padded_dim, 1, queries, dim);
        per_query fade = update_softmax(scores, count, &peak, &total);
        for (int64_t i = 0; i < padded_dim; i += 4) multiply_four(weighted + i, &fade, &values[0][i], 1, padded_dim, scores, count);
    }
    for (int64_t i = 0; i < dim; i++)
        for (int v = 0; v < VECTORS; v++) weighted[i].part[v] /= total.part[v];
    for (int lane = 0; lane < num_queries; lane++)
        for (int64_t i = 0; i < dim; i++) a->result[(first + lane) * width + head * dim + i] = ((float *)&weighted[i])[lane];
}

void attend_whole(const struct attend_whole_args *a, struct worker *w) {
    for (int64_t task; (task = next_task(w)) < a->num_sequences * a->num_heads;) {
        const int64_t *bounds = a->offsets + task / a->num_heads;
        struct range sequence = {bounds[0], bounds[1]};
        for (int64_t first = sequence.first; first < sequence.end; first += TILE_QUERIES)
            attend_whole_tile(a, sequence, task % a->num_heads, first);
    }
}
