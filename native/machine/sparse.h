/* A product that skips the zeros of A, which after a ReLU are half of it or more. products.h includes this.
 *
 * It adds the same terms in the same order as the dense product, so the choice between them changes no result.
 * It is for AVX2 and AVX-512. */

#include <immintrin.h>

#define COLUMNS (8 * WIDTH)
#define STRETCH (512 / WIDTH) /* STRETCH x COLUMNS of B stay in the first cache. */

/* Sets a bit for each of a vector's values that is not 0. */
TARGET ALWAYS_INLINE uint64_t NAME(nonzero_lanes)(VEC v) {
#if WIDTH == 8
    return _mm256_movemask_ps((VEC)(v != 0));
#else
    return _mm512_cmp_ps_mask(v, (VEC){0}, _CMP_NEQ_UQ);
#endif
}

/* Sets a bit for each of `count` adjacent values that is not 0. */
TARGET ALWAYS_INLINE uint64_t NAME(nonzeros)(const float *a, Size count) {
    uint64_t bits = 0;
    Size d = 0;
    for (; d + WIDTH <= count; d += WIDTH) bits |= NAME(nonzero_lanes)(LOAD(a + d)) << d;
    for (; d < count; d++) bits |= (uint64_t)(a[d] != 0) << d;
    return bits;
}

TARGET ALWAYS_INLINE int NAME(all_finite)(const float *x, Size count) {
    NAME(Mask) found = {0};
    for (Size i = 0; i < count; i += WIDTH) found |= ((NAME(Mask))LOAD(x + i) & 0x7f800000) == 0x7f800000;
    return !NAME(nonzero_lanes)((VEC)found);
}

/* Computes `rows` rows of C from row i, in its first `n` columns, which are a multiple of COLUMNS.
 * Returns 0, having written nothing, if A has too few zeros for that to pay. */
TARGET static int NAME(sparse_rows)(const Result *to, Size i, Size rows, Size n, const float *a, Size down, Size along,
                                    const float *b, Size b_along, Size b_across, Size k) {
    float panel[STRETCH * COLUMNS] __attribute__((aligned(64))), partial[SPARSE_ROWS * COLUMNS] __attribute__((aligned(64)));
    float turned[SPARSE_ROWS * (DEPTH + 16)] __attribute__((aligned(64)));
    uint64_t bits[DEPTH / STRETCH][SPARSE_ROWS];
    if (along != 1) {
        const Size apart = (k + 15) / 16 * 16 | 16;
        for (Size d = 0; d < k; d += WIDTH)
            NAME(pack_columns)(turned + d, apart, a + d * along, down, along, rows, LESSER(WIDTH, k - d));
        a = turned, down = apart;
    }
    Size count = 0;
    for (Size r = 0; r < rows; r++)
        for (Size d = 0; d < k; d += STRETCH)
            count += __builtin_popcountll(bits[d / STRETCH][r] = NAME(nonzeros)(a + r * down + d, LESSER(STRETCH, k - d)));
    if (count > 0.62 * rows * k) return 0; /* From there on, the dense product is faster. */

    for (Size j = 0; j < n; j += COLUMNS)
        for (Size d = 0; d < k; d += STRETCH) {
            const Size depth = LESSER(STRETCH, k - d);
            NAME(pack)(panel, COLUMNS, b + d * b_along + j * b_across, b_along, b_across, depth, COLUMNS);
            /* Zero times infinity or NaN is NaN, so then nothing can be skipped. */
            const uint64_t always = NAME(all_finite)(panel, depth * COLUMNS) ? 0 : ~(uint64_t)0 >> (64 - depth);
            for (Size r = 0; r < rows; r++) {
#define EACH UNROLL for (int v = 0; v < 8; v++)
                VEC sum[8];
                const float *row = a + r * down + d;
                EACH sum[v] = (VEC){0};
                if (d) EACH sum[v] = LOAD(partial + r * COLUMNS + v * WIDTH);
                for (uint64_t left = bits[d / STRETCH][r] | always; left; left &= left - 1) {
                    const Size place = __builtin_ctzll(left);
                    const float *column = panel + place * COLUMNS;
                    __asm__("" : "+r"(column)); /* An address with an index would cost each load more. */
                    EACH sum[v] += row[place] * LOAD(column + v * WIDTH);
                }
                if (d + depth < k) {
                    EACH STORE(partial + r * COLUMNS + v * WIDTH, sum[v]);
                    continue;
                }
                float *c = to->c + (i + r) * to->c_down + j;
                if (to->addend) EACH sum[v] += LOAD(to->addend + (i + r) * to->addend_down + j + v * WIDTH);
                if (to->rectified) EACH sum[v] = ZERO_WHERE(sum[v] < 0, sum[v]);
                if (to->gate) EACH sum[v] = ZERO_WHERE(LOAD(to->gate + (i + r) * to->gate_down + j + v * WIDTH) <= 0, sum[v]);
                EACH STORE(c + v * WIDTH, sum[v]);
#undef EACH
            }
        }
    return 1;
}
