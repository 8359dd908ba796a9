/* Compiles the kernels for int64, for float64, and for float32 once for each instruction set.
 * The set is chosen at run time, so one build serves every processor. */
#include "instruction.h"
#include "functions.h"

#define T int64_t
#define WIDE int64_t /* the type of a running total */
#define DTYPE INT64
#define LOWEST INT64_MIN
#define HIGHEST INT64_MAX
#define OWN_FUNCTIONS INTEGER_FUNCTIONS
#define NAME(x) x##_int64
#define TARGET
#include "table.h"
#undef T
#undef WIDE
#undef DTYPE
#undef LOWEST
#undef HIGHEST
#undef OWN_FUNCTIONS

#define T double
#define WIDE double
#define DTYPE FLOAT64
#define LOWEST -INFINITY
#define HIGHEST INFINITY
#define OWN_FUNCTIONS REAL_FUNCTIONS
#define REAL(function) function
#define NAME(x) x##_float64
#define TARGET
#include "table.h"
#undef T
#undef DTYPE
#undef REAL

#define T float
#define DTYPE FLOAT32
#define REAL(function) function##_float

/* The baseline is SSE2 on x86-64, and NEON on arm64. EVEN and ODD pick from each four floats of two vectors. */
#define NAME(x) x##_baseline
#define TARGET
#define WIDTH 4
#define EVEN 0, 2, 4, 6
#define ODD 1, 3, 5, 7
#include "table.h"

#if defined(__x86_64__)
#define NAME(x) x##_avx2
#define TARGET __attribute__((target("avx2,fma")))
#define WIDTH 8
#define EVEN 0, 2, 8, 10, 4, 6, 12, 14
#define ODD 1, 3, 9, 11, 5, 7, 13, 15
#include "table.h"

#define NAME(x) x##_avx512
#define TARGET __attribute__((target("avx512f,avx2,fma")))
#define WIDTH 16
#define EVEN 0, 2, 16, 18, 4, 6, 20, 22, 8, 10, 24, 26, 12, 14, 28, 30
#define ODD 1, 3, 17, 19, 5, 7, 21, 23, 9, 11, 25, 27, 13, 15, 29, 31
#include "table.h"
#endif
#undef T

typedef struct {
    const char *name;
    const Entry *table;
    int width;
} InstructionSet;

/* Fills `found` with the sets that this processor can run, slowest first. Returns how many. */
static int supported_sets(InstructionSet found[3]) {
    int count = 0;
    found[count++] = (InstructionSet){"baseline", table_baseline, 4};
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        found[count++] = (InstructionSet){"avx2", table_avx2, 8};
        if (__builtin_cpu_supports("avx512f")) found[count++] = (InstructionSet){"avx512", table_avx512, 16};
    }
#endif
    return count;
}
