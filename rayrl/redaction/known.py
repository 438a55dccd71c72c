"""The secrets that this process has learned."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, unquote

from . import detection

MASK = "***"  # in text
LEFT_OUT = "<secret-left-out>"  # in saved options
SHORTEST = 8  # masking a shorter value would garble ordinary words

_PLAIN = re.compile(r"[A-Za-z][a-z]{,14}([ _][A-Za-z][a-z]{,14})*|[A-Z]{,15}|\d{,15}")


class Known:
    def __init__(self) -> None:
        self.values: dict[str, bool] = {}  # each with whether it is a guess
        self.variables: set[str] = set()  # that options say hold a key
        self.lasting: set[str] = set()  # that outlive a run
        self._stale: set[str] = set()  # that only a run which has ended had
        self._num_runs = 0
        self._spell_out()

    def add(self, secrets: Iterable[tuple[str, bool]], shortest: int = SHORTEST) -> None:
        before = dict(self.values)
        for part, is_guess in (each for secret in secrets for each in _parts(*secret)):
            if len(part) >= shortest and part.strip("*-") and part != LEFT_OUT:
                self.values[part] = is_guess and (part in self._stale or self.values.get(part, True))
                self._stale.discard(part)
        if self.values != before:
            self._spell_out()

    @contextmanager
    def for_a_run(self) -> Iterator[None]:
        """Scopes secrets to one run.
        They are forgotten only as the next begins, since the run's error is yet to be printed."""
        self.values = {value: is_guess for value, is_guess in self.values.items() if value not in self._stale}
        self._spell_out()
        self._num_runs += 1
        try:
            yield
        finally:
            self._num_runs -= 1
            if not self._num_runs:
                self._stale, self.variables = self.values.keys() - self.lasting, set()

    def _spell_out(self) -> None:
        sure = {form for value, is_guess in self.values.items() if not is_guess for form in _written_forms(value)}
        forms = sorted({form for value in self.values for form in _written_forms(value)}, key=len, reverse=True)
        self.in_messages = forms
        self.in_files = [form for form in forms if not _PLAIN.fullmatch(form)]  # words and numbers may be data
        self.for_the_model = [form for form in self.in_files if form in sure]


KNOWN = Known()


def learn(options: Mapping[str, Any] | None = None) -> None:
    """Makes this process mask the secrets of these options, and of its environment as it is now."""
    found: list[tuple[str, bool]] = []
    for path, value in detection.leaves(options or {}):
        name = detection.snake(path[-1])
        found += detection.secrets_of_option(path, value)
        if name.endswith("_env") and detection.is_likely(name.removesuffix("_env")):
            KNOWN.variables.add(str(value))
    for name, value in os.environ.items():
        found += detection.secrets_of_variable(name, value)
    KNOWN.add(found)
    KNOWN.add(((os.environ.get(name, ""), False) for name in KNOWN.variables), SHORTEST // 2)


def learn_source(source: str) -> None:
    """Learns the secrets in users' source, and any that importing it has added to the environment."""
    KNOWN.add(detection.values_of(source, detection.in_message(source)))
    learn()


def remember(secret: str) -> None:
    """Masks a secret for as long as this process lives."""
    KNOWN.lasting.add(secret)
    KNOWN.add([(secret, False)])


class WithSecrets:
    """Carries this process's secrets along with a value.
    It unpickles as `value`, and the process that unpickles it learns them."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        learn()
        return _arrive, (self._value, KNOWN.values, KNOWN.variables)


def _arrive(value: Any, known: dict[str, bool], variables: set[str]) -> Any:
    KNOWN.variables.update(variables)
    KNOWN.add(known.items(), 1)
    learn()
    return value


def _parts(secret: str, is_guess: bool) -> Iterator[tuple[str, bool]]:
    """Yields the parts of a secret to mask: each line, a header's value without its scheme, and each key of a list."""
    lines = secret.strip().splitlines()
    for line in lines:
        line = re.sub(r"^(Bearer|Basic|Token) ", "", line.strip())
        yield line, is_guess or (len(lines) > 1 and not detection.is_keylike(line))
        yield from ((key, is_guess) for key in re.split(r", ?", line) if key != line and detection.is_keylike(key))


def _written_forms(key: str) -> set[str]:
    in_urls = (quote(key, safe=safe, errors="replace") for safe in ("", "/"))
    return {key, unquote(key), *in_urls, json.dumps(key)[1:-1], repr(key)[1:-1]}
