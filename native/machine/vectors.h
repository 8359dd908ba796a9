/* Vectors of WIDTH floats, for the kernels that a compiler would not vectorise well by itself. */

#ifndef VECTORS_ONCE
#define VECTORS_ONCE
#define VEC NAME(Vector)
#define LOAD(address) (*(const VEC *)(address))
#define STORE(address, value) (*(VEC *)(address) = (value))
#define ZERO_WHERE(mask, value) ((VEC)((NAME(Mask))(value) & ~(mask)))
#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (int32_t __attribute__((vector_size(sizeof(a))))){__VA_ARGS__})
#endif
typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
typedef int32_t FourFlags __attribute__((vector_size(16)));
typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));
#endif

typedef float VEC __attribute__((vector_size(4 * WIDTH), aligned(4), may_alias));
typedef int32_t NAME(Mask) __attribute__((vector_size(4 * WIDTH)));

/* Adds up a vector's sets of four floats. */
TARGET ALWAYS_INLINE Four NAME(folded)(VEC v) {
    const union { VEC whole; Four part[WIDTH / 4]; } both = {v};
    Four total = both.part[0];
    UNROLL for (int s = 1; s < WIDTH / 4; s++) total += both.part[s];
    return total;
}

TARGET ALWAYS_INLINE float NAME(total)(VEC v) {
    const Four four = NAME(folded)(v), two = four + SHUFFLE(four, four, 2, 3, 2, 3);
    return two[0] + two[1];
}

/* Returns the total of each of four vectors. It shuffles within sets of four floats, which is cheapest. */
TARGET ALWAYS_INLINE Four NAME(totals)(const VEC *v) {
    const VEC first = SHUFFLE(v[0], v[1], EVEN) + SHUFFLE(v[0], v[1], ODD);
    const VEC second = SHUFFLE(v[2], v[3], EVEN) + SHUFFLE(v[2], v[3], ODD);
    return NAME(folded)(SHUFFLE(first, second, EVEN) + SHUFFLE(first, second, ODD));
}

/* Writes 4 rows of 8 floats from 8 rows of 4, which must start at least 4 floats apart. */
TARGET ALWAYS_INLINE void NAME(transpose)(float *to, Size to_down, const float *from, Size from_down) {
    Eight row[4], pair[4];
    UNROLL for (int r = 0; r < 4; r++) {
        /* The halves that are left out lie between the rows, so they can be read. */
        const Eight low = *(const Eight *)(from + r * from_down), high = *(const Eight *)(from + (r + 4) * from_down - 4);
        row[r] = SHUFFLE(low, high, 0, 1, 2, 3, 12, 13, 14, 15);
    }
    UNROLL for (int r = 0; r < 4; r += 2) {
        pair[r] = SHUFFLE(row[r], row[r + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        pair[r + 1] = SHUFFLE(row[r], row[r + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
    UNROLL for (int r = 0; r < 2; r++) {
        *(Eight *)(to + 2 * r * to_down) = SHUFFLE(pair[r], pair[r + 2], 0, 1, 8, 9, 4, 5, 12, 13);
        *(Eight *)(to + (2 * r + 1) * to_down) = SHUFFLE(pair[r], pair[r + 2], 2, 3, 10, 11, 6, 7, 14, 15);
    }
}
