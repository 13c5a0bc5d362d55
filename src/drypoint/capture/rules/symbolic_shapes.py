"""Functions whose C++ would fix symbolic sizes. Where there are any, these run in their place, above autograd.

Each takes the arguments of torch's function of that name, and may give `NotImplemented`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from drypoint.capture.symbolic.numbers import node_of
from drypoint.host.nested import flatten
from drypoint.lowering.assumptions import assume_equal
from drypoint.lowering.composites import require
from drypoint.lowering.interpolate import as_fraction

_POOL_OPTIONS = {
    "avg": ("padding", "ceil_mode", "count_include_pad", "divisor_override"),
    "max": ("padding", "dilation", "ceil_mode"),
}


def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Any:
    if dim is None:
        return input.reshape(-1).gather(0, indices.reshape(-1))
    if input.dim() != indices.dim() or indices.dtype is not torch.int64 or not -input.dim() <= dim < input.dim():
        return NotImplemented
    # Along the other axes the two are broadcast.
    shape = list(torch.broadcast_tensors(*(x.sum(dim, keepdim=True) for x in (input.detach(), indices)))[0].shape)
    shape[dim] = -1
    return input.expand(shape).gather(dim, indices.expand(shape) % input.shape[dim])


def _kron(input: Tensor, other: Tensor) -> Tensor:
    rank = max(input.dim(), other.dim())
    outer, inner = ([1] * (rank - x.dim()) + list(x.shape) for x in (input, other))
    input = input.reshape([part for size in outer for part in (size, 1)])
    other = other.reshape([part for size in inner for part in (1, size)])
    return (input * other).contiguous().view([a * b for a, b in zip(outer, inner)])


def _projections(x: Tensor, hidden: Tensor, *weights: Any) -> tuple[Tensor, Tensor]:
    if x.shape[0] != hidden.shape[0]:
        raise RuntimeError("the input and the hidden state have different batch sizes")
    return functional.linear(x, *weights[0::2]), functional.linear(hidden, *weights[1::2])


def _lstm_cell(x: Tensor, states: Sequence[Tensor], *weights: Any) -> tuple[Tensor, Tensor]:
    if states[0].shape != states[1].shape:
        raise RuntimeError("the two states have different shapes")
    admit, keep, news, emit = torch.add(*_projections(x, states[0], *weights)).chunk(4, 1)
    memory = keep.sigmoid() * states[1] + admit.sigmoid() * news.tanh()
    return emit.sigmoid() * memory.tanh(), memory


def _gru_cell(x: Tensor, hidden: Tensor, *weights: Any) -> Tensor:
    given, recalled = (part.chunk(3, 1) for part in _projections(x, hidden, *weights))
    news = (given[2] + (given[0] + recalled[0]).sigmoid() * recalled[2]).tanh()
    return (hidden - news) * (given[1] + recalled[1]).sigmoid() + news


def _plain_cell(activation: Callable[[Tensor], Tensor], x: Tensor, hidden: Tensor, *weights: Any) -> Tensor:
    return activation(torch.add(*_projections(x, hidden, *weights)))


def _one_hot(input: Tensor, num_classes: int = -1) -> Any:
    if type(num_classes) is not torch.SymInt or num_classes < 1 or input.dtype is not torch.int64:
        return NotImplemented
    require(((input >= 0) & (input < num_classes)).all(), "a class is out of range")
    return (input.unsqueeze(-1) == torch.arange(num_classes, device=input.device)).long().contiguous()


def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Any:
    """Where the targets are probabilities, the weights of the classes go into them."""
    if weight is None or not (input.dim() == target.dim() > 0 and input.dtype is target.dtype is weight.dtype):
        return NotImplemented
    if not (input.is_floating_point() and weight.dim() == 1 and ignore_index < 0 and 0 <= label_smoothing <= 1):
        return NotImplemented
    classes = input.shape[min(input.dim() - 1, 1)]
    if any(a != b for a, b in zip((*input.shape, classes), (*target.shape, *weight.shape))):
        raise RuntimeError("the probabilities must have the input's shape, and there must be a weight for each class")
    if label_smoothing and classes:
        target = target * (1 - label_smoothing) + label_smoothing / classes
    weighted = target * weight.view(classes, *[1] * (input.dim() - 2))
    return torch.ops.aten.cross_entropy_loss(input, weighted, None, reduction)


def _segment_reduce(data: Tensor, reduce: str, *, lengths: Any = None, offsets: Any = None, **options: Any) -> Any:
    """Only tie the leading sizes. torch does not compare them, so a probe at unequal ones would read past an end."""
    if (bounds := offsets if lengths is None else lengths) is not None:
        for pair in zip(data.shape, bounds.shape[:-1]):
            assume_equal(*(node.numbers.size(node) if (node := node_of(size)) else size for size in pair))
    return NotImplemented


def _least_squares(input: Tensor, *rest: Any, **options: Any) -> Any:
    """Only ask whether a batch of matrices is tall, since the rank of the residuals follows from that."""
    if input.dim() > 2:
        bool(input.shape[-2] > input.shape[-1])
    return NotImplemented


def _upsample(name: str, x: Tensor, shape: Any = None, *options: Any, **named: Any) -> Any:
    """The form that `interpolate` calls, which ends with a list of scales or None."""
    if named or len(options) != 2 - ("nearest" in name) or not isinstance(scales := options[-1], list | tuple | None):
        return NotImplemented
    if (shape is None) == (scales is None) or len(shape or scales or ()) != x.dim() - 2:
        return NotImplemented
    if scales is not None:
        scales = [float(scale) for scale in scales]
        shape = [_scaled(size, scale) for size, scale in zip(x.shape[2:], scales)]
    return getattr(torch.ops.aten, name).default(x, shape, *options[:-1], *(scales or ()))


def _scaled(size: int, scale: float) -> int:
    if fraction := as_fraction(scale):
        return size * fraction.numerator // fraction.denominator
    return torch.sym_int(size * scale)


def _pad_sequence(
    sequences: Sequence[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Any:
    if padding_side not in ("left", "right") or any(x.dim() != sequences[0].dim() or not x.dim() for x in sequences):
        return NotImplemented
    first, longest = sequences[0], functools.reduce(torch.sym_max, [x.shape[0] for x in sequences])
    rows = []
    for x in sequences:
        filler = first.new_full((longest - x.shape[0], *first.shape[1:]), padding_value)
        x = x.to(first.dtype).expand(-1, *first.shape[1:])
        rows.append(torch.cat([x, filler] if padding_side == "right" else [filler, x]))
    return torch.stack(rows, 0 if batch_first else 1).contiguous()


def _cov(input: Tensor, *, correction: int = 1, fweights: Any = None, aweights: Any = None) -> Any:
    if fweights is not None or aweights is not None or input.dim() not in (1, 2) or not input.is_floating_point():
        return NotImplemented
    if input.shape[-1] <= correction:  # torch warns
        return NotImplemented
    rows = torch.atleast_2d(input)
    centred = rows - rows.mean(1, keepdim=True)
    return (centred @ centred.T / (input.shape[-1] - correction)).squeeze()


def _corrcoef(input: Tensor) -> Any:
    if (covariance := _cov(input)) is NotImplemented:
        return NotImplemented
    if covariance.dim() == 0:
        return covariance / covariance
    deviations = covariance.diagonal().sqrt()
    return (covariance / deviations[:, None] / deviations).clamp(-1, 1)


def _gradient(input: Tensor, *, spacing: Any = 1, dim: Any = None, edge_order: int = 1) -> Any:
    axes = range(input.dim()) if dim is None else dim if isinstance(dim, list | tuple) else [dim]
    if type(spacing) not in (int, float) or edge_order != 1 or not input.is_floating_point():
        return NotImplemented
    if len({axis % input.dim() for axis in axes}) != len(axes):
        return NotImplemented

    def along(axis: int) -> Tensor:
        if (size := input.shape[axis]) < 2:
            raise RuntimeError("a gradient needs at least two samples along each axis")
        first, last = (input.narrow(axis, at + 1, 1) - input.narrow(axis, at, 1) for at in (0, size - 2))
        inner = (input.narrow(axis, 2, size - 2) - input.narrow(axis, 0, size - 2)) / 2
        return torch.cat([first, inner, last], axis) / spacing

    return tuple(map(along, axes))


def _frequencies(negative: bool, n: int, d: float = 1.0, *, dtype: Any = None, **options: Any) -> Any:
    dtype = dtype or torch.get_default_dtype()
    if options.keys() - {"device"} or not dtype.is_floating_point or n < 1:
        return NotImplemented
    cycles = torch.arange(n if negative else n // 2 + 1, **options)
    cycles = torch.where(cycles < (n + 1) // 2, cycles, cycles - n) if negative else cycles
    return (cycles.double() / n / d).to(dtype)


def _cosine_window(
    weights: Sequence[float], window_length: int, periodic: bool = True, *rest: Any, **options: Any
) -> Any:
    """`weights` are those of the cosines with 0, 1, 2... periods in the window."""
    size, dtype = window_length, options.pop("dtype", None) or torch.get_default_dtype()
    if rest or options.keys() - {"device"} or not dtype.is_floating_point:
        return NotImplemented
    angles = torch.arange(size, **options).double() * (2 * math.pi) / (size if periodic else size - 1)
    window = functools.reduce(torch.add, (weight * (angles * turns).cos() for turns, weight in enumerate(weights)))
    return window.masked_fill(torch.full((), size, **options) == 1, 1).to(dtype)


def _whole_window(like: Tensor, window: Tensor | None, length: int | None, n_fft: int) -> Tensor | None:
    """The window in the middle of `n_fft` points, or None if it does not fit them."""
    length = n_fft if length is None else length
    if not 0 < length <= n_fft or (window is not None and window.shape != (length,)):
        return None
    window = like.new_ones(length, dtype=like.dtype.to_real()) if window is None else window
    margin = n_fft - length
    return functional.pad(window, (margin // 2, margin - margin // 2))


def _stft(input: Tensor, n_fft: int, *options: Any, **named: Any) -> Any:
    """The form that `torch.stft` calls once it has padded the signal."""
    if named or len(options) != 7 or not (input.is_floating_point() or input.is_complex()) or input.dim() not in (1, 2):
        return NotImplemented
    hop, length, window, normalized, onesided, as_complex, aligned = options
    if aligned is not None or (window := _whole_window(input, window, length, n_fft)) is None:
        return NotImplemented
    is_complex = input.is_complex() or window.is_complex()
    if (onesided and is_complex) or (as_complex is None and not is_complex):
        return NotImplemented
    frames = input.unfold(-1, n_fft, n_fft // 4 if hop is None else hop) * window
    transform = torch.fft.fft if is_complex or onesided is False else torch.fft.rfft
    result = transform(frames, norm="ortho" if normalized else "backward").transpose(-1, -2)
    return torch.view_as_real(result) if as_complex is False else result


def _istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Any:
    hop, whole = n_fft // 4 if hop_length is None else hop_length, _whole_window(input, window, win_length, n_fft)
    if whole is None or not input.is_complex() or input.dim() not in (2, 3) or not 0 < hop <= (win_length or n_fft):
        return NotImplemented
    onesided = input.shape[-2] != n_fft if onesided is None else onesided
    if input.shape[-2] != (n_fft // 2 + 1 if onesided else n_fft) or input.numel() == 0:
        return NotImplemented
    if onesided if return_complex else whole.is_complex():
        return NotImplemented
    input = torch.view_as_complex(torch.view_as_real(input.resolve_conj()))  # which lays out its gradient as eager does
    transform = torch.fft.ifft if return_complex else torch.fft.irfft
    frames = transform(input.transpose(-1, -2), n_fft, norm="ortho" if normalized else "backward") * whole
    count, start = input.shape[-1], n_fft // 2 if center else 0
    total = n_fft + hop * (count - 1)
    kept = total - 2 * start if length is None else torch.sym_min(length, total - start)

    def overlapped(x: Tensor) -> Tensor:
        axis = x.dim() - 2
        return torch.ops.aten.unfold_backward(x, [*x.shape[:axis], total], axis, n_fft, hop).narrow(axis, start, kept)

    envelope = overlapped(whole.pow(2).expand(count, n_fft))
    require(~(envelope.abs().min() < 1e-11), "the windows of istft add up to zero somewhere")
    signal = overlapped(frames) / envelope
    return signal if length is None else functional.pad(signal, (0, length - kept))


def _pool(kind: str, rank: int, input: Tensor, kernel_size: Any, stride: Any = None, *rest: Any, **more: Any) -> Any:
    """A window as large as the input along some axes, and of one element along the others, is an adaptive one."""
    window, steps = (
        list(x) if isinstance(x, list | tuple) else [x] * rank for x in (kernel_size, () if stride is None else stride)
    )
    options = dict(zip(_POOL_OPTIONS[kind], rest)) | more
    plain = _all_are(options.get("padding", 0), 0) and _all_are(options.get("dilation", 1), 1)
    plain = plain and options.get("divisor_override") is None and options.keys() <= {*_POOL_OPTIONS[kind]}
    if not plain or len(window) != rank or input.dim() - rank not in (1, 2) or torch.SymInt not in map(type, window):
        return NotImplemented
    shape, steps = [], steps or window
    for size, length, step in zip(input.shape[-rank:], window, steps * rank):
        if length == size and size > 0 and step > 0:
            shape.append(1)
        elif type(length) is int and length == step == 1:
            shape.append(size)
        else:
            return NotImplemented
    return getattr(functional, f"adaptive_{kind}_pool{rank}d")(input, shape)


def _max_pool1d(input: Tensor, kernel_size: Any, stride: Any = None, *rest: Any, **more: Any) -> Any:
    """Any other window is that of a two-dimensional pool over one row."""
    if (result := _pool("max", 1, input, kernel_size, stride, *rest, **more)) is not NotImplemented:
        return result
    options: dict[str, Any] = {"padding": 0, "dilation": 1} | dict(zip(_POOL_OPTIONS["max"], rest)) | more
    numbers = [*flatten([kernel_size, stride or kernel_size, options.pop("padding"), options.pop("dilation")])]
    if len(numbers) != 4 or input.dim() not in (2, 3) or not input.is_floating_point():
        return NotImplemented
    size, step, padding, dilation = numbers
    pooled = torch.max_pool2d(input.unsqueeze(-2), (1, size), (1, step), (0, padding), (1, dilation), **options)
    tracked = input.requires_grad and torch.is_grad_enabled()  # else torch has a kernel that gives dense rows
    return pooled.squeeze(-2) if tracked else pooled.squeeze(-2).contiguous()


def _all_are(numbers: Any, wanted: int) -> bool:
    return all(number == wanted for number in (numbers if isinstance(numbers, list | tuple) else [numbers]))


_UPSAMPLES = (
    *(f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
)
STAND_INS: dict[str, Callable[..., Any]] = {
    "take_along_dim": _take_along_dim,
    "kron": _kron,
    "cov": _cov,
    "corrcoef": _corrcoef,
    "gradient": _gradient,
    "fft_fftfreq": functools.partial(_frequencies, True),
    "fft_rfftfreq": functools.partial(_frequencies, False),
    "hann_window": functools.partial(_cosine_window, (0.5, -0.5)),
    "hamming_window": functools.partial(_cosine_window, (0.54, -0.46)),
    "blackman_window": functools.partial(_cosine_window, (0.42, -0.5, 0.08)),
    "stft": _stft,
    "istft": _istft,
    "pad_sequence": _pad_sequence,
    "one_hot": _one_hot,
    "linalg_lstsq": _least_squares,
    "segment_reduce": _segment_reduce,
    "cross_entropy_loss": _cross_entropy,
    **{f"{kind}_pool{n}d": functools.partial(_pool, kind, n) for kind in ("avg", "max") for n in (1, 2, 3)},
    "max_pool1d": _max_pool1d,
    **{name: functools.partial(_upsample, name) for name in _UPSAMPLES},
    "lstm_cell": _lstm_cell,
    "gru_cell": _gru_cell,
    "rnn_tanh_cell": functools.partial(_plain_cell, torch.tanh),
    "rnn_relu_cell": functools.partial(_plain_cell, torch.relu),
}
