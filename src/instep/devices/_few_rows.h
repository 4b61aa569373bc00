/* The kernels for one width of vector. _few_rows.c includes this once for each. Depths and widths are whole vectors. */

#define Vector NAME(Vector)
#define Integers NAME(Integers)
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int Integers __attribute__((vector_size(4 * LANES)));
#define AT(address) (*(Vector *)(address))

/* Every second lane of a and then of b. */
#ifdef __clang__
#define ALTERNATE(a, b, first) __builtin_shufflevector(a, b, EVERY_SECOND(first))
#else
#define ALTERNATE(a, b, first) __builtin_shuffle(a, b, (Integers){EVERY_SECOND(first)})
#endif

TARGET INLINE Vector NAME(pair_sums)(Vector a, Vector b) { return ALTERNATE(a, b, 0) + ALTERNATE(a, b, 1); }

/* Afterwards the first `count` lanes, counted through the vectors, hold each vector's total. */
TARGET INLINE void NAME(total_each)(Vector *sums, int count) {
    /* The bounds are constants, so that the loops unroll and the sums stay in registers. */
    UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
        const int last = (count - 1) >> round;
        UNROLLED for (int i = 0; i < ROWS * COLUMNS; i += 2)
            if (i <= last) sums[i / 2] = NAME(pair_sums)(sums[i], sums[i < last ? i + 1 : i]);
    }
}

/* `rows` by COLUMNS outputs over a stretch of the depth. Each step also fetches `lines` lines, `stride` apart. */
TARGET INLINE void NAME(tile)(const Product *p, const int rows, long row, long column, long from, long to,
                              const char **ahead, long lines, long stride) {
    const long columns = least(COLUMNS, p->columns - column);
    const float *weights[COLUMNS], *x = p->x + row * p->x_stride;
    const char *fetched = *ahead;
    Vector sums[ROWS * COLUMNS];
    UNROLLED for (int c = 0; c < COLUMNS; c++) weights[c] = p->weight + (column + least(c, columns - 1)) * p->depth;
    UNROLLED for (int i = 0; i < rows * COLUMNS; i++) sums[i] = (Vector){0};
    for (long k = from; k < to; k += LANES) {
        Vector inputs[ROWS];
        long line = lines;
        do __builtin_prefetch(fetched += stride, 0, 2);
        while (__builtin_expect(--line, 0));
        UNROLLED for (int r = 0; r < rows; r++) inputs[r] = AT(x + r * p->x_stride + k);
        UNROLLED for (int c = 0; c < COLUMNS; c++) {
            Vector weight = AT(weights[c] + k);
            __asm__("" : "+v"(weight)); /* one load, and not one for each row */
            UNROLLED for (int r = 0; r < rows; r++) sums[r * COLUMNS + c] += inputs[r] * weight;
        }
    }
    *ahead = fetched;
    NAME(total_each)(sums, rows * COLUMNS);
    float totals[2 * LANES];
    AT(totals) = sums[0], AT(totals + LANES) = sums[rows * COLUMNS > LANES];
    UNROLLED for (int r = 0; r < rows; r++) {
        float *out = p->out + (row + r) * p->out_stride + column;
        if (columns == COLUMNS && !from) memcpy(out, totals + r * COLUMNS, sizeof(float[COLUMNS]));
        else if (columns == COLUMNS) UNROLLED for (int c = 0; c < COLUMNS; c++) out[c] += totals[r * COLUMNS + c];
        else for (long c = 0; c < columns; c++) out[c] = totals[r * COLUMNS + c] + (from ? out[c] : 0);
    }
}

TARGET static void NAME(multiply)(const Product *p) {
    const long stretches = (p->depth - 1) / DEEPEST + 1, stretch = ((p->depth / LANES - 1) / stretches + 1) * LANES;
    /* All the steps on one block of weights together fetch a later block, at an even pace. */
    const long tiles = (p->rows - 1) / ROWS + 1, step_bytes = (COLUMNS * sizeof(Vector) - 1) / tiles + 1;
    const long lines = (step_bytes - 1) / LINE_BYTES + 1, stride = (step_bytes - 1) / lines + 1;
    const long lead = COLUMNS * p->depth < 1024 ? 1024 : COLUMNS * p->depth;
    for (long column = 0; column < p->columns; column += COLUMNS) {
        const char *ahead = (const char *)(p->weight + column * p->depth + lead);
        for (long from = 0; from < p->depth; from += stretch)
            for (long row = 0; row < p->rows; row += ROWS)
                UNROLLED for (int rows = 1; rows <= ROWS; rows++) /* so that each tile is compiled for its own height */
                    if (rows == least(ROWS, p->rows - row))
                        NAME(tile)(p, rows, row, column, from, least(from + stretch, p->depth), &ahead, lines, stride);
    }
}

/* A square of LANES. Of its source `rows` rows exist, and of its target `columns` rows. */
TARGET INLINE void NAME(transpose)(float *to, long to_stride, long columns, const float *from, long stride, long rows) {
    Vector square[LANES], next[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) square[i] = AT(from + least(i, rows - 1) * stride);
    UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
        UNROLLED for (int i = 0; i < LANES; i += 2) {
            next[i / 2] = ALTERNATE(square[i], square[i + 1], 0);
            next[(i + LANES) / 2] = ALTERNATE(square[i], square[i + 1], 1);
        }
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = next[i];
    }
    UNROLLED for (int i = 0; i < LANES; i++)
        if (i < columns) AT(to + i * to_stride) = square[i];
}

/* x as (depth, height), where the height is the rows rounded up to whole vectors. */
TARGET static void NAME(stand_up)(float *upright, long height, const Product *p) {
    for (long row = 0; row < p->rows; row += LANES)
        for (long k = 0; k < p->depth; k += LANES)
            NAME(transpose)(upright + k * height + row, height, LANES, p->x + row * p->x_stride + k, p->x_stride,
                            p->rows - row);
}

/* With rows in the lanes no sum has to be totalled, which is a fifth of `tile`'s time. `sums` is (PANEL, TALLEST). */
TARGET INLINE void NAME(panel)(float *sums, const float *upright, long height, const float *weights, long depth,
                               const int vectors) {
    for (long column = 0; column < PANEL; column += WIDE, weights += WIDE * depth) {
        const float *x = upright, *ahead = weights + WIDE * depth;
        Vector tile[TALL * WIDE];
        UNROLLED for (int i = 0; i < vectors * WIDE; i++) tile[i] = (Vector){0};
        for (const float *step = weights; step < weights + depth; step++, x += height, ahead += WIDE) {
            Vector inputs[TALL];
            __builtin_prefetch(ahead, 0, 2);
            UNROLLED for (int v = 0; v < vectors; v++) inputs[v] = AT(x + v * LANES);
            UNROLLED for (int c = 0; c < WIDE; c++)
                UNROLLED for (int v = 0; v < vectors; v++) tile[c * vectors + v] += inputs[v] * step[c * depth];
        }
        UNROLLED for (int i = 0; i < vectors * WIDE; i++)
            AT(sums + (column + i / vectors) * TALLEST + i % vectors * LANES) = tile[i];
    }
}

/* As `multiply`, for whole panels of columns and at most TALLEST rows. */
TARGET static void NAME(multiply_upright)(const Product *p, const float *upright, long height) {
    float sums[PANEL * TALLEST] __attribute__((aligned(LINE_BYTES)));
    for (long column = 0; column < p->columns; column += PANEL) {
        for (long row = 0; row < height; row += TALL * LANES)
            UNROLLED for (int vectors = 1; vectors <= TALL; vectors++)
                if (vectors == least(TALL, (height - row) / LANES))
                    NAME(panel)(sums + row, upright + row, height, p->weight + column * p->depth, p->depth, vectors);
        for (long row = 0; row < height; row += LANES)
            for (long c = 0; c < PANEL; c += LANES)
                NAME(transpose)(p->out + row * p->out_stride + column + c, p->out_stride, p->rows - row,
                                sums + c * TALLEST + row, TALLEST, LANES);
    }
}

TARGET INLINE Vector NAME(larger)(Vector a, Vector b) {
    const Integers first = a > b;
    return (Vector)(((Integers)a & first) | ((Integers)b & ~first));
}

/* For x <= 0, to about 2e-7: e^x = 2^n * e^r with |r| <= ln(2) / 2. Below e^-80 it is 0. A NaN stays one. */
TARGET INLINE Vector NAME(exponential)(Vector x) {
    const Integers n = __builtin_convertvector(x * 1.44269504f - 0.5f, Integers);
    const Vector whole = __builtin_convertvector(n, Vector), r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    Vector series = r * (1.f / 7) + 1.f;
    UNROLLED for (int term = 6; term > 0; term--) series = series * r * (1.f / term) + 1.f;
    return (Vector)((Integers)(series * (Vector)((n + 127) << 23)) & ~(x < -80.f));
}

/* Scores become their softmax times the returned sum. There is room up to a whole vector. */
TARGET INLINE float NAME(exponentiate)(float *scores, long count, float scale) {
    for (long i = count; i % LANES; i++) scores[i] = -INFINITY;
    Vector peaks = AT(scores), sum = {0};
    for (long i = LANES; i < count; i += LANES) peaks = NAME(larger)(peaks, AT(scores + i));
    float peak = peaks[0];
    for (int lane = 1; lane < LANES; lane++) peak = peaks[lane] > peak ? peaks[lane] : peak;
    for (long i = 0; i < count; i += LANES) sum += AT(scores + i) = NAME(exponential)((AT(scores + i) - peak) * scale);
    NAME(total_each)(&sum, 1);
    return sum[0];
}

/* Adds `count` weighted values, `vectors` wide and `width` apart. */
TARGET INLINE void NAME(mix)(float *out, const float *weights, const float *values, long count, long width,
                             const int vectors) {
    Vector sums[4];
    UNROLLED for (int v = 0; v < vectors; v++) sums[v] = AT(out + v * LANES);
    for (long i = 0; i < count; i++, values += width)
        UNROLLED for (int v = 0; v < vectors; v++) {
            __builtin_prefetch(values + v * LANES + 16 * width, 0, 2);
            sums[v] += weights[i] * AT(values + v * LANES);
        }
    UNROLLED for (int v = 0; v < vectors; v++) AT(out + v * LANES) = sums[v];
}

/* Stores one row's new key and value for one head, and attends for all the queries that share that head. */
TARGET static void NAME(attend)(const Attention *a, long row, long head, float *scores) {
    const Place place = a->places[row];
    const long width = a->width, own = (row * a->heads + head) * a->length * width, end = place.position + 1;
    const long start = a->window && end > a->window ? end - a->window : 0;
    const long parting = place.shared > start ? place.shared : start;
    const struct { long offset, first, count; } parts[2] = {
        {((place.origin * a->heads + head) * a->length + start) * width, 0, parting - start},
        {own + parting * width, parting - start, end - parting},
    };
#define NEW(heads, index) (heads.data + (index) * heads.head_stride + row * heads.row_stride)
    memcpy(a->keys + own + place.position * width, NEW(a->key, head), width * sizeof(float));
    memcpy(a->values + own + place.position * width, NEW(a->value, head), width * sizeof(float));
    for (int part = 0; part < 2; part++)
        NAME(multiply)(&(Product){scores + parts[part].first, NEW(a->query, head * a->group),
                                  a->keys + parts[part].offset, a->group, parts[part].count, width, a->score_stride,
                                  a->query.head_stride});
#undef NEW
    for (long query = 0; query < a->group; query++, scores += a->score_stride) {
        float *out = a->out + ((row * a->heads + head) * a->group + query) * width;
        for (long i = 0; a->soft_cap && i < end - start; i++) scores[i] = tanhf(scores[i] * a->scale / a->soft_cap);
        const float sum = NAME(exponentiate)(scores, end - start, a->soft_cap ? a->soft_cap : a->scale);
        memset(out, 0, width * sizeof(float));
        for (int part = 0; part < 2; part++) {
            const float *weights = scores + parts[part].first, *values = a->values + parts[part].offset;
            long at = 0;
            for (; at + 4 * LANES <= width; at += 4 * LANES)
                NAME(mix)(out + at, weights, values + at, parts[part].count, width, 4);
            for (; at < width; at += LANES) NAME(mix)(out + at, weights, values + at, parts[part].count, width, 1);
        }
        for (long at = 0; at < width; at += LANES) AT(out + at) /= sum;
    }
}

TARGET static void NAME(normalize)(float *out, const float *x, const float *weight, long width, float epsilon) {
    Vector squares = {0};
    for (long at = 0; at < width; at += LANES) squares += AT(x + at) * AT(x + at);
    NAME(total_each)(&squares, 1);
    const float factor = 1 / sqrtf(squares[0] / width + epsilon);
    for (long at = 0; at < width; at += LANES) AT(out + at) = AT(x + at) * factor * AT(weight + at);
}

/* Turns each pair of elements that lie half the width apart. */
TARGET static void NAME(turn)(float *out, const float *x, const float *cosines, const float *sines, long half) {
    for (long low = 0, high = half; low < half; low += LANES, high += LANES) {
        AT(out + low) = AT(x + low) * AT(cosines + low) - AT(x + high) * AT(sines + low);
        AT(out + high) = AT(x + high) * AT(cosines + high) + AT(x + low) * AT(sines + high);
    }
}

#undef ALTERNATE
#undef AT
#undef Integers
#undef Vector
#undef EVERY_SECOND
#undef COLUMNS
#undef ROWS
#undef TALL
#undef LANES
#undef TARGET
#undef NAME
