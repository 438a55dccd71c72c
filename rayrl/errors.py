"""The errors that rayrl explains in one message, with no traceback."""

INTERRUPTED = 130  # the exit code after a signal


class UserError(ValueError):
    """A mistake in the config, data or environment. The message names the cause; the command exits with 2."""


class RunError(RuntimeError):
    """A run could not go on. The message says why; the command exits with 1."""


class Refused(Exception):
    """An engine cannot take this one request, and goes on with the others."""


class ActorLost(Exception):
    """An actor died, hung or failed, and took a call with it."""


class LearnersLost(Exception):
    """The learners are gone, and with them all training since the last checkpoint."""


class Abandoned(Exception):
    """The learners gave up a step before its first update, because the run is to stop."""


class LimitReached(Exception):
    """An episode may make no further model call. Its argument is the limit: `max_turns` or `max_tokens`."""


class Unusable(Exception):
    """A row of data is skipped. The message completes "Skipped because ..."."""


class Excluded(Unusable):
    """A row is left out because the data asks for that, so it does not count against `data.max_skipped_share`."""
