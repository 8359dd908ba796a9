"""Matrix products, and attention."""

import math
from typing import Any

import numpy as np

from repertory.core.programs.instructions import PRODUCT, Finish
from repertory.core.programs.operations.layers import safe_softmax, softmax_backward
from repertory.core.programs.operations.table import operation
from repertory.core.programs.program import UntraceableError
from repertory.core.programs.values import Value, broadcast_shape


def matmul(a: Value, b: Value, addend: Value | None = None, order: list[int] | None = None) -> Value:
    """Returns `a @ b + addend`, over any leading axes. `order` says how the result lies in memory."""
    left, right = a.T.unsqueeze(-1), b.unsqueeze(-2)  # Both are now [..., k, m, n].
    *batches, k, m, n = broadcast_shape([left, right])
    if a.dtype != "float32" or k == 0:
        terms = left * right
        product = terms.sum(-3).select(-3, 0)
        return product if addend is None else product + addend
    builder = a.builder
    result = builder.empty((*batches, m, n), order=order)
    unused = builder.constant(0, "float32")
    added = unused if addend is None else addend.expand(result.shape).unsqueeze(-3)
    builder.emit(
        PRODUCT,
        "float32",
        [result.unsqueeze(-3), left, right, added, unused],
        addend is not None,
        Finish.PLAIN,
    )
    return result


@operation("mm", "bmm")
def _mm(a: Value, b: Value) -> Value:
    return matmul(a, b)


@operation("addmm", "baddbmm")
def _addmm(addend: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    return matmul(a * alpha, b, addend * beta if beta else None)


operation("mv")(lambda a, b: matmul(a, b.unsqueeze(1)))
operation("addmv")(lambda addend, a, b, **factors: _addmm(addend.unsqueeze(-1), a, b.unsqueeze(1), **factors))
operation("dot")(lambda a, b: (a * b).sum(0))

# Attention keeps its weights with the keys outermost, so that a softmax runs along whole vectors of queries.
_KEYS_FIRST = [3, 0, 1, 2]


def _attention_weights(
    query: Value, key: Value, causal: bool, mask: Value | None, scale: float | None
) -> tuple[Value, float]:
    """Returns the weights [batch, heads, queries, keys], and the factor by which the scores were scaled."""
    if query.shape[1] != key.shape[1]:
        raise UntraceableError("grouped heads")
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = matmul(query, key.T, order=_KEYS_FIRST)
    scores = scores * scale if mask is None else scores.apply("multiply_add", scale, mask)
    if causal:
        scores = scores + query.builder.constant(
            np.where(np.tri(query.shape[-2], key.shape[-2]), 0, -np.inf), query.dtype
        )
    return safe_softmax(scores, -1), scale


@operation("_scaled_dot_product_flash_attention_for_cpu", takes_result=True)
def _attention(
    result: Value,
    query: Value,
    key: Value,
    value: Value,
    dropout: float = 0,
    causal: bool = False,
    **options: Any,
) -> tuple[Value, None]:
    weights, _ = _attention_weights(query, key, causal, options.get("attn_mask"), options.get("scale"))
    return matmul(weights, value, order=result.order), None  # Only the backward pass would read the second.


@operation("_scaled_dot_product_flash_attention_for_cpu_backward", takes_result=True)
def _attention_backward(
    result: Value, gradient: Value, query: Value, key: Value, value: Value, *more: Any, **options: Any
) -> tuple[Value, ...]:
    *_, causal = more
    weights, scale = _attention_weights(query, key, causal, options.get("attn_mask"), options.get("scale"))
    scores = softmax_backward(matmul(gradient, value.T, order=_KEYS_FIRST), weights, -1) * scale
    pairs = ((scores, key), (scores.T, query), (weights.T, gradient))
    return tuple(matmul(a, b, order=result.order) for a, b in pairs)
