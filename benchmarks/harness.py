"""Measuring one case: prepare each rival, check it against eager, then time those that agree."""

import contextlib
from collections.abc import Iterator, Mapping

import torch

from .case import Case, Figures, Result
from .checking import find_disagreement
from .rivals import RIVALS, Contender, Rival, Unavailable
from .timing import DEVICE_TIMED, interleave

#: A call quicker than this has its memory measured again, without what a first call sets up.
_CHEAP_SECONDS = 0.02
_DEVICE_ROUNDS = 5


@contextlib.contextmanager
def _use_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _summarize_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def _time_on_device(contenders: Mapping[str, Contender], result: Result) -> None:
    for _ in range(_DEVICE_ROUNDS):
        for name, contender in contenders.items():
            if (figures := result.figures[name]).synchronises:
                continue
            if (seconds := contender.device_seconds(figures.seconds)) is not None:
                figures.device_rounds.append(seconds)
            else:  # After a round that worked, it was only a hiccup of the host.
                figures.synchronises = not figures.device_rounds


def measure(suite: str, case: Case, rivals: Mapping[str, Rival], budget: float | None) -> Result:
    """Time the rivals for about `budget` seconds in all. With None, measure only their memory."""
    result = Result(suite, case)
    if budget is not None:
        rivals = {"eager": RIVALS["eager"], **rivals}
    contenders: dict[str, Contender] = {}
    expected = None
    with _use_threads(case.threads):
        for name, rival in rivals.items():
            figures = Figures()
            try:
                contender = rival(case)
                samples = contender.observe(figures)
            except Unavailable as reason:
                result.absent[name] = str(reason)
                continue
            except Exception as error:
                result.rejected[name] = _summarize_error(error)
                continue
            if name == "eager":
                expected = samples
            elif budget is not None and samples is not None:
                if expected is None:
                    result.absent[name] = "eager gave no result to check it against"
                    continue
                if difference := find_disagreement(case, samples, expected):
                    result.rejected[name] = difference
                    continue
            contenders[name], result.figures[name] = contender, figures

        if budget is not None:
            clocks = {name: contender.wall_seconds for name, contender in contenders.items()}
            for name, rounds in interleave(clocks, budget).items():
                figures = result.figures[name]
                figures.rounds = rounds
                if figures.peak_bytes is not None and figures.seconds < _CHEAP_SECONDS:
                    contenders[name].observe(figures)
            if case.device == "cuda" and case.elements >= DEVICE_TIMED:
                _time_on_device(contenders, result)
    return result
