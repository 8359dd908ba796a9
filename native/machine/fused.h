/* Float32 kernels that do the work of many elementwise ones in one pass. Axis 0 must be adjacent values. */

/* Runs `vectors` on the whole vectors of a row of n, and `singles` on the values that remain. */
#define ALONG_ROW(vectors, singles)                     \
    do {                                                \
        Size i = 0;                                     \
        for (; i + WIDTH <= n; i += WIDTH) vectors;     \
        for (; i < n; i++) singles;                     \
    } while (0)
#define ROW(operand) ((float *)p[operand] + j * STRIDE(operand, 1))

/* Operands: the result, each row's mean, 1 over its deviation, the values, the weight and the bias.
 * setting[0] is added to the variance. */
TARGET static int NAME(layer_norm)(const Instruction *op, const Size *shape, char *const *p) {
    enum { TOGETHER = 8 }; /* A row's passes wait for each other, so each pass is made over several rows. */
    const Size n = shape[0];
    const float share = 1.0f / n, eps = op->setting[0];
    for (Size first = 0; first < shape[1]; first += TOGETHER) {
        const Size end = LESSER(first + TOGETHER, shape[1]);
        for (Size j = first; j < end; j++) {
            const float *x = ROW(3);
            VEC sums = {0};
            float sum = 0;
            ALONG_ROW(sums += LOAD(x + i), sum += x[i]);
            *ROW(1) = (sum + NAME(total)(sums)) / n;
        }
        for (Size j = first; j < end; j++) {
            const float *x = ROW(3), mean = *ROW(1);
            VEC sums = {0};
            float sum = 0;
            ALONG_ROW(sums += (LOAD(x + i) - mean) * (LOAD(x + i) - mean), sum += (x[i] - mean) * (x[i] - mean));
            *ROW(2) = 1 / sqrtf((sum + NAME(total)(sums)) * share + eps);
        }
        for (Size j = first; j < end; j++) {
            float *y = ROW(0);
            const float *x = ROW(3), *weight = ROW(4), *bias = ROW(5), mean = *ROW(1), scale = *ROW(2);
            ALONG_ROW(STORE(y + i, (LOAD(x + i) - mean) * scale * LOAD(weight + i) + LOAD(bias + i)),
                      y[i] = (x[i] - mean) * scale * weight[i] + bias[i]);
        }
    }
    return 0;
}

/* Operands: the values' gradient, the result's gradient, the values, the mean, 1 over the deviation, the weight. */
TARGET static int NAME(layer_norm_slope)(const Instruction *op, const Size *shape, char *const *p) {
    const Size n = shape[0];
    const float share = 1.0f / n;
    for (Size j = 0; j < shape[1]; j++) {
        float *dx = ROW(0);
        const float *dy = ROW(1), *x = ROW(2), *weight = ROW(5), mean = *ROW(3), scale = *ROW(4);
        VEC sums = {0}, moments = {0};
        float sum = 0, moment = 0;
        ALONG_ROW((sums += LOAD(dy + i) * LOAD(weight + i), moments += LOAD(dy + i) * LOAD(weight + i) * (LOAD(x + i) - mean)),
                  (sum += dy[i] * weight[i], moment += dy[i] * weight[i] * (x[i] - mean)));
        sum = (sum + NAME(total)(sums)) * share;
        moment = (moment + NAME(total)(moments)) * share * scale * scale;
        ALONG_ROW(STORE(dx + i, (LOAD(dy + i) * LOAD(weight + i) - sum - (LOAD(x + i) - mean) * moment) * scale),
                  dx[i] = (dy[i] * weight[i] - sum - (x[i] - mean) * moment) * scale);
    }
    return 0;
}

/* Operands: the weight's gradient, the result's gradient, the values, the mean and 1 over the deviation. */
TARGET static int NAME(layer_norm_weight_slope)(const Instruction *op, const Size *shape, char *const *p) {
    const Size n = shape[0];
    float *total = (float *)p[0];
    memset(total, 0, n * sizeof(float));
    for (Size j = 0; j < shape[1]; j++) {
        const float *dy = ROW(1), *x = ROW(2), mean = *ROW(3), scale = *ROW(4);
        ALONG_ROW(STORE(total + i, LOAD(total + i) + LOAD(dy + i) * ((LOAD(x + i) - mean) * scale)),
                  total[i] += dy[i] * ((x[i] - mean) * scale));
    }
    return 0;
}
#undef ALONG_ROW
#undef ROW

/* Operands: the parameters, the two moments, the gradient, the factor that clips it, and as float64 the learning
 * rate and this step's number. Settings: both betas, eps, the L2 penalty, and AdamW's weight decay. */
TARGET static int NAME(adam)(const Instruction *op, const Size *n, char *const *p) {
    float *restrict weights = (float *)p[0], *restrict firsts = (float *)p[1], *restrict seconds = (float *)p[2];
    const float *restrict gradients = (const float *)p[3], clip = *(const float *)p[4];
    const double lr = *(const double *)p[5], step = *(const double *)p[6], *setting = op->setting;
    const float rate = lr / (1 - pow(setting[0], step)), unbias = 1 / sqrt(1 - pow(setting[1], step));
    const float first_share = 1 - setting[0], second_share = 1 - setting[1];
    const float eps = setting[2], penalty = setting[3], kept = 1 - lr * setting[4];
    for (Size i = 0; i < n[0]; i++) {
        const float gradient = gradients[i] * clip + (penalty != 0 ? penalty * weights[i] : 0);
        const float first = firsts[i] + first_share * (gradient - firsts[i]);
        const float second = (float)setting[1] * seconds[i] + second_share * gradient * gradient;
        /* A dead unit's moments would decay into denormals, which are many times slower. */
        firsts[i] = fabsf(first) < 1e-30f ? 0.0f : first;
        seconds[i] = second < 1e-34f ? 0.0f : second;
        weights[i] = weights[i] * kept - rate * first / (sqrtf(second) * unbias + eps);
    }
    return 0;
}
