"""Inputs on the device under test. Values come from the CPU generator, so devices agree."""

import math

import pytest
import torch

#: Set from `--device`.
DEVICE = torch.device("cpu")

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (torch.float32, *HALVES, torch.float64)


def label(value):
    """A short test id."""
    if isinstance(value, dict):
        return ",".join(f"{key}={label(item)}" for key, item in value.items()) or "plain"
    if isinstance(value, tuple | list):
        return "x".join(map(label, value)) or "scalar"
    return getattr(value, "__name__", str(value)).removeprefix("torch.")


def each(name, values):
    """Parametrises a test, with readable ids."""
    return pytest.mark.parametrize(name, list(values), ids=label)


each_dtype = each("dtype", FLOATS)


def tensor(values, dtype=None):
    return torch.as_tensor(values, dtype=dtype).to(DEVICE)


def randn(*shape, dtype=torch.float32, scale=1.0):
    drawn = torch.randn(shape, dtype=torch.promote_types(dtype, torch.float32))
    return tensor(drawn * scale, dtype)


def rand(*shape, dtype=torch.float32):
    return tensor(torch.rand(shape, dtype=torch.promote_types(dtype, torch.float32)), dtype)


def randint(high, *shape):
    return tensor(torch.randint(high, shape))


def factors_like(x):
    """Magnitudes in [1, 2] of either sign, which cannot bring an overflow back into range."""
    return ((rand(*x.shape, dtype=x.dtype) + 1) * (randint(2, *x.shape) * 2 - 1)).to(x.dtype)


def leaf(x):
    return x.detach().requires_grad_()


def every_finite(dtype):
    """Each finite value of a 16-bit type."""
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    return tensor(values[values.isfinite()])


def sweep(dtype, count):
    """Finite values over the whole range, thickest near zero, in the tails and beside kinks."""
    if dtype in HALVES:
        return every_finite(dtype)
    info = torch.finfo(dtype)
    underflow = -math.log(info.tiny * info.eps)

    def uniform(reach):
        return (torch.rand(count // 5, dtype=torch.float64) * 2 - 1) * reach

    marks = [0, 0.25, 0.5, 1, 2, 2.5, 3, 6, 10, 20, info.tiny, math.sqrt(info.max), info.max]
    marks = torch.tensor(marks, dtype=dtype)
    above, below = marks.nextafter(marks[-1]), marks.nextafter(marks[0])
    magnitudes = torch.cat([marks, above, below, uniform(math.log(info.max)).exp()])
    spans = [uniform(reach) for reach in (2, 7, 40, 2.1 * underflow)]
    return tensor(torch.cat([magnitudes, -magnitudes, *spans]), dtype)


def leaves(inputs):
    return [leaf(x) if x.is_floating_point() else x for x in inputs]


def gradients(y, inputs, upstream, **options):
    """Those of the inputs that `y` has a gradient for."""
    learning = [x for x in inputs if x.requires_grad]
    actual = torch.autograd.grad(y, learning, upstream, allow_unused=True, **options)
    return [gradient for gradient in actual if gradient is not None]


def run(function, *inputs, upstream=None):
    """The result, then the gradient of each floating-point input. Layouts are kept."""
    inputs = leaves(inputs)
    y = function(*inputs)
    upstream = torch.ones_like(y) if upstream is None else upstream
    return y.detach(), *gradients(y, inputs, upstream)


def assert_same(actual, expected):
    """Equal in dtype, shape and every value, NaN included."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_near(actual, expected, scale=0.0):
    """Equal in dtype and shape, and within a few roundings of the largest element or `scale`.

    This compares two computations of a tensor or a tuple of them. `bounds` holds one to the truth.
    """
    if not isinstance(expected, torch.Tensor):
        for pair in zip(actual, expected, strict=True):
            assert_near(*pair, scale)
        return
    roundings = 2 if expected.dtype in HALVES else 32
    largest = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
    tolerance = roundings * torch.finfo(expected.dtype).eps * max(largest, scale)
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, equal_nan=True)
