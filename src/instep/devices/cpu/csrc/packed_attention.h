/* Causal attention over a packed row, forward and backward.
 *
 * A task is one key head of one piece of a segment. It gathers the keys and values that the piece sees, and goes
 * through its queries a block at a time, with the heads that share the keys as further rows. Only a block's scores ever
 * exist. `dim` is the head dim, and `by_x` the gradient of x.
 */

enum { BLOCK_ROWS = 96 };

typedef struct {
    long first, length; /* its queries in the row, which are the last of its context */
    long context_start, context_length; /* in `contexts` */
} Piece;

typedef struct {
    Element *out;    /* (tokens, heads * group, dim) */
    float *log_sums; /* (tokens, heads * group), of the exponentiated scores */
    Heads query, key, value;
    const Piece *pieces;
    const int64_t *contexts; /* indices into the row */
    long piece_count, longest, heads, group, dim, window;
    double scale; /* above 0 */
} PackedAttention;

typedef struct {
    PackedAttention forward;
    Heads upstream;
    Element *by_query;        /* laid out like `out` */
    float *by_key, *by_value; /* (tokens, heads, dim), zeros */
    atomic_long *turns;       /* (heads,), zeros: the piece that may add to those two */
} AttentionBackward;

typedef struct {
    long stride; /* of a block's scores */
    char *for_matmuls;
    Element *keys, *values, *queries, *upstream, *weights, *by_scores;
    float *scores, *by_weights, *mixed, *by_keys, *by_values, *sums;
} Workspace;

/* Some tokens of a piece, and the stretch of its context that any of them sees. */
typedef struct {
    long first, position, rows, start, seen;
} Block;

INLINE long block_tokens(const PackedAttention *a) { return pieces(BLOCK_ROWS, a->group); }

static Workspace workspace_in(uintptr_t *scratch, const PackedAttention *a) {
    const long rows = block_tokens(a) * a->group, context = a->longest * a->dim;
    Workspace work = {.stride = rounded_up(a->longest, 32) | 32,
                      .for_matmuls = TAKE(*scratch, char, matmul_scratch(NULL))};
    work.keys = TAKE(*scratch, Element, context), work.values = TAKE(*scratch, Element, context);
    work.by_keys = TAKE(*scratch, float, context), work.by_values = TAKE(*scratch, float, context);
    work.queries = TAKE(*scratch, Element, rows * a->dim), work.upstream = TAKE(*scratch, Element, rows * a->dim);
    work.mixed = TAKE(*scratch, float, rows * a->dim), work.sums = TAKE(*scratch, float, rows);
    work.scores = TAKE(*scratch, float, rows * work.stride);
    work.by_weights = TAKE(*scratch, float, rows * work.stride);
    /* Each row's elements take the place of the fp32 numbers that they are made from, and so need no more cache. */
    work.weights = (Element *)work.scores, work.by_scores = (Element *)work.by_weights;
    return work;
}

static long attention_scratch(const void *job) {
    uintptr_t bytes = 0;
    workspace_in(&bytes, job);
    return bytes;
}

INLINE void copy_elements(Element *to, const Element *from, long count) {
    long at = 0;
    for (; at + IN_VECTOR <= count; at += IN_VECTOR) AT(to + at) = AT(from + at);
    if (at < count) memcpy(to + at, from + at, (count - at) * sizeof(Element));
}

static void gather_context(const PackedAttention *a, const Workspace *work, Piece piece, long head) {
    const int64_t *indices = a->contexts + piece.context_start;
    for (long i = 0; i < piece.context_length; i++) {
        copy_elements(work->keys + i * a->dim, head_of(a->key, indices[i], head), a->dim);
        copy_elements(work->values + i * a->dim, head_of(a->value, indices[i], head), a->dim);
    }
}

static void gather_block(const PackedAttention *a, Element *to, Heads from, Block block, long head) {
    for (long token = 0; token * a->group < block.rows; token++)
        for (long i = 0; i < a->group; i++, to += a->dim)
            copy_elements(to, head_of(from, block.first + token, head * a->group + i), a->dim);
}

INLINE Block block_at(const PackedAttention *a, Piece piece, long token) {
    const long tokens = least(block_tokens(a), piece.length - token),
               position = piece.context_length - piece.length + token;
    const long start = a->window ? most(0, position + 1 - a->window) : 0;
    return (Block){piece.first + token, position, tokens * a->group, start, position + tokens - start};
}

/* One of a block's rows: its index among all tokens' heads, and which of the block's scores count. */
typedef struct {
    long index, from, count;
} Query;

INLINE Query query_at(const PackedAttention *a, Block block, long head, long row) {
    const long token = (unsigned)row / (unsigned)a->group, end = block.position + token + 1;
    const long start = a->window ? most(0, end - a->window) : 0;
    return (Query){((block.first + token) * a->heads + head) * a->group + row - token * a->group, start - block.start,
                   end - start};
}

/* The weights of the keys that a query does not see. */
INLINE void clear_unseen(Element *weights, Query query, long seen) {
    ALONG(at, n, query.from, store(weights + at, (Vector){0}, n));
    const long end = query.from + query.count;
    ALONG(at, n, seen - end, store(weights + end + at, (Vector){0}, n));
}

/* out = left * right, or out += left * right. */
INLINE void multiply_into(const Workspace *work, float *out, long stride, int adds, Matrix left, Matrix right,
                          long rows, long columns, long depth) {
    multiply(&(Matmul){out, stride, 1, adds ? out : NULL, stride, left, right, rows, columns, depth},
             work->for_matmuls, &(atomic_long){0}, 1);
}

static void attend_block(const PackedAttention *a, const Workspace *work, Block block, long head) {
    const long dim = a->dim, stride = work->stride;
    const float scale = a->scale;
    const Matrix queries = {work->queries, dim, 1}, weights = {work->weights, stride * IN_WORD, 1};
    const Matrix keys = {work->keys + block.start * dim, dim, 1}, values = {work->values + block.start * dim, dim, 1};
    gather_block(a, work->queries, a->query, block, head);
    multiply_into(work, work->scores, stride, 0, queries, transposed(keys), block.rows, block.seen, dim);
    for (long row = 0; row < block.rows; row++) {
        const Query query = query_at(a, block, head, row);
        const float *scores = work->scores + row * stride + query.from, peak = peak_of(scores, query.count);
        Element *own = work->weights + row * weights.row_stride;
        Vector sum = {0};
        ALONG(at, n, query.count, {
            const Vector weight = only_first(exponential((load_floats(scores + at, n) - peak) * scale), n, 0);
            store(own + query.from + at, weight, n);
            sum += weight;
        });
        clear_unseen(own, query, block.seen);
        work->sums[row] = total(sum);
        a->log_sums[query.index] = peak * scale + logf(work->sums[row]);
    }
    multiply_into(work, work->mixed, dim, 0, weights, values, block.rows, dim, block.seen);
    for (long row = 0; row < block.rows; row++) {
        Element *out = a->out + query_at(a, block, head, row).index * dim;
        const float share = 1 / work->sums[row];
        ALONG(at, n, dim, store(out + at, load_floats(work->mixed + row * dim + at, n) * share, n));
    }
}

static void attend(const void *job, Part part) {
    const PackedAttention *a = job;
    const Workspace work = workspace_in(&(uintptr_t){(uintptr_t)part.scratch}, a);
    for (long task; (task = part.tasks->next++) < a->piece_count * a->heads;) {
        const Piece piece = a->pieces[task / a->heads];
        gather_context(a, &work, piece, task % a->heads);
        for (long token = 0; token < piece.length; token += block_tokens(a))
            attend_block(a, &work, block_at(a, piece, token), task % a->heads);
    }
}

static void attend_block_backward(const AttentionBackward *b, const Workspace *work, Block block, long head) {
    const PackedAttention *a = &b->forward;
    const long dim = a->dim, stride = work->stride, start = block.start * dim;
    const float scale = a->scale;
    const Matrix queries = {work->queries, dim, 1}, upstream = {work->upstream, dim, 1};
    const Matrix keys = {work->keys + start, dim, 1}, values = {work->values + start, dim, 1};
    const Matrix weights = {work->weights, stride * IN_WORD, 1}, by_scores = {work->by_scores, stride * IN_WORD, 1};
    gather_block(a, work->queries, a->query, block, head);
    gather_block(a, work->upstream, b->upstream, block, head);
    multiply_into(work, work->scores, stride, 0, queries, transposed(keys), block.rows, block.seen, dim);
    multiply_into(work, work->by_weights, stride, 0, upstream, transposed(values), block.rows, block.seen, dim);
    for (long row = 0; row < block.rows; row++) {
        const Query query = query_at(a, block, head, row);
        const float *scores = work->scores + row * stride + query.from,
                    *by_weights = work->by_weights + row * stride + query.from;
        Element *own_weights = work->weights + row * weights.row_stride,
                *own_by_scores = work->by_scores + row * by_scores.row_stride;
        Vector along = {0};
        ALONG(at, n, dim, along += load(a->out + query.index * dim + at, n) * load(work->upstream + row * dim + at, n));
        const float mean = total(along), log_sum = a->log_sums[query.index];
        ALONG(at, n, query.count, {
            const Vector weight = exponential(load_floats(scores + at, n) * scale - log_sum);
            const Vector by_score = weight * scale * (load_floats(by_weights + at, n) - mean);
            store(own_weights + query.from + at, weight, n);
            store(own_by_scores + query.from + at, by_score, n);
        });
        clear_unseen(own_weights, query, block.seen);
        clear_unseen(own_by_scores, query, block.seen);
    }
    multiply_into(work, work->by_values + start, dim, 1, transposed(weights), upstream, block.seen, dim, block.rows);
    multiply_into(work, work->by_keys + start, dim, 1, transposed(by_scores), queries, block.seen, dim, block.rows);
    multiply_into(work, work->mixed, dim, 0, by_scores, keys, block.rows, dim, block.seen);
    for (long row = 0; row < block.rows; row++) {
        Element *out = b->by_query + query_at(a, block, head, row).index * dim;
        ALONG(at, n, dim, store(out + at, load_floats(work->mixed + row * dim + at, n), n));
    }
}

INLINE void add_floats(float *to, const float *from, long count) {
    ALONG(at, n, count, store_floats(to + at, load_floats(to + at, n) + load_floats(from + at, n), n));
}

static void attend_backward(const void *job, Part part) {
    const AttentionBackward *b = job;
    const PackedAttention *a = &b->forward;
    const Workspace work = workspace_in(&(uintptr_t){(uintptr_t)part.scratch}, a);
    for (long task; (task = part.tasks->next++) < a->piece_count * a->heads;) {
        const long head = task % a->heads, dim = a->dim;
        const Piece piece = a->pieces[task / a->heads];
        gather_context(a, &work, piece, head);
        memset(work.by_keys, 0, piece.context_length * dim * sizeof(float));
        memset(work.by_values, 0, piece.context_length * dim * sizeof(float));
        for (long token = 0; token < piece.length; token += block_tokens(a))
            attend_block_backward(b, &work, block_at(a, piece, token), head);
        /* Pieces share keys, and add in a fixed order so that threads change no bit. The one before has begun. */
        while (b->turns[head] != task / a->heads) sched_yield();
        for (long i = 0; i < piece.context_length; i++) {
            const long at = (a->contexts[piece.context_start + i] * a->heads + head) * dim;
            add_floats(b->by_key + at, work.by_keys + i * dim, dim);
            add_floats(b->by_value + at, work.by_values + i * dim, dim);
        }
        b->turns[head]++;
    }
}
