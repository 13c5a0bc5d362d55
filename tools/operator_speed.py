"""The speed mode of the operator sweep: time `compile` against eager, at a realistic size and at ten times that.

A case is an expression over the tensors of `INPUTS`. Its figure is eager's time over ours, on one thread.
"""

import fnmatch
import functools
import json
import statistics
import time
import warnings

import torch
from torch.nn import functional

import drypoint
from drypoint.lowering.registry import OPERATORS, declare

SCALES = (1, 10)
FLOOR = 0.8
_SECONDS, _LEAST_ROUNDS, _MOST_ROUNDS = 0.03, 3, 15  # of timing, for each case and scale


def _regular(batch, rows):
    a = torch.randn(batch, rows, rows)
    return a @ a.mT + rows * torch.eye(rows)


# Each takes the scale.
INPUTS = {
    "x": lambda n: torch.rand(256 * n, 512) * 0.9 + 0.05,
    "y": lambda n: torch.rand(256 * n, 512) + 0.5,
    "z": lambda n: torch.randn(256 * n, 512),
    "i": lambda n: torch.randint(1, 1000, (256 * n, 512)),
    "j": lambda n: torch.randint(1, 30, (256 * n, 512)),
    "mask": lambda n: torch.rand(256 * n, 512) < 0.3,
    "c": lambda n: torch.randn(256 * n, 512, dtype=torch.complex64),
    "row": lambda n: torch.rand(512) + 0.5,
    "square": lambda n: torch.randn(512, 512),
    "rows": lambda n: torch.randperm(256 * n),
    "columns": lambda n: torch.randint(512, (256 * n, 128)),
    "labels": lambda n: torch.randint(512, (256 * n,)),
    "vector": lambda n: torch.randn(50_000 * n),
    "ordered": lambda n: torch.randn(5_000 * n).sort().values,
    "ids": lambda n: torch.randint(5_000 * n, (50_000 * n,)),
    "few_ids": lambda n: torch.randint(5_000 * n, (500 * n,)),
    "counts": lambda n: torch.randint(4, (50_000 * n,)),
    "table": lambda n: torch.randn(5_000, 64),
    "tokens": lambda n: torch.randint(5_000, (10_000 * n,)),
    "offsets": lambda n: torch.arange(0, 10_000 * n, 20),
    "messages": lambda n: torch.randn(10_000 * n, 64),
    "signal": lambda n: torch.randn(n, 32, 4000),
    "image": lambda n: torch.randn(n, 32, 64, 64),
    "photo": lambda n: torch.rand(n, 3, 224, 224),
    "volume": lambda n: torch.randn(n, 8, 16, 32, 32),
    "channels": lambda n: torch.rand(32) + 0.5,
    "filters": lambda n: torch.randn(32, 32, 3, 3),
    "grid": lambda n: torch.rand(n, 64, 64, 2) * 2 - 1,
    "grid3": lambda n: torch.rand(n, 16, 16, 16, 3) * 2 - 1,
    "affine": lambda n: torch.randn(4 * n, 2, 3),
    "heads": lambda n: torch.randn(n, 4, 128, 64),
    "points": lambda n: torch.randn(round(200 * n**0.5), 32),
    "triples": lambda n: torch.randn(20_000 * n, 3),
    "tiny": lambda n: _regular(1000 * n, 3),
    "small": lambda n: _regular(100 * n, 8),
    "systems": lambda n: _regular(16 * n, 32),
    "frames": lambda n: torch.randn(100, 4 * n, 32).log_softmax(2),
    "letters": lambda n: torch.randint(1, 32, (4 * n, 20)),
    "sequence": lambda n: torch.randn(10 * n, 8, 64),
}

_UNARY = """abs acos asin asinh atan atanh ceil cos cosh deg2rad digamma erf erfc erfinv exp exp2 expm1 floor frac frexp
i0 isinf isnan isneginf isposinf lgamma log log10 log1p log2 logit logical_not nan_to_num neg rad2deg reciprocal round
rsqrt sgn sigmoid sign signbit sin sinc sinh sqrt tan tanh trunc angle clone zeros_like ones_like special.entr
special.erfcx special.i0e special.i1 special.i1e special.log_ndtr special.ndtri special.modified_bessel_i0
special.modified_bessel_i1 rand_like randn_like bernoulli tril triu trace diagonal_copy t_copy rot90"""
_BINARY = """add sub rsub mul div atan2 copysign eq ne lt le gt ge floor_divide fmax fmin fmod remainder heaviside hypot
ldexp logaddexp logaddexp2 logical_and logical_or logical_xor maximum minimum nextafter pow xlogy special.xlog1py dist
allclose"""
_INTEGER = "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift gcd lcm floor_divide remainder"
_POLYNOMIALS = """chebyshev_polynomial_t chebyshev_polynomial_u chebyshev_polynomial_v chebyshev_polynomial_w
shifted_chebyshev_polynomial_t shifted_chebyshev_polynomial_u shifted_chebyshev_polynomial_v
shifted_chebyshev_polynomial_w hermite_polynomial_h hermite_polynomial_he laguerre_polynomial_l legendre_polynomial_p"""
_REDUCTIONS = """sum prod nansum mean amax amin max min argmax argmin all any count_nonzero var std var_mean std_mean
logsumexp median nanmedian aminmax linalg.vector_norm cumsum cumprod cummax cummin logcumsumexp sort"""
_ACTIVATIONS = """relu celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish silu
softplus softshrink dropout"""
_LOSSES = "binary_cross_entropy binary_cross_entropy_with_logits huber_loss mse_loss smooth_l1_loss soft_margin_loss"
_DRAWS = "cauchy_() exponential_() geometric_(0.3) log_normal_() normal_() random_(100) uniform_()"

_FORWARD = """
x.double().sin(); x.double().erf(); x.double().exp(); x.double().tanh(); x.double() ** y; torch.equal(x, x * 1)
torch.acosh(y + 1); torch.polygamma(1, x); torch.polygamma(2, x[:, :64]); torch.mvlgamma(y + 1, 2)
torch.special.zeta(y[:, :64] + 1, x[:, :64]); torch.addcmul(x, y, z); torch.addcdiv(x, z, y); torch.lerp(x, y, z)
z.clamp(-1, 1); torch.where(mask, x, y); ~i; x.to(torch.int32); z.masked_fill(mask, 0); torch.full_like(x, 2)
x.bfloat16(); vector.sum(); vector.max(); vector.argmax(); vector.var(); vector.cumsum(0); vector.cummax(0)
vector.logcumsumexp(0); vector.median(); vector.sort(); ids.sort(); vector.topk(100); z.topk(5); z.topk(100)
z.kthvalue(100); vector.kthvalue(100); triples.sum(1); triples.argmax(1); triples.sort(1); triples.softmax(1)
torch.searchsorted(ordered, vector); torch.bucketize(vector, ordered[::500].contiguous()); torch.isin(ids, few_ids)
torch.isin(ids, few_ids[:8]); mask.nonzero(); (vector > 0).nonzero(); (vector > 3).nonzero()
torch.nonzero_static(mask, size=1000); z[mask]; z.masked_select(mask); z[z[:, 0] > 0]; z.masked_scatter(mask, y)
z.index_put((mask,), row[0]); ids.unique(); ids.unique(return_inverse=True, return_counts=True); vector.unique()
counts.unique_consecutive(return_counts=True); ids.bincount(); vector.histc(100); torch.repeat_interleave(counts)
z.repeat_interleave(2, 1); torch.randperm(len(ids)); torch.randint(100, x.shape); torch.multinomial(x, 1)
torch.multinomial(x, 8); F.rrelu(z, training=True); torch.arange(x.numel()); torch.linspace(0, 1, x.numel())
torch.logspace(0, 1, x.numel()); torch.eye(len(x), 512); torch.tril_indices(len(x), 512)
torch.triu_indices(512, len(x)); torch.hann_window(len(ids)); torch.hamming_window(len(ids))
torch.bartlett_window(len(ids)); torch.blackman_window(len(ids)); torch.kaiser_window(len(ids))
torch.fft.fftfreq(len(ids)); torch.fft.rfftfreq(len(ids)); torch.block_diag(x, y); torch.cat([x, y], 1)
torch.fft.fft(c); torch.fft.ifft2(c); torch.fft.rfft(z); torch.fft.irfft(c[:, :257]); torch.fft.fft(c[:, :499])
torch.fft.fft(c.view(-1, 16)); torch.fft.rfft(vector); torch.stft(vector, 512, window=row, return_complex=True)
torch.istft(c[:, :257].T, 512, window=row); c * c[0]; c / c[0]; c.abs(); c.angle(); c.exp(); c.sqrt(); c @ c[:256].mH
torch.stack([x, y]); torch.stack([x, y], -1); z.flip(0); z.flip(1); z.roll(3, 1); z.repeat(2, 2); z.T.contiguous()
image.permute(0, 2, 3, 1).contiguous(); photo.permute(0, 2, 3, 1).contiguous(); torch.diag_embed(z[:, :16])
z.diagonal_scatter(row[:len(z)]); z.slice_scatter(x[:, ::2], 1, step=2); z.select_scatter(row, 0, 3)
z.index_select(0, rows); z.index_select(1, labels[:256]); z[rows, labels]; vector.take(ids); z.scatter(1, columns, x)
z.scatter_add(1, columns, x); z.scatter_reduce(1, columns, x, 'amax'); z.scatter_reduce(1, columns, x, 'mean')
table.index_add(0, tokens, messages); table.index_reduce(0, tokens, messages, 'amax'); z.index_copy(0, rows, x)
z.index_fill(1, labels[:64], 0); table.scatter_add(0, tokens[:, None].expand(-1, 64), messages)
vector.index_put((ids,), vector, accumulate=True); vector.put(ids, vector, accumulate=True)
torch.embedding_renorm_(table.clone(), tokens, 1.0, 2.0); z.renorm(2, 0, 1); F.channel_shuffle(image, 4)
F.one_hot(labels, 512); F.pixel_shuffle(image, 2); F.pixel_shuffle(image, 4); F.pixel_unshuffle(image, 2)
F.pixel_unshuffle(image, 4); z @ square; torch.addmm(row, z, square); z @ row; torch.addmv(x[:, 0], z, row)
vector @ vector; torch.vdot(vector, vector); torch.addr(z, x[:, 0], row); systems @ systems; tiny @ tiny
torch.baddbmm(small, small, small); torch.addbmm(systems[0], systems, systems)
torch.linalg.cross(triples, triples.flip(0)); torch._int_mm(i.to(torch.int8), square.to(torch.int8))
F.bilinear(z[:, :32], x[:, :32], square[:32].view(16, 32, 32)); torch.linalg.solve(tiny, tiny[..., :1])
torch.linalg.solve(small, small); torch.linalg.solve(systems, systems[..., :4]); torch.linalg.inv(tiny)
torch.linalg.inv(small); torch.linalg.inv(systems); tiny.det(); small.det(); systems.slogdet()
torch.linalg.cholesky(tiny); torch.linalg.cholesky(small); torch.linalg.cholesky(systems)
torch.cholesky_solve(small, small); torch.cholesky_inverse(systems)
torch.linalg.solve_triangular(small, small, upper=True); torch.linalg.solve_triangular(systems, systems, upper=True)
F.affine_grid(affine, (len(affine), 3, 64, 64), False); F.max_unpool2d(*F.max_pool2d(image, 2, return_indices=True), 2)
F.max_unpool3d(*F.max_pool3d(volume, 2, return_indices=True), 2); F.batch_norm(image, channels, channels)
torch._foreach_add([x, y], [y, z]); torch._foreach_norm([x, y, z]); torch._foreach_max([x, y, z])
torch._foreach_lerp([x, y], [y, z], 0.1)
"""

# These are timed alone, and again with their gradients.
_DIFFERENTIATED = """
z.softmax(1); z.softmax(0); z.log_softmax(1); F.layer_norm(z, (512,), row, row)
F.group_norm(image, 8, channels, channels); F.batch_norm(image, None, None, channels, channels, True)
torch._weight_norm(z, x[:, :1], 0); F.prelu(image, channels); F.cross_entropy(z, labels)
F.nll_loss(image, (image[:, 0] > 0).long()); F.multi_margin_loss(z, labels)
F.multilabel_margin_loss(z[:, :32], j[:, :32] - 2 + (j[:, :32] < 1))
F.ctc_loss(frames, letters, [100] * len(letters), [20] * len(letters)); F.embedding(tokens, table)
F.embedding_bag(tokens, table, offsets, mode='sum'); F.embedding_bag(tokens, table, offsets, mode='mean')
F.embedding_bag(tokens, table, offsets, mode='max')
F.embedding_bag(tokens, table, offsets, mode='sum', per_sample_weights=messages[:, 0].contiguous())
z.gather(1, columns); z[rows]; z[:, ::2] * 2; signal.unfold(2, 16, 4) * 2; F.unfold(image, 3, padding=1)
F.fold(image.view(-1, 32, 4096), 65, 2); F.pad(image, (1, 1, 1, 1)); F.pad(image, (1, 1, 1, 1), 'reflect')
F.pad(photo, (3, 3, 3, 3), 'replicate'); F.pad(signal, (200, 200), 'reflect'); F.pad(signal, (2, 2), 'replicate')
F.pad(volume, (1,) * 6, 'reflect'); F.pad(volume, (1,) * 6, 'replicate'); F.pad(image, (1, 1, 1, 1), 'circular')
F.max_pool1d(signal, 4); F.max_pool2d(image, 2); F.max_pool2d(image, 3, 2, 1); F.max_pool3d(volume, 2)
F.avg_pool2d(image, 2); F.avg_pool2d(image, 3, 1, 1); F.avg_pool3d(volume, 2); F.adaptive_avg_pool2d(image, 7)
F.adaptive_avg_pool3d(volume, 5); F.adaptive_max_pool2d(image, 7); F.adaptive_max_pool3d(volume, 4)
F.fractional_max_pool2d(image, 2, 40); F.fractional_max_pool3d(volume, 2, 10); F.interpolate(signal, 5000)
F.interpolate(signal, 5000, mode='linear'); F.interpolate(image, scale_factor=2); F.interpolate(image, 100)
F.interpolate(image, 100, mode='nearest-exact'); F.interpolate(image, scale_factor=2, mode='bilinear')
F.interpolate(photo, 160, mode='bilinear'); F.interpolate(photo, 160, mode='bicubic')
F.interpolate(photo, 96, mode='bilinear', antialias=True); F.interpolate(photo, 96, mode='bicubic', antialias=True)
F.interpolate(volume, 24); F.interpolate(volume, 24, mode='trilinear'); F.grid_sample(image, grid, align_corners=False)
F.grid_sample(image, grid, 'nearest', align_corners=False)
F.grid_sample(image[:, :8], grid, 'bicubic', align_corners=False); F.grid_sample(volume, grid3, align_corners=False)
F.conv2d(image, filters, padding=1); F.conv_transpose2d(image, filters, stride=2)
F.scaled_dot_product_attention(heads, heads, heads); torch.cdist(points, points); torch.cdist(points, points, 1)
F.pdist(points); lstm(sequence)[0]; gru(sequence)[0]; rnn(sequence)[0]
"""


def _listed(text):
    return [case.strip() for line in text.splitlines() for case in line.split(";") if case]


def cases():
    """The text of each case. One that begins with `gradients` is differentiated by the first float tensor in it."""
    differentiated = [
        *(f"F.{name}(z)" for name in _ACTIVATIONS.split()),
        *(f"F.{name}(x, y - 0.5)" for name in _LOSSES.split()),
        *_listed(_DIFFERENTIATED),
    ]
    return [
        *differentiated,
        *(f"gradients {case}" for case in differentiated),
        *_listed(_FORWARD),
        *(f"torch.{name}(z, dim={dim})" for name in _REDUCTIONS.split() for dim in (0, 1)),
        *(f"torch.empty_like(x).{draw}" for draw in _DRAWS.split()),
        *(f"torch.{name}(x)" for name in _UNARY.split()),
        *(f"torch.{name}(x, y)" for name in _BINARY.split()),
        *(f"torch.{name}(i, j)" for name in _INTEGER.split()),
        *(f"torch.special.{name}(x, 5)" for name in _POLYNOMIALS.split()),
    ]


@functools.cache
def _input(name, scale):
    torch.manual_seed(list(INPUTS).index(name))
    return INPUTS[name](scale)


def _prepared(case, scale):
    """The function of a case, and its arguments."""
    text = case.removeprefix("gradients ")
    names = [name for name in compile(text, case, "eval").co_names if name in INPUTS]
    layers = {name.lower(): getattr(torch.nn, name)(64, 64) for name in ("LSTM", "GRU", "RNN") if name.lower() in text}
    function = eval(f"lambda {', '.join(names)}: {text}", {"torch": torch, "F": functional, **layers})
    inputs = [_input(name, scale) for name in names]
    if text == case:
        return torch.no_grad()(function) if layers else function, inputs
    first = next(number for number, x in enumerate(inputs) if x.is_floating_point())
    inputs[first] = inputs[first].detach().requires_grad_()

    def gradients(weights, *inputs):
        return torch.autograd.grad(function(*inputs), inputs[first], weights)

    return gradients, [torch.randn_like(function(*inputs)), *inputs]


def _seconds(function, inputs):
    start = time.thread_time()
    function(*inputs)
    return time.thread_time() - start


def measure(case, scale):
    """Eager's time over ours, our microseconds, and the operators that ran on torch's kernels."""
    function, inputs = _prepared(case, scale)
    fast = drypoint.compile(function, fullgraph=True)
    for _ in range(2):
        fast(*inputs)
    ours, eager = [], []
    while len(ours) < _LEAST_ROUNDS or (len(ours) < _MOST_ROUNDS and sum(ours + eager) < _SECONDS):
        eager.append(_seconds(function, inputs))
        ours.append(_seconds(fast, inputs))
    report = drypoint.explain(fast)
    if report.compiled_calls < len(ours):
        raise RuntimeError(f"{case} did not run compiled:\n{report}")
    return min(eager) / min(ours), min(ours) * 1e6, report.torch_ops


def _watch_lowerings():
    """The names of the operators that have a lowering. Each leaves the set when that is used."""

    def watched(name, lowering, *args, **kwargs):
        unused.discard(name)
        return lowering(*args, **kwargs)

    lowerings = {name: support.lowering for name, support in OPERATORS.items() if support.lowering}
    unused = set(lowerings)
    for name, lowering in lowerings.items():
        declare(name, lowering=functools.partial(watched, name, lowering))
    return unused


def sweep(patterns, path=None):
    """Print a line for each case that matches one of `patterns`, then a summary. Gives the cases under the floor."""
    figures, unused = {}, _watch_lowerings()
    for case in cases():
        if any(case == pattern or fnmatch.fnmatchcase(case, pattern) for pattern in patterns):
            with warnings.catch_warnings(action="ignore"):
                found = [measure(case, scale) for scale in SCALES]
            figures[case] = [ratio for ratio, _, _ in found]
            columns = "".join(f"{ratio:7.2f}x{micros:8.0f} us" for ratio, micros, _ in found)
            print(f"{columns}  {case}{' (torch)' if found[-1][2] else ''}", flush=True)
            if path:
                path.write_text(json.dumps(figures, indent=1))
    slow = [case for case, ratios in figures.items() if min(ratios) < FLOOR]
    means = [f"{statistics.geometric_mean(ratios):.2f}x" for ratios in zip(*figures.values())]
    print(f"{len(figures)} cases, geometric means {' and '.join(means)}, {len(slow)} under {FLOOR}x")
    if patterns == ["*"]:
        print("No case uses the lowering of:", ", ".join(sorted(unused)))
    return slow
