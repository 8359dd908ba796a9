"""Each operation, forward and backward, against eager PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import distributions as D
from torch import nn

from repertory.core.programs.operations import OPERATIONS
from repertory.native.machine.runner import vector_width
from tests.core.programs.compare import assert_native_equals_eager, flags, integers, normal, positive, special

pytestmark = pytest.mark.usefixtures("one_thread")

UNARY = """neg sign sgn abs relu sqrt rsqrt exp expm1 log log1p log2 log10 tanh sigmoid erf erfc sin cos tan asin acos atan
    sinh cosh asinh atanh floor ceil trunc round reciprocal square isnan isinf isfinite nan_to_num logical_not exp2 frac"""
ACTIVATIONS = "silu elu selu celu gelu leaky_relu softplus mish hardtanh relu6 hardswish hardsigmoid logsigmoid softsign tanhshrink"
BINARY = (
    "add sub mul div maximum minimum eq ne lt le gt ge atan2 logical_and logical_or logical_xor xlogy pow"
)
X, Y, CUBE = normal(5, 19), normal(19), normal(3, 5, 9)
IMAGE = normal(3, 4, 9, 7)


def in_place(x, y):
    z = x.clone()
    z[:, 2:7] *= y[:5]
    z[1].zero_()
    z.t()[3].add_(1)
    first, second = z[:, :18].chunk(2, 1)
    return first.clone().mul_(2).relu_(), second.exp(), z.clamp(min=-1), F.elu(x * 1, inplace=True)


def written_by_index(x, index, mask):
    z, w = x.clone(), x.clone()
    z[torch.arange(5), index] = x[:, 0] * 2
    w[mask] = -3.0
    return z, w, torch.zeros(19, 19).index_put((index,), x, accumulate=True)


def distribution(make, value=lambda sample, x: sample):
    def evaluate(x):
        d = make(x)
        return d.log_prob(value(None, x).detach()), d.entropy()

    return evaluate


def sampled(make, how="sample"):
    def evaluate(x):
        d = make(x)
        sample = getattr(d, how)()
        return sample, d.log_prob(sample)

    return evaluate


class First(nn.Module):
    """Gives a layer more arguments, and flattens its results."""

    def __init__(self, layer, call=lambda layer, *inputs: layer(*inputs)):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, *inputs):
        return torch.utils._pytree.tree_leaves(self.call(self.layer, *inputs))


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(12, 3, 20, **{"dropout": 0, "batch_first": True} | options)


def padding(mask):
    return torch.cat([torch.zeros_like(mask[:, :1]), mask[:, 1:]], 1)


FUNCTIONS = {
    "broadcasts": (lambda x, y: (x + y, y / x[:, :1], x.t() * x[:, 3], 2 - x, torch.add(x, y, alpha=0.3), x[::2, ::3] - 1), X, Y),
    "powers": (lambda x: (x**2, x**3, x**-1, x**-2, x**0.5, x**-0.5, x**1.7, 2**x, x**0), positive(4, 9)),
    "gamma functions": (lambda x: (x.lgamma(), x.digamma().detach(), (-x - 0.013).digamma().detach()), positive(40)),
    "clamps": (lambda x, y: (x.clamp(-1, 0.5), x.clamp(min=y), x.clamp(y - 1, y + 1), x.clamp(1, -1), x.clamp_max(0)), X, Y),
    "choices": (lambda x, y, m: (x.where(m, y), x.masked_fill(m, -9), torch.where(m, 1.0, 2), x.lerp(y, 0.3), x.addcmul(x, y, value=2), x.addcdiv(x, y.exp())), X, Y, flags(5, 19)),
    "rounded divisions": (lambda x, y: (x % 0.7, x.fmod(y).detach(), (x.detach() // 0.37), x.div(y, rounding_mode="trunc"), x.round(decimals=1)), X, Y),
    "integers": (lambda i, j: (i // j, i % j, i // -3, i % -3, i.fmod(j), i / j, i * 2**40 + j, i & j, i | 5, i ^ j, ~i, i << 3, i >> j, i.abs(), i**2, i.div(j, rounding_mode="trunc"), i.clamp(-2, 3), i > 0.5), integers(-50, 50, 7, 9), integers(1, 9, 9)),
    "flags": (lambda a, b: (a & b, a | b, a ^ b, ~a, a + b, a * 2, a.sum(1), a.any(0), a.all(1), a.any(), a.float().mean()), flags(6, 11), flags(11)),
    "casts": (lambda x, u: ((9 * x).long(), (9 * x).to(torch.int8), x.bool(), x.double() * 1e-50, u / 255, u + 200, u.int() - 9, u.view(torch.int16), u.t().contiguous()), X, integers(0, 256, 3, 10, dtype=np.uint8)),
    "float64": (lambda x, w: (x.tanh() @ w, F.layer_norm(x, [7]), x.softmax(1), x.std(0), (x * 2).float()), normal(4, 7, dtype=np.float64), normal(7, 3, dtype=np.float64)),
    "makers": (lambda x: (x.new_ones(3), torch.full((2,), 1.5), torch.arange(2, 9, 3), torch.arange(0, 1, 0.3), torch.linspace(0, 1, 5), torch.eye(3, 4), torch.tensor([1.0, 2]).mul_(x[0, :2]), torch.full_like(x, 3)), X),
    "joins": (lambda x, y: (torch.cat([x, y[None], x[:0]]), torch.stack([x, -x], 2), x.repeat(2, 1, 3), x.repeat_interleave(2, 1), x.flip(0, 1), x.roll(3, 1), x.tril(1), x.triu(-1), x.diagonal(), x.unbind(0)[2], y.diag_embed()), X, Y),
    "pads": (lambda x: (F.pad(x, (1, 2, 0, 1), value=3), F.pad(x, (-1, 2)), F.pad(x, (1, 1, 2, 0), "circular"), F.pixel_unshuffle(x[..., :8, :6], 2), F.interpolate(x, scale_factor=2.0).detach()), IMAGE),
    "in place": (in_place, X, Y),
    "sums": (lambda x: (x.sum(), x.sum((0, 2)), x.mean(1, keepdim=True), x.permute(2, 0, 1)[::2].mean((0, 2)), x[:, :0].sum(1), x[0, 0, 0].sum(), x.cumsum(1), x.logsumexp(-1), x.detach().prod(1), x.detach().cumprod(2)), CUBE),
    "long sums": (lambda x: (x.sum(0), x.sum(1), x.amax(0), x.amin(1), x.sum(), x.argmax()), normal(131, 75)),
    "extremes": (lambda x: (*x.max(1), *x.min(2, keepdim=True), x.max(), x.amax((0, 1)), x.amin(2), x.argmax(0), x.argmin(-1), *x.sort(1), *x.sort(descending=True), *x.topk(3)), CUBE),
    "ties": (lambda x: (x.argmax(1), x.argmin(1), x.float().max(1).indices, x.sort(stable=True).indices, x.sort(stable=True, descending=True).indices), integers(0, 4, 9, 50)),
    "spreads": (lambda x: (x.var(), x.std(1), x.var((0, 2), unbiased=False), *torch.std_mean(x, 2), x.norm(dim=1), x.norm(1), x.norm(3, 2), x.norm(np.inf, 0), F.normalize(x, dim=2), F.cosine_similarity(x, x.flip(0), 2)), CUBE),
    "softmax": (lambda x, y: (x.softmax(1), x.log_softmax(2), x.softmax(0), y.softmax(1), y.log_softmax(-1)), CUBE, X),
    "gathers": (lambda x, i: (x.gather(1, i), x.index_select(1, i[0]), x.scatter_add(1, i, x[:, :4]), torch.zeros(5, 19).scatter(1, i[:, :1], 2.0), F.one_hot(i, 19), x.take_along_dim(i, 1), x.index_add(1, i[0], x[:, :4])), X, integers(0, 19, 5, 4)),
    "subscripts": (lambda x, i: (x[i], x[:, i], x[i, :, i], x[:, i[:, :1], i[0]], x[..., -1], x[[0, 2]], (x > 0)[i]), CUBE, integers(-3, 3, 2, 4)),
    "written by index": (written_by_index, X, integers(0, 19, 5), flags(5, 19)),
    "products": (lambda x, y, c: (x @ y, y @ y, x.t() @ x, c @ c.mT, torch.einsum("abc,abd->cd", c, c), torch.outer(y, y), torch.baddbmm(c[..., :5], c, c.mT, beta=0.5, alpha=2), x[:, :0] @ x[:0]), X, Y, CUBE),
    "losses": (lambda x, y, i: (F.mse_loss(x, y), F.l1_loss(x, y), F.huber_loss(x, y, delta=0.7), F.huber_loss(x, y, reduction="none"), F.smooth_l1_loss(x, y, reduction="sum"), F.cross_entropy(x, i), F.binary_cross_entropy_with_logits(x, y.sigmoid()), F.binary_cross_entropy(x.sigmoid(), y.sigmoid().detach()), F.kl_div(x.log_softmax(1), y.softmax(1), reduction="batchmean"), torch.logaddexp(x, y), F.glu(x[:, :18])), X, X, integers(0, 19, 5)),
    "attention": (lambda q, k, v, m: (F.scaled_dot_product_attention(q, k, v, m), F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3)), normal(2, 3, 5, 8), normal(2, 3, 7, 8), normal(2, 3, 7, 8), lambda rng: rng.random((2, 1, 5, 7)) < 0.25),
    "Categorical": (distribution(lambda x: D.Categorical(logits=x), lambda _, x: x.argmin(1)), X),
    "Normal": (distribution(lambda x: D.Independent(D.Normal(x, x.exp()), 1), lambda _, x: x.flip(0)), X),
    "Beta": (distribution(lambda x: D.Beta(x.exp() + 1, F.softplus(x)), lambda _, x: x.sigmoid()), X),
    "Bernoulli": (distribution(lambda x: D.Bernoulli(logits=x), lambda _, x: (x.flip(1) > 0).float()), X),
    "divergences": (lambda x: (D.kl_divergence(D.Normal(x, 2), D.Normal(0, x.exp())), D.kl_divergence(D.Categorical(logits=x), D.Categorical(logits=-x))), X),
    "Categorical samples": (sampled(lambda x: D.OneHotCategorical(logits=x)), X),
    "Normal samples": (sampled(lambda x: D.Normal(x, x.exp())), X),
    "Bernoulli samples": (sampled(lambda x: D.Bernoulli(logits=x)), X),
    "squashed samples": (sampled(lambda x: D.TransformedDistribution(D.Normal(x, 0.3), D.TanhTransform(cache_size=1)), "rsample"), X),
    "draws": (lambda x: (torch.randn_like(x) * x, torch.rand(3), torch.randint(9, (4,)), x[torch.randperm(5)], F.gumbel_softmax(x, hard=True), torch.normal(x, 0.2), x.exp().multinomial(3)), X),
}  # fmt: skip
LAYERS = {
    "norms": (lambda: nn.Sequential(nn.LayerNorm(9), nn.RMSNorm(9), nn.LayerNorm((5, 9), elementwise_affine=False), nn.PReLU(5), nn.GELU("tanh")), CUBE),
    "group norm": (lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.Tanh(), nn.GroupNorm(4, 4, affine=False), nn.InstanceNorm2d(4, affine=True)), IMAGE),
    "batch norm": (lambda: nn.Sequential(nn.BatchNorm2d(4), nn.Flatten(0, 2), nn.Tanh(), nn.BatchNorm1d(7, momentum=0.3)), IMAGE),
    "batch norm at rest": (lambda: nn.BatchNorm1d(19).eval(), X),
    "dropout": (lambda: nn.Sequential(nn.Dropout2d(0.3), nn.Dropout(0.2), nn.AlphaDropout(0.1)), IMAGE),
    "embedding": (lambda: nn.Embedding(6, 11, padding_idx=2), integers(0, 6, 4, 5)),
    "spectral norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(19, 4)), X),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(19, 4)), X),
    "convolutions": (lambda: nn.Sequential(nn.Conv2d(4, 6, 3, padding=1), nn.ReLU(), nn.Conv2d(6, 8, (3, 2), (2, 1), dilation=(1, 2), groups=2, bias=False), nn.ConvTranspose2d(8, 3, 3, 2, 1, 1)), IMAGE),
    "convolutions, channels last": (lambda: nn.Sequential(nn.Conv2d(4, 16, 3), nn.ReLU(inplace=True), nn.Conv2d(16, 5, 1)).to(memory_format=torch.channels_last), IMAGE),
    "convolution in time": (lambda: nn.Conv1d(5, 7, 3, padding="same"), CUBE),
    "max pooling": (lambda: nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.AdaptiveMaxPool2d((2, 3)), nn.Flatten(2), nn.MaxPool1d(2)), IMAGE),
    "average pooling": (lambda: nn.Sequential(nn.AvgPool2d(3, 1, 1, count_include_pad=False), nn.AvgPool2d(2, ceil_mode=True), nn.AdaptiveAvgPool2d((2, 3))), IMAGE),
    "GRU": (lambda: First(nn.GRU(9, 10, 2, batch_first=True)), CUBE),
    "LSTM": (lambda: First(nn.LSTM(9, 6, bidirectional=True)), CUBE),
    "encoder layer": (lambda: First(encoder_layer(), lambda layer, x, mask: layer(x, src_key_padding_mask=padding(mask))), normal(3, 5, 12), flags(3, 5)),
    "encoder layer with dropout": (lambda: encoder_layer(dropout=0.2, norm_first=True, activation="gelu"), normal(3, 5, 12)),
    "causal encoder at rest": (lambda: First(nn.TransformerEncoder(encoder_layer(), 2, enable_nested_tensor=False).eval(), lambda layer, x: layer(x, nn.Transformer.generate_square_subsequent_mask(5))), normal(3, 5, 12)),
    "attention weights": (lambda: First(nn.MultiheadAttention(12, 2), lambda layer, x: layer(x[:2], x, x)), normal(4, 3, 12)),
}  # fmt: skip


@pytest.mark.parametrize("case", FUNCTIONS)
def test_functions(case):
    assert_native_equals_eager(*FUNCTIONS[case])


@pytest.mark.parametrize("case", LAYERS)
def test_layers(case):
    torch.manual_seed(0)
    make, *inputs = LAYERS[case]
    assert_native_equals_eager(make(), *inputs, tolerance=1e-4)


@pytest.mark.usefixtures("instruction_set")
def test_elementwise_functions_with_nan_and_infinities(monkeypatch):
    # With AVX-512, oneDNN's GELU of infinity is NaN. PyTorch's own kernel gives infinity on every processor.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    functions = [getattr(torch, name) for name in UNARY.split()] + [
        getattr(F, name) for name in ACTIVATIONS.split()
    ]

    def everything(x, y):
        return (
            [f(x) for f in functions]
            + [getattr(torch, name)(x, y) for name in BINARY.split()]
            + [x.clamp(-1, 2), x.clamp(y, y + 1)]
        )

    assert_native_equals_eager(everything, special(601), special(601), gradients=False)


@pytest.mark.parametrize("name", [*ACTIVATIONS.split(), "relu", "tanh", "sigmoid"])
def test_activations_have_their_gradients(name):
    assert_native_equals_eager(
        getattr(F, name), lambda rng: np.append(np.float32([0, 30, -30]), 3 * normal(50)(rng))
    )


def test_our_series_are_accurate_to_a_few_last_digits():
    x = np.float32(np.outer([-1, 1], np.geomspace(1e-30, 88, 5000)).ravel())

    def errors(x):
        names = ("exp", "expm1", "tanh", "sigmoid", "erf", "log", "log1p")
        pairs = [(getattr(x, name)(), getattr(x.double(), name)()) for name in names]
        return [
            ((ours / exact - 1).abs() > 1e-6).logical_and(exact.abs() > 1e-37).sum() for ours, exact in pairs
        ]

    assert not any(errors(torch.from_numpy(x)))
    assert_native_equals_eager(errors, lambda _: x, gradients=False)


@pytest.mark.usefixtures("instruction_set")
def test_reductions_and_layers_with_nan_and_infinities():
    def everything(x, w):
        extremes = (
            x.amax(1),
            x.amin(0),
            *x.max(1),
            x.argmin(1),
            x.sort(stable=True).indices,
            F.max_pool2d(x[None], 2),
        )
        x = x.where(x.abs().nan_to_num(0, 0) < 1e4, 1)  # Sums of huge numbers depend on their order.
        return (
            *extremes,
            x.sum(1),
            x.softmax(1),
            x.log_softmax(0),
            x.logsumexp(1),
            F.layer_norm(x, [37]),
            (x @ w).relu(),
        )

    assert_native_equals_eager(everything, special(40, 37, share=0.05), normal(37, 18), gradients=False)


def test_a_nan_gradient_stops_at_a_dead_relu_as_in_pytorch():
    layers = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 16))
    assert_native_equals_eager(
        lambda x, scale: layers(x) * scale, normal(9, 4), lambda rng: np.float32([[np.nan]] + [[1]] * 8)
    )


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("seed", range(12))
def test_products_of_any_size_and_layout(seed):
    rng = np.random.default_rng(seed)
    m, k, n = rng.choice([1, 2, 3, 4, 7, 8, 9, 16, 17, 33, 64, 100, 257, 600], 3).tolist()

    def products(a, b, bias):
        a_t, b_t = a.t().contiguous().t(), b.t().contiguous().t()
        return (
            a @ b,
            torch.addmm(bias, a, b_t).relu() @ b.t(),
            a_t @ b + bias,
            (a_t @ b_t).tanh(),
            a[:, ::2] @ b[::2],
        )

    # Whole numbers add up exactly, so no ReLU tips.
    inputs = (integers(-2, 3, *shape, dtype=np.float32) for shape in ((m, k), (k, n), (n,)))
    assert_native_equals_eager(products, *inputs, threads=1 + seed % 3)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize(("m", "k", "n", "shift"), [(16, 32, 64, 0), (270, 300, 150, -1), (67, 129, 64, 2)])
@pytest.mark.parametrize("last", [1, np.inf, np.nan])
def test_products_that_skip_the_zeros_of_a_relu(m, k, n, shift, last):
    n *= max(vector_width() // 8, 1)  # The narrowest product that skips is 8 vectors wide.

    def products(a, b, bias):
        a = (a + shift).relu()
        return torch.addmm(bias, a, b).relu() @ b.t(), a.t() @ (a @ b)

    def weights(rng):
        values = rng.integers(-2, 3, (k, n)).astype(np.float32)
        values[-1, 3] = last
        return values

    inputs = integers(-2, 3, m, k, dtype=np.float32), weights, integers(-2, 3, n, dtype=np.float32)
    schedule = assert_native_equals_eager(products, *inputs, threads=1 + m % 2)
    assert any(loops.kernel == "sparse_products" for _, loops in schedule.loops) == (vector_width() >= 8)


def test_every_operation_is_one_of_pytorchs():
    assert [name for name in OPERATIONS if not hasattr(torch.ops.aten, name)] == ["expect", "draw"]
