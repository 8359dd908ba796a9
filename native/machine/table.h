/* The kernels that compute in the type T, and their table. kernels.h includes this once for each table. */
#ifdef WIDTH
#include "vectors.h"
#include "products.h"
#include "fused.h"
#endif
#include "maps.h"
#include "reductions.h"
#include "indexing.h"

/* A row gives the number of axes that a kernel handles, and the number of its operands. */
#define KERNEL(name, inner, operands) {#name, NAME(name), NULL, inner, operands},
#define FUNCTION(name, arity, value) {#name, NAME(map), NAME(name##_loop), 2, 1 + arity},
static const Entry NAME(table)[] = {
    ANY_FUNCTIONS(FUNCTION)
    OWN_FUNCTIONS(FUNCTION)
    KERNEL(expect, 1, 1)
    KERNEL(arange, 1, 1)
    KERNEL(sum, 2, 2)
    KERNEL(squares, 2, 2)
    KERNEL(product, 2, 2)
    KERNEL(largest, 2, 2)
    KERNEL(smallest, 2, 2)
    KERNEL(locate, 2, 2)
    KERNEL(scan, 2, 2)
    KERNEL(order, 2, 2)
    KERNEL(take, 2, 3)
    KERNEL(put, 2, 3)
    KERNEL(put_add, 2, 3)
#ifdef WIDTH
    KERNEL(outer_products, 3, 5)
    KERNEL(sparse_products, 3, 5)
    KERNEL(dot_products, 3, 5)
    KERNEL(layer_norm, 2, 6)
    KERNEL(layer_norm_slope, 2, 6)
    KERNEL(layer_norm_weight_slope, 2, 5)
    KERNEL(adam, 1, 7)
#endif
    {NULL},
};

#undef KERNEL
#undef FUNCTION
#undef NAME
#undef TARGET
#undef WIDTH
#undef EVEN
#undef ODD
