"""Tracks which tensors of a forward pass are recomputable, and has autograd save their nodes.

A node's operands are other nodes, tensors that autograd saves too, and private copies. An operand
is copied before any write that stock PyTorch could permit.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn, strided
from torch.autograd.graph import saved_tensors_hooks

from .. import torch_private
from ..policy import is_builtin_tensor
from ..report import StepStatistics
from ..torch_private import get_version, get_view_base
from .gate import Gate
from .nodes import Operand, RecomputeNode, SavedTensor, WideningNode, get_geometry, identity

#: The longest chain of nodes that ends in a sum, and in a float32 stream under autocast. Longer
#: ones gain little by `benchmarks/models.py --memory-only`, since backward stores a whole chain.
MAX_SUM_DEPTH, MAX_STREAM_DEPTH = 7, 11
#: The longest chain of any kind. An RMS norm's output, through a LoRA's cast and dropout, adds 7.
MAX_DEPTH = MAX_STREAM_DEPTH + 7
#: An operand is copied if the result is at least this many times larger.
_MIN_COPY_RATIO = 4


class StorageMetadata:
    node: RecomputeNode | None = None
    #: At this version, its contents are exactly representable in this narrower dtype.
    widened_from: tuple[torch.dtype, int] | None = None
    #: Whether it can be written without incrementing a version counter.
    is_exposed = False
    #: For an activation's result: that call, and its input.
    gate: tuple[Gate, Tensor] | None = None
    #: The saved tensors and operands that were created on it.
    references: tuple[weakref.ref[Operand], ...] = ()

    def get_current_node(self, x: Tensor) -> RecomputeNode | None:
        """`node`, if it computes the current value of `x`, which is on this storage."""
        node = self.node
        is_current = node and node.version == get_version(x) and node.dtype == x.dtype
        return node if is_current and not x.is_neg() else None

    def get_owners(self) -> Iterator[Operand]:
        """The saved tensors and operands that keep this storage alive."""
        return (owner for ref in self.references if (owner := ref()) and owner.node is None)

    def copy_operands(self) -> None:
        owners = [*self.get_owners()]
        self.references = tuple(weakref.ref(o) for o in owners if type(o) is SavedTensor)
        for owner in owners:
            if type(owner) is Operand:
                owner.copy_tensor()


class Recorder:
    def __init__(self, statistics: StepStatistics, min_elements: int) -> None:
        self.statistics = statistics
        #: A tensor with fewer elements is not recomputed.
        self.min_elements = min_elements
        self.storages: weakref.WeakKeyDictionary[Any, StorageMetadata] = weakref.WeakKeyDictionary()
        self.gates: set[Gate] = set()
        #: Each node, with its storage, its event name, and the bytes that it frees once in use.
        self._savings: list[tuple[Any, Any, str, int]] = []
        self._copies: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
        self.end_call()

    def end_call(self) -> None:
        #: The current call's arguments by `id`, with their values from before the call.
        self.operands: dict[int, Operand | None] = {}
        #: What autograd saved during the call.
        self.saved_tensors: list[SavedTensor] = []
        #: Its tensor arguments, each with the graph edge by which a copy would refer to it.
        self._arguments: list[tuple[Any, Tensor]] = []
        self._needs_exact = True
        #: The storages that it modifies.
        self._outputs: list[StorageMetadata] = []

    def is_candidate(self, x: Any) -> bool:
        """Whether `x` is a tensor that is worth recomputing."""
        if not (is_builtin_tensor(x) and x.requires_grad):
            return False
        return x.numel() >= self.min_elements and not x.is_complex()

    def find_metadata(self, x: Any) -> StorageMetadata | None:
        is_tensor = type(x) is Tensor and x.layout is strided and not x.is_nested
        return self.storages.get(x.untyped_storage()) if is_tensor else None

    def get_metadata(self, x: Tensor) -> StorageMetadata:
        return self.storages.setdefault(x.untyped_storage(), StorageMetadata())

    def create_operand(self, x: Any, is_saved: bool = False) -> Operand | None:
        """`x` as an operand, if it has a node or autograd saves it. `is_saved` asserts that."""
        metadata = self.get_metadata(x) if is_saved else self.find_metadata(x)
        if metadata is None or metadata.is_exposed:
            return None
        # Stock's backward may never reach the operands of a detached tensor's node.
        if (node := metadata.get_current_node(x)) and not x.is_leaf:
            return Operand(x, node)
        # FSDP frees a parameter until its own unit's backward, which may come after a consumer's.
        if type(x) is nn.Parameter or isinstance(get_view_base(x), nn.Parameter):
            return None
        if metadata in self._outputs:
            return None
        version = get_version(x)
        if not (is_saved or any(owner.version == version for owner in metadata.get_owners())):
            return None
        operand = Operand(x)
        operand.is_borrowed = not is_saved
        metadata.references += (weakref.ref(operand),)
        return operand

    def capture_argument(self, x: Tensor) -> Operand | None:
        """`x` as an operand of the next call, which may overwrite it."""
        operand = self.operands[id(x)] = self.create_operand(x)
        return operand

    def run_with_hooks(self, func: Any, args: Any, kwargs: dict[str, Any], exact: bool) -> Any:
        """Call `func`, and replace the tensors that it saves with their nodes.

        Args:
            exact: Whether its backward may need bit-exact values, as that of `amax` does.
        """
        values = (*args, *kwargs.values())
        self._arguments = [((x.grad_fn, x.output_nr), x) for x in values if type(x) is Tensor]
        self._needs_exact = exact
        with saved_tensors_hooks(self._pack, SavedTensor.unpack):
            return func(*args, **kwargs)

    def _pack(self, x: Tensor) -> SavedTensor:
        self.saved_tensors.append(saved := SavedTensor(x))
        base = x if (view_base := get_view_base(x)) is None else view_base
        if type(base) is not Tensor or not is_builtin_tensor(x) or x.numel() < self.min_elements:
            return saved
        metadata = self.get_metadata(x)
        # If the call saves a copy of an argument, the copy becomes that argument's operand.
        source = None if metadata.node else self._find_copy_source(base, metadata)
        if source is not None:
            base = base if base.shape == source.shape else base.view_as(source)
            self.record_copy(base, source)
        widened_from = metadata.widened_from
        if widened_from and widened_from[1] == get_version(x) and x.requires_grad:
            widening = WideningNode(wide := base.detach(), widened_from[0])
            self.add_node(wide, "widened copies", widening, cost=widening.operands[0].nbytes)
        node = metadata.get_current_node(x)
        if node and x.requires_grad and (node.is_exact or not self._needs_exact):
            saved.replace_with(node)
        else:
            metadata.references += (weakref.ref(saved),)
        if source is not None and self.operands.get(id(source)) is None:
            self.operands[id(source)] = self.create_operand(base)
        return saved

    def _find_copy_source(self, x: Tensor, metadata: StorageMetadata) -> Tensor | None:
        """The argument of the current call that `x` was copied from inside that call, if any.

        Autocast makes such copies, as do in-place functions and a matmul of a transposed input.
        """
        if (edge := torch_private.get_copy_source_edge(x)) is None:
            return None
        if any(self.find_metadata(argument) is metadata for _, argument in self._arguments):
            return None  # An earlier copy, which may have been modified under `no_grad` since.
        return dict(self._arguments).get(edge)

    def record_copy(self, y: Tensor, x: Tensor) -> None:
        """Record that `y` has the values of `x`, possibly in another dtype or layout."""
        if (operand := self.operands.get(id(x)) or self.create_operand(x)) is None:
            if y.itemsize > x.itemsize and not (metadata := self.get_metadata(y)).is_exposed:
                metadata.widened_from = x.dtype, get_version(y)
            return
        # Query, key and value each cast the same input. They share one recomputation.
        key = operand.node and (operand.node, operand.geometry, y.dtype, get_geometry(y))
        first = self._copies.get(key)
        is_shared = first is not None and first.consumers and first.depth < MAX_DEPTH
        self.record_result(y, "copies", identity, Operand(y, first) if is_shared else operand)
        if key and not is_shared and (node := self.get_metadata(y).get_current_node(y)):
            self._copies[key] = node

    def resolve_operands(self, result: Tensor, *arguments: Any) -> list[Any] | None:
        """The current call's `arguments` as operands, or None if one would cost memory."""
        operands, max_copy_elements = [], result.numel() // _MIN_COPY_RATIO
        for x in arguments:
            if isinstance(x, Tensor) and not (
                is_builtin_tensor(x) and x.numel() <= max_copy_elements
            ):
                x = self.operands.get(id(x)) or (None if x is result else self.create_operand(x))
                if x is None or x.is_stale():
                    return None
            operands.append(x)
        return [x.detach().clone() if isinstance(x, Tensor) else x for x in operands]

    def record_result(
        self,
        result: Tensor,
        event: str,
        function: Callable[..., Tensor],
        *operands: Any,
        exact: bool = True,
        cost: int = 0,
    ) -> None:
        """Record that `result` is `function(*operands)`, whose private copies take `cost` bytes."""
        self.add_node(result, event, RecomputeNode(result, function, operands, exact), cost)

    def add_node(self, result: Tensor, event: str, node: RecomputeNode, cost: int) -> None:
        storage, size, metadata = result.untyped_storage(), result.nbytes, self.get_metadata(result)
        if metadata.is_exposed or node.depth > MAX_DEPTH or size != storage.nbytes():
            return
        if not (result.is_contiguous() or _is_dense(result)):
            return
        metadata.node, metadata.widened_from = node, None
        self._savings.append((weakref.ref(node), weakref.ref(storage), event, size - cost))
        borrowed = [o for o in node.operands if type(o) is Operand and o.is_borrowed]
        for saved in self.saved_tensors:
            if saved.node is not None:
                continue
            saved_metadata = self.find_metadata(saved.tensor)
            for operand in borrowed:
                operand.is_borrowed &= self.find_metadata(operand.tensor) is not saved_metadata
            # The call may have saved its own result, as ReLU does.
            is_result = saved_metadata is metadata and metadata.get_current_node(saved.tensor)
            if is_result and (node.is_exact or not self._needs_exact):
                saved.replace_with(node)

    def prepare_write(self, x: Tensor) -> None:
        """Record that the current call will modify `x`."""
        storage = x.untyped_storage()
        if not storage.resizable():
            self.expose_storage(storage)
        elif metadata := self.storages.get(storage):
            metadata.copy_operands()
            self._outputs.append(metadata)

    def expose_storage(self, storage: UntypedStorage) -> None:
        """Stop recomputing `storage` or from it, because writes to it can no longer be detected."""
        aliases = [storage]
        if not storage.resizable():  # `from_dlpack` creates a second storage for the same memory.
            aliases += [other for other in self.storages if _shares_memory(storage, other)]
        for alias in aliases:
            metadata = self.storages.setdefault(alias, StorageMetadata())
            metadata.copy_operands()
            for reference in [*metadata.node.consumers] if metadata.node else ():
                if (saved := reference()) and not saved.is_private:
                    saved.restore_tensor(alias)
            metadata.is_exposed = True
            metadata.node = metadata.widened_from = metadata.gate = None

    def close(self) -> None:
        """End the recording. Later writes cannot be intercepted."""
        for metadata in self.storages.values():
            metadata.node = metadata.gate = None
        for storage, metadata in [*self.storages.items()]:
            owners = [*metadata.get_owners()]
            borrowed = [owner for owner in owners if owner.is_borrowed]
            if borrowed and torch_private.count_tensors(storage) > len(owners):
                for operand in borrowed:  # User code can still reach this storage.
                    operand.copy_tensor()
        self.storages.clear()
        for node_reference, storage, event, size in self._savings:
            if (node := node_reference()) and node.consumers and storage() is None:
                self.statistics.add_saving(event, size)
        self._savings.clear()
        fused_count = sum(map(Gate.fuse_backward, self.gates))
        self.statistics.events["gates with a one-kernel backward"] += fused_count
        self.gates.clear()


def _shares_memory(a: UntypedStorage, b: UntypedStorage) -> bool:
    return a.device == b.device and -b.nbytes() < b.data_ptr() - a.data_ptr() < a.nbytes()


def _is_dense(x: Tensor) -> bool:
    """Whether the elements of `x` fill a block of memory, in any order."""
    span = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride != span:
            return False
        span *= size
    return True
