/* The matmul's entry point. It divides the output among threads, and chooses the kernel for each part. */

enum { MOST_FEW_ROWS = AMX ? 2 : 8, FEW_COLUMNS_AT_A_TIME = 960 };
_Static_assert(MOST_UPRIGHT_ROWS * FEW_COLUMNS_AT_A_TIME * sizeof(float) <= BLOCK_WORDS * sizeof(Word),
               "the sums of a short matmul must fit in its scratch");

static void multiply_in_place(const Matmul *p, float *sums) {
    for (long column = 0; column < p->columns; column += FEW_COLUMNS_AT_A_TIME) {
        const Matmul own = part_of(p, 0, p->rows, column, FEW_COLUMNS_AT_A_TIME);
        multiply_few_rows(&(FewRows){sums, own.left.data, own.right.data, own.rows, own.columns, own.depth,
                                     FEW_COLUMNS_AT_A_TIME, own.left.row_stride, own.right.column_stride});
        for (long row = 0; row < own.rows; row++)
            ALONG(at, n, own.columns, finish(&own, row, at, AT(sums + row * FEW_COLUMNS_AT_A_TIME + at), n));
    }
}

/* Whether it is a linear layer's forward on so few rows that the weights should be read where they are. */
INLINE int is_short(const Matmul *p) {
    return p->rows <= MOST_UPRIGHT_ROWS && p->left.column_stride == 1 && p->right.row_stride == 1 &&
           p->depth % IN_VECTOR == 0 && p->right.column_stride % IN_WORD == 0 &&
           rounded_up(p->rows, LANES) * p->depth * (long)sizeof(Element) <= matmul_scratch(p);
}

static void multiply_short_part(const Matmul *whole, Part part) {
    const long width = rounded_up(pieces(whole->columns, part.count), UPRIGHT_COLUMNS);
    const Matmul own = part_of(whole, 0, whole->rows, part.index * width, width);
    if (own.columns <= 0) return;
    const long upright = own.rows > MOST_FEW_ROWS ? own.columns / UPRIGHT_COLUMNS * UPRIGHT_COLUMNS : 0;
    const Matmul first = part_of(&own, 0, own.rows, 0, upright), rest = part_of(&own, 0, own.rows, upright, width);
    if (upright) multiply_upright(&first, (Word *)part.scratch);
    multiply_in_place(&rest, (float *)part.scratch);
}

/* The parts form a grid over the output. Each copies all that it needs of a operand, so the grid decides the waste. */
static void multiply_part(const void *job, Part part) {
    const Matmul *whole = job;
    if (is_short(whole)) return multiply_short_part(whole, part);
    long down = 0, height = 0, width = 0, lowest = INT64_MAX;
    for (long count = 1; count <= part.count; count++) {
        const long rows = rounded_up(pieces(whole->rows, count), ROWS);
        const long columns = rounded_up(pieces(whole->columns, part.count / count), PANEL / 2);
        const long cost = (rows + COPYING) * (columns + COPYING * copies_left(whole));
        if (part.count % count == 0 && cost < lowest) lowest = cost, down = count, height = rows, width = columns;
    }
    /* Cores differ in speed, above all in a virtual machine. So after its own part, a thread helps with the others. */
    for (long turn = 0; turn < part.count; turn++) {
        const long index = (part.index + turn) % part.count;
        const Matmul own = part_of(whole, index % down * height, height, index / down * width, width);
        if (own.rows > 0 && own.columns > 0) multiply(&own, part.scratch, &part.tasks[index].next, 0);
    }
}
