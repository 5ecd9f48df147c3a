/* Lays a matrix out as matmul.c reads it: in panels of some rows, each of which is transposed. */

#include "matmul.h"

struct pack_panels_args {
    const char *matrix; /* [rows, items * itemsize] */
    char *panels;       /* [ceil_div(rows, panel_width), items, panel_width * itemsize] */
    int64_t rows, items, itemsize;
};

/* Rows past the matrix's end are zeros. */
INLINE void pack_items(const char *from, char *to, int64_t num_rows, struct range items, int itemsize) {
    for (int64_t i = items.first; i < items.end; i++) {
        char *step = to + i * MATMUL_PANEL * itemsize;
        if (num_rows < MATMUL_PANEL) memset(step, 0, MATMUL_PANEL * itemsize);
        for (int64_t row = 0; row < num_rows; row++) memcpy(step + row * itemsize, from + (row * items.end + i) * itemsize, itemsize);
    }
}

/* Does what it can of a whole panel of 4-byte items in vectors, and returns how many items of each row that is. */
static int64_t pack_vectors(const char *from, float *to, int64_t items) {
    for (int64_t first = 0; first < MATMUL_PANEL; first += LANES)
        for (int64_t i = 0; i + LANES <= items; i += LANES) {
            floats square[LANES];
            UNROLL for (int j = 0; j < LANES; j++) {
                __builtin_prefetch(from + 4 * ((first + LANES) * items + i * LANES + j * LANES)); /* the next rows, in order */
                memcpy(square + j, from + 4 * ((first + j) * items + i), sizeof(floats));         /* a file's bytes needn't be aligned */
            }
            transpose(square);
            UNROLL for (int j = 0; j < LANES; j++) store(to + (i + j) * MATMUL_PANEL + first, square[j]);
        }
    return items / LANES * LANES;
}

void pack_panels(const struct pack_panels_args *a, struct worker *w) {
    for (int64_t panel; (panel = next_item(w, ceil_div(a->rows, MATMUL_PANEL))) >= 0;) {
        int64_t at = panel * MATMUL_PANEL * a->items * a->itemsize, num_rows = min(a->rows - panel * MATMUL_PANEL, MATMUL_PANEL);
        const char *from = a->matrix + at;
        char *to = a->panels + at;
        struct range left = {0, a->items};
        if (a->itemsize == 4 && num_rows == MATMUL_PANEL) left.first = pack_vectors(from, (float *)to, a->items);
        if (a->itemsize == 4) pack_items(from, to, num_rows, left, 4);
        else if (a->itemsize == 2) pack_items(from, to, num_rows, left, 2);
        else pack_items(from, to, num_rows, left, 1);
    }
}
