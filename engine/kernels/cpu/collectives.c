/* Collectives between the ranks of one host, through memory that they share.
 *
 * These are no kernels of the pool. One thread runs them, so that the others sleep while a rank waits. */

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "kernel.h"

#define MAILBOX_FLOATS (1 << 17)
#define PEER_SPINS 1000 /* some tens of microseconds; after that, the peer may need this core */

enum outcome { DONE, TIMED_OUT, MISMATCHED };
enum operation { ALL_REDUCE, ALL_GATHER };

struct message {
    int64_t operation, total; /* of the whole call, on which all ranks must agree */
    _Alignas(CACHE_LINE) float values[MAILBOX_FLOATS];
};

/* Only its own rank posts to it. No rank gets more than a round ahead of another, so two messages are enough. */
struct mailbox {
    _Alignas(CACHE_LINE) atomic_uint num_posted;
    atomic_uint num_sleepers;
    struct message messages[2];
};

struct communicator {
    struct mailbox *mailboxes;
    int64_t rank, size, timeout_s;
    int64_t awaited; /* the peer that a call failed on */
};

const int64_t mailbox_bytes = sizeof(struct mailbox);

/* Returns whether the mailbox's rank has posted in this round. It is never further behind. */
static int await_post(struct mailbox *box, unsigned round, int64_t timeout_s) {
    for (int spins = 0; spins < PEER_SPINS; spins++) {
        if (box->num_posted != round) return 1;
#if defined __x86_64__
        __builtin_ia32_pause();
#endif
    }
    struct timespec timeout = {.tv_sec = timeout_s};
    int has_timed_out = 0;
    box->num_sleepers++;
    while (box->num_posted == round && !has_timed_out)
        has_timed_out = syscall(SYS_futex, &box->num_posted, FUTEX_WAIT, round, &timeout) && errno == ETIMEDOUT;
    box->num_sleepers--;
    return box->num_posted != round;
}

/* One round: posts `count` values, and waits until every rank has. */
static enum outcome exchange(struct communicator *c, enum operation operation, int64_t total, const float *values, int64_t count) {
    struct mailbox *own = &c->mailboxes[c->rank];
    unsigned round = own->num_posted;
    struct message *message = &own->messages[round & 1];
    message->operation = operation;
    message->total = total;
    memcpy(message->values, values, count * sizeof(float));
    own->num_posted = round + 1;
    if (own->num_sleepers) syscall(SYS_futex, &own->num_posted, FUTEX_WAKE, INT_MAX);
    for (c->awaited = 0; c->awaited < c->size; c->awaited++) {
        struct mailbox *box = &c->mailboxes[c->awaited];
        if (!await_post(box, round, c->timeout_s)) return TIMED_OUT;
        if (box->messages[round & 1].operation != operation || box->messages[round & 1].total != total) return MISMATCHED;
    }
    return DONE;
}

/* What `rank` posted in the round that this rank has just finished. */
static const float *posted_by(const struct communicator *c, int64_t rank) {
    return c->mailboxes[rank].messages[(c->mailboxes[c->rank].num_posted - 1) & 1].values;
}

/* Sums in place. All ranks add in the same order, so they get the same bits. */
int shared_all_reduce(struct communicator *c, float *values, int64_t total) {
    for (int64_t first = 0; first < total; first += MAILBOX_FLOATS) {
        int64_t count = min(total - first, MAILBOX_FLOATS);
        enum outcome outcome = exchange(c, ALL_REDUCE, total, values + first, count);
        if (outcome != DONE) return outcome;
        memcpy(values + first, posted_by(c, 0), count * sizeof(float));
        for (int64_t rank = 1; rank < c->size; rank++) {
            const float *theirs = posted_by(c, rank);
            for (int64_t i = 0; i < count; i++) values[first + i] += theirs[i];
        }
    }
    return DONE;
}

/* `gathered` is [ranks, total]. */
int shared_all_gather(struct communicator *c, const float *values, int64_t total, float *gathered) {
    for (int64_t first = 0; first < total; first += MAILBOX_FLOATS) {
        int64_t count = min(total - first, MAILBOX_FLOATS);
        enum outcome outcome = exchange(c, ALL_GATHER, total, values + first, count);
        if (outcome != DONE) return outcome;
        for (int64_t rank = 0; rank < c->size; rank++)
            memcpy(gathered + rank * total + first, posted_by(c, rank), count * sizeof(float));
    }
    return DONE;
}
