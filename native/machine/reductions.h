/* Kernels that run along axis 0, for each place on axis 1. Their operands are the result and the values. */

/* `combine` folds a value b into a running result a, which starts at `first`. */
#define DEFINE_REDUCTION(name, first, combine, merge)                                            \
    ALWAYS_INLINE T NAME(name##_fold)(T a, T b) { return combine; }                              \
    ALWAYS_INLINE T NAME(name##_merge)(T a, T b) { return merge; }                               \
    /* Reduces `width` neighbouring columns at once, in registers. */                            \
    TARGET ALWAYS_INLINE void NAME(name##_columns)(T *restrict total, const T *x, Size n, Size along, int width) { \
        T part[32];                                                                              \
        for (int s = 0; s < width; s++) part[s] = first;                                         \
        for (Size i = 0; i < n; i++, x += along)                                                 \
                INDEPENDENT for (int s = 0; s < width; s++) part[s] = NAME(name##_fold)(part[s], x[s]); \
        for (int s = 0; s < width; s++) total[s] = part[s];                                      \
    }                                                                                            \
    TARGET static int NAME(name)(const Instruction *op, const Size *shape, char *const *p) {     \
        const Size n = shape[0], m = shape[1], along = STRIDE(1, 0), across = STRIDE(1, 1), apart = STRIDE(0, 1); \
        T *out = (T *)p[0], part[32];                                                            \
        const T *x = (const T *)p[1];                                                            \
        Size j = 0;                                                                              \
        if (across == 1 && apart == 1) {                                                         \
            for (; j + 32 <= m; j += 32) NAME(name##_columns)(out + j, x + j, n, along, 32);     \
            for (; j + 8 <= m; j += 8) NAME(name##_columns)(out + j, x + j, n, along, 8);        \
        }                                                                                        \
        if (along == 1 && n >= 32)                                                               \
            for (; j < m; j++) {                                                                 \
                NAME(name##_columns)(part, x + j * across, n / 32, 32, 32);                      \
                for (int s = 0; s < 16; s++) part[s] = NAME(name##_merge)(part[s], part[s + 16]); \
                for (int s = 0; s < 8; s++) part[s] = NAME(name##_merge)(part[s], part[s + 8]);  \
                for (int s = 0; s < 4; s++) part[s] = NAME(name##_merge)(part[s], part[s + 4]);  \
                T total = NAME(name##_merge)(NAME(name##_merge)(part[0], part[1]), NAME(name##_merge)(part[2], part[3])); \
                for (Size i = n & ~31; i < n; i++) total = NAME(name##_fold)(total, x[j * across + i]); \
                out[j * apart] = total;                                                          \
            }                                                                                    \
        for (; j + 8 <= m; j += 8) { /* Eight at a time keep the processor busy. */              \
            T total[8];                                                                          \
            UNROLL for (int s = 0; s < 8; s++) total[s] = first;                                 \
            for (Size i = 0; i < n; i++)                                                         \
                UNROLL for (int s = 0; s < 8; s++) total[s] = NAME(name##_fold)(total[s], x[(j + s) * across + i * along]); \
            UNROLL for (int s = 0; s < 8; s++) out[(j + s) * apart] = total[s];                  \
        }                                                                                        \
        for (; j < m; j++) {                                                                     \
            T total = first;                                                                     \
            for (Size i = 0; i < n; i++) total = NAME(name##_fold)(total, x[j * across + i * along]); \
            out[j * apart] = total;                                                              \
        }                                                                                        \
        return 0;                                                                                \
    }
#define LARGER ((a > b) | (a != a) ? a : b)
#define SMALLER ((a < b) | (a != a) ? a : b)
DEFINE_REDUCTION(sum, 0, a + b, a + b)
DEFINE_REDUCTION(squares, 0, a + b * b, a + b)
DEFINE_REDUCTION(product, 1, a * b, a * b)
DEFINE_REDUCTION(largest, LOWEST, LARGER, LARGER)
DEFINE_REDUCTION(smallest, HIGHEST, SMALLER, SMALLER)
#undef LARGER
#undef SMALLER
#undef DEFINE_REDUCTION

/* Whether a comes strictly before b. NaN counts as larger than everything. */
ALWAYS_INLINE int NAME(before)(T a, T b, int descending) {
    return descending ? (a > b) | ((a != a) & (b == b)) : (a < b) | ((b != b) & (a == a));
}

/* Writes, as int64, where the first of the largest values is, or with setting[0] the smallest. NaN always wins. */
TARGET static int NAME(locate)(const Instruction *op, const Size *n, char *const *p) {
    const Size along = STRIDE(1, 0);
    const int smallest = op->setting[0] != 0;
    for (Size j = 0; j < n[1]; j++) {
        const T *x = (const T *)p[1] + j * STRIDE(1, 1);
        T best = x[0];
        int64_t place = 0;
        for (Size i = 1; i < n[0]; i++) {
            const T value = x[i * along];
            const int better = (smallest ? !(value >= best) : !(value <= best)) & (best == best);
            place += (i - place) & -(int64_t)better; /* without a branch, which would be hard to predict */
            best = x[place * along];
        }
        ((int64_t *)p[0])[j * STRIDE(0, 1)] = place;
    }
    return 0;
}

/* Writes the running sum, or with setting[0] the running product. */
static int NAME(scan)(const Instruction *op, const Size *n, char *const *p) {
    const int multiply = op->setting[0] != 0;
    for (Size j = 0; j < n[1]; j++) {
        WIDE total = multiply;
        for (Size i = 0; i < n[0]; i++) {
            const T value = ((const T *)p[1])[j * STRIDE(1, 1) + i * STRIDE(1, 0)];
            total = multiply ? total * value : total + value;
            ((T *)p[0])[j * STRIDE(0, 1) + i * STRIDE(0, 0)] = (T)total;
        }
    }
    return 0;
}

/* Writes, as int64, the places of the values in ascending order, or with setting[0] in descending order.
 * It is Shell's sort. Equal values are ordered by their places, which makes it stable. */
static int NAME(order)(const Instruction *op, const Size *n, char *const *p) {
    const Size along = STRIDE(1, 0), apart = STRIDE(0, 0);
    const int descending = op->setting[0] != 0;
    for (Size j = 0; j < n[1]; j++) {
        const T *x = (const T *)p[1] + j * STRIDE(1, 1);
        int64_t *places = (int64_t *)p[0] + j * STRIDE(0, 1);
        for (Size i = 0; i < n[0]; i++) places[i * apart] = i;
        for (Size gap = n[0]; gap > 1;) {
            gap = gap < 8 ? 1 : (gap * 4 / 9) | 1;
            for (Size i = gap; i < n[0]; i++) {
                const int64_t moving = places[i * apart];
                Size k = i;
                for (; k >= gap; k -= gap) {
                    const int64_t other = places[(k - gap) * apart];
                    const T a = x[moving * along], b = x[other * along];
                    if (!NAME(before)(a, b, descending) && (NAME(before)(b, a, descending) || other < moving)) break;
                    places[k * apart] = other;
                }
                places[k * apart] = moving;
            }
        }
    }
    return 0;
}
