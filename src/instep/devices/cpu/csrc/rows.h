/* Row-wise kernels: RMS norm, RoPE and the parts of attention's softmax. Tensors without strides are contiguous. */

typedef struct {
    Element *out;
    const Element *x, *weight;
    long rows, dim;
    double epsilon, offset; /* the scale is offset + weight */
} Norm;

typedef struct {
    Norm norm; /* whose `out` takes the gradient of x */
    const Element *upstream;
    float *weight_sums; /* (parts, dim), zeros; or null */
} NormBackward;

INLINE float inverse_rms(const Element *x, long dim, float epsilon) {
    Vector squares = {0};
    ALONG(at, n, dim, squares += load(x + at, n) * load(x + at, n));
    return 1 / sqrtf(total(squares) / dim + epsilon);
}

static void normalize(const void *job, Part part) {
    const Norm j = *(const Norm *)job;
    const float offset = j.offset;
    FOR_OWN(row, j.rows, part) {
        const Element *x = j.x + row * j.dim;
        const float factor = inverse_rms(x, j.dim, j.epsilon);
        ALONG(at, n, j.dim,
              store(j.out + row * j.dim + at, load(x + at, n) * factor * (load(j.weight + at, n) + offset), n));
    }
}

static void normalize_backward(const void *job, Part part) {
    const NormBackward b = *(const NormBackward *)job;
    const Norm j = b.norm;
    const float offset = j.offset;
    float *sums = b.weight_sums ? b.weight_sums + part.index * j.dim : NULL;
    FOR_OWN(row, j.rows, part) {
        const Element *x = j.x + row * j.dim, *upstream = b.upstream + row * j.dim;
        const float factor = inverse_rms(x, j.dim, j.epsilon);
        Vector along = {0};
        ALONG(at, n, j.dim, along += load(upstream + at, n) * (load(j.weight + at, n) + offset) * load(x + at, n));
        const float pull = total(along) * factor / j.dim;
        ALONG(at, n, j.dim, {
            const Vector grad = load(upstream + at, n), normal = load(x + at, n) * factor;
            store(j.out + row * j.dim + at, (grad * (load(j.weight + at, n) + offset) - normal * pull) * factor, n);
            if (sums) store_floats(sums + at, load_floats(sums + at, n) + grad * normal, n);
        });
    }
}

/* (rows, heads, dim), with the elements of a head next to each other. */
typedef struct {
    const Element *data;
    long row_stride, head_stride;
} Heads;

INLINE const Element *head_of(Heads all, long row, long head) {
    return all.data + row * all.row_stride + head * all.head_stride;
}

/* RoPE, in the form that rotates each pair of elements half a head apart. */
typedef struct {
    Element *out;
    Heads x;
    const Element *cosines, *sines; /* (rows, dim) */
    long rows, heads, dim, backward;
} Rotation;

static void rotate(const void *job, Part part) {
    const Rotation j = *(const Rotation *)job;
    const long half = j.dim / 2;
    FOR_OWN(row, j.rows, part)
        ALONG(at, n, half, {
            const Element *cosines = j.cosines + row * j.dim + at, *sines = j.sines + row * j.dim + at;
            const Vector low_by_low = load(cosines, n), high_by_high = load(cosines + half, n);
            const Vector low_by_high = j.backward ? load(sines + half, n) : -load(sines, n);
            const Vector high_by_low = j.backward ? -load(sines, n) : load(sines + half, n);
            for (long head = 0; head < j.heads; head++) {
                const Vector low = load(head_of(j.x, row, head) + at, n),
                             high = load(head_of(j.x, row, head) + half + at, n);
                Element *out = j.out + (row * j.heads + head) * j.dim + at;
                store(out, low * low_by_low + high * low_by_high, n);
                store(out + half, high * high_by_high + low * high_by_low, n);
            }
        });
}

INLINE Vector only_first(Vector v, long n, float others) {
    return n >= LANES ? v : where(LANE_NUMBERS < (int)n, v, filled(others));
}

INLINE float peak_of(const float *scores, long count) {
    Vector peaks = filled(-INFINITY);
    ALONG(at, n, count, peaks = larger(peaks, only_first(load_floats(scores + at, n), n, -INFINITY)));
    return largest(peaks);
}

/* Scores become e^((score - peak) * scale). Gives their sum. */
INLINE float exponentiate(float *scores, long count, float peak, float scale) {
    Vector sum = {0};
    ALONG(at, n, count, {
        const Vector weights = only_first(exponential((load_floats(scores + at, n) - peak) * scale), n, 0);
        store_floats(scores + at, weights, n);
        sum += weights;
    });
    return total(sum);
}
