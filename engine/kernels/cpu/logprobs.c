/* `Score` of ../sampling_state.py. Each row of logits is a task, and is read from memory once. */

#include "vocabulary.h"

struct score_args {
    const float *logits;   /* [count, vocab] */
    const int64_t *tokens; /* [count] */
    float *chosen;         /* [count] */
    int64_t *top_ids;      /* [count, num_top] */
    float *top;            /* [count, num_top] */
    int64_t *ranks;        /* [count] */
    float *scratch;        /* [num_threads, 1, ceil_div(vocab, VOCABULARY_BLOCK) * VOCABULARY_BLOCK] */
    int64_t count, vocab, num_top, num_threads;
};

static void score_row(const struct score_args *a, int64_t index, float *scores) {
    const int64_t num_blocks = ceil_div(a->vocab, BLOCK);
    const float *logits = a->logits + index * a->vocab, chosen = logits[a->tokens[index]];
    copy_logits(scores, logits, a->vocab);
    /* Then only the padding and the tokens that are listed already are -infinity. */
    for (int64_t i = 0; i < a->vocab; i++) scores[i] = scores[i] < -FLT_MAX ? -FLT_MAX : scores[i];
    float peaks[num_blocks];
    for (int64_t block = 0; block < num_blocks; block++) peaks[block] = peak_of_block(scores + block * BLOCK);
    const float peak = peaks[argmax(peaks, num_blocks)];
    double total = 0;
    floats num_above = splat(0), bar = splat(fmaxf(chosen, -FLT_MAX));
    for (int64_t first = 0; first < num_blocks * BLOCK; first += BLOCK) {
        floats sums = splat(0);
        for (int i = 0; i < BLOCK; i += LANES) {
            floats own = load(scores + first + i);
            sums += exp_negative(own - peak);
            num_above += where(own > bar, splat(1), splat(0));
        }
        total += sum_lanes(sums);
    }
    const float log_total = log(total);
    a->chosen[index] = chosen - peak - log_total;
    a->ranks[index] = 1 + (int64_t)sum_lanes(num_above);
    for (int64_t place = index * a->num_top; place < (index + 1) * a->num_top; place++) {
        int64_t token = a->top_ids[place] = likeliest(scores, peaks, num_blocks);
        a->top[place] = logits[token] - peak - log_total;
        scores[token] = -INFINITY;
        peaks[token / BLOCK] = peak_of_block(scores + token / BLOCK * BLOCK);
    }
}

void score(const struct score_args *a, struct worker *w) {
    if (w->index >= a->num_threads) return;
    for (int64_t index; (index = next_task(w)) < a->count;) score_row(a, index, a->scratch + w->index * padded_vocab(a->vocab));
}
