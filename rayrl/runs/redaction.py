"""Keeps tokens, keys and passwords out of saved options and messages."""

import logging
import mmap
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rayrl import notices
from rayrl.errors import RunError, UserError

# `hf_token` and `OPENAI_API_KEY` name secrets; `max_new_tokens`, `eos_token` and `answer_key` do not.
_SECRET_NAME = re.compile(
    r"^(token|auth|cookie)$|(^|[-_.])((hf|hub|auth|access|api|bearer|session|security|refresh|github)[-_]?token"
    r"|(api|access|secret|private)[-_]?key|secret|password|passwd|credentials?|authorization)$",
    re.IGNORECASE,
)
_SECRET_PARAMETER = re.compile(r"(^|[-_])(token|key|sig|signature)$", re.IGNORECASE)
_LOGIN = re.compile(r"(?<=://)(?<!abfs://)(?<!abfss://)([^\s/?#\"']*)@")  # Azure puts a container's name there
_QUERY = re.compile(r"\?([\w.%-]+=[^\s#\"']*)")
_SHORTEST = 8  # masking a shorter value would garble ordinary words


def without_secrets(value: Any) -> Any:
    """Options with secret entries and the credentials in URLs left out, so that what remains still loads."""
    if isinstance(value, Mapping):
        return {name: without_secrets(item) for name, item in value.items() if not _is_secret(name, item)}
    if isinstance(value, list | tuple):
        return [without_secrets(item) for item in value]
    return _public_urls(value) if isinstance(value, str) else value


def _find_secrets(value: Any) -> Iterator[str]:
    """The strings that `without_secrets` leaves out."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from [item] if _is_secret(name, item) and isinstance(item, str) else _find_secrets(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _find_secrets(item)
    elif isinstance(value, str) and "://" in value:
        yield from (login.split(":", 1)[-1] for login in _LOGIN.findall(value))
        pairs = (pair for query in _QUERY.findall(value) for pair in query.split("&"))
        yield from (pair.partition("=")[2] for pair in pairs if _is_secret_pair(pair))


class Redactor:
    """Masks the secrets of some options, and of the environment, wherever they appear in a text."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        found = {secret for secret in _find_secrets([options, os.environ]) if len(secret) >= _SHORTEST}
        named = (name for key, name in options.get("reward", {}).items() if key.endswith("api_key_env") and name)
        found |= {key for name in named if len(key := os.environ.get(name, "").strip()) >= _SHORTEST / 2}
        self._secrets = sorted(found, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return _public_urls(text)

    def mask_file(self, path: Path) -> None:
        """In place and at the same length, since other processes may still be appending."""
        if any(os.fsencode(secret) in path.read_bytes() for secret in self._secrets):  # else it is left untouched
            with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
                for secret in map(os.fsencode, self._secrets):
                    for start in [match.start() for match in re.finditer(re.escape(secret), content)]:
                        content[start : start + len(secret)] = b"*" * len(secret)


@contextmanager
def masking_secrets(options: Mapping[str, Any], logs_dir: Path | None = None) -> Iterator[None]:
    """Masks rayrl's messages and errors within the block, and at its end what libraries wrote to `logs_dir`."""
    redact = Redactor(options)

    def mask_record(record: logging.LogRecord) -> bool:
        record.msg, record.args = redact(record.getMessage()), ()
        return True

    notices.logger.addFilter(mask_record)
    try:
        yield
    except (UserError, RunError) as error:  # these may quote an actor's error, and are about to be printed
        error.args = (redact(str(error)),)
        raise
    finally:
        for path in logs_dir.glob("*.log") if logs_dir else ():
            try:
                redact.mask_file(path)
            except OSError as error:
                notices.NOT_MASKED(path=path, cause=error.strerror)
        notices.logger.removeFilter(mask_record)


def _is_secret(name: object, value: Any) -> bool:
    # `hf_token: true` only says where to look for the token.
    return bool(_SECRET_NAME.search(str(name))) and value is not None and not isinstance(value, bool)


def _is_secret_pair(pair: str) -> bool:
    name = pair.partition("=")[0]
    return bool(_SECRET_NAME.search(name) or _SECRET_PARAMETER.search(name))


def _public_urls(text: str) -> str:
    def public_query(query: re.Match[str]) -> str:
        pairs = [pair for pair in query[1].split("&") if not _is_secret_pair(pair)]
        return "?" + "&".join(pairs) if pairs else ""

    return _QUERY.sub(public_query, _LOGIN.sub("", text)) if "://" in text else text
