"""What the harness asks of a rival, and the usual way to provide it."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType

from ..case import Case, Figures
from ..checking import Sample, sample
from ..inputs import Inputs, copy_inputs, make_inputs
from ..memory import recording_peak, recording_saved
from ..modes import Step, make_step
from ..operations import Function
from ..timing import device_seconds, rotate_buffers, wall_seconds

#: The one reason for a rival's absence that leaves no comparison undone.
NO_SUCH_OP = "has no such op"


class Unavailable(Exception):
    """The rival cannot run this case. The message says why."""


class Contender:
    """A rival, ready for one case."""

    case: Case
    step: Step
    #: What every call must be inside.
    context: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext

    def observe(self, figures: Figures) -> list[Sample] | None:
        """Run once, record memory, and return samples of the results, if it computes any."""
        raise NotImplementedError

    def on_new_buffers(self) -> Step:
        """The same step, reading other memory."""
        raise NotImplementedError

    @functools.cached_property
    def _timed_step(self) -> Step:
        return rotate_buffers(self.case, self.step, self.on_new_buffers)

    def wall_seconds(self, calls: int) -> float:
        with self.context():
            return wall_seconds(self.case, self._timed_step, calls)

    def device_seconds(self, wall: float) -> float | None:
        with self.context():
            return device_seconds(self._timed_step, wall)


Rival = Callable[[Case], Contender]


class Differentiable(Contender):
    """A function that autograd can differentiate, used as the case's mode says."""

    def __init__(
        self,
        case: Case,
        function: Function,
        inputs: Inputs | None = None,
        context: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        self.case, self.function, self.context = case, function, context
        self.inputs = inputs or make_inputs(case)
        self.step = make_step(case, function, self.inputs)

    def on_new_buffers(self) -> Step:
        return make_step(self.case, self.function, self.inputs, copy_inputs)

    def observe(self, figures: Figures) -> list[Sample]:
        with self.context(), contextlib.ExitStack() as recorders:
            recorders.enter_context(recording_peak(figures, self.case.device))
            if self.case.mode in ("train", "in_place"):
                recorders.enter_context(recording_saved(figures, self.inputs.parameters))
            results = self.step()
        return [sample(tensor) for tensor in results]


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unavailable(reason)


def require_first_order(case: Case) -> None:
    require(case.mode in ("train", "inference"), f"has no {case.mode} mode")


def gpu_library(case: Case, module: str, package: str) -> ModuleType:
    """The module of a library that offers a forward and a backward, on a GPU only."""
    require(case.device == "cuda", "needs a GPU")
    require_first_order(case)
    return import_rival(module, package)


def import_rival(module: str, package: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Unavailable(f"{error}: `pip install {package}`") from error
