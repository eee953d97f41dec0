"""DTensors: our kernels on each process's own shard.

Nothing here imports `torch.distributed.tensor` before a DTensor exists.
"""

from ..ops.cross_entropy.operation import CrossEntropy
from ..ops.gated.operation import Gated
from ..ops.pointwise.operation import Activate
from . import loss, pointwise

Activate.apply_sharded = pointwise.apply_activation
Gated.apply_sharded = pointwise.apply_gate
CrossEntropy.apply_sharded = loss.apply_cross_entropy
