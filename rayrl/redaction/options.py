"""A run's options, saved and compared without their secrets."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rayrl import notices
from rayrl.errors import RunError, UserError

from .detection import LOGIN, SECRET_NAME, URL, is_likely, is_secret_option, leaves, snake, within_option
from .known import KNOWN, LEFT_OUT, MASK, learn
from .masking import mask, occurrences, replaced

_SIGNING = re.compile(  # parameters that are renewed with a URL's signature
    r"x_(amz|goog)_\w+|expires|policy|key_pair_id|google_access_id|s([eptrvs]|pr|rt|k[a-z]{1,3})"
)


def without_secrets(value: Any, path: tuple[Any, ...] = ()) -> Any:
    """Returns options as they are saved, with LEFT_OUT in each secret's place.
    `path` has the names that lead to `value`."""
    if isinstance(value, Mapping):
        return {name: without_secrets(item, (*path, name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(item, path) for item in value]
    if is_secret_option(path, value):
        return LEFT_OUT
    if not isinstance(value, str):
        return value
    found = (each.span for each in within_option(path, value))
    return replaced(value, [*occurrences(value, KNOWN.in_files), *found], LEFT_OUT)


def differ(old: Any, new: Any) -> bool:
    """Tells whether two saved options, or sources, differ in more than secrets.
    Earlier versions left those out unmarked."""
    if old == new or LEFT_OUT in (old, new):
        return False
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        names = old.keys() | {name for name in new if not _was_left_out(name)}
        return any(differ(old.get(name, {}), new.get(name, {})) for name in names)
    if isinstance(old, str) and isinstance(new, str):
        return _bare(old) != _bare(new)
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return any(map(differ, old, new))
    return not all(value == LEFT_OUT for _, value in leaves([old, new]))


@contextmanager
def masking_secrets(options: Mapping[str, Any]) -> Iterator[None]:
    """Masks rayrl's messages and errors within the block. Refuses saved options whose secrets were not given again."""
    if lacking := dict.fromkeys(".".join(map(str, path)) for path, value in leaves(options) if LEFT_OUT in str(value)):
        raise UserError(
            f"A secret was left out of {', '.join(lacking)} when these options were saved. Give it again, as in "
            f"`--{next(iter(lacking))} VALUE`, or take the entry out of the file if it is not needed."
        )

    def mask_record(record: logging.LogRecord) -> bool:
        record.msg, record.args = mask(record.getMessage()), ()
        return True

    notices.logger.addFilter(mask_record)
    try:
        with KNOWN.for_a_run():
            learn(options)
            yield
    except (UserError, RunError) as error:  # these may quote an actor's error, and are about to be printed
        error.args = (mask(str(error)),)
        raise
    finally:
        notices.logger.removeFilter(mask_record)


def _was_left_out(name: object) -> bool:
    return bool(SECRET_NAME.search(snake(name))) or snake(name) == "token"


def _bare(text: str) -> str:
    """Strips URLs of logins, and of the parameters that hold a secret or are renewed with one."""

    def without_parameters(url: re.Match[str]) -> str:
        address, _, query = url[0].partition("?")
        pairs = ((snake(name), value) for name, _, value in (pair.partition("=") for pair in query.split("&") if pair))
        kept = (pair for pair in pairs if not (pair[1] == MASK or _SIGNING.fullmatch(pair[0]) or is_likely(pair[0])))
        return address + "".join(f"&{name}={value}" for name, value in kept)

    return URL.sub(without_parameters, LOGIN.sub("", text.replace(LEFT_OUT, MASK)))
