"""cuDNN's C API, in the copy that torch brings. PyTorch itself does not use it for these ops."""

import ctypes
import functools
import math
from typing import Any

import torch
from torch import Tensor

from ..case import Case
from ..operations import Function
from .contender import (
    NO_SUCH_OP,
    Contender,
    Differentiable,
    Unavailable,
    require,
    require_first_order,
)

# The enumerators of cudnn_graph.h and cudnn_ops.h.
_DATA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 9}
_NCHW, _ACCURATE, _LOG, _MODE_CHANNEL, _PROPAGATE_NAN = 0, 1, 2, 1, 1
_NOT_SUPPORTED = range(3000, 4000)

#: Each op's mode and coefficient. This API has no GELU, leaky ReLU or softplus.
_ACTIVATIONS = {
    "sigmoid": (0, 0.0),
    "relu": (1, 0.0),
    "tanh": (2, 0.0),
    "relu6": (3, 6.0),
    "elu": (4, 1.0),
    "silu": (6, 0.0),
}
#: Each op's algorithm and dimension.
_SOFTMAXES = {
    "softmax": (_ACCURATE, -1),
    "log_softmax": (_LOG, -1),
    "softmax_channels": (_ACCURATE, 1),
    "softmax_dim0": (_ACCURATE, 0),
}
_ONE, _ZERO = (ctypes.pointer(ctypes.c_float(value)) for value in (1, 0))


def differentiable(forward: Function, backward: Function, saves: str) -> Function:
    """`forward(x)` and `backward(dy, *saved)` under autograd. `saves` lists some of x and y."""

    class Cudnn(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            y = forward(x)
            ctx.save_for_backward(*(x if name == "x" else y for name in saves))
            return y

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> Tensor:
            return backward(dy, *ctx.saved_tensors)

    return Cudnn.apply


@functools.cache
def _load_library() -> ctypes.CDLL:
    require(torch.backends.cudnn.is_available(), "this build of torch has no cuDNN")
    try:
        ctypes.CDLL(f"libcudnn.so.{torch.backends.cudnn.version() // 10000}", ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise Unavailable(str(error)) from error
    library = ctypes.CDLL(None)  # Finds each function as torch would, preloaded ones first.
    library.cudnnGetErrorString.restype = ctypes.c_char_p
    return library


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_load_library(), name)(*arguments):
        kind = Unavailable if status in _NOT_SUPPORTED else RuntimeError
        raise kind(f"{name}: {_load_library().cudnnGetErrorString(status).decode()}")


def _create(kind: str) -> ctypes.c_void_p:
    created = ctypes.c_void_p()
    _call(f"cudnnCreate{kind}", ctypes.byref(created))
    return created


@functools.cache
def _get_handle() -> ctypes.c_void_p:
    """On the default stream."""
    return _create("")


def _make_runner(case: Case, dim: int, *settings: object) -> Function:
    """Calls a function of the form `(handle, *settings, alpha, *inputs, beta, output)`."""
    dim %= len(case.shape)
    sizes = (math.prod(case.shape[:dim]), case.shape[dim], math.prod(case.shape[dim + 1 :]), 1)
    layout, handle = _create("TensorDescriptor"), _get_handle()
    _call("cudnnSetTensor4dDescriptor", layout, _NCHW, _DATA_TYPES[case.dtype], *sizes)

    def described(*tensors: Tensor) -> list[ctypes.c_void_p]:
        return [part for t in tensors for part in (layout, ctypes.c_void_p(t.data_ptr()))]

    def run(name: str, *inputs: Tensor) -> Tensor:
        output = torch.empty_like(inputs[0])
        _call(name, handle, *settings, _ONE, *described(*inputs), _ZERO, *described(output))
        return output

    return run


def _make_activation(case: Case) -> Function:
    mode, coefficient = _ACTIVATIONS[case.op]
    kind = _create("ActivationDescriptor")
    _call("cudnnSetActivationDescriptor", kind, mode, _PROPAGATE_NAN, ctypes.c_double(coefficient))
    if case.op == "silu":
        _call("cudnnSetActivationDescriptorSwishBeta", kind, ctypes.c_double(1))
    run = _make_runner(case, -1, kind)
    return differentiable(
        lambda x: run("cudnnActivationForward", x),
        lambda dy, x, y: run("cudnnActivationBackward", y, dy, x),
        saves="xy",
    )


def _make_softmax(case: Case) -> Function:
    algorithm, dim = _SOFTMAXES[case.op]
    run = _make_runner(case, dim, algorithm, _MODE_CHANNEL)
    return differentiable(
        lambda x: run("cudnnSoftmaxForward", x),
        lambda dy, y: run("cudnnSoftmaxBackward", y, dy),
        saves="y",
    )


def require_plain(case: Case) -> None:
    require(case.device == "cuda", "needs a GPU")
    require_first_order(case)
    require(case.dtype in _DATA_TYPES, f"is not called in {case.dtype}")
    require(case.layout == "contiguous", "is called on contiguous tensors only")


def adapt(case: Case) -> Contender:
    require(case.device == "cuda", "needs a GPU")
    require(case.op in _ACTIVATIONS or case.op in _SOFTMAXES, NO_SUCH_OP)
    require_plain(case)
    return Differentiable(
        case, _make_softmax(case) if case.op in _SOFTMAXES else _make_activation(case)
    )
