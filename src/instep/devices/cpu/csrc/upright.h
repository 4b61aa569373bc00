/* x @ weight.T for a few dozen rows of x, as in decoding.
 *
 * Copying the weights into panels would take as long as multiplying. So x is copied instead, with its rows in the
 * lanes ("upright"), and the weights are read in place while the next ones are prefetched.
 */

/* Of whole UPRIGHT_COLUMNS, and a depth of whole vectors. `upright` has room for x with whole vectors of rows. */
static void multiply_upright(const Matmul *p, Word *upright) {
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
