/* ../torch_sampling.py's method, with noise of its own. Each row of logits is a task. */

#include "vocabulary.h"

struct sample_args {
    const float *logits;             /* [count, vocab] */
    const int64_t *rows, *positions; /* [count] */
    int64_t *tokens;                 /* [count] */
    const float *settings;           /* [num_rows, 7] */
    const int64_t *seeds;            /* [num_rows] */
    int64_t *last_tokens;            /* [num_rows] */
    int32_t *occurrences;            /* [num_rows, vocab] */
    float *scratch;                  /* [num_threads, 2, ceil_div(vocab, VOCABULARY_BLOCK) * VOCABULARY_BLOCK] */
    int64_t count, vocab, num_rows, num_threads;
};

/* As in ../sampling_state.py. */
struct settings {
    float temperature, top_p, top_k, min_p, repetition_penalty, frequency_penalty, presence_penalty;
};

INLINE int has_penalties(struct settings s) { return s.repetition_penalty != 1 || s.frequency_penalty != 0 || s.presence_penalty != 0; }

/* The repetition penalty counts the prompt too. The other two count only what was generated. */
static void penalise(float *restrict scores, const int32_t *restrict occurrences, int64_t vocab, struct settings s) {
    for (int64_t i = 0; i < vocab; i++) {
        float penalised = scores[i] > 0 ? scores[i] / s.repetition_penalty : scores[i] * s.repetition_penalty;
        penalised -= s.frequency_penalty * (occurrences[i] >> 1) + (occurrences[i] > 1 ? s.presence_penalty : 0);
        scores[i] = occurrences[i] ? penalised : scores[i];
    }
}

/* `heap` has room for k values, and keeps the least of the k largest so far at its root. */
static float kth_largest(const float *scores, const float *peaks, int64_t num_blocks, float *heap, int64_t k) {
    for (int64_t i = 0; i < k; i++) heap[i] = -INFINITY;
    for (int64_t block = 0; block < num_blocks; block++)
        for (int64_t i = block * BLOCK; i < (block + 1) * BLOCK && peaks[block] > heap[0]; i++) {
            if (!(scores[i] > heap[0])) continue;
            int64_t place = 0;
            for (int64_t child; (child = 2 * place + 1) < k; heap[place] = heap[child], place = child) {
                child += child + 1 < k && heap[child + 1] < heap[child];
                if (heap[child] >= scores[i]) break;
            }
            heap[place] = scores[i];
        }
    return heap[0];
}

/* Turns a block's scores into weights, in place, and returns their sum. */
static float weigh_block(float *scores, float peak, float least, float temperature) {
    floats sums = splat(0);
    for (int i = 0; i < BLOCK; i += LANES) {
        floats own = load(scores + i), weights = where(own >= least, exp_negative((own - peak) / temperature), splat(0));
        store(scores + i, weights);
        sums += weights;
    }
    return sum_lanes(sums);
}

/* Clears a block's weights that don't exceed `floor`, and returns the sum of the rest. */
static float keep_above(float *weights, float floor) {
    floats sums = splat(0);
    for (int i = 0; i < BLOCK; i += LANES) {
        floats own = load(weights + i), kept = where(own > floor, own, splat(0));
        store(weights + i, kept);
        sums += kept;
    }
    return sum_lanes(sums);
}

/* SplitMix64's finaliser. */
INLINE uint64_t scramble(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

INLINE uint64_t derive_key(uint64_t key, uint64_t number) { return scramble(key + (number + 1) * 0x9e3779b97f4a7c15); }

/* Draws an index by its weight. Unlike a search of the cumulative sum, this is hardly ever swayed by rounding. */
static int64_t race(const float *weights, int64_t count, uint64_t key) {
    int64_t winner = 0;
    double best = 0;
    for (int64_t i = 0; i < count; i++) {
        if (!(weights[i] > 0)) continue;
        double uniform = ((derive_key(key, i) >> 12) + 0.5) * 0x1p-52, speed = weights[i] / -log(uniform);
        if (speed > best) winner = i, best = speed;
    }
    return winner;
}

/* Draws until the token is in the nucleus. A miss rules out all that are no likelier, so few are needed. */
static int64_t draw(float *weights, float *sums, int64_t num_blocks, float top_p, uint64_t key) {
    double total = 0;
    for (int64_t block = 0; block < num_blocks; block++) total += sums[block];
    for (uint64_t round = 0;; round += 2) {
        int64_t first = race(sums, num_blocks, derive_key(key, round)) * BLOCK;
        int64_t token = first + race(weights + first, BLOCK, derive_key(key, round + 1));
        if (top_p == 1) return token;
        const float drawn = weights[token];
        double likelier = 0;
        for (int64_t block = 0; block < num_blocks; block++)
            if (sums[block] > 0) likelier += sums[block] = keep_above(weights + block * BLOCK, drawn);
        if (!(likelier > 0 && likelier >= top_p * total)) return token; /* written so, because NaN must end the loop too */
    }
}

/* `scores` is padded to whole blocks, and `heap` has as much room. */
static int64_t choose(float *scores, float *heap, int64_t vocab, struct settings s, uint64_t key) {
    const int64_t num_blocks = ceil_div(vocab, BLOCK);
    float peaks[num_blocks], sums[num_blocks];
    for (int64_t block = 0; block < num_blocks; block++) peaks[block] = peak_of_block(scores + block * BLOCK);
    const int64_t best = likeliest(scores, peaks, num_blocks);
    const float peak = scores[best];
    if (s.temperature == 0 || !isfinite(peak)) return best;
    float least = s.min_p > 0 ? peak + s.temperature * logf(s.min_p) : -FLT_MAX;
    if (s.top_k >= 1 && s.top_k < vocab) least = fmaxf(least, kth_largest(scores, peaks, num_blocks, heap, s.top_k));
    for (int64_t block = 0; block < num_blocks; block++)
        sums[block] = peaks[block] >= least ? weigh_block(scores + block * BLOCK, peak, least, s.temperature) : 0;
    return draw(scores, sums, num_blocks, s.top_p, key);
}

void sample(const struct sample_args *a, struct worker *w) {
    if (w->index >= a->num_threads) return;
    const int64_t vocab = a->vocab, padded = padded_vocab(vocab);
    float *scores = a->scratch + w->index * 2 * padded;
    for (int64_t index; (index = next_task(w)) < a->count;) {
        const int64_t row = a->rows[index];
        const struct settings s = ((const struct settings *)a->settings)[row];
        int32_t *occurrences = a->occurrences + row * vocab;
        copy_logits(scores, a->logits + index * vocab, vocab);
        if (has_penalties(s)) penalise(scores, occurrences, vocab, s);
        int64_t token = choose(scores, scores + padded, vocab, s, derive_key(scramble(a->seeds[row]), a->positions[index]));
        a->tokens[index] = a->last_tokens[row] = token;
        if (has_penalties(s)) occurrences[token] += 2;
    }
}
