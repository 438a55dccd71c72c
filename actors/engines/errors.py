"""Finds out why vLLM failed. Its errors only point to a log, since the cause lies in another process."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

DEAD = "vLLM's engine process ended"  # in place of vLLM's error, which the controller would import vLLM to read
POINTER = "root cause"  # as in "See root cause above"
# The line of a logged traceback that names the exception. vLLM puts the level and its source before each line.
LOGGED_ERROR = re.compile(r"\bERROR\b[^]\n]*\]\S* ((?:[\w.]*(?:Error|Exception)|[\w.]+\.[A-Z]\w+)(?::.*)?)$")


@contextmanager
def quoting_the_cause(output: Callable[[], str]) -> Iterator[None]:
    """Gives the death of vLLM's engine, at its start or later, the last real error that it logged to `output`."""
    try:
        yield
    except RuntimeError as error:
        if str(error) != DEAD and POINTER not in str(error):
            raise
        found = (LOGGED_ERROR.search(line) for line in output().splitlines() if POINTER not in line)
        causes = [match[1] for match in found if match]
        raise RuntimeError(f"{DEAD}. Its last error was {causes[-1][:1000].rstrip('. ')}" if causes else DEAD) from None
