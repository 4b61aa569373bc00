/* Attention for one new token a row, over a KV cache. The head dim, `dim`, is whole vectors. */

typedef struct {
    long index;  /* of the row's new token */
    long origin; /* a slot whose first `shared` tokens are the same as this row's */
    long shared;
} Position;

typedef struct {
    Element *out; /* (rows, heads * group, dim) */
    Heads query, key, value;
    Element *keys, *values; /* (slots, heads, length, dim) */
    const Position *positions;
    long rows, heads, group, dim, length, window;
    double scale, soft_cap;
} CachedAttention;

/* Adds `count` weighted values, `vectors` wide and `dim` apart. */
INLINE void mix(Vector *sums, const float *weights, const Element *values, long count, long dim, const int vectors) {
    Vector own[4];
    UNROLLED for (int v = 0; v < vectors; v++) own[v] = sums[v];
    for (long i = 0; i < count; i++, values += dim)
        UNROLLED for (int v = 0; v < vectors; v++) {
            if (v % IN_WORD == 0) __builtin_prefetch(values + v * LANES + 16 * IN_WORD * dim, 0, 2);
            own[v] += weights[i] * load(values + v * LANES, LANES);
        }
    UNROLLED for (int v = 0; v < vectors; v++) sums[v] = own[v];
}

/* Stores one row's new key and value for one head, and attends for all the queries that share that head. */
static void attend_cached_head(const CachedAttention *a, long row, long head, float *scores) {
    const Position token = a->positions[row];
    const long dim = a->dim, own = (row * a->heads + head) * a->length * dim, end = token.index + 1;
    const long start = a->window ? most(0, end - a->window) : 0, parting = most(token.shared, start);
    const float scale = a->scale, soft_cap = a->soft_cap;
    const struct { long offset, first, count; } parts[2] = {
        {((token.origin * a->heads + head) * a->length + start) * dim, 0, parting - start},
        {own + parting * dim, parting - start, end - parting},
    };
    memcpy(a->keys + own + token.index * dim, head_of(a->key, row, head), dim * sizeof(Element));
    memcpy(a->values + own + token.index * dim, head_of(a->value, row, head), dim * sizeof(Element));
    for (int part = 0; part < 2; part++)
        multiply_few_rows(&(FewRows){scores + parts[part].first, head_of(a->query, row, head * a->group),
                                     a->keys + parts[part].offset, a->group, parts[part].count, dim, a->length,
                                     a->query.head_stride, dim});
    for (long query = 0; query < a->group; query++, scores += a->length) {
        Element *out = a->out + ((row * a->heads + head) * a->group + query) * dim;
        for (long i = 0; soft_cap && i < end - start; i++) scores[i] = tanhf(scores[i] * scale / soft_cap);
        const float sum = exponentiate(scores, end - start, peak_of(scores, end - start), soft_cap ? soft_cap : scale);
        for (long at = 0, vectors; at < dim; at += vectors * LANES) {
            Vector sums[4] = {0};
            vectors = at + 4 * LANES <= dim ? 4 : 1;
            for (int part = 0; part < 2; part++) {
                const float *weights = scores + parts[part].first;
                const Element *values = a->values + parts[part].offset + at;
                if (vectors == 4) mix(sums, weights, values, parts[part].count, dim, 4);
                else mix(sums, weights, values, parts[part].count, dim, 1);
            }
            for (long v = 0; v < vectors; v++) store(out + at + v * LANES, sums[v] / sum, LANES);
        }
    }
}

static long cached_attention_scratch(const void *job) {
    const CachedAttention *a = job;
    return a->group * a->length * sizeof(float);
}

/* Rows follow each other within a head, so a group finds its prompt's keys in the processor's cache. */
static void attend_cached(const void *job, Part part) {
    const CachedAttention *a = job;
    for (long task; (task = part.tasks->next++) < a->heads * a->rows;)
        attend_cached_head(a, task % a->rows, task / a->rows, (float *)part.scratch);
}
