/* The matmul's micro-kernels for AMX. Of its tiles of 16 by 16 words, four hold a square of sums, two each operand. */

enum {
    ROWS = 2 * LANES, /* and columns, of a square */
    PANEL = 2 * ROWS,
    BLOCK_WORDS = 256 * 1024, /* of the left operand's copy: half of the L2 cache */
    COPYING = 96,             /* rows or columns that take as long to multiply as the other operand takes to copy */
    UPRIGHT_COLUMNS = ROWS,
};

/* Tiles are read whole, and would reach past the edges of a operand that stayed in place. */
INLINE int copies_left(const Matmul *p) { return 1; }

/* torch uses the tiles too, in other shapes. The barrier is there because gcc does not know that loading one reads. */
INLINE void use_tiles(void) {
    static const struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {1, {0}, {[0 ... 7] = LINE_BYTES}, {[0 ... 7] = LANES}};
    __asm__ volatile("ldtilecfg %0" : : "m"(shapes) : "memory");
}

INLINE void clear_square(void) {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
}

/* LANES steps along the depth. Unless it is `wide`, a square has only its first LANES columns. */
INLINE void add_to_square(const Word *left, long left_stride, const Word *right, long right_stride, int wide) {
    _tile_loadd(4, left, left_stride * sizeof(Word));
    _tile_loadd(6, right, right_stride * sizeof(Word));
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(5, left + LANES * left_stride, left_stride * sizeof(Word));
    _tile_dpbf16ps(2, 5, 6);
    if (!wide) return;
    _tile_loadd(7, right + LANES, right_stride * sizeof(Word));
    _tile_dpbf16ps(1, 4, 7);
    _tile_dpbf16ps(3, 5, 7);
}

INLINE void store_square(float *sums, long stride, int wide) {
    _tile_stored(0, sums, stride * sizeof(float));
    _tile_stored(2, sums + LANES * stride, stride * sizeof(float));
    if (!wide) return;
    _tile_stored(1, sums + LANES, stride * sizeof(float));
    _tile_stored(3, sums + LANES * stride + LANES, stride * sizeof(float));
}

/* The rows of a square that are still to be written out. That happens while the tiles work on the next one. */
typedef struct {
    const float *sums;
    long row, end, column;
} Unfinished;

INLINE void finish_rows(const Matmul *p, Unfinished *u, long count) {
    const long columns = p->columns - u->column;
    for (const long end = least(u->end, u->row + count); u->row < end; u->row++, u->sums += ROWS) {
        finish(p, u->row, u->column, AT(u->sums), columns);
        if (columns > LANES) finish(p, u->row, u->column + LANES, AT(u->sums + LANES), columns - LANES);
    }
}

/* At most PANEL columns and DEEPEST deep. The left operand has whole tiles, with zeros beyond its depth. */
static void multiply_panel(const Matmul *given, Word *panel, Ahead ahead) {
    const Matmul p = *given; /* which the stores below can't change */
    const long steps = pieces(p.depth, IN_WORD), turns = pieces(steps, LANES), stride = p.left.row_stride / IN_WORD;
    const long out_bytes = p.out_is_fp32 ? sizeof(float) : sizeof(Element), rows_a_turn = pieces(ROWS, turns);
    float sums[ROWS * ROWS] __attribute__((aligned(LINE_BYTES)));
    Unfinished last = {0};
    for (long column = 0; column < p.columns; column += ROWS) { /* so that a square reads straight through its own */
        Word *right = panel + column * turns * LANES;
        copy_by_steps(right, ROWS, moved(p.right, 0, column), p.depth, least(ROWS, p.columns - column));
        memset(right + steps * ROWS, 0, (turns * LANES - steps) * ROWS * sizeof(Word));
    }
    ahead.pace = pieces(ahead.lines_left, pieces(p.rows, ROWS) * pieces(p.columns, ROWS) * turns);
    use_tiles();
    for (long row = 0; row < p.rows; row += ROWS)
        for (long column = 0; column < p.columns; column += ROWS) {
            const Word *left = (const Word *)p.left.data + row * stride, *right = panel + column * turns * LANES;
            const int wide = column + LANES < p.columns;
            const long rows = least(ROWS, p.rows - row), out_stride = p.out_stride * out_bytes;
            Ahead out = {(const char *)p.out + row * out_stride + column * out_bytes, 0, ROWS * out_bytes, out_stride,
                         rows * ROWS * out_bytes / LINE_BYTES, rows_a_turn * ROWS * out_bytes / LINE_BYTES};
            clear_square();
            for (long step = 0; step < steps; step += LANES, right += LANES * ROWS) {
                add_to_square(left + step, stride, right, ROWS, wide);
                UNROLLED for (int line = 0; line < ROWS; line++) __builtin_prefetch(right + (2 * ROWS + line) * LANES);
                fetch_some(&ahead);
                fetch_some(&out);
                finish_rows(&p, &last, rows_a_turn);
            }
            store_square(sums, ROWS, wide);
            last = (Unfinished){sums, row, row + rows, column};
        }
    finish_rows(&p, &last, ROWS);
}

/* For upright.h: UPRIGHT_COLUMNS outputs of every row. `sums` is (UPRIGHT_COLUMNS, MOST_UPRIGHT_ROWS). */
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
