"""Logits that are computed only if something other than a loss uses them.

`head.py` returns them from an output layer. `expression.py` has the one list of operations that
keep them lazy, and `loss.py` the losses that fuse. On any other use, `tensor.py` materialises them
and runs PyTorch's own code. `weight.py` preserves the weight of the forward pass until then.
"""

from .head import HeadMode, has_deepspeed_linear, should_break_graph
from .tensor import LazyLogits

__all__ = ["HeadMode", "LazyLogits", "has_deepspeed_linear", "should_break_graph"]
