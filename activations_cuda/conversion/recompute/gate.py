"""`activation(gate) * up`. Its backward is one kernel, unless the activation's gradient is read."""

import weakref
from typing import Any

from torch import Tensor
from torch.autograd import Function

from ...ops.gated.operation import compute_gate_gradients
from ...ops.gated.reference import GateOptions
from ...ops.pointwise.catalog import Activation
from ..torch_private import get_version
from .nodes import SavedTensor


class GateProduct(Function):
    """A product with an edge to the activation's input too, so that backward can skip its node."""

    @staticmethod
    def forward(ctx: Any, activated: Tensor, up: Tensor, gate: Tensor) -> Tensor:
        ctx.kernel = None
        ctx.save_for_backward(activated, up, gate)
        return activated * up

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        activated, up, gate = ctx.saved_tensors
        if ctx.kernel is None:
            return dy * up, dy * activated, None
        backend, activation = ctx.kernel
        dgate, dup = compute_gate_gradients(
            dy, gate, up, backend, activation, GateOptions(), (True, True)
        )
        return None, dup, dgate


class Gate:
    """An activation whose result may be multiplied. It references tensors and nodes weakly."""

    def __init__(self, x: Tensor, y: Tensor, backend: str, activation: Activation) -> None:
        self.output, self.node = weakref.ref(y), weakref.ref(y.grad_fn)
        self.versions, self.kernel = (get_version(x), get_version(y)), (backend, activation)
        #: Each product's node, and what it saved for the activation's result.
        self.products: list[tuple[weakref.ref[Any], weakref.ref[SavedTensor]]] = []
        #: Whether user code has hooked the result, or read its `grad_fn`.
        self.is_hooked = False

    def matches_operands(self, x: Tensor, y: Tensor, up: Tensor) -> bool:
        return (
            y is self.output()
            and y.grad_fn is self.node()
            and (get_version(x), get_version(y)) == self.versions
            and (up.shape, up.dtype, up.device) == (x.shape, x.dtype, x.device)
        )

    def fuse_backward(self) -> int:
        """Skip the activation's node if its gradient is unobservable. Returns the product count."""
        node: Any = self.node()
        if self.is_hooked or self.output() is not None or node is None:
            return 0
        node.set_materialize_grads(False)
        products = [(product(), saved()) for product, saved in self.products]
        for product, saved in products:
            if product is not None and saved is not None:
                product.kernel = self.kernel
                saved.remove_node()
        return len(products)
