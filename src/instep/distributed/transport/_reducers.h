/* Element-wise reductions. Sources are folded in the order given, so ranks that give the same order get the same bits. */

#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* `out` may be one of the sources. There are at least two. */
typedef void Fold(char *out, const char *const *sources, int source_count, size_t length);

typedef struct {
    const char *dtype, *reduction;
    size_t item_bytes;
    Fold *fold;
} Reducer;

static inline float from_bfloat16(uint16_t half) {
    uint32_t bits = (uint32_t)half << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint16_t to_bfloat16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16; /* to nearest, ties to even */
}

#define SAME(x) (x)
#define COMBINE_sum(a, b) ((a) + (b))
/* A NaN wins, as in torch. */
#define COMBINE_min(a, b) ((a) < (b) || (a) != (a) ? (a) : (b))
#define COMBINE_max(a, b) ((a) > (b) || (a) != (a) ? (a) : (b))

/* A block stays in the first-level cache, and in the wider type, until every source has been added to it. */
enum { BLOCK = 512 };

/* Wider vectors where the processor has them, chosen when the module is loaded. The results are the same. */
#if defined(__x86_64__) && defined(__GLIBC__) && __has_attribute(target_clones)
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif

#define DEFINE_FOLD(reduction, dtype, Item, Wide, widen, narrow)                                              \
    VECTORISED                                                                                                \
    static void reduction##_##dtype(char *out, const char *const *sources, int source_count, size_t length) { \
        for (size_t start = 0; start < length; start += BLOCK) {                                              \
            size_t n = length - start < BLOCK ? length - start : BLOCK;                                       \
            Wide block[BLOCK];                                                                                \
            const Item *first = (const Item *)sources[0] + start, *next = (const Item *)sources[1] + start;   \
            for (size_t i = 0; i < n; i++) block[i] = COMBINE_##reduction(widen(first[i]), widen(next[i]));   \
            for (int source = 2; source < source_count; source++) {                                           \
                next = (const Item *)sources[source] + start;                                                 \
                for (size_t i = 0; i < n; i++) block[i] = COMBINE_##reduction(block[i], widen(next[i]));      \
            }                                                                                                 \
            for (size_t i = 0; i < n; i++) ((Item *)out)[start + i] = narrow(block[i]);                       \
        }                                                                                                     \
    }

#define FOR_EACH_DTYPE(X, reduction)                                    \
    X(reduction, float32, float, float, SAME, SAME)                     \
    X(reduction, float64, double, double, SAME, SAME)                   \
    X(reduction, bfloat16, uint16_t, float, from_bfloat16, to_bfloat16) \
    X(reduction, uint8, uint8_t, uint8_t, SAME, SAME)                   \
    X(reduction, int32, int32_t, int32_t, SAME, SAME)                   \
    X(reduction, int64, int64_t, int64_t, SAME, SAME)
#define FOR_EACH_REDUCER(X) FOR_EACH_DTYPE(X, sum) FOR_EACH_DTYPE(X, min) FOR_EACH_DTYPE(X, max)

FOR_EACH_REDUCER(DEFINE_FOLD)

#define DESCRIBE(reduction, dtype, Item, ...) {#dtype, #reduction, sizeof(Item), reduction##_##dtype},
static const Reducer REDUCERS[] = {FOR_EACH_REDUCER(DESCRIBE)};
enum { REDUCER_COUNT = sizeof REDUCERS / sizeof *REDUCERS };
