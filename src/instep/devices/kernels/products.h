/* Matrix products of any shape, with either factor transposed, summed in fp32.
 *
 * The right factor is copied a panel of columns at a time into the order in which a tile reads it, and stays in the
 * second cache while all rows of the left one pass. The left one is read in place unless it is transposed.
 */

enum {
    ROWS = 6, /* of a tile, whose sums and inputs fill the vector registers */
    VECTORS = LANES == 16 ? 4 : 2,
    PANEL = VECTORS * LANES,
    DEEPEST = 1024 * IN_WORD, /* of a panel */
    /* Of the left factor's copy. Each block copies all panels again, so it should have a few hundred rows. In bf16 they
     * fit the second cache, and fp32 is slow enough to be fed from the third. */
    BLOCK_WORDS = (BF16 ? 96 : 512) * 1024,
};

typedef struct {
    const Element *data;
    long row_stride, column_stride; /* one of them is 1 */
} Matrix;

/* out = addend + left * right. Beyond DEEPEST the sums pass through `out`, which must then be fp32. */
typedef struct {
    void *out;
    long out_stride, out_is_fp32;
    const float *addend; /* null, or `out` itself, or with a stride of 0 a bias */
    long addend_stride;
    Matrix left, right;
    long rows, columns, depth;
} Product;

/* Memory to fetch while computing: runs of `run_bytes`, `stride` bytes apart. */
typedef struct {
    const char *run;
    long at, run_bytes, stride, lines_left, pace;
} Ahead;

INLINE void fetch_some(Ahead *ahead) {
    for (long line = least(ahead->pace, ahead->lines_left); line > 0; line--, ahead->lines_left--) {
        __builtin_prefetch(ahead->run + ahead->at, 0, 2);
        if ((ahead->at += LINE_BYTES) >= ahead->run_bytes) ahead->at = 0, ahead->run += ahead->stride;
    }
}

INLINE Matrix moved(Matrix m, long row, long column) {
    m.data += row * m.row_stride + column * m.column_stride;
    return m;
}

INLINE Matrix transposed(Matrix m) { return (Matrix){m.data, m.column_stride, m.row_stride}; }

/* The same product for a rectangle of the output. */
INLINE Product part_of(const Product *whole, long row, long rows, long column, long columns) {
    Product p = *whole;
    p.out = (char *)p.out + (row * p.out_stride + column) * (p.out_is_fp32 ? sizeof(float) : sizeof(Element));
    if (p.addend) p.addend += row * p.addend_stride + column;
    p.left = moved(p.left, row, 0), p.right = moved(p.right, 0, column);
    p.rows = least(rows, whole->rows - row), p.columns = least(columns, whole->columns - column);
    return p;
}

INLINE void finish(const Product *p, long row, long column, Vector sums, long n) {
    if (p->addend) sums += load_floats(p->addend + row * p->addend_stride + column, n);
    if (p->out_is_fp32) store_floats((float *)p->out + row * p->out_stride + column, sums, n);
    else store((Element *)p->out + row * p->out_stride + column, sums, n);
}

/* A row of words for each step along the depth, from a (depth, width) matrix. What lies outside it becomes zeros. */
static void copy_by_steps(Word *to, long stride, Matrix m, long depth, long width) {
    if (m.column_stride == 1) {
        for (long k = 0; k < depth; k += IN_WORD, to += stride)
            ALONG(at, n, width, AT(to + at) = words_across(m.data + k * m.row_stride + at, m.row_stride, depth - k, n));
        return;
    }
    for (long at = 0; at < width; at += LANES)
        for (long k = 0; k < depth; k += IN_VECTOR) {
            Vector square[LANES];
            if (at + LANES <= width && k + IN_VECTOR <= depth)
                UNROLLED for (int i = 0; i < LANES; i++) square[i] = AT(m.data + (at + i) * m.column_stride + k);
            else
                UNROLLED for (int i = 0; i < LANES; i++)
                    square[i] = words_along(m.data + (at + i) * m.column_stride + k, at + i < width ? depth - k : 0);
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; i++) AT(to + (k / IN_WORD + i) * stride + at) = square[i];
        }
}

/* A row of words for each row of a (rows, depth) matrix. There is room for whole squares. */
static void copy_by_rows(Word *to, long stride, Matrix m, long rows, long depth) {
    if (m.column_stride == 1) {
        for (long row = 0; row < rows; row++)
            for (long k = 0; k < depth; k += IN_VECTOR)
                AT(to + row * stride + k / IN_WORD) = words_along(m.data + row * m.row_stride + k, depth - k);
        return;
    }
    for (long k = 0; k < depth; k += IN_VECTOR)
        for (long row = 0; row < rows; row += LANES) {
            const Element *from = m.data + k * m.column_stride + row;
            Vector square[LANES];
            if (row + LANES <= rows && k + IN_VECTOR <= depth)
                UNROLLED for (int i = 0; i < LANES; i++, from += IN_WORD * m.column_stride) {
                    square[i] = words_across(from, m.column_stride, IN_WORD, LANES);
                    __builtin_prefetch(from + (IN_VECTOR + (row / LANES) % IN_WORD) * m.column_stride, 0, 2);
                }
            else
                UNROLLED for (int i = 0; i < LANES; i++, from += IN_WORD * m.column_stride) {
                    const long left = depth - k - i * IN_WORD;
                    square[i] = words_across(from, m.column_stride, left, left > 0 ? rows - row : 0);
                }
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; i++) AT(to + (row + i) * stride + k / IN_WORD) = square[i];
        }
}

/* Up to `rows` rows of a panel's product. Meanwhile it fetches the next tile's rows, its addend and some `ahead`. */
INLINE void tile(const Product *p, long row, const Vector *panel, Ahead *ahead, const int rows, const int vectors) {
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
    const Product own = *p; /* which the stores below can't change */
    UNROLLED for (int r = 0; r < rows; r++)
        if (r < real)
            UNROLLED for (int v = 0; v < vectors; v++)
                finish(&own, row + r, v * LANES, sums[r][v], v < vectors - 1 ? LANES : own.columns - v * LANES);
}

/* At most PANEL columns and DEEPEST deep, with a left factor of whole words. */
static void multiply_panel(const Product *p, Word *panel, Ahead ahead) {
    copy_by_steps(panel, PANEL, p->right, p->depth, p->columns);
    ahead.pace = pieces(ahead.lines_left, pieces(p->rows, ROWS) * pieces(p->depth * sizeof(Element), LINE_BYTES));
    UNROLLED for (int vectors = 1; vectors <= VECTORS; vectors++) /* so that each tile is compiled for its own shape */
        if (vectors == pieces(p->columns, LANES))
            for (long row = 0; row < p->rows; row += ROWS) {
                if (p->rows - row > ROWS - 2) tile(p, row, (Vector *)panel, &ahead, ROWS, vectors);
                else tile(p, row, (Vector *)panel, &ahead, ROWS - 2, vectors);
            }
}

INLINE Ahead panel_ahead(Matrix m, long depth, long columns) {
    const long by_rows = m.column_stride == 1, run_bytes = (by_rows ? columns : depth) * sizeof(Element);
    const long stride = (by_rows ? m.row_stride : m.column_stride) * sizeof(Element);
    const long lines = (by_rows ? depth : columns) * pieces(run_bytes, LINE_BYTES);
    return (Ahead){(const char *)m.data, 0, run_bytes, stride, lines};
}

INLINE long stretch_of(long depth) { return rounded_up(pieces(depth, pieces(depth, DEEPEST)), IN_VECTOR); }
INLINE int copies_left(const Product *p) { return p->left.column_stride != 1 || p->depth % IN_WORD; }
/* An odd number of lines, so that the rows of the copy do not compete for the same places in the cache. */
INLINE long copy_stride(long stretch) { return rounded_up(stretch / IN_WORD, 16) | 16; }

INLINE long tallest_block(const Product *p) {
    return copies_left(p) ? BLOCK_WORDS / copy_stride(stretch_of(p->depth)) / 48 * 48 : p->rows;
}

static long product_scratch(const void *job) { return (PANEL * DEEPEST / IN_WORD + BLOCK_WORDS) * sizeof(Word); }

/* Takes tasks until there are none left: each is some columns of a block of rows, through the whole depth. Several
 * threads may draw on one count. `kept` says that the right factor is in the cache already. */
static void multiply(const Product *whole, char *scratch, atomic_long *next_task, int kept) {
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
            Product block = part_of(whole, row, height, 0, whole->columns);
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
                const Product p = part_of(&block, 0, block.rows, column, PANEL);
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
