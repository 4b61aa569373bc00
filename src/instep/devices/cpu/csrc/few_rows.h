/* x @ weight.T for so few rows of x that reading the weights takes longer than the arithmetic.
 *
 * They are read in place, once, and the next ones are fetched while these are multiplied.
 */

/* A tile's sums and inputs fill the vector registers. */
enum { FEW_ROWS = LANES == 16 ? 4 : 3, FEW_COLUMNS = LANES == 16 ? 6 : 4 };

/* out[m, n] = sum over k of x[m, k] * weight[n, k]. The depth is whole vectors. */
typedef struct {
    float *out;
    const Element *x, *weight;
    long rows, columns, depth, out_stride, x_stride, weight_stride;
} FewRows;

/* Afterwards the first `count` lanes, counted through the vectors, hold each vector's total. */
INLINE void total_each(Vector *sums, int count) {
    /* The bounds are constants, so that the loops unroll and the sums stay in registers. */
    UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
        const int last = (count - 1) >> round;
        UNROLLED for (int i = 0; i < FEW_ROWS * FEW_COLUMNS; i += 2)
            if (i <= last) sums[i / 2] = pair_sums(sums[i], sums[i < last ? i + 1 : i]);
    }
}

/* `rows` by FEW_COLUMNS outputs. Each step also fetches `lines` lines, `stride` bytes apart. */
INLINE void dot_tile(const FewRows *p, const int rows, long row, long column, const char **ahead, long lines,
                     long stride) {
    const long columns = least(FEW_COLUMNS, p->columns - column);
    const Element *weights[FEW_COLUMNS], *x = p->x + row * p->x_stride;
    const char *fetched = *ahead;
    Vector sums[FEW_ROWS * FEW_COLUMNS];
    UNROLLED for (int c = 0; c < FEW_COLUMNS; c++)
        weights[c] = p->weight + (column + least(c, columns - 1)) * p->weight_stride;
    UNROLLED for (int i = 0; i < rows * FEW_COLUMNS; i++) sums[i] = (Vector){0};
    for (long k = 0; k < p->depth; k += IN_VECTOR) {
        Vector inputs[FEW_ROWS];
        long line = lines;
        do __builtin_prefetch(fetched += stride, 0, 2);
        while (__builtin_expect(--line, 0));
        UNROLLED for (int r = 0; r < rows; r++) inputs[r] = AT(x + r * p->x_stride + k);
        UNROLLED for (int c = 0; c < FEW_COLUMNS; c++) {
            Vector weight = AT(weights[c] + k);
            __asm__("" : "+v"(weight)); /* one load, and not one for each row */
            UNROLLED for (int r = 0; r < rows; r++)
                sums[r * FEW_COLUMNS + c] = add_products(sums[r * FEW_COLUMNS + c], inputs[r], weight);
        }
    }
    *ahead = fetched;
    total_each(sums, rows * FEW_COLUMNS);
    float totals[2 * LANES];
    AT(totals) = sums[0], AT(totals + LANES) = sums[rows * FEW_COLUMNS > LANES];
    UNROLLED for (int r = 0; r < rows; r++) {
        float *out = p->out + (row + r) * p->out_stride + column;
        if (columns == FEW_COLUMNS) memcpy(out, totals + r * FEW_COLUMNS, sizeof(float[FEW_COLUMNS]));
        else memcpy(out, totals + r * FEW_COLUMNS, columns * sizeof(float));
    }
}

static void multiply_few_rows(const FewRows *p) {
    /* All the steps on one block of weights together fetch a later block, at an even pace. */
    const long step_bytes = pieces(FEW_COLUMNS * sizeof(Vector), pieces(p->rows, FEW_ROWS));
    const long lines = pieces(step_bytes, LINE_BYTES), stride = pieces(step_bytes, lines);
    const long lead = most(FEW_COLUMNS * p->weight_stride, 1024 * IN_WORD);
    for (long column = 0; column < p->columns; column += FEW_COLUMNS) {
        const char *ahead = (const char *)(p->weight + column * p->weight_stride + lead);
        for (long row = 0; row < p->rows; row += FEW_ROWS)
            UNROLLED for (int rows = 1; rows <= FEW_ROWS; rows++) /* so that each tile is compiled for its own height */
                if (rows == least(FEW_ROWS, p->rows - row)) dot_tile(p, rows, row, column, &ahead, lines, stride);
    }
}
