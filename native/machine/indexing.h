/* Kernels that move values of type T to or from a table, at the places that an int64 index gives.
 *
 * Their operands are the values, the index and the table. An index must be below setting[0], or the kernel
 * fails. It moves through the table by setting[1] elements, on top of the table's own strides. */

#define DEFINE_INDEXED(name, assignment)                                                      \
    TARGET static int NAME(name)(const Instruction *op, const Size *shape, char *const *p) {  \
        const uint64_t limit = (uint64_t)op->setting[0];                                      \
        const Size n = shape[0], jump = (Size)op->setting[1];                                 \
        const Size value_step = STRIDE(0, 0), index_step = STRIDE(1, 0), table_step = STRIDE(2, 0); \
        for (Size j = 0; j < shape[1]; j++) {                                                 \
            T *values = (T *)p[0] + j * STRIDE(0, 1), *table = (T *)p[2] + j * STRIDE(2, 1);  \
            const int64_t *index = (const int64_t *)p[1] + j * STRIDE(1, 1);                  \
            if (index_step == 0 && value_step == 1 && table_step == 1) { /* a whole row */    \
                if ((uint64_t)index[0] >= limit) return 1;                                    \
                table += index[0] * jump;                                                     \
                INDEPENDENT for (Size i = 0; i < n; i++) {                                    \
                    T *value = values + i, *place = table + i;                                \
                    assignment;                                                               \
                }                                                                             \
                continue;                                                                     \
            }                                                                                 \
            for (Size i = 0; i < n; i++) {                                                    \
                if ((uint64_t)index[i * index_step] >= limit) return 1;                       \
                T *value = values + i * value_step;                                           \
                T *place = table + i * table_step + index[i * index_step] * jump;             \
                assignment;                                                                   \
            }                                                                                 \
        }                                                                                     \
        return 0;                                                                             \
    }
DEFINE_INDEXED(take, *value = *place)
DEFINE_INDEXED(put, *place = *value)
DEFINE_INDEXED(put_add, *place += *value)
#undef DEFINE_INDEXED
