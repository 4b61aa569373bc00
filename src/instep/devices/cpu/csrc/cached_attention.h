/* Attention for one new token a row, over a paged KV cache. The head dim, `dim`, is whole vectors. */

enum { PAGE = 16 };

typedef struct {
    long position, cell; /* of the row's new token */
    long pages[];
} Entry;

typedef struct {
    Element *out; /* (rows, heads * group, dim) */
    Heads query, key, value;
    Element *keys, *values; /* (heads, cells, dim) */
    const long *entries;    /* for each row an Entry with `width` pages */
    long rows, heads, group, dim, cells, width, window;
    double scale, soft_cap;
} CachedAttention;

/* Tokens of a row that lie next to each other in the cache. */
typedef struct {
    long offset, count;
} Run;

INLINE const Entry *entry_of(const CachedAttention *a, long row) {
    return (const Entry *)(a->entries + row * (2 + a->width));
}

static void store_paged(const void *job, Part part) {
    const CachedAttention *a = job;
    for (long row = part.index; row < a->rows; row += part.count)
        for (long head = 0; head < a->heads; head++) {
            const long offset = (head * a->cells + entry_of(a, row)->cell) * a->dim;
            memcpy(a->keys + offset, head_of(a->key, row, head), a->dim * sizeof(Element));
            memcpy(a->values + offset, head_of(a->value, row, head), a->dim * sizeof(Element));
        }
}

/* Splits the tokens from `start` up to `end` into runs, and gives their number. */
INLINE long find_runs(const CachedAttention *a, const Entry *entry, long head, long start, long end, Run *runs) {
    long found = 0;
    for (long at = start, count; at < end; at += count) {
        const long offset = (head * a->cells + entry->pages[at / PAGE] * PAGE + at % PAGE) * a->dim;
        count = least(PAGE - at % PAGE, end - at);
        if (found && runs[found - 1].offset + runs[found - 1].count * a->dim == offset) runs[found - 1].count += count;
        else runs[found++] = (Run){offset, count};
    }
    return found;
}

/* The processor can't foresee where a run begins. */
INLINE void fetch_first_page(const Element *stored, Run run, long dim) {
    const char *start = (const char *)(stored + run.offset);
    for (long at = 0; at < least(run.count, PAGE) * dim * (long)sizeof(Element); at += LINE_BYTES)
        __builtin_prefetch(start + at, 0, 2);
}

/* Sums the runs' weighted values, `vectors` wide and `dim` apart. */
INLINE void mix(Element *out, const float *weights, float total, const Element *stored, const Run *runs, long count,
                long dim, const int vectors) {
    Vector sums[4] = {0};
    for (const Run *run = runs; run < runs + count; run++) {
        const Element *values = stored + run->offset;
        for (long left = run->count; left; left--, weights++, values += dim)
            UNROLLED for (int v = 0; v < vectors; v++) {
                if (v % IN_WORD == 0 && left > PAGE) __builtin_prefetch(values + v * LANES + PAGE * dim, 0, 2);
                sums[v] += *weights * load(values + v * LANES, LANES);
            }
    }
    UNROLLED for (int v = 0; v < vectors; v++) store(out + v * LANES, sums[v] / total, LANES);
}

/* Attends for all the queries of one row that share one head. */
static void attend_paged_head(const CachedAttention *a, long row, long head, Run *runs, float *scores) {
    const Entry *entry = entry_of(a, row);
    const long dim = a->dim, end = entry->position + 1, length = a->window ? least(end, a->window) : end;
    const long count = find_runs(a, entry, head, end - length, end, runs);
    const float scale = a->scale, soft_cap = a->soft_cap;
    for (long run = 0, first = 0; run < count; first += runs[run++].count) {
        if (run + 1 < count) fetch_first_page(a->keys, runs[run + 1], dim);
        multiply_few_rows(&(FewRows){scores + first, head_of(a->query, row, head * a->group),
                                     a->keys + runs[run].offset, a->group, runs[run].count, dim, a->width * PAGE,
                                     a->query.head_stride, dim});
        fetch_first_page(a->values, runs[run], dim);
    }
    for (long query = 0; query < a->group; query++, scores += a->width * PAGE) {
        Element *out = a->out + ((row * a->heads + head) * a->group + query) * dim;
        for (long i = 0; soft_cap && i < length; i++) scores[i] = tanhf(scores[i] * scale / soft_cap);
        const float total = exponentiate(scores, length, peak_of(scores, length), soft_cap ? soft_cap : scale);
        long at = 0;
        for (; at + 4 * LANES <= dim; at += 4 * LANES) mix(out + at, scores, total, a->values + at, runs, count, dim, 4);
        for (; at < dim; at += LANES) mix(out + at, scores, total, a->values + at, runs, count, dim, 1);
    }
}

static long paged_attention_scratch(const void *job) {
    const CachedAttention *a = job;
    return a->width * (a->group * PAGE * sizeof(float) + sizeof(Run));
}

/* Rows follow each other within a head, so a group finds its prompt's keys in the processor's cache. */
static void attend_paged(const void *job, Part part) {
    const CachedAttention *a = job;
    float *scores = (float *)part.scratch;
    Run *runs = (Run *)(scores + a->group * a->width * PAGE);
    for (long task; (task = part.tasks->next++) < a->heads * a->rows;)
        attend_paged_head(a, task % a->rows, task / a->rows, runs, scores);
}
