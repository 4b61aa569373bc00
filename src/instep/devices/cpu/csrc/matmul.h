/* The blocked matmul, for any shape, with either operand transposed, accumulated in fp32.
 *
 * The right operand is copied a panel of columns at a time into the order in which a tile reads it, and stays in the
 * L2 cache while all rows of the left one pass. The left one is read in place unless `copies_left`.
 */

enum {
    DEEPEST = 1024 * IN_WORD,  /* of a panel */
    BLOCK_STEP = AMX ? 32 : 48 /* whole tiles, and whole squares of the copy */
};

INLINE Ahead panel_ahead(Matrix m, long depth, long columns) {
    const long by_rows = m.column_stride == 1, run_bytes = (by_rows ? columns : depth) * sizeof(Element);
    const long stride = (by_rows ? m.row_stride : m.column_stride) * sizeof(Element);
    const long lines = (by_rows ? depth : columns) * pieces(run_bytes, LINE_BYTES);
    return (Ahead){(const char *)m.data, 0, run_bytes, stride, lines};
}

INLINE long stretch_of(long depth) { return rounded_up(pieces(depth, pieces(depth, DEEPEST)), IN_VECTOR); }
/* An odd number of lines, so that the rows of the copy do not compete for the same places in the cache. */
INLINE long copy_stride(long stretch) { return rounded_up(stretch / IN_WORD, 16) | 16; }

INLINE long tallest_block(const Matmul *p) {
    return copies_left(p) ? BLOCK_WORDS / copy_stride(stretch_of(p->depth)) / BLOCK_STEP * BLOCK_STEP : p->rows;
}

static long matmul_scratch(const void *job) { return (PANEL * DEEPEST / IN_WORD + BLOCK_WORDS) * sizeof(Word); }

/* Takes tasks until there are none left: each is some columns of a block of rows, through the whole depth. Several
 * threads may draw on one count. `kept` says that the right operand is in the cache already. */
static void multiply(const Matmul *whole, char *scratch, atomic_long *next_task, int kept) {
    Word *panel = (Word *)scratch, *copy = panel + PANEL * DEEPEST / IN_WORD;
    const long stretch = stretch_of(whole->depth), stretches = pieces(whole->depth, stretch);
    const long height = rounded_up(pieces(whole->rows, pieces(whole->rows, tallest_block(whole))), ROWS);
    /* A single panel, unless the block would then have to be copied or fetched again for each. */
    const long width = stretches <= (copies_left(whole) ? 1 : 2) ? PANEL : whole->columns;
    const long across = pieces(whole->columns, width), tasks = across * pieces(whole->rows, height);
    for (long task, copied = -1; (task = (*next_task)++) < tasks;) {
        const long row = task / across * height, first = task % across * width;
        const long end = least(first + width, whole->columns);
        for (long k = 0; k < whole->depth; k += stretch) {
            Matmul block = part_of(whole, row, height, 0, whole->columns);
            block.left = moved(block.left, 0, k), block.right = moved(block.right, k, 0);
            block.depth = least(stretch, whole->depth - k);
            if (k) block.addend = block.out, block.addend_stride = block.out_stride;
            if (copies_left(whole)) {
                if (copied != row * whole->depth + k)
                    copy_by_rows(copy, copy_stride(stretch), block.left, block.rows, block.depth);
                copied = row * whole->depth + k;
                block.left = (Matrix){(Element *)copy, copy_stride(stretch) * IN_WORD, 1};
            }
            for (long column = first; column < end; column += PANEL) {
                const Matmul p = part_of(&block, 0, block.rows, column, PANEL);
                long next = column + PANEL, next_k = k;
                if (next >= end && k + stretch < whole->depth) next = first, next_k += stretch;
                else if (next >= end) next = end % whole->columns, next_k = 0;
                const long depth = kept ? 0 : least(stretch, whole->depth - next_k);
                const long columns = least(PANEL, whole->columns - next);
                multiply_panel(&p, panel, panel_ahead(moved(whole->right, next_k, next), depth, columns));
            }
        }
    }
}
