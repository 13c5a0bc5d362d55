"""`torch.fft` and the short-time transforms. The kernel has its own tests, at many lengths."""

import pytest
import torch
from torch import fft

import drypoint
from drypoint import Dim
from tests.exporting.support import assert_exports
from tests.helpers import assert_compiles, assert_native, assert_same


def test_axes_lengths_and_scalings():
    def transforms(x, z):
        real = fft.rfft(x, 20, 1, "ortho"), fft.fft(x), fft.rfftn(x), fft.ihfft(x, dim=0), fft.fft2(x, norm="forward")
        return real, fft.ifft2(z, (4, 9)), fft.irfft2(z), fft.hfft(z, 7, 0), fft.fftshift(fft.fft(z, dim=1))

    x, z = torch.randn(3, 10, 9), torch.randn(9, 5, 12, dtype=torch.complex64)
    found, expected = assert_compiles(transforms, x, z)(x, z), transforms(x, z)
    assert [y.stride() for y in (*found[0], *found[1:])] == [y.stride() for y in (*expected[0], *expected[1:])]


def test_the_phase_of_a_real_term_is_eagers():
    assert_compiles(lambda x: fft.rfft(x).angle()[:, [0, -1]], torch.randn(16, 74))


def test_a_convolution_and_its_gradients_at_any_length():
    def convolve(x, kernel):
        size = 2 * x.shape[-1]
        y = fft.irfft(fft.rfft(x, size) * fft.rfft(kernel, size), size)[..., : x.shape[-1]]
        return y, torch.autograd.grad(fft.irfft(fft.rfft(y) ** 2, x.shape[-1]).square().sum(), (x, kernel))

    fast = drypoint.compile(convolve, fullgraph=True)
    for length in (16, 21, 97, 64, 37, 10):
        operands = torch.randn(2, length, requires_grad=True), torch.randn(5, requires_grad=True)
        with torch.enable_grad():
            assert_same(fast(*operands), convolve(*operands))
    assert_native(fast)
    assert drypoint.explain(fast).recordings <= 3


def test_an_image_of_any_size():
    def blur(x):
        windows = torch.hann_window(x.shape[0])[:, None] + torch.blackman_window(x.shape[1], periodic=False)
        weights = fft.fftfreq(x.shape[0])[:, None] ** 2 + fft.rfftfreq(x.shape[1]) ** 2
        return fft.irfft2(fft.rfft2(x) * (-weights).exp(), x.shape), fft.fft2(x * windows)

    cases = [(torch.randn(size),) for size in ((12, 16), (37, 9), (2, 3), (5, 2))]
    assert_exports(blur, *cases, dynamic_shapes=({0: Dim("h", min=2), 1: Dim("w", min=2)},))


@pytest.mark.parametrize("options", [{}, {"normalized": True, "onesided": False, "win_length": 24}])
def test_there_and_back_through_a_spectrogram(options):
    window = torch.hann_window(options.get("win_length", 32))

    def denoise(wave):
        spectrum = torch.stft(wave, 32, 8, window=window, return_complex=True, **options)
        spectrum = spectrum * spectrum.abs().sigmoid()
        lengths = (None, wave.shape[-1], 60)
        return spectrum, [torch.istft(spectrum, 32, 8, window=window, length=n, **options) for n in lengths]

    cases = [(torch.randn(2, length),) for length in (200, 97, 64)]
    assert_compiles(denoise, *cases[0])
    assert_exports(denoise, *cases, dynamic_shapes=({1: Dim("n", min=64)},))


def test_windows_that_leave_gaps_are_refused_as_in_eager():
    def invert(spectrum, window):
        return torch.istft(spectrum, 16, 8, window=window)

    fast = drypoint.compile(invert, dynamic=True)
    for frames in (5, 9):
        spectrum = torch.randn(9, frames, dtype=torch.complex64)
        assert_same(fast(spectrum, torch.ones(16)), invert(spectrum, torch.ones(16)))
    assert_native(fast)
    with pytest.raises(RuntimeError, match="overlap add"):
        fast(spectrum, torch.zeros(16))
