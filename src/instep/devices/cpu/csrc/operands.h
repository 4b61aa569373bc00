/* The arguments of a matmul, and the packing of its operands into the order in which they are read. */

enum { MOST_UPRIGHT_ROWS = 64 }; /* see upright.h */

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
} Matmul;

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

/* The same matmul for a rectangle of the output. */
INLINE Matmul part_of(const Matmul *whole, long row, long rows, long column, long columns) {
    Matmul p = *whole;
    p.out = (char *)p.out + (row * p.out_stride + column) * (p.out_is_fp32 ? sizeof(float) : sizeof(Element));
    if (p.addend) p.addend += row * p.addend_stride + column;
    p.left = moved(p.left, row, 0), p.right = moved(p.right, 0, column);
    p.rows = least(rows, whole->rows - row), p.columns = least(columns, whole->columns - column);
    return p;
}

INLINE void finish(const Matmul *p, long row, long column, Vector sums, long n) {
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
