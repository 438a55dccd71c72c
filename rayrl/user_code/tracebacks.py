"""Formats an exception that a user's code raised."""

import traceback

MAX_CHARS = 10_000


def traceback_text(error: BaseException) -> str:
    """The traceback without the frame that caught it. A very long one loses its middle."""
    frames = error.__traceback__ and error.__traceback__.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    return text if len(text) <= MAX_CHARS else f"{text[: MAX_CHARS // 2]}\n[...]\n{text[-MAX_CHARS // 2 :]}"
