"""Each algorithm's loss, as its gradient with respect to the network's outputs.

The PyTorch losses in core/algorithms are the reference. Losses and metrics are means over rows.
"""

cimport numpy as cnp
from libc.math cimport M_PI, expf, fabsf, log, logf
from libc.stdint cimport int64_t

from native._arrays cimport ANY, floats, indexes, matrix, new_matrix, start, width_of

cnp.import_array()


cdef Py_ssize_t batch_rows(object outputs, str name) except -1:
    matrix(outputs, name, ANY, ANY)
    if outputs.size == 0:
        raise ValueError(f"{name} is empty")
    return len(outputs)


cdef inline float clamp(float x, float low, float high) noexcept nogil:
    return low if x < low else high if x > high else x


def dqn(q, action, reward, discount, weight, next_choice, next_target, priority):
    """Huber loss of q[action] against reward + discount * next_target[argmax next_choice], weighted.

    Writes each |error| to `priority`. Returns (gradient of q, loss, mean chosen q).
    """
    cdef Py_ssize_t i, j, best, n = batch_rows(q, "q"), width = width_of(q)
    cdef const float* value = <float*>start(q)
    cdef const int64_t* a = indexes(action, "action", n, 0, width)
    cdef const float* r = floats(reward, "reward", n)
    cdef const float* d = floats(discount, "discount", n)
    cdef const float* w = floats(weight, "weight", n)
    cdef const float* choice = matrix(next_choice, "next_choice", n, width)
    cdef const float* target = matrix(next_target, "next_target", n, width)
    cdef float* size = floats(priority, "priority", n, True)
    gradient = new_matrix(n, width)
    cdef float* g = <float*>start(gradient)
    cdef float error
    cdef double loss = 0, chosen = 0
    with nogil:
        for i in range(n):
            best = i * width
            for j in range(best + 1, best + width):
                best = j if choice[j] > choice[best] else best
            j = i * width + min(<size_t>a[i], <size_t>width - 1)  # `priority` may alias `action`
            error = value[j] - (r[i] + d[i] * target[best])
            size[i] = fabsf(error)
            loss += w[i] * (0.5 * error * error if size[i] < 1 else size[i] - 0.5)
            g[j] = w[i] * clamp(error, -1, 1) / n
            chosen += value[j]
    return gradient, loss / n, chosen / n


cdef struct Sums:
    double loss
    double entropy
    double kl
    double clipped


cdef inline float surrogate(float log_ratio, float advantage, float clip, Sums* sums) noexcept nogil:
    """Adds one row of PPO's clipped objective, and returns its slope in the log-probability."""
    cdef float ratio = expf(log_ratio)
    cdef float free = -advantage * ratio, held = -advantage * clamp(ratio, 1 - clip, 1 + clip)
    sums.loss += held if held > free else free
    sums.kl += ratio - 1 - log_ratio
    sums.clipped += fabsf(ratio - 1) > clip
    return 0 if held > free else free


def ppo_categorical(logits, action, log_prob, advantage, float clip, float entropy_bonus):
    """Returns (gradient of logits, policy loss, entropy, KL estimate, clipped share)."""
    cdef Py_ssize_t i, j, n = batch_rows(logits, "logits"), width = width_of(logits)
    cdef const float* x = <float*>start(logits)
    cdef const int64_t* a = indexes(action, "action", n, 0, width)
    cdef const float* old = floats(log_prob, "log_prob", n)
    cdef const float* adv = floats(advantage, "advantage", n)
    gradient = new_matrix(n, width)
    cdef float* g = <float*>start(gradient)
    cdef Sums sums = Sums(0, 0, 0, 0)
    cdef float top, total, shift, entropy, slope
    with nogil:
        for i in range(n):
            top, total, entropy = x[0], 0, 0
            for j in range(1, width):
                top = max(top, x[j])
            for j in range(width):
                g[j] = expf(x[j] - top)
                total += g[j]
            shift = top + logf(total)
            for j in range(width):
                g[j] /= total
                entropy -= g[j] * (x[j] - shift)
            sums.entropy += entropy
            slope = surrogate(x[a[i]] - shift - old[i], adv[i], clip, &sums)
            for j in range(width):
                g[j] *= (entropy_bonus * (x[j] - shift + entropy) - slope) / n
            g[a[i]] += slope / n
            x += width
            g += width
    return gradient, sums.loss / n, sums.entropy / n, sums.kl / n, sums.clipped / n


def ppo_gaussian(mean, log_std, action, log_prob, advantage, float clip, float entropy_bonus):
    """Returns (gradient of mean, gradient of log_std, policy loss, entropy, KL estimate, clipped share)."""
    cdef Py_ssize_t i, j, n = batch_rows(mean, "mean"), width = width_of(mean)
    cdef const float* mu = <float*>start(mean)
    cdef const float* log_sigma = matrix(log_std, "log_std", n, width)
    cdef const float* a = matrix(action, "action", n, width)
    cdef const float* old = floats(log_prob, "log_prob", n)
    cdef const float* adv = floats(advantage, "advantage", n)
    mean_gradient, log_std_gradient = new_matrix(n, width), new_matrix(n, width)
    cdef float* g_mu = <float*>start(mean_gradient)
    cdef float* g_sigma = <float*>start(log_std_gradient)
    cdef Sums sums = Sums(0, 0, 0, 0)
    cdef double log_density, constant = 0.5 * log(2 * M_PI)
    cdef float precision, z, slope
    with nogil:
        for i in range(n):
            log_density = 0
            for j in range(i * width, (i + 1) * width):
                precision = expf(-log_sigma[j])
                z = (a[j] - mu[j]) * precision
                log_density -= 0.5 * z * z + log_sigma[j] + constant
                sums.entropy += 0.5 + log_sigma[j] + constant
                g_mu[j], g_sigma[j] = z * precision, z * z - 1
            slope = surrogate(log_density - old[i], adv[i], clip, &sums)
            for j in range(i * width, (i + 1) * width):
                g_mu[j] *= slope / n
                g_sigma[j] = (slope * g_sigma[j] - entropy_bonus) / n
    return mean_gradient, log_std_gradient, sums.loss / n, sums.entropy / n, sums.kl / n, sums.clipped / n


def value_error(value, old_value, target, float clip, float scale):
    """The larger squared error of `value` [n, 1] and of it held within `clip` of `old_value`.

    Returns (gradient of scale * loss, loss). An infinite `clip` gives the plain squared error.
    """
    cdef Py_ssize_t i, n = batch_rows(value, "value")
    cdef const float* v = matrix(value, "value", n, 1)
    cdef const float* old = floats(old_value, "old_value", n)
    cdef const float* goal = floats(target, "target", n)
    gradient = new_matrix(n, 1)
    cdef float* g = <float*>start(gradient)
    cdef float free, held
    cdef double loss = 0
    with nogil:
        for i in range(n):
            free, held = v[i] - goal[i], clamp(v[i], old[i] - clip, old[i] + clip) - goal[i]
            if held * held > free * free:
                loss += held * held
            else:
                loss += free * free
                g[i] = 2 * scale * free / n
    return gradient, loss / n
