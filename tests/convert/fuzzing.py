"""What the two generators share. `FUZZ_SEEDS=start:stop` replaces their default seeds."""

import contextlib
import faulthandler
import os
import sys

import pytest

TIMEOUT_SECONDS, BATCH_SIZE = 120, 100


def parametrize_seeds(default_count):
    """Parametrizes a test by `seeds`, with one range of seeds for each case."""
    seeds = range(*map(int, os.environ.get("FUZZ_SEEDS", f"0:{default_count}").split(":")))
    batches = [seeds[start : start + BATCH_SIZE] for start in range(0, len(seeds), BATCH_SIZE)]
    return pytest.mark.parametrize("seeds", batches, ids=str)


@contextlib.contextmanager
def guard_case(seed):
    """Adds `seed` to a failure. On a deadlock in C++, prints the stack and exits the process."""
    faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True, file=sys.__stderr__)
    try:
        yield
    except Exception as error:
        error.add_note(f"Reproduce with FUZZ_SEEDS={seed}:{seed + 1}")
        raise
    finally:
        faulthandler.cancel_dump_traceback_later()


def is_version_error(error):
    return "modified by an inplace operation" in str(error)
