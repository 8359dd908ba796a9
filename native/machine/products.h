/* Matrix products in float32: C = finish(A B + addend), over the axes n (of B and C), m (of A and C) and k.
 *
 * The operands are C, A, B, the addend and the gate. Any of them may have any strides, and C may be the addend.
 * setting[0] says whether there is an addend, and setting[1] how a sum is finished. */

#ifndef PRODUCTS_ONCE
#define PRODUCTS_ONCE
enum { PLAIN, RECTIFIED, GATED }; /* as it is; at least 0; 0 where the gate is at most 0 */
enum { DEPTH = 256, BLOCK = 1 << 16 }; /* the most of k in one pass, and the floats of A to keep in cache */
enum { SPARSE_ROWS = 256 };            /* the most of m in one pass that skips zeros */

/* Where a block of sums goes. */
typedef struct {
    float *c;
    const float *addend, *gate; /* Either may be NULL. */
    Size c_down, c_across, addend_down, addend_across, gate_down, gate_across;
    int rectified;
} Result;

ALWAYS_INLINE Result result_of(const Instruction *op, char *const *p) {
    return (Result){
        (float *)p[0], op->setting[0] ? (float *)p[3] : NULL, op->setting[1] == GATED ? (float *)p[4] : NULL,
        STRIDE(0, 1), STRIDE(0, 0), STRIDE(3, 1), STRIDE(3, 0), STRIDE(4, 1), STRIDE(4, 0),
        op->setting[1] == RECTIFIED,
    };
}

/* It has no branch, which would be hard to predict. */
ALWAYS_INLINE float zero_if(int condition, float x) { return from_bits(bits_of(x) & ((uint32_t)condition - 1)); }

ALWAYS_INLINE void finish_one(const Result *to, Size i, Size j, float sum) {
    if (to->addend) sum += to->addend[i * to->addend_down + j * to->addend_across];
    if (to->rectified) sum = zero_if(sum < 0, sum);
    if (to->gate) sum = zero_if(to->gate[i * to->gate_down + j * to->gate_across] <= 0, sum);
    to->c[i * to->c_down + j * to->c_across] = sum;
}
#endif

/* Finishes a tile's sums where whole vectors will not do: at the edge of C, or if its columns are not adjacent. */
TARGET static void NAME(finish_edge)(const Result *result, Size i, Size j, Size rows, Size width, float sum[8][2 * WIDTH]) {
    const Result to = *result;
#define EACH(statement)                                                        \
    if (width >= 4)                                                            \
        for (Size r = 0; r < rows; r++) {                                      \
            Size s = 0;                                                        \
            for (Size end = 4; end <= width; end += 4) {                       \
                statement, s++, statement, s++, statement, s++, statement, s++; \
            }                                                                  \
            for (; s < width; s++) statement;                                  \
        }                                                                      \
    else                                                                       \
        for (Size s = 0; s < width; s++)                                       \
            for (Size r = 0; r < rows; r++) statement;
    if (to.addend) { EACH(sum[r][s] += to.addend[(i + r) * to.addend_down + (j + s) * to.addend_across]) }
    if (to.rectified) { EACH(sum[r][s] = zero_if(sum[r][s] < 0, sum[r][s])) }
    if (to.gate) { EACH(sum[r][s] = zero_if(to.gate[(i + r) * to.gate_down + (j + s) * to.gate_across] <= 0, sum[r][s])) }
    EACH(to.c[(i + r) * to.c_down + (j + s) * to.c_across] = sum[r][s])
#undef EACH
}

/* Computes `rows` rows of C from row i, and `vectors` vectors of columns from column j, of which `width` columns
 * are real. `rows` and `vectors` are constants at each call, so the sums live in registers. */
TARGET ALWAYS_INLINE void NAME(tile)(const Result *to, Size i, Size j, Size width, int whole, const float *a, Size a_down,
                                     Size a_along, const float *b, Size b_along, Size k, int rows, int vectors) {
    VEC sum[8][2];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) sum[r][v] = (VEC){0};
    for (; k; k--, a += a_along, b += b_along) {
        VEC column[2];
        UNROLL for (int v = 0; v < vectors; v++) column[v] = LOAD(b + v * WIDTH);
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < vectors; v++) sum[r][v] += a[r * a_down] * column[v];
    }
#define EACH UNROLL for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < vectors; v++)
    if (whole) {
        const Size c_down = to->c_down, addend_down = to->addend_down, gate_down = to->gate_down;
        float *c = to->c + i * c_down + j;
        if (to->addend) EACH sum[r][v] += LOAD(to->addend + (i + r) * addend_down + j + v * WIDTH);
        if (to->rectified) EACH sum[r][v] = ZERO_WHERE(sum[r][v] < 0, sum[r][v]);
        if (to->gate) EACH sum[r][v] = ZERO_WHERE(LOAD(to->gate + (i + r) * gate_down + j + v * WIDTH) <= 0, sum[r][v]);
        EACH STORE(c + r * c_down + v * WIDTH, sum[r][v]);
        return;
    }
    float spilled[8][2 * WIDTH];
    EACH STORE(&spilled[r][v * WIDTH], sum[r][v]);
#undef EACH
    NAME(finish_edge)(to, i, j, rows, width, spilled);
}

/* Computes rows i to `end` of one panel of columns, a tile at a time. */
#define DEFINE_PANEL(name, most_rows, vectors)                                                                       \
    TARGET static void NAME(name)(const Result *to, Size i, Size end, Size j, Size width, int whole, const float *a, \
                                  Size down, Size along, const float *b, Size b_along, Size k) {                     \
        for (; i + most_rows <= end && (vectors == 1 || end - i != 8); i += most_rows)                               \
            NAME(tile)(to, i, j, width, whole, a + i * down, down, along, b, b_along, k, most_rows, vectors);        \
        for (; i + 4 <= end; i += 4) NAME(tile)(to, i, j, width, whole, a + i * down, down, along, b, b_along, k, 4, vectors); \
        for (; i + 2 <= end; i += 2) NAME(tile)(to, i, j, width, whole, a + i * down, down, along, b, b_along, k, 2, vectors); \
        if (i < end) NAME(tile)(to, i, j, width, whole, a + i * down, down, along, b, b_along, k, 1, vectors);       \
    }
DEFINE_PANEL(wide_panel, 6, 2)
DEFINE_PANEL(narrow_panel, 8, 1)
#undef DEFINE_PANEL

/* Copies k rows of `width` values to rows of adjacent values that start `apart` floats apart. */
TARGET ALWAYS_INLINE void NAME(pack_columns)(float *to, Size apart, const float *b, Size along, Size across, Size k, Size width) {
    const Size blocked_k = along == 1 && across >= 4 ? k & ~3 : 0, blocked_width = width & ~7;
    for (Size s = 0; s < blocked_width; s += 8)
        for (Size d = 0; d < blocked_k; d += 4) NAME(transpose)(to + d * apart + s, apart, b + s * across + d, across);
    for (Size s = blocked_k == k ? blocked_width : 0; s < width; s++)
        for (Size d = s < blocked_width ? blocked_k : 0; d < k; d++) to[d * apart + s] = b[d * along + s * across];
}

/* Copies k rows of `width` columns of B to a panel of `padded` adjacent columns, and fills it up with zeros. */
TARGET static void NAME(pack)(float *panel, Size padded, const float *b, Size along, Size across, Size k, Size width) {
    if (across == 1 && width == padded) {
        for (Size d = 0; d < k; d++)
            for (Size s = 0; s < padded; s += WIDTH) STORE(panel + d * padded + s, LOAD(b + d * along + s));
        return;
    }
    if (width < padded) memset(panel, 0, k * padded * sizeof(float));
    NAME(pack_columns)(panel, padded, b, along, across, k, width);
}

#if WIDTH >= 8
#include "sparse.h"
#endif

/* The product as a sum of outer products, with vectors along n. */
TARGET static int NAME(by_panels)(const Instruction *op, const Size *shape, char *const *p, int sparse) {
    const Size n = shape[0], m = shape[1], k = shape[2], along = STRIDE(2, 2), across = STRIDE(2, 0);
    const Result last = result_of(op, p);
    float panel[DEPTH * 2 * WIDTH] __attribute__((aligned(64)));
    for (Size d = 0; d < k; d += DEPTH) {
        const Size depth = LESSER(DEPTH, k - d), height = sparse ? SPARSE_ROWS : m * depth <= BLOCK ? m : BLOCK / depth / 24 * 24;
        Result to = last;
        if (d) to.addend = to.c, to.addend_down = to.c_down, to.addend_across = to.c_across;
        if (d + depth < k) to.gate = NULL, to.rectified = 0;
        const int adjacent = to.c_across == 1 && (!to.addend || to.addend_across == 1) && (!to.gate || to.gate_across == 1);
        const float *a = (const float *)p[1] + d * STRIDE(1, 2);
        for (Size i = 0; i < m; i += height) {
            const Size end = LESSER(i + height, m);
            Size j = 0;
#if WIDTH >= 8
            if (sparse && adjacent && n >= COLUMNS &&
                NAME(sparse_rows)(&to, i, end - i, n / COLUMNS * COLUMNS, a + i * STRIDE(1, 1), STRIDE(1, 1),
                                  STRIDE(1, 2), (const float *)p[2] + d * along, along, across, depth))
                j = n / COLUMNS * COLUMNS;
#endif
            for (; j < n; j += 2 * WIDTH) {
                const Size width = LESSER(2 * WIDTH, n - j), padded = width > WIDTH ? 2 * WIDTH : WIDTH;
                const float *b = (const float *)p[2] + d * along + j * across;
                /* Rows that lie far apart would crowd a few sets of the cache. */
                const int packed = across != 1 || width < padded || (m > 18 && depth * along > 4096);
                if (packed) NAME(pack)(panel, padded, b, along, across, depth, width);
                (width > WIDTH ? NAME(wide_panel) : NAME(narrow_panel))(
                    &to, i, end, j, width, adjacent && width == padded, a, STRIDE(1, 1), STRIDE(1, 2),
                    packed ? panel : b, packed ? padded : along, depth);
            }
        }
    }
    return 0;
}

TARGET static int NAME(outer_products)(const Instruction *op, const Size *shape, char *const *p) {
    return NAME(by_panels)(op, shape, p, 0);
}

/* The same, for an A that may be largely zeros. */
TARGET static int NAME(sparse_products)(const Instruction *op, const Size *shape, char *const *p) {
    return NAME(by_panels)(op, shape, p, 1);
}

/* Computes `columns` columns of C from column j, four rows at a time. `columns` is a constant at each call. */
TARGET ALWAYS_INLINE void NAME(dots)(const Result *to, Size j, const float *a, Size a_down, const float *b, Size b_across,
                                     Size m, Size k, int columns) {
    const int adjacent = to->c_down == 1 && (!to->addend || to->addend_down == 1) && !to->gate;
    for (Size i = 0; i < m; i += 4) {
        const float *left[4]; /* Past the edge, the last row is repeated. */
        VEC sum[3][4];
        UNROLL for (int r = 0; r < 4; r++) left[r] = a + LESSER(i + r, m - 1) * a_down;
        UNROLL for (int s = 0; s < 4 * columns; s++) sum[s / 4][s % 4] = (VEC){0};
        Size d = 0;
        for (; d + WIDTH <= k; d += WIDTH)
            UNROLL for (int r = 0; r < 4; r++)
                UNROLL for (int c = 0; c < columns; c++) sum[c][r] += LOAD(left[r] + d) * LOAD(b + (j + c) * b_across + d);
        UNROLL for (int c = 0; c < columns; c++) {
            Four totals = NAME(totals)(sum[c]);
            for (Size e = d; e < k; e++)
                totals += (Four){left[0][e], left[1][e], left[2][e], left[3][e]} * b[(j + c) * b_across + e];
            if (adjacent && i + 4 <= m) {
                if (to->addend) totals += *(const Four *)(to->addend + i + (j + c) * to->addend_across);
                if (to->rectified) totals = (Four)((FourFlags)totals & ~(totals < 0));
                *(Four *)(to->c + i + (j + c) * to->c_across) = totals;
                continue;
            }
            UNROLL for (int r = 0; r < 4; r++)
                if (i + r < m) finish_one(to, i + r, j + c, totals[r]);
        }
    }
}

/* The product as dot products, with vectors along k, for a narrow n. A and B must both be adjacent along k. */
TARGET static int NAME(dot_products)(const Instruction *op, const Size *shape, char *const *p) {
    const Size n = shape[0], m = shape[1], k = shape[2];
    const Result to = result_of(op, p);
    const float *a = (const float *)p[1], *b = (const float *)p[2];
    Size j = 0;
    for (; j + 3 <= n && n - j != 4; j += 3) NAME(dots)(&to, j, a, STRIDE(1, 1), b, STRIDE(2, 0), m, k, 3);
    for (; j + 2 <= n; j += 2) NAME(dots)(&to, j, a, STRIDE(1, 1), b, STRIDE(2, 0), m, k, 2);
    if (j < n) NAME(dots)(&to, j, a, STRIDE(1, 1), b, STRIDE(2, 0), m, k, 1);
    return 0;
}
