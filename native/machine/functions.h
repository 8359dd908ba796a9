/* The elementwise functions. Each line of a table below is one kernel: its name, how many of the operands
 * a, b and c it takes, and its value. They treat NaN and infinities as PyTorch does. */

#define ANY_FUNCTIONS(F)                                   \
    F(copy, 1, a)                                          \
    F(neg, 1, -a)                                          \
    F(sign, 1, (T)(a > 0) - (T)(a < 0))                    \
    F(relu, 1, a < 0 ? 0 : a)                              \
    F(add, 2, a + b)                                       \
    F(sub, 2, a - b)                                       \
    F(mul, 2, a * b)                                       \
    F(maximum, 2, (a > b) | (a != a) ? a : b)              \
    F(minimum, 2, (a < b) | (a != a) ? a : b)              \
    F(eq, 2, a == b)                                       \
    F(ne, 2, a != b)                                       \
    F(lt, 2, a < b)                                        \
    F(le, 2, a <= b)                                       \
    F(relu_slope, 2, b <= 0 ? 0 : a)                       \
    F(where, 3, a != 0 ? b : c)                            \
    F(clamp, 3, (a > c) | (b > c) ? c : a < b ? b : a)     \
    F(multiply_add, 3, a * b + c)

#define REAL_FUNCTIONS(F)                                  \
    F(abs, 1, REAL(fabs)(a))                               \
    F(sqrt, 1, REAL(sqrt)(a))                              \
    F(rsqrt, 1, 1 / REAL(sqrt)(a))                         \
    F(exp, 1, REAL(exp)(a))                                \
    F(expm1, 1, REAL(expm1)(a))                            \
    F(log, 1, REAL(log)(a))                                \
    F(log1p, 1, REAL(log1p)(a))                            \
    F(tanh, 1, REAL(tanh)(a))                              \
    F(sigmoid, 1, 1 / (1 + REAL(exp)(-a)))                 \
    F(erf, 1, REAL(erf)(a))                                \
    F(floor, 1, floor(a))                                  \
    F(ceil, 1, ceil(a))                                    \
    F(trunc, 1, trunc(a))                                  \
    F(round, 1, rint(a))                                   \
    F(sin, 1, sin(a))                                      \
    F(cos, 1, cos(a))                                      \
    F(tan, 1, tan(a))                                      \
    F(asin, 1, asin(a))                                    \
    F(acos, 1, acos(a))                                    \
    F(atan, 1, atan(a))                                    \
    F(sinh, 1, sinh(a))                                    \
    F(cosh, 1, cosh(a))                                    \
    F(asinh, 1, asinh(a))                                  \
    F(atanh, 1, atanh(a))                                  \
    F(erfc, 1, erfc(a))                                    \
    F(lgamma, 1, lgamma(a))                                \
    F(digamma, 1, digamma(a))                              \
    F(trigamma, 1, trigamma(a))                            \
    F(div, 2, a / b)                                       \
    F(pow, 2, pow(a, b))                                   \
    F(atan2, 2, atan2(a, b))                               \
    F(fmod, 2, fmod(a, b))                                 \
    F(tanh_slope, 2, a * (1 - b * b))                      \
    F(sigmoid_slope, 2, a * (1 - b) * b)                   \
    F(lerp, 3, a + c * (b - a))

/* A division by 0 gives 0 here. The program checks for it beforehand. */
#define INTEGER_FUNCTIONS(F)                               \
    F(abs, 1, a < 0 ? -a : a)                              \
    F(div, 2, b == 0 ? 0 : b == -1 ? -a : a / b)           \
    F(fmod, 2, b == 0 || b == -1 ? 0 : a % b)              \
    F(bitwise_and, 2, a & b)                               \
    F(bitwise_or, 2, a | b)                                \
    F(bitwise_xor, 2, a ^ b)                               \
    F(left_shift, 2, (uint64_t)b > 63 ? 0 : (uint64_t)a << b) \
    F(right_shift, 2, a >> ((uint64_t)b > 63 ? 63 : b))

/* The float32 versions below have no branches or calls, so that loops over them become vector code. */

ALWAYS_INLINE float from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

ALWAYS_INLINE uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

ALWAYS_INLINE float power_of_two(int32_t exponent) { return from_bits((uint32_t)(exponent + 127) << 23); }
ALWAYS_INLINE float fabs_float(float x) { return fabsf(x); }
ALWAYS_INLINE float sqrt_float(float x) { return sqrtf(x); }

/* Splits exp x into 2^whole (1 + series), and returns the series. */
ALWAYS_INLINE float exp_series(float x, int32_t *whole) {
    const float rounder = 12582912.0f; /* 1.5 * 2^23: adding it leaves an integer in the low bits */
    const float shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    const float r = x - n * 0.693359375f + n * 2.12194440e-4f; /* ln 2 in two parts */
    *whole = (int16_t)bits_of(shifted);
    return r + r * r * (0.5f + r * (0.166665524f + r * (0.0416664653f + r * (0.00836871006f + r * 0.00139336439f))));
}

ALWAYS_INLINE float exp_float(float x) {
    int32_t whole;
    const float series = exp_series(x < -104 ? 0 : x > 89 ? 89 : x, &whole);
    /* In two halves, the power reaches both the denormals and infinity. */
    const float result = (1 + series) * power_of_two(whole >> 1) * power_of_two(whole - (whole >> 1));
    return x < -104 ? 0 : result;
}

ALWAYS_INLINE float expm1_float(float x) {
    int32_t whole;
    const float series = exp_series(x < -20 ? -20 : x > 89 ? 89 : x, &whole);
    const float half = power_of_two(whole - 1);
    return 2 * (half * series + (half - 0.5f));
}

ALWAYS_INLINE float tanh_float(float x) {
    int32_t whole;
    const float size = fabsf(x), series = exp_series(2 * (size > 10 ? 10 : size), &whole);
    const float power = power_of_two(whole);
    const float e_less_1 = power * series + (power - 1); /* not e, to stay accurate near 0 */
    return copysignf(e_less_1 / (e_less_1 + 2), x);
}

ALWAYS_INLINE float log_float(float x) {
    const int tiny = x < 0x1p-126f;
    /* x = 2^whole m, with m between the roots of 1/2 and 2 */
    const uint32_t root_half = 0x3f3504f3, moved = bits_of(tiny ? x * 0x1p24f : x) - root_half;
    const float whole = (float)((int32_t)moved >> 23) - (tiny ? 24.0f : 0.0f);
    const float m = from_bits((moved & 0x7fffff) + root_half), s = (m - 1) / (m + 1), z = s * s;
    const float series = 2 * s + s * z * (2.0f / 3 + z * (2.0f / 5 + z * (2.0f / 7 + z * (2.0f / 9))));
    const float result = whole * 0.693147181f + series;
    return x == 0 ? -INFINITY : x == INFINITY ? x : x > 0 ? result : NAN;
}

ALWAYS_INLINE float log1p_float(float x) {
    const float sum = 1 + x, result = log_float(sum) * (x / (sum - 1)); /* The ratio undoes the sum's rounding. */
    return (sum == 1) | (x == INFINITY) ? x : result;
}

/* Its Taylor series near 0, and elsewhere formula 7.1.26 of Abramowitz and Stegun. */
ALWAYS_INLINE float erf_float(float x) {
    const float z = x * x, t = 1 / (1 + 0.3275911f * fabsf(x));
    const float near = 1 + z * (-1.0f / 3 + z * (1.0f / 10 + z * (-1.0f / 42 + z * (1.0f / 216 - z / 1320))));
    const float tail = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    return z < 0.25f ? 1.128379167f * x * near : copysignf(1 - tail * exp_float(-z), x);
}

/* These two reflect a negative x, step up past 10, and then take the asymptotic series. */

static double digamma(double x) {
    if (x == 0) return copysign(INFINITY, -x);
    if (x < 0) return x == trunc(x) ? NAN : digamma(1 - x) - M_PI / tan(M_PI * (x - trunc(x)));
    double sum = 0;
    for (; x < 10; x++) sum -= 1 / x;
    const double z = 1 / (x * x);
    return sum + log(x) - 0.5 / x - z * (1.0 / 12 - z * (1.0 / 120 - z * (1.0 / 252 - z * (1.0 / 240 - z / 132))));
}

static double trigamma(double x) {
    if (x < 0) return pow(M_PI / sin(M_PI * x), 2) - trigamma(1 - x);
    double sum = 0;
    for (; x < 10; x++) sum += 1 / (x * x);
    const double z = 1 / (x * x);
    return sum + (1 + 0.5 / x + z * (1.0 / 6 - z * (1.0 / 30 - z * (1.0 / 42 - z / 30)))) / x;
}
