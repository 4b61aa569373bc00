/* Causal attention over a packed row, forward and backward.
 *
 * A task is one key head of one piece of a segment. It gathers the keys and values that the piece sees, and goes
 * through its queries a block at a time, with the heads that share the keys as further rows. Only a block's scores ever
 * exist.
 */

enum { BLOCK_ROWS = 96 };

typedef struct {
    long first, length; /* its queries in the row, which are the last of its context */
    long context_start, context_length; /* in `contexts` */
} Piece;

typedef struct {
    Element *out;    /* (tokens, heads * group, width) */
    float *log_sums; /* (tokens, heads * group), of the exponentiated scores */
    Heads query, key, value;
    const Piece *pieces;
    const int64_t *contexts; /* places in the row */
    long piece_count, longest, heads, group, width, window;
    double scale; /* above 0 */
} PackedAttention;

typedef struct {
    PackedAttention forward;
    Heads upstream;
    Element *by_query;        /* laid out like `out` */
    float *by_key, *by_value; /* (tokens, heads, width), zeros */
    atomic_long *turns;       /* (heads,), zeros: the piece that may add to those two */
} AttentionBackward;

typedef struct {
    long stride; /* of a block's scores */
    char *for_products;
    Element *keys, *values, *queries, *upstream, *weights, *slopes;
    float *scores, *by_weights, *mixed, *by_keys, *by_values, *sums;
} Room;

/* Some tokens of a piece, and the stretch of its context that any of them sees. */
typedef struct {
    long first, position, rows, start, seen;
} Block;

INLINE long block_tokens(const PackedAttention *a) { return pieces(BLOCK_ROWS, a->group); }

static Room room_in(uintptr_t *scratch, const PackedAttention *a) {
    const long rows = block_tokens(a) * a->group, context = a->longest * a->width;
    Room room = {.stride = rounded_up(a->longest, 32) | 32,
                 .for_products = TAKE(*scratch, char, product_scratch(NULL))};
    room.keys = TAKE(*scratch, Element, context), room.values = TAKE(*scratch, Element, context);
    room.by_keys = TAKE(*scratch, float, context), room.by_values = TAKE(*scratch, float, context);
    room.queries = TAKE(*scratch, Element, rows * a->width), room.upstream = TAKE(*scratch, Element, rows * a->width);
    room.mixed = TAKE(*scratch, float, rows * a->width), room.sums = TAKE(*scratch, float, rows);
    room.scores = TAKE(*scratch, float, rows * room.stride);
    room.by_weights = TAKE(*scratch, float, rows * room.stride);
    /* Each row's elements take the place of the fp32 numbers that they are made from, and so need no more cache. */
    room.weights = (Element *)room.scores, room.slopes = (Element *)room.by_weights;
    return room;
}

static long attention_scratch(const void *job) {
    uintptr_t bytes = 0;
    room_in(&bytes, job);
    return bytes;
}

INLINE void copy_elements(Element *to, const Element *from, long count) {
    long at = 0;
    for (; at + IN_VECTOR <= count; at += IN_VECTOR) AT(to + at) = AT(from + at);
    if (at < count) memcpy(to + at, from + at, (count - at) * sizeof(Element));
}

static void gather_context(const PackedAttention *a, const Room *room, Piece piece, long head) {
    const int64_t *places = a->contexts + piece.context_start;
    for (long i = 0; i < piece.context_length; i++) {
        copy_elements(room->keys + i * a->width, head_of(a->key, places[i], head), a->width);
        copy_elements(room->values + i * a->width, head_of(a->value, places[i], head), a->width);
    }
}

static void gather_block(const PackedAttention *a, Element *to, Heads from, Block block, long head) {
    for (long token = 0; token * a->group < block.rows; token++)
        for (long i = 0; i < a->group; i++, to += a->width)
            copy_elements(to, head_of(from, block.first + token, head * a->group + i), a->width);
}

INLINE Block block_at(const PackedAttention *a, Piece piece, long token) {
    const long tokens = least(block_tokens(a), piece.length - token),
               position = piece.context_length - piece.length + token;
    const long start = a->window ? most(0, position + 1 - a->window) : 0;
    return (Block){piece.first + token, position, tokens * a->group, start, position + tokens - start};
}

/* One of a block's rows: its place among all tokens' heads, and which of the block's scores count. */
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
INLINE void multiply_into(const Room *room, float *out, long stride, int adds, Matrix left, Matrix right, long rows,
                          long columns, long depth) {
    multiply(&(Product){out, stride, 1, adds ? out : NULL, stride, left, right, rows, columns, depth},
             room->for_products, &(atomic_long){0}, 1);
}

static void attend_block(const PackedAttention *a, const Room *room, Block block, long head) {
    const long width = a->width, stride = room->stride;
    const float scale = a->scale;
    const Matrix queries = {room->queries, width, 1}, weights = {room->weights, stride * IN_WORD, 1};
    const Matrix keys = {room->keys + block.start * width, width, 1},
                 values = {room->values + block.start * width, width, 1};
    gather_block(a, room->queries, a->query, block, head);
    multiply_into(room, room->scores, stride, 0, queries, transposed(keys), block.rows, block.seen, width);
    for (long row = 0; row < block.rows; row++) {
        const Query query = query_at(a, block, head, row);
        const float *scores = room->scores + row * stride + query.from, peak = peak_of(scores, query.count);
        Element *own = room->weights + row * weights.row_stride;
        Vector sum = {0};
        ALONG(at, n, query.count, {
            const Vector weight = only_first(exponential((load_floats(scores + at, n) - peak) * scale), n, 0);
            store(own + query.from + at, weight, n);
            sum += weight;
        });
        clear_unseen(own, query, block.seen);
        room->sums[row] = total(sum);
        a->log_sums[query.index] = peak * scale + logf(room->sums[row]);
    }
    multiply_into(room, room->mixed, width, 0, weights, values, block.rows, width, block.seen);
    for (long row = 0; row < block.rows; row++) {
        Element *out = a->out + query_at(a, block, head, row).index * width;
        const float share = 1 / room->sums[row];
        ALONG(at, n, width, store(out + at, load_floats(room->mixed + row * width + at, n) * share, n));
    }
}

static void attend(const void *job, Part part) {
    const PackedAttention *a = job;
    const Room room = room_in(&(uintptr_t){(uintptr_t)part.scratch}, a);
    for (long task; (task = part.tasks->next++) < a->piece_count * a->heads;) {
        const Piece piece = a->pieces[task / a->heads];
        gather_context(a, &room, piece, task % a->heads);
        for (long token = 0; token < piece.length; token += block_tokens(a))
            attend_block(a, &room, block_at(a, piece, token), task % a->heads);
    }
}

static void attend_block_backward(const AttentionBackward *b, const Room *room, Block block, long head) {
    const PackedAttention *a = &b->forward;
    const long width = a->width, stride = room->stride, start = block.start * width;
    const float scale = a->scale;
    const Matrix queries = {room->queries, width, 1}, upstream = {room->upstream, width, 1};
    const Matrix keys = {room->keys + start, width, 1}, values = {room->values + start, width, 1};
    const Matrix weights = {room->weights, stride * IN_WORD, 1}, slopes = {room->slopes, stride * IN_WORD, 1};
    gather_block(a, room->queries, a->query, block, head);
    gather_block(a, room->upstream, b->upstream, block, head);
    multiply_into(room, room->scores, stride, 0, queries, transposed(keys), block.rows, block.seen, width);
    multiply_into(room, room->by_weights, stride, 0, upstream, transposed(values), block.rows, block.seen, width);
    for (long row = 0; row < block.rows; row++) {
        const Query query = query_at(a, block, head, row);
        const float *scores = room->scores + row * stride + query.from,
                    *by_weights = room->by_weights + row * stride + query.from;
        Element *own_weights = room->weights + row * weights.row_stride,
                *own_slopes = room->slopes + row * slopes.row_stride;
        Vector along = {0};
        ALONG(at, n, width,
              along += load(a->out + query.index * width + at, n) * load(room->upstream + row * width + at, n));
        const float mean = total(along), log_sum = a->log_sums[query.index];
        ALONG(at, n, query.count, {
            const Vector weight = exponential(load_floats(scores + at, n) * scale - log_sum);
            const Vector slope = weight * scale * (load_floats(by_weights + at, n) - mean);
            store(own_weights + query.from + at, weight, n);
            store(own_slopes + query.from + at, slope, n);
        });
        clear_unseen(own_weights, query, block.seen);
        clear_unseen(own_slopes, query, block.seen);
    }
    multiply_into(room, room->by_values + start, width, 1, transposed(weights), upstream, block.seen, width,
                  block.rows);
    multiply_into(room, room->by_keys + start, width, 1, transposed(slopes), queries, block.seen, width, block.rows);
    multiply_into(room, room->mixed, width, 0, slopes, keys, block.rows, width, block.seen);
    for (long row = 0; row < block.rows; row++) {
        Element *out = b->by_query + query_at(a, block, head, row).index * width;
        ALONG(at, n, width, store(out + at, load_floats(room->mixed + row * width + at, n), n));
    }
}

INLINE void add_floats(float *to, const float *from, long count) {
    ALONG(at, n, count, store_floats(to + at, load_floats(to + at, n) + load_floats(from + at, n), n));
}

static void attend_backward(const void *job, Part part) {
    const AttentionBackward *b = job;
    const PackedAttention *a = &b->forward;
    const Room room = room_in(&(uintptr_t){(uintptr_t)part.scratch}, a);
    for (long task; (task = part.tasks->next++) < a->piece_count * a->heads;) {
        const long head = task % a->heads, width = a->width;
        const Piece piece = a->pieces[task / a->heads];
        gather_context(a, &room, piece, head);
        memset(room.by_keys, 0, piece.context_length * width * sizeof(float));
        memset(room.by_values, 0, piece.context_length * width * sizeof(float));
        for (long token = 0; token < piece.length; token += block_tokens(a))
            attend_block_backward(b, &room, block_at(a, piece, token), head);
        /* Pieces share keys, and add in a fixed order so that threads change no bit. The one before has begun. */
        while (b->turns[head] != task / a->heads) sched_yield();
        for (long i = 0; i < piece.context_length; i++) {
            const long at = (a->contexts[piece.context_start + i] * a->heads + head) * width;
            add_floats(b->by_key + at, room.by_keys + i * width, width);
            add_floats(b->by_value + at, room.by_values + i * width, width);
        }
        b->turns[head]++;
    }
}
