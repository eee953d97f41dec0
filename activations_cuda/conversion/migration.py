"""Loads models pickled in format 1, whose `forward` attribute is an object of this package."""

from functools import partial
from typing import Any

from torch import nn

_OLD_ATTRIBUTES = ("_replicate_for_data_parallel", "__prepare_scriptable__")


def migrate_forward(module: nn.Module, plan: dict[str, Any]) -> Any:
    """Unpickling calls this for that object, before `module` has its state."""
    forward: Any = partial(type(module).forward, module)
    forward.replicate = forward.remove = None  # The old attributes' values.

    def set_state(state: dict[str, Any]) -> None:
        from . import convert  # It imports this module.

        del vars(module)["__setstate__"]
        # Another library's wrapper may hold `forward`, and then stays.
        module.__setstate__(
            {k: v for k, v in state.items() if k not in _OLD_ATTRIBUTES and v is not forward}
        )
        if plan:
            convert(module, fuse_loss="head" in plan)

    vars(module)["__setstate__"] = set_state
    return forward
