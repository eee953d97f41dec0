"""Saves a cheap operation for backward instead of its result.

A `Scope` (`scope.py`) intercepts each torch function, and applies its rule (`rules.py`). A rule
selects the kernel, and gives the result a `RecomputeNode` (`nodes.py`). The `Recorder`
(`recorder.py`) tracks nodes by storage, and passes them to autograd through saved-tensor hooks.
Under another's hooks, such as a checkpoint's, a `GateScope` (`hooked_gate.py`) applies instead.
"""

from .hooked_gate import GateScope, can_open_gate_scope
from .rules import call_consumer
from .scope import Scope

__all__ = ["GateScope", "Scope", "call_consumer", "can_open_gate_scope"]
