/* Vectors of fp32, and how elements get in and out of them. All arithmetic but a matmul's multiplications is in fp32.
 *
 * A word is 32 bits: one fp32 element, or two of bf16. A matmul's step multiplies a word by a word in every lane, so
 * one tile serves both types.
 */

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef int Integers __attribute__((vector_size(4 * LANES)));
typedef int Word __attribute__((aligned(2), may_alias));
#define AT(address) (*(Vector *)(address))

#if BF16
typedef uint16_t Element;
#else
typedef float Element;
#endif
enum { IN_WORD = 4 / sizeof(Element), IN_VECTOR = LANES * IN_WORD };

INLINE long least(long a, long b) { return a < b ? a : b; }
INLINE long most(long a, long b) { return a > b ? a : b; }
INLINE long pieces(long whole, long piece) { return (whole + piece - 1) / piece; }
INLINE long rounded_up(long size, long piece) { return pieces(size, piece) * piece; }

/* A part's share of `all` things. */
#define FOR_OWN(i, all, part) \
    for (long i = (all) * part.index / part.count, end_ = (all) * (part.index + 1) / part.count; i < end_; i++)

/* Runs the body for each vector of `width` elements, `n` of which are left. Only the last call pays for masks. */
#define ALONG(at, n, width, ...)                                             \
    do {                                                                     \
        const long width_ = (width);                                         \
        long at = 0;                                                         \
        for (const long n = LANES; at + n <= width_; at += n) {__VA_ARGS__;} \
        for (const long n = width_ - at; at < width_; at += n) {__VA_ARGS__;} \
    } while (0)

#if LANES == 16
#define EVERY_SECOND(n)                                    \
    n, n + 2, n + 4, n + 6, n + 8, n + 10, n + 12, n + 14, \
    n + 16, n + 18, n + 20, n + 22, n + 24, n + 26, n + 28, n + 30
#define LANE_NUMBERS ((Integers){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})
INLINE uint32_t first_bits(long n) { return n >= 32 ? -1 : (1u << most(n, 0)) - 1; }
INLINE Vector load_some(const float *from, long n) { return _mm512_maskz_loadu_ps(first_bits(n), from); }
INLINE void store_some(float *to, Vector v, long n) { _mm512_mask_storeu_ps(to, first_bits(n), v); }
INLINE Vector larger(Vector a, Vector b) { return _mm512_max_ps(a, b); }
#else
#define EVERY_SECOND(n) n, n + 2, n + 4, n + 6, n + 8, n + 10, n + 12, n + 14
#define LANE_NUMBERS ((Integers){0, 1, 2, 3, 4, 5, 6, 7})
INLINE Vector load_some(const float *from, long n) {
    return _mm256_maskload_ps(from, (__m256i)(LANE_NUMBERS < (int)n));
}
INLINE void store_some(float *to, Vector v, long n) { _mm256_maskstore_ps(to, (__m256i)(LANE_NUMBERS < (int)n), v); }
INLINE Vector larger(Vector a, Vector b) { return _mm256_max_ps(a, b); }
#endif

/* Here and below, only the first `n` elements are touched, and the other lanes are zero. */
INLINE Vector load_floats(const float *from, long n) { return n >= LANES ? AT(from) : load_some(from, n); }

INLINE void store_floats(float *to, Vector v, long n) {
    if (n >= LANES) AT(to) = v;
    else store_some(to, v, n);
}

#if BF16 && LANES == 16
/* Words of elements that follow each other. */
INLINE Vector words_along(const Element *from, long n) {
    return n >= IN_VECTOR ? AT(from) : (Vector)_mm512_maskz_loadu_epi16(first_bits(n), from);
}

INLINE Integers widened(const Element *from, long n) {
    const __m256i halves =
        n >= LANES ? _mm256_loadu_si256((void *)from) : _mm256_maskz_loadu_epi16(first_bits(n), from);
    return (Integers)_mm512_cvtepu16_epi32(halves);
}

INLINE void store(Element *to, Vector v, long n) {
    const __m256i halves = (__m256i)_mm512_cvtneps_pbh(v);
    if (n >= LANES) _mm256_storeu_si256((void *)to, halves);
    else _mm256_mask_storeu_epi16(to, first_bits(n), halves);
}

INLINE Vector add_products(Vector sums, Vector a, Vector b) { return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b); }
#elif BF16
/* The same without instructions for bf16. A product of two is exact in fp32, so only the order of sums differs. */
INLINE Vector words_along(const Element *from, long n) {
    if (n >= IN_VECTOR) return AT(from);
    Vector words = {0};
    memcpy(&words, from, most(n, 0) * sizeof(Element));
    return words;
}

INLINE Integers widened(const Element *from, long n) {
    const __m128i halves =
        n >= LANES ? _mm_loadu_si128((void *)from) : _mm256_castsi256_si128((__m256i)words_along(from, n));
    return (Integers)_mm256_cvtepu16_epi32(halves);
}

/* To the nearest, and from a tie to the even one. Rounding a NaN could carry into its sign. */
INLINE void store(Element *to, Vector v, long n) {
    const Integers bits = (Integers)v, nearest = (bits + 0x7fff + (bits >> 16 & 1)) >> 16, is_nan = v != v;
    const __m256i wide = (__m256i)((nearest & ~is_nan) | (0x7fc0 & is_nan));
    const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
    memcpy(to, &halves, least(most(n, 0), LANES) * sizeof(Element));
}

INLINE Vector add_products(Vector sums, Vector a, Vector b) {
    sums += (Vector)((Integers)a & ~0xffff) * (Vector)((Integers)b & ~0xffff);
    return sums + (Vector)((Integers)a << 16) * (Vector)((Integers)b << 16);
}
#endif

#if BF16
INLINE Vector load(const Element *from, long n) { return (Vector)(widened(from, n) << 16); }

/* Words of an element and the one `stride` on, if `rows` says that there is one. */
INLINE Vector words_across(const Element *from, long stride, long rows, long n) {
    const Vector second = rows > 1 ? load(from + stride, n) : (Vector){0};
    return (Vector)(widened(from, n) | (Integers)second);
}
#else
#define load load_floats
#define store store_floats
#define words_along load_floats
INLINE Vector words_across(const Element *from, long stride, long rows, long n) { return load(from, n); }
INLINE Vector add_products(Vector sums, Vector a, Vector b) { return sums + a * b; }
#endif

INLINE Vector in_all_lanes(const Word *word) { return (Vector)((Integers){0} + *word); }
INLINE Vector where(Integers holds, Vector a, Vector b) {
    return (Vector)(((Integers)a & holds) | ((Integers)b & ~holds));
}
INLINE Vector filled(float value) { return value - (Vector){0}; }

/* Every second lane of a and then of b. */
#ifdef __clang__
#define ALTERNATE(a, b, first) __builtin_shufflevector(a, b, EVERY_SECOND(first))
#else
#define ALTERNATE(a, b, first) __builtin_shuffle(a, b, (Integers){EVERY_SECOND(first)})
#endif

INLINE Vector pair_sums(Vector a, Vector b) { return ALTERNATE(a, b, 0) + ALTERNATE(a, b, 1); }

INLINE float total(Vector v) {
    UNROLLED for (int left = LANES; left > 1; left /= 2) v = pair_sums(v, v);
    return v[0];
}

INLINE float largest(Vector v) {
    UNROLLED for (int left = LANES; left > 1; left /= 2) v = larger(ALTERNATE(v, v, 0), ALTERNATE(v, v, 1));
    return v[0];
}

INLINE void transpose(Vector square[LANES]) {
    Vector next[LANES];
    UNROLLED for (int left = LANES; left > 1; left /= 2) {
        UNROLLED for (int i = 0; i < LANES; i += 2) {
            next[i / 2] = ALTERNATE(square[i], square[i + 1], 0);
            next[(i + LANES) / 2] = ALTERNATE(square[i], square[i + 1], 1);
        }
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = next[i];
    }
}

/* To about 2e-7, for x < 80: e^x = 2^n * e^r with |r| <= ln(2) / 2. Below e^-80 it is 0. A NaN stays one. */
INLINE Vector exponential(Vector x) {
    const float rounder = 0x1.8p23f; /* adding it leaves the nearest integer in the lowest bits */
    const Vector shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    const Vector r = x - n * 0.693359375f + n * 2.12194440e-4f;
    const float terms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
    Vector series = filled(1.f / 5040);
    UNROLLED for (int i = 0; i < 7; i++) series = series * r + terms[i];
    return where(x < -80.f, (Vector){0}, series * (Vector)(((Integers)shifted + 127) << 23));
}

/* Takes memory from a part's scratch. With a null scratch it only adds up the size. */
#define TAKE(scratch, Type, count) ((Type *)take(&(scratch), sizeof(Type) * (count)))

INLINE uintptr_t take(uintptr_t *scratch, long bytes) {
    const uintptr_t start = *scratch;
    *scratch += rounded_up(bytes, LINE_BYTES);
    return start;
}
