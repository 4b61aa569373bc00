/* The matmul's micro-kernels for the vector registers. */

enum {
    ROWS = 6, /* of a tile, whose sums and inputs fill the vector registers */
    VECTORS = LANES == 16 ? 4 : 2,
    PANEL = VECTORS * LANES,
    /* Of the left operand's copy. Each block copies all panels again, so it should have a few hundred rows. In bf16
     * they fit the L2 cache, and fp32 is slow enough to be fed from L3. */
    BLOCK_WORDS = (BF16 ? 96 : 512) * 1024,
    COPYING = 12, /* rows or columns that take as long to multiply as the other operand takes to copy */
    UPRIGHT_COLUMNS = 48, /* whole vectors, and whole tiles of every shape */
};

INLINE int copies_left(const Matmul *p) { return p->left.column_stride != 1 || p->depth % IN_WORD; }

/* Up to `rows` rows of a panel's matmul. Meanwhile it fetches the next tile's rows, its addend and some `ahead`. */
INLINE void tile(const Matmul *p, long row, const Vector *panel, Ahead *ahead, const int rows, const int vectors) {
    const long steps = pieces(p->depth, IN_WORD), stride = p->left.row_stride, real = least(rows, p->rows - row);
    const Word *left[ROWS];
    Vector sums[ROWS][VECTORS];
    UNROLLED for (int r = 0; r < rows; r++) {
        left[r] = (const Word *)(p->left.data + (row + least(r, real - 1)) * stride);
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = (Vector){0};
    }
    const long out_bytes = p->out_is_fp32 ? sizeof(float) : sizeof(Element), line = LINE_BYTES / sizeof(Word);
    const char *out = (const char *)p->out + row * p->out_stride * out_bytes;
    for (long step = 0; step < steps;) {
        UNROLLED for (int r = 0; r < rows; r++)
            __builtin_prefetch((const Element *)(left[r] + step) + ROWS * stride, 0, 3);
        if (step < real * line) {
            for (long at = 0; at < vectors * LANES * out_bytes; at += LINE_BYTES) __builtin_prefetch(out + at, 0, 3);
            out += p->out_stride * out_bytes;
        }
        fetch_some(ahead);
        for (const long end = least(step + line, steps); step < end; step++, panel += VECTORS) {
            Vector right[VECTORS];
            UNROLLED for (int v = 0; v < vectors; v++) right[v] = panel[v];
            UNROLLED for (int r = 0; r < rows; r++) {
                const Vector word = in_all_lanes(left[r] + step);
                UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = add_products(sums[r][v], word, right[v]);
            }
        }
    }
    const Matmul own = *p; /* which the stores below can't change */
    UNROLLED for (int r = 0; r < rows; r++)
        if (r < real)
            UNROLLED for (int v = 0; v < vectors; v++)
                finish(&own, row + r, v * LANES, sums[r][v], v < vectors - 1 ? LANES : own.columns - v * LANES);
}

/* At most PANEL columns and DEEPEST deep, with a left operand of whole words. */
static void multiply_panel(const Matmul *p, Word *panel, Ahead ahead) {
    copy_by_steps(panel, PANEL, p->right, p->depth, p->columns);
    ahead.pace = pieces(ahead.lines_left, pieces(p->rows, ROWS) * pieces(p->depth * sizeof(Element), LINE_BYTES));
    UNROLLED for (int vectors = 1; vectors <= VECTORS; vectors++) /* so that each tile is compiled for its own shape */
        if (vectors == pieces(p->columns, LANES))
            for (long row = 0; row < p->rows; row += ROWS) {
                if (p->rows - row > ROWS - 2) tile(p, row, (Vector *)panel, &ahead, ROWS, vectors);
                else tile(p, row, (Vector *)panel, &ahead, ROWS - 2, vectors);
            }
}

/* `wide` columns by `vectors` of rows. `sums` is (columns, MOST_UPRIGHT_ROWS). */
INLINE void upright_tile(float *sums, const Word *x, long height, const Word *weights, long stride, long steps,
                         const int wide, const int vectors) {
    Vector tile[ROWS * VECTORS];
    const char *ahead = (const char *)(weights + wide * stride);
    UNROLLED for (int i = 0; i < wide * vectors; i++) tile[i] = (Vector){0};
    for (const Word *end = weights + steps; weights < end; weights++, x += height, ahead += wide * sizeof(Word)) {
        Vector inputs[VECTORS];
        __builtin_prefetch(ahead, 0, 2);
        UNROLLED for (int v = 0; v < vectors; v++) inputs[v] = AT(x + v * LANES);
        UNROLLED for (int c = 0; c < wide; c++) {
            const Vector word = in_all_lanes(weights + c * stride);
            UNROLLED for (int v = 0; v < vectors; v++)
                tile[c * vectors + v] = add_products(tile[c * vectors + v], word, inputs[v]);
        }
    }
    UNROLLED for (int i = 0; i < wide * vectors; i++)
        AT(sums + i / vectors * MOST_UPRIGHT_ROWS + i % vectors * LANES) = tile[i];
}

/* For upright.h: UPRIGHT_COLUMNS outputs of every row. `sums` is (UPRIGHT_COLUMNS, MOST_UPRIGHT_ROWS). */
INLINE void upright_columns(float *sums, const Word *upright, long height, const Word *weights, long stride,
                            long steps) {
    for (long row = 0; row < height; row += PANEL)
        UNROLLED for (int vectors = 1; vectors <= VECTORS; vectors++) {
            const int wide = least(12, ROWS * VECTORS / vectors);
            for (long c = 0; vectors == least(VECTORS, (height - row) / LANES) && c < UPRIGHT_COLUMNS; c += wide)
                upright_tile(sums + c * MOST_UPRIGHT_ROWS + row, upright + row, height,
                             weights + c * stride, stride, steps, wide, vectors);
        }
}
