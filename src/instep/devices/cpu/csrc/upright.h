/* x times the transpose of weights, for a few dozen rows of x.
 *
 * Copying the weights into panels would take as long as multiplying. So x is copied instead, with its rows in the
 * lanes, and the weights are read in place while the next ones are fetched.
 */

enum { MOST_UPRIGHT_ROWS = 64, UPRIGHT_COLUMNS = AMX ? 32 : 48 /* whole vectors, and whole tiles of every shape */ };

#if AMX
INLINE void upright_columns(float *sums, const Word *upright, long height, const Word *weights, long stride,
                            long steps) {
    const long bytes = stride * sizeof(Word);
    Ahead ahead = {(const char *)(weights + UPRIGHT_COLUMNS * stride), 0, steps * sizeof(Word), bytes,
                   UPRIGHT_COLUMNS * steps / LANES, pieces(UPRIGHT_COLUMNS, pieces(height, ROWS))};
    use_tiles();
    for (long row = 0; row < height; row += ROWS) {
        const int wide = row + LANES < height;
        clear_square();
        for (long step = 0; step < steps; step += LANES) {
            fetch_some(&ahead);
            add_to_square(weights + step, stride, upright + step * height + row, height, wide);
        }
        store_square(sums + row, MOST_UPRIGHT_ROWS, wide);
    }
}
#else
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
#endif

/* Of whole UPRIGHT_COLUMNS, and a depth of whole vectors. `upright` has room for x with whole vectors of rows. */
static void multiply_upright(const Product *p, Word *upright) {
    float sums[UPRIGHT_COLUMNS * MOST_UPRIGHT_ROWS] __attribute__((aligned(LINE_BYTES)));
    const long height = rounded_up(p->rows, LANES);
    const long stride = p->right.column_stride / IN_WORD, steps = p->depth / IN_WORD;
    copy_by_steps(upright, height, transposed(p->left), p->depth, p->rows);
    for (long column = 0; column < p->columns; column += UPRIGHT_COLUMNS) {
        upright_columns(sums, upright, height, (const Word *)p->right.data + column * stride, stride, steps);
        for (long row = 0; row < height; row += LANES)
            for (long c = 0; c < UPRIGHT_COLUMNS; c += LANES) {
                Vector square[LANES];
                UNROLLED for (int i = 0; i < LANES; i++) square[i] = AT(sums + (c + i) * MOST_UPRIGHT_ROWS + row);
                transpose(square);
                UNROLLED for (int i = 0; i < LANES; i++)
                    if (row + i < p->rows) finish(p, row + i, column + c, square[i], LANES);
            }
    }
}
