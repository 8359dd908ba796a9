/* Elementwise kernels that compute in the type T. Their operands are the result, and then a, b and c.
 *
 * A function's loop takes only adjacent values of type T. Any other operand passes through a small tile. */

#define DEFINE_LOOP(name, arity, value)                                                         \
    TARGET static void NAME(name##_loop)(char *const *p, const Size *step, Size rows, Size n) { \
        T *out = (T *)p[0];                                                                     \
        const T *as = (T *)p[1], *bs = (T *)p[LESSER(2, arity)], *cs = (T *)p[arity];           \
        const Size out_step = step[0], a_step = step[1];                                        \
        const Size b_step = step[LESSER(2, arity)], c_step = step[arity];                       \
        for (; rows--; out += out_step, as += a_step, bs += b_step, cs += c_step)               \
            INDEPENDENT for (Size i = 0; i < n; i++) {                                          \
                const T a = as[i], b = bs[i], c = cs[i];                                        \
                (void)b, (void)c;                                                               \
                out[i] = (value);                                                               \
            }                                                                                   \
    }
ANY_FUNCTIONS(DEFINE_LOOP)
OWN_FUNCTIONS(DEFINE_LOOP)
#undef DEFINE_LOOP

/* Runs `assignment` for each of rows x n values, which are at `t` in a tile and at `m` in memory. */
#define FOR_TILE(assignment)                                                       \
    if (across == 1 && down == n && width == n)                                    \
        INDEPENDENT for (Size t = 0, m = 0; t < rows * n; t++, m++) assignment;    \
    else if (n < 8 && rows > n)                                                    \
        for (Size j = 0; j < n; j++)                                               \
            for (Size i = 0, t = j, m = j * across; i < rows; i++, t += width, m += down) assignment; \
    else if (across == 1)                                                          \
        for (Size i = 0; i < rows; i++)                                            \
            INDEPENDENT for (Size j = 0, t = i * width, m = i * down; j < n; j++, t++, m++) assignment; \
    else if (across == 0)                                                          \
        for (Size i = 0; i < rows; i++)                                            \
            INDEPENDENT for (Size j = 0, t = i * width, m = i * down; j < n; j++, t++) assignment; \
    else                                                                           \
        for (Size i = 0; i < rows; i++)                                            \
            for (Size j = 0, t = i * width, m = i * down; j < n; j++, t++, m += across) assignment;

#define FOR_INTEGER_TYPES(CASE) \
    CASE(INT64, int64_t) CASE(INT32, int32_t) CASE(INT16, int16_t) CASE(INT8, int8_t) \
    CASE(UINT32, uint32_t) CASE(UINT16, uint16_t) CASE(UINT8, uint8_t)

TARGET static void NAME(load_tile)(T *tile, Size width, const char *memory, int dtype, Size down, Size across,
                                   Size rows, Size n) {
#ifdef WIDTH
    if (dtype == FLOAT32 && down == 1 && across >= 4 && rows % 4 == 0 && n % 8 == 0) {
        for (Size j = 0; j < n; j += 8)
            for (Size i = 0; i < rows; i += 4)
                NAME(transpose)(tile + i * width + j, width, (const float *)memory + j * across + i, across);
        return;
    }
#endif
#define READ(code, type) case code: { FOR_TILE(tile[t] = (T)((const type *)memory)[m]) } break;
    switch (dtype == BOOL ? UINT8 : dtype) { READ(FLOAT32, float) READ(FLOAT64, double) FOR_INTEGER_TYPES(READ) }
#undef READ
}

TARGET static void NAME(store_tile)(const T *tile, char *memory, int dtype, Size down, Size across, Size rows,
                                    Size n) {
    const Size width = n;
#define WRITE(code, type) case code: { FOR_TILE(((type *)memory)[m] = (type)(int64_t)tile[t]) } break;
    switch (dtype) {
        case FLOAT32: { FOR_TILE(((float *)memory)[m] = (float)tile[t]) } break;
        case FLOAT64: { FOR_TILE(((double *)memory)[m] = (double)tile[t]) } break;
        case BOOL: { FOR_TILE(((uint8_t *)memory)[m] = tile[t] != 0) } break;
        FOR_INTEGER_TYPES(WRITE)
    }
#undef WRITE
}
#undef FOR_TILE
#undef FOR_INTEGER_TYPES

TARGET static int NAME(map)(const Instruction *op, const Size *shape, char *const *p) {
    enum { TILE_SIZE = 512, TRANSPOSED_WIDTH = 32 };
    const Size n = shape[0], rows = shape[1];
    const int count = op->operands, narrow = n < 8; /* Narrow rows go to the loop as one long row. */
    int direct[4], all_direct = 1, transposed = 0;
    Size step[4];
    for (int o = 0; o < count; o++) {
        const int adjacent = (STRIDE(o, 0) == 1 || n == 1) && (!narrow || rows == 1 || STRIDE(o, 1) == n);
        all_direct &= direct[o] = adjacent && op->operand[o].dtype == DTYPE;
        transposed |= STRIDE(o, 0) > 1 && STRIDE(o, 1) == 1;
        step[o] = STRIDE(o, 1);
    }
    if (all_direct) {
        op->loop(p, step, narrow ? 1 : rows, narrow ? rows * n : n);
        return 0;
    }

    T tile[4][TILE_SIZE] __attribute__((aligned(64)));
    const Size widest = LESSER(n, transposed ? TRANSPOSED_WIDTH : TILE_SIZE), tallest = TILE_SIZE / widest;
    const int copying = op->loop == NAME(copy_loop);
    for (Size i = 0; i < rows; i += tallest)
        for (Size j = 0; j < n; j += widest) {
            const Size height = LESSER(tallest, rows - i), width = LESSER(widest, n - j);
            char *memory[4], *at[4];
            for (int o = 0; o < count; o++) {
                memory[o] = p[o] + (i * STRIDE(o, 1) + j * STRIDE(o, 0)) * op->operand[o].itemsize;
                at[o] = direct[o] ? memory[o] : (char *)tile[o];
                step[o] = direct[o] && rows > 1 ? STRIDE(o, 1) : width;
            }
            if (copying && direct[0] && !direct[1]) {
                NAME(load_tile)((T *)at[0], step[0], memory[1], op->operand[1].dtype, STRIDE(1, 1), STRIDE(1, 0), height, width);
                continue;
            }
            for (int o = 1; o < count; o++) {
                if (direct[o]) continue;
                if (STRIDE(o, 0) || STRIDE(o, 1))
                    NAME(load_tile)(tile[o], width, memory[o], op->operand[o].dtype, STRIDE(o, 1), STRIDE(o, 0), height, width);
                else if (i + j == 0) /* A single value fills its tile once. */
                    NAME(load_tile)(tile[o], 0, memory[o], op->operand[o].dtype, 0, 0, 1, height * width);
            }
            if (copying && step[1] == width && !direct[0])
                at[0] = at[1];
            else
                op->loop(at, step, narrow ? 1 : height, narrow ? height * width : width);
            if (!direct[0])
                NAME(store_tile)((T *)at[0], memory[0], op->operand[0].dtype, STRIDE(0, 1), STRIDE(0, 0), height, width);
        }
    return 0;
}

/* Fails unless every value is `setting[0]`. The operand is the values. */
static int NAME(expect)(const Instruction *op, const Size *n, char *const *p) {
    for (Size i = 0; i < n[0]; i++)
        if (((const T *)p[0])[i * STRIDE(0, 0)] != (T)op->setting[0]) return 1;
    return 0;
}

/* Writes setting[0], setting[0] + setting[1], and so on. The operand is the result. */
static int NAME(arange)(const Instruction *op, const Size *n, char *const *p) {
    for (Size i = 0; i < n[0]; i++) ((T *)p[0])[i * STRIDE(0, 0)] = (T)(op->setting[0] + i * op->setting[1]);
    return 0;
}
