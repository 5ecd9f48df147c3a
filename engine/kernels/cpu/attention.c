/* Causal attention over the pages of ../layout.py, for decodes and chunks alike.
 *
 * A query's result doesn't depend on what else is in the step, to the last bit. Blocks of keys begin at fixed positions,
 * and are dealt out to the splits in turn. Each split is summed in order, and then the splits are merged in order,
 * whether one thread has done them all or not. */

#include "attention_block.h"

#define TASK_QUERIES 192 /* of all its heads */
#define RUN_BYTES 4096   /* a task takes neighbouring KV heads, so that it reads about this much in a row */

struct attention_args {
    const float *queries;                            /* [tokens, num_heads, dim] */
    const char *keys, *values;                       /* [_, PAGE_SIZE, kv_heads, dim * itemsize] */
    const float *sinks;                              /* [num_heads] or null */
    float *result;                                   /* [tokens, num_heads, dim] */
    float *partials;                                 /* [tokens, num_heads, num_splits, (ceil_div(dim, DIM_STEP) + 1) * DIM_STEP] or null: lets each split be a task */
    const int64_t *page_table;                       /* [_, table_width] */
    const int64_t *rows, *offsets, *starts, *counts; /* [num_sequences] */
    int64_t tokens, table_width, num_sequences, num_splits, num_heads, kv_heads, dim, window;
    int64_t itemsize;                                /* of the cache, as in kv_cache.h */
    double scale;
};

/* The queries of one KV head are numbered by token, then by head. */
struct task {
    int64_t sequence, first_of_sequence; /* the first of a run, and the number of the run's first task */
    struct range queries, kv_heads, splits, positions;
};

INLINE int64_t length(struct range r) { return r.end - r.first; }
INLINE int64_t group_size(const struct attention_args *a) { return a->num_heads / a->kv_heads; }
INLINE int64_t padded_dim(const struct attention_args *a) { return ceil_div(a->dim, DIM_STEP) * DIM_STEP; }
INLINE int64_t partial_floats(const struct attention_args *a) { return padded_dim(a) + sizeof(struct partial) / sizeof(float); }
INLINE struct partial *partial_at(const struct attention_args *a, float *all, int64_t i) { return (void *)(all + i * partial_floats(a)); }
INLINE int64_t first_visible(const struct attention_args *a, int64_t position) { return a->window ? max(position + 1 - a->window, 0) : 0; }

/* Returns the end of the run of sequences that continue each other, as a request's drafts do. They attend as one chunk. */
static int64_t end_of_run(const struct attention_args *a, int64_t sequence) {
    int64_t i = sequence + 1;
    for (; i < a->num_sequences && a->rows[i] == a->rows[i - 1]; i++)
        if (a->starts[i] != a->starts[i - 1] + a->counts[i - 1] || a->offsets[i] != a->offsets[i - 1] + a->counts[i - 1]) break;
    return i;
}

/* Replaces `t` by the thread's next task, and returns whether there is one. */
static int take_task(const struct attention_args *a, struct worker *w, struct task *t) {
    int64_t number = next_task(w), group = group_size(a), split_parts = a->partials ? a->num_splits : 1;
    for (int64_t end; t->sequence < a->num_sequences; t->sequence = end) {
        end = end_of_run(a, t->sequence);
        int64_t start = a->starts[t->sequence], num_queries = (a->starts[end - 1] + a->counts[end - 1] - start) * group;
        int64_t own = number - t->first_of_sequence;
        int64_t most_heads = max(min(TASK_QUERIES / max(num_queries, 1), RUN_BYTES / (a->dim * a->itemsize)), 1);
        int64_t query_parts = ceil_div(num_queries, TASK_QUERIES / 2), head_parts = ceil_div(a->kv_heads, most_heads);
        if (own >= split_parts * query_parts * head_parts) {
            t->first_of_sequence += split_parts * query_parts * head_parts;
            continue;
        }
        t->splits = even_part(a->num_splits, own % split_parts, split_parts);
        int64_t first = (query_parts - 1 - own / split_parts % query_parts) * (TASK_QUERIES / 2); /* the last see the most keys, so they go first */
        t->queries = (struct range){first, min(first + TASK_QUERIES / 2, num_queries)};
        t->kv_heads = even_part(a->kv_heads, own / split_parts / query_parts, head_parts);
        t->positions = (struct range){first_visible(a, start + first / group), start + (t->queries.end - 1) / group + 1};
        return 1;
    }
    return 0;
}

/* Where the first block of a split begins. That may be past the task's positions. */
INLINE int64_t first_block(const struct attention_args *a, const struct task *t, int64_t split) {
    int64_t oldest = t->positions.first / BLOCK_KEYS;
    return (oldest + (split + a->num_splits - oldest % a->num_splits) % a->num_splits) * BLOCK_KEYS;
}

/* A page that the task doesn't see may be another's, so the nearest that it sees stands in for it. */
static struct block locate_block(const struct attention_args *a, const struct task *t, int64_t start) {
    const int64_t *pages = a->page_table + a->rows[t->sequence] * a->table_width, head_bytes = a->dim * a->itemsize;
    struct range visible = {max(t->positions.first - start, 0), min(t->positions.end - start, BLOCK_KEYS)};
    struct block b = {.start = start, .visible = visible, .stride = a->kv_heads * head_bytes};
    for (int i = 0; i < BLOCK_KEYS / PAGE_SIZE; i++) {
        int64_t position = min(max(start + i * PAGE_SIZE, t->positions.first), t->positions.end - 1);
        int64_t at = pages[position / PAGE_SIZE] * PAGE_SIZE * b.stride + t->kv_heads.first * head_bytes;
        b.keys[i] = a->keys + at, b.values[i] = a->values + at;
    }
    return b;
}

/* Lists the cache lines that a task reads of a block, and returns their number. */
static int64_t list_lines(const struct block *b, int64_t run_bytes, const char **lines) {
    int64_t count = 0;
    for (int64_t page = 0; page * PAGE_SIZE < b->visible.end; page++)
        for (int is_value = 0; is_value < 2; is_value++) {
            const char *first = is_value ? b->values[page] : b->keys[page];
            int64_t num_runs = run_bytes == b->stride ? 1 : PAGE_SIZE, num_lines = ceil_div(run_bytes * PAGE_SIZE / num_runs, CACHE_LINE);
            for (int64_t run = 0; run < num_runs; run++, count += num_lines)
                for (int64_t i = 0; i < num_lines; i++) lines[count + i] = first + run * b->stride + i * CACHE_LINE;
        }
    return count;
}

/* `queries` and `partials` have a row for each of the task's KV heads and queries. `ahead` comes with all its lines as one step. */
INLINE void attend_block(const struct attention_args *a, const struct task *t, const struct block *b, struct prefetcher *ahead,
                         const float *queries, float *partials, int itemsize, int is_paired) {
    int64_t dim = a->dim, padded = padded_dim(a), num_queries = length(t->queries), num_tiles = ceil_div(num_queries, TILE_ROWS);
    _Alignas(CACHE_LINE) float keys[padded * BLOCK_KEYS], values[BLOCK_KEYS * padded], scores[TILE_ROWS][BLOCK_KEYS];
    struct range visible[TASK_QUERIES];
    for (int64_t i = 0; i < num_queries; i++) {
        int64_t position = a->starts[t->sequence] + (t->queries.first + i) / group_size(a);
        visible[i] = (struct range){first_visible(a, position) - b->start, position + 1 - b->start};
    }
    float fades[max(LANES, 8)];
    memset(fades, 0, sizeof fades);
    struct product score = {scores[0], 0, 0, keys, BLOCK_KEYS, padded, BLOCK_KEYS, ceil_div(dim, 1 + is_paired), b->visible.end};
    struct product add = {0, fades, scores[0], values, partial_floats(a), BLOCK_KEYS, padded, ceil_div(b->visible.end, 1 + is_paired), padded};
    int64_t to_pack = 2 * ceil_div(b->visible.end, LANES) * LANES * (padded / LANES >> is_paired);
    ahead->step /= length(t->kv_heads) * (to_pack + num_tiles * (count_prefetches(&score) + count_prefetches(&add)));
    for (int64_t head = 0; head < length(t->kv_heads); head++) {
        pack(b, (struct packed){keys, values, padded}, ahead, head, dim, itemsize, is_paired);
        for (int64_t tile = 0, first = 0, rows; tile < num_tiles; tile++, first += rows) {
            rows = num_tiles - tile > 2 ? TILE_ROWS : ceil_div(num_queries - first, num_tiles - tile);
            if (visible[first + rows - 1].end <= 0) continue;
            float *own = partials + (head * num_queries + first) * partial_floats(a);
            score.left = queries + (head * num_queries + first) * padded, add.out = partial_at(a, own, 0)->weighted;
            multiply(&score, ahead, rows, is_paired);
            floats rises[2] = {0};
            for (int row = 0; row < rows; row++) {
                struct partial *p = partial_at(a, own, row);
                float peak = mask_scores(scores[row], visible[first + row], p->peak);
                rises[row >= LANES] = where(lane_numbers() == row % LANES, splat(p->peak - peak), rises[row >= LANES]);
                p->peak = peak;
            }
            UNROLL for (int at = 0; at < TILE_ROWS; at += LANES) store(fades + at, exp_negative(rises[at / LANES]));
            for (int row = 0; row < rows; row++) weigh_scores(scores[row], partial_at(a, own, row), fades[row], is_paired);
            multiply(&add, ahead, rows, is_paired);
        }
    }
}

INLINE int pairs_operands(__attribute__((unused)) const struct attention_args *a) {
#ifdef DOT_BFLOAT16
    return a->itemsize < 4;
#else
    return 0;
#endif
}

static void attend_any_block(const struct attention_args *a, const struct task *t, const struct block *b, struct prefetcher *ahead,
                             const float *queries, float *partials) {
    if (a->itemsize == 4) attend_block(a, t, b, ahead, queries, partials, 4, 0);
    else if (a->itemsize == 2) attend_block(a, t, b, ahead, queries, partials, 2, pairs_operands(a));
    else attend_block(a, t, b, ahead, queries, partials, 1, pairs_operands(a));
}

static void clear_partial(const struct attention_args *a, struct partial *p) {
    memset(p, 0, partial_floats(a) * sizeof(float));
    p->peak = NO_PEAK;
}

/* `place` counts the step's heads, token by token. */
static void finish(const struct attention_args *a, struct partial *p, int64_t place) {
    float total = sum_lanes(load(p->totals));
    if (a->sinks) total += expf(a->sinks[place % a->num_heads] - p->peak);
    for (int64_t i = 0; i < a->dim; i += LANES) store_some(a->result + place * a->dim + i, load(p->weighted + i) * (1 / total), a->dim - i);
}

/* Takes the thread's next task in time to prefetch its first block, and returns whether there is one. */
static int run_task(const struct attention_args *a, struct worker *w, struct task *next) {
    const struct task t = *next;
    int64_t padded = padded_dim(a), group = group_size(a), num_rows = length(t.kv_heads) * length(t.queries), places[num_rows];
    _Alignas(CACHE_LINE) float queries[num_rows * padded], merged[num_rows * partial_floats(a)], later[num_rows * partial_floats(a)];
    for (int64_t row = 0; row < num_rows; row++) {
        int64_t query = t.queries.first + row % length(t.queries), kv_head = t.kv_heads.first + row / length(t.queries);
        places[row] = (a->offsets[t.sequence] + query / group) * a->num_heads + kv_head * group + query % group;
        for (int64_t i = 0; i < padded; i += LANES) {
            floats scaled = load_some(a->queries + places[row] * a->dim + i, a->dim - i) * (float)a->scale;
            if (pairs_operands(a)) store_bfloat16(queries + row * padded + i / 2, scaled);
            else store(queries + row * padded + i, scaled);
        }
        clear_partial(a, partial_at(a, merged, row));
    }
    int has_next = -1;
    for (int64_t split = t.splits.first, step = a->num_splits * BLOCK_KEYS; split < t.splits.end; split++) {
        if (first_block(a, &t, split) >= t.positions.end) continue;
        float *partials = split == t.splits.first ? merged : later;
        for (int64_t row = 0; row < num_rows && partials == later; row++) clear_partial(a, partial_at(a, later, row));
        for (int64_t start = first_block(a, &t, split); start < t.positions.end; start += step) {
            const struct task *owner = &t;
            int64_t after = start + step;
            if (after >= t.positions.end && split + 1 < t.splits.end) after = first_block(a, &t, split + 1);
            if (after >= t.positions.end && has_next < 0 && (has_next = take_task(a, w, next)))
                owner = next, after = first_block(a, next, next->splits.first);
            struct block block = locate_block(a, &t, start), following = locate_block(a, owner, after);
            int64_t run_bytes = length(owner->kv_heads) * a->dim * a->itemsize;
            const char *lines[2 * BLOCK_KEYS * ceil_div(run_bytes, CACHE_LINE)];
            lines[0] = a->keys; /* if there is no next block */
            struct prefetcher ahead = {lines, .step = list_lines(&following, run_bytes, lines) << 16};
            attend_any_block(a, &t, &block, &ahead, queries, partials);
        }
        for (int64_t row = 0; row < num_rows && partials == later; row++) merge_partials(partial_at(a, merged, row), partial_at(a, later, row), a->dim);
    }
    for (int64_t row = 0; row < num_rows; row++) {
        struct partial *own = partial_at(a, merged, row);
        if (a->partials) memcpy(partial_at(a, a->partials, places[row] * a->num_splits + t.splits.first), own, partial_floats(a) * sizeof(float));
        else finish(a, own, places[row]);
    }
    return has_next < 0 ? take_task(a, w, next) : has_next;
}

void attend(const struct attention_args *given, struct worker *w) {
    struct attention_args copy = *given, *a = &copy;
    int64_t num_runs = 0;
    for (int64_t i = 0; i < a->num_sequences; i = end_of_run(a, i)) num_runs++;
    if (num_runs >= 4 * w->count) a->partials = 0; /* there are tasks enough */
    struct task t = {0};
    for (int has_task = take_task(a, w, &t); has_task;) has_task = run_task(a, w, &t);
    if (!a->partials) return;
    barrier(w);
    struct range own = share(w, a->tokens * a->num_heads);
    for (int64_t place = own.first; place < own.end; place++) {
        struct partial *first = partial_at(a, a->partials, place * a->num_splits);
        for (int64_t split = 1; split < a->num_splits; split++) merge_partials(first, partial_at(a, a->partials, place * a->num_splits + split), a->dim);
        finish(a, first, place);
    }
}
