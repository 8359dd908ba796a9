"""Chooses actions from a network's outputs. The caller supplies the noise, so each kernel is pure."""

cimport numpy as cnp
from libc.math cimport M_PI, expf, isfinite, log, logf
from libc.stdint cimport int64_t

from native._arrays cimport ANY, floats, matrix, vector, width_of

cnp.import_array()


cdef const float* outputs(object array, str name, Py_ssize_t rows, Py_ssize_t width) except NULL:
    cdef const float* x = matrix(array, name, rows, width)
    cdef Py_ssize_t i
    if width_of(array) == 0:
        raise ValueError(f"{name} has no columns")
    for i in range(len(array) * width_of(array)):
        if not isfinite(x[i]):
            raise FloatingPointError(f"the network's {name} output holds NaN or infinity")
    return x


cdef inline Py_ssize_t largest(const float* x, Py_ssize_t n) noexcept nogil:
    cdef Py_ssize_t j, best = 0
    for j in range(1, n):
        best = j if x[j] > x[best] else best
    return best


def epsilon_greedy(q, double epsilon, uniforms, action):
    """action[i] = argmax q[i], or with probability `epsilon` any action. `uniforms`: float64 in [0, 1)."""
    cdef const float* x = outputs(q, "q", ANY, ANY)
    cdef Py_ssize_t i, n = len(q), width = width_of(q)
    cdef const double* u = <double*>vector(uniforms, "uniforms", cnp.NPY_FLOAT64, n)
    cdef int64_t* out = <int64_t*>vector(action, "action", cnp.NPY_INT64, n, True)
    for i in range(n):
        if 0 <= u[i] < epsilon:  # then u / epsilon is uniform again
            out[i] = min(<Py_ssize_t>(u[i] / epsilon * width), width - 1)
        else:
            out[i] = largest(x + i * width, width)


def categorical(logits, uniforms, action, log_prob):
    """Samples softmax(logits[i]) by inverting its distribution function at uniforms[i]."""
    cdef const float* x = outputs(logits, "logits", ANY, ANY)
    cdef Py_ssize_t i, j, n = len(logits), width = width_of(logits)
    cdef const double* u = <double*>vector(uniforms, "uniforms", cnp.NPY_FLOAT64, n)
    cdef int64_t* out = <int64_t*>vector(action, "action", cnp.NPY_INT64, n, True)
    cdef float* out_log_prob = floats(log_prob, "log_prob", n, True)
    cdef Py_ssize_t best, chosen
    cdef double total, mass
    for i in range(n):
        best = chosen = largest(x, width)
        total = 0
        for j in range(width):
            total += expf(x[j] - x[best])
        mass = u[i] * total
        for j in range(width):
            mass -= expf(x[j] - x[best])
            if mass < 0:
                chosen = j
                break
        out[i], out_log_prob[i] = chosen, x[chosen] - x[best] - logf(total)
        x += width


def gaussian(mean, log_std, normals, action, log_prob):
    """action = mean + exp(log_std) * normals, with its log-density summed over each row."""
    cdef const float* mu = outputs(mean, "mean", ANY, ANY)
    cdef Py_ssize_t i, j, n = len(mean), width = width_of(mean)
    cdef const float* log_sigma = outputs(log_std, "log_std", n, width)
    cdef const float* z = matrix(normals, "normals", n, width)
    cdef float* out = matrix(action, "action", n, width, True)
    cdef float* out_log_prob = floats(log_prob, "log_prob", n, True)
    cdef double total
    for i in range(n):
        total = -0.5 * log(2 * M_PI) * width
        for j in range(i * width, (i + 1) * width):
            out[j] = mu[j] + expf(log_sigma[j]) * z[j]
            total -= 0.5 * z[j] * z[j] + log_sigma[j]
        out_log_prob[i] = total
