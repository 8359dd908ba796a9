/* One instruction: a kernel, the shape that it ranges over, and its operands.
 *
 * Every operand has a stride for every axis of that shape, so a stride of 0 broadcasts an input or reduces to
 * an output. Axis 0 is the innermost. A kernel handles the first few axes, and the machine loops over the rest. */
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { AXES = 8, OPERANDS = 7, SETTINGS = 6 };
enum { FLOAT32, FLOAT64, INT64, INT32, INT16, INT8, UINT32, UINT16, UINT8, BOOL };

typedef ptrdiff_t Size;

typedef struct {
    char *data;
    int32_t dtype, itemsize;
    int32_t stride[AXES]; /* in elements */
} Operand;

typedef struct Instruction Instruction;

/* Computes the inner axes, whose sizes are `n`, on the operands at `p`. Returns 0, or 1 if a check failed. */
typedef int (*Kernel)(const Instruction *op, const Size *n, char *const *p);

/* Applies an elementwise function to `rows` rows of `n` adjacent values. `step` has each operand's row stride. */
typedef void (*Loop)(char *const *p, const Size *step, Size rows, Size n);

struct Instruction {
    Kernel kernel;
    Loop loop;                     /* for an elementwise kernel */
    int32_t axes, inner, operands; /* `inner` is the number of axes that the kernel handles */
    int32_t split, parts;          /* the axis that threads share, and into how many parts it is cut */
    Size shape[AXES];
    double setting[SETTINGS];
    Operand operand[OPERANDS];
};

/* A row of a table of kernels. */
typedef struct {
    const char *name;
    Kernel kernel;
    Loop loop;
    int inner, operands;
} Entry;

#define STRIDE(operand_, axis) ((Size)op->operand[operand_].stride[axis])
#define ALWAYS_INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define LESSER(a, b) ((a) < (b) ? (a) : (b))

/* Says that a loop's output is either apart from its inputs or exactly one of them. */
#if defined(__clang__)
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif
