"""What autograd saves instead of a tensor that is cheap to recompute."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.compiler import is_dynamo_compiling

from .. import torch_private
from ..torch_private import get_version


def get_geometry(x: Tensor) -> tuple[Any, ...]:
    """The arguments of `as_strided` that give `x` from its storage."""
    return x.shape, x.stride(), x.storage_offset()


def _convert_layout(x: Tensor, dtype: torch.dtype, strides: tuple[int, ...]) -> Tensor:
    """`x` with this `dtype`, and these dense `strides` from the start of its storage."""
    if x.stride() == strides and not x.storage_offset():
        return x if x.dtype == dtype else x.to(dtype)
    return x.new_empty_strided(x.shape, strides, dtype=dtype).copy_(x)


def identity(x: Tensor) -> Tensor:
    """The function of a cast or a clone. `RecomputeNode.compute` sets the dtype and strides."""
    return x


class RecomputeNode:
    """`function(*operands)`, which gives the contents of one storage.

    An `Operand` among the operands is loaded first. A tensor among them is a private copy.
    """

    #: The recomputed result, and the stream on which it may be read.
    cache: tuple[Tensor, object] | None = None

    def __init__(
        self, result: Tensor, function: Callable[..., Tensor], operands: Sequence[Any], exact: bool
    ) -> None:
        self.function, self.operands = function, operands
        self.dtype, self.geometry = result.dtype, get_geometry(result)
        self.result, self.version = weakref.ref(result), get_version(result)
        inputs = [operand.node for operand in operands if type(operand) is Operand and operand.node]
        #: Whether it reproduces the forward result bit for bit, and not only up to rounding.
        self.is_exact: bool = exact and all(node.is_exact for node in inputs)
        self.depth: int = 1 + max([node.depth for node in inputs], default=0)
        #: The saved tensors that it replaces, and that backward has not read yet.
        self.consumers: set[weakref.ref[SavedTensor]] = set()

    def compute(self) -> Tensor:
        """The result. It is cached while it has consumers in the running backward pass.

        With `create_graph` it stays cached, or the graph of each gradient would save its own copy.
        """
        if (cache := self.cache) and cache[1] == _get_stream(cache[0]):
            return cache[0]
        value = self.function(*[o.load() if type(o) is Operand else o for o in self.operands])
        value = _convert_layout(value, self.dtype, self.geometry[1])
        if self.consumers and torch_private.is_in_backward():
            if not torch.is_grad_enabled():
                torch_private.queue_callback(partial(_clear_cache, weakref.ref(self)))
            self.set_cache(value)
        return value

    def set_cache(self, value: Tensor) -> None:
        self.cache = value, _get_stream(value)

    def clear_cache(self) -> None:
        """Called when a backward pass with `retain_graph` ends."""
        self.cache = None


class WideningNode(RecomputeNode):
    """A cast from a private, narrower copy. It stores that copy or the result, and never both."""

    def __init__(self, wide: Tensor, narrow_dtype: torch.dtype) -> None:
        super().__init__(wide, identity, [wide.to(narrow_dtype)], exact=True)
        self.narrow_dtype = narrow_dtype

    def set_cache(self, value: Tensor) -> None:
        self.operands = [value]

    def clear_cache(self) -> None:
        self.operands = [self.operands[0].to(self.narrow_dtype)]


class ResidualSumNode(RecomputeNode):
    """A residual stream plus a private term. Once computed, it stores the sum and not the term."""

    def set_cache(self, value: Tensor) -> None:
        self.function, self.operands = identity, [value]


def _get_stream(x: Tensor) -> object:
    return torch.accelerator.current_stream(x.get_device()) if x.is_cuda else None


def _clear_cache(reference: Callable[[], RecomputeNode | None]) -> None:
    if node := reference():
        node.clear_cache()


class Operand:
    """The current value of a tensor: the tensor itself, or a view of the result of `node`."""

    #: Whether only another operation saves `tensor`. Stock's backward may never read it.
    is_borrowed = False

    def __init__(self, x: Tensor, node: RecomputeNode | None = None) -> None:
        self.node = node
        if node is None:
            self.tensor, self.version = x.detach(), get_version(x)
        else:
            self.geometry = get_geometry(x)

    def copy_tensor(self) -> None:
        """Replace `tensor` with a private copy, so that the original may be modified."""
        if not self.is_stale():
            self.is_borrowed = False
            with torch.inference_mode(False):
                Operand.__init__(self, self.tensor.clone())

    def is_stale(self) -> bool:
        return self.node is None and get_version(self.tensor) != self.version

    def is_saved(self) -> bool:
        """Whether backward reads this tensor, and not only others that are computed from it."""
        return bool(self.node.consumers) if self.node else not self.is_stale()

    def check_version(self) -> None:
        """Saved-tensor hooks disable autograd's own check."""
        if (version := get_version(self.tensor)) != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a {self.tensor.dtype} tensor is at version {version}; "
                f"expected version {self.version} instead"
            )

    def load(self) -> Tensor:
        if (node := self.node) is None:
            self.check_version()
            return self.tensor
        value = node.compute()
        return value if self.geometry == node.geometry else value.as_strided(*self.geometry)

    def match_function(self, function: Callable[..., Tensor]) -> Any:
        """The operands of `function`, if this is its entire result. Otherwise None."""
        node = self.node
        is_match = node and node.function is function and node.geometry == self.geometry
        return node.operands if node and is_match else None


class SavedTensor(Operand):
    """What the pack hook returns to autograd."""

    is_private = False

    def replace_with(self, node: RecomputeNode) -> None:
        """Release the tensor's memory. An empty tensor that shares its version counter remains."""
        if self.node is None:
            self.node, self.geometry = node, get_geometry(self.tensor)
            self.tensor.data = self.tensor.new_empty(0)
            node.consumers.add(weakref.ref(self, node.consumers.discard))

    def restore_tensor(self, storage: UntypedStorage) -> None:
        """Undo `replace_with`, given the `storage` of the node's result."""
        shape, strides, offset = self.geometry
        self.tensor.data = self.tensor.new_empty(0).set_(storage, offset, shape, strides)
        self.remove_node()

    def make_private(self) -> None:
        """Ignore later modifications of this tensor, which stock would not have saved."""
        if self.node is not None:
            self.tensor, self.version, self.is_private = self.tensor.new_empty(0), 0, True

    def remove_node(self) -> None:
        if self.node is not None:
            self.node.consumers.discard(weakref.ref(self))
            self.node = None

    @torch_private.skip_frame_recursively
    def unpack(self) -> Tensor:
        if is_dynamo_compiling():  # Compiled autograd traces unpack hooks.
            return torch.compiler.disable(SavedTensor.unpack)(self)
        self.check_version()
        if (node := self.node) is None:
            return self.tensor
        if not torch.is_grad_enabled():
            node.consumers.discard(weakref.ref(self))
        result = None if self.is_private else node.result()
        if result is not None and get_version(result) == node.version:
            value = result.detach().as_strided(*self.geometry)
        else:
            value = self.load()
        if not node.consumers:
            node.cache = None
        return value
