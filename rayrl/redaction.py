"""The one rule for secrets: what counts as one, and how it is kept out of files, messages, workers and the model.

A process learns the secrets of its environment, the run's options and users' source, and hands them to its actors.
Text is masked by those values, and by the shapes that keys have, before it is written or shown.
"""

import bisect
import json
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, unquote

from rayrl import notices
from rayrl.errors import RunError, UserError

MASK = "***"  # in text
LEFT_OUT = "<secret-left-out>"  # in saved options
SHORTEST = 8  # masking a shorter value would garble ordinary words

Span = tuple[int, int]

# Names are matched in snake case. These hold a secret whatever it looks like.
_SECRET_NAME = re.compile(
    r"^(auth|cookie)$|(^|_)(secret|passphrase|credentials?|authorization"
    r"|(hf|hub|auth|access|api|bearer|session|security|refresh|github|gitlab|slack|sas|service)_?token"
    r"|(api|access|secret|private|account|subscription|license|service|openai|anthropic|gemini|azure|wandb)_?key)"
    r"(_?\d*|_id)$|(password|passwd|api_?keys)$"
)
# These do if the value looks like one: `judge_token` may, and `key: score` does not.
_LIKELY_NAME = re.compile(r"(^|_)(keys?|tokens?|auth|cookies?|pat|pwd|pass|jwt|bearer|sig|signature|webhook)_?\d*$")
_ORDINARY_NAME = re.compile(
    r"(^|_)((eos|bos|pad|unk|sep|cls|mask|stop|start|end|image|special|page)_tokens?"
    r"|(answer|label|input|output|prompt|cache|sort|primary|public|gpg)_keys?"
    r"|u?u?ids?|rev|revision|ref|commit|sha\d*|md5|hash|digest|checksum|etag|version|seed|name|model|tokenizer"
    r"|path|dir|folder|file|pattern|regex|alphabet|chars|answer|expected|cursor)$"
)
_SIGNING = re.compile(  # parameters that are renewed with a URL's signature
    r"x_(amz|goog)_\w+|expires|policy|key_pair_id|google_access_id|s([eptrvs]|pr|rt|k[a-z]{1,3})"
)
# What the run itself uses to reach the hub, its stores, Ray and W&B. A job's config repeats its variables.
_RUNS_OWN = re.compile(
    r"HF_TOKEN(_PATH)?|HUGGING_?FACE_?HUB_(API_)?TOKEN|WANDB_(API_KEY|IDENTITY_TOKEN_FILE)"
    r"|RAY_(AUTH_TOKEN(_PATH)?|REDIS_PASSWORD|JOB_HEADERS|JOB_CONFIG_JSON_ENV_VAR)"
    r"|AWS_(ACCESS_KEY_ID|SECRET_ACCESS_KEY|(SESSION|SECURITY)_TOKEN|WEB_IDENTITY_TOKEN_FILE|SHARED_CREDENTIALS_FILE"
    r"|CONTAINER_(AUTHORIZATION|CREDENTIALS)_\w+)|GOOGLE_APPLICATION_CREDENTIALS|FSSPEC_\w+"
    r"|AZURE_(STORAGE_\w*(KEY|TOKEN|SECRET|CONNECTION_STRING)|CLIENT_SECRET|FEDERATED_TOKEN_FILE)"
)

_VENDORS_KEY = re.compile(
    r"(?<![A-Za-z0-9_-])(sk-(?=[\w-]{0,200}?[A-Za-z0-9]{20})(?=[\w-]{0,200}?\d)[\w-]{20,}"
    r"|(hf|gh[pousr]|gsk|r8|[sr]k_live)_[A-Za-z0-9]{24,}|(github_pat_|wandb_v1_|glpat-|xox[abprs]-)[\w-]{20,}"
    r"|(xai|tvly|pplx|nvapi)-(?=[\w-]{0,200}?\d)[\w-]{30,}|AIza[\w-]{35}|A[KS]IA(?![A-Z0-9]{9}EXAMPLE)[A-Z0-9]{16}\b)",
    re.ASCII,
)
_BEARER = re.compile(r"\b(?:Bearer|Basic) ([\w.~+/=-]{8,})|(?<![\w-])(eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,})", re.ASCII)
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----([\w+/=\s\\]{32,})")
_LOGIN = re.compile(r"(?<=://)(?<!abfs://)(?<!abfss://)([^\s/?#\"']*)@")  # Azure puts a container's name there
_PARAMETER = re.compile(r"[?&]([\w.%-]{1,64})=([^\s&#\"'\\]*)")
_URL = re.compile(r"(?:://|(?<=url: )/)[^\s\"']+")  # `requests` leaves the host out of some errors
_LITERAL = re.compile(  # `name = "…"`, `name: str = "…"`, `"name": "…"`, `["name"] = "…"`, `get("NAME", "…")`
    r"(?<![\w-])(?:([A-Za-z_][\w-]{0,63})[\"'\]]{0,2} ?(?:: str[\w |]{0,8}=|[=:])|(?<=\([\"'])([A-Z_]{1,64})[\"'],)"
    r"\s{0,64}[bfr]?([\"'])([^\"'\n]{8,4096})\3"
)
_QUOTED = re.compile(r"(?<=[\"'])[\w+/=.~-]{20,}(?=[\"'])")
_WORD = re.compile(r"([A-Za-z][a-z]{0,19}([A-Z][a-z]{2,15})*|[A-Z]{1,15})(\d{1,2}[a-z]?)?|\d{0,3}[a-zB]?|(19|20)\d\d")
_PLAIN = re.compile(r"[A-Za-z][a-z]{,14}([ _][A-Za-z][a-z]{,14})*|[A-Z]{,15}|\d{,11}")
_PATH = re.compile(  # a key in base64 may begin with a slash too
    r"(~|\.\.?)?/(?!(?=([^A-Z]*[A-Z]){6})[A-Za-z0-9+/=]{39,}$).*|.*\.(jsonl?|ya?ml|txt|pem|key|py|csv|parquet)"
)

_once = notices.Once()
_known: set[str] = set()
_variables: set[str] = set()  # that options say hold a key
_forms: list[str] = []  # in which the known may be written, the longest first
_unmistakable: list[str] = []  # those of them that are no plain words or number, and so never data


def learn(options: Mapping[str, Any] | None = None) -> None:
    """From now on this process masks the secrets of these options, and of its environment as it is now."""
    found = []
    for path, value in _leaves(options or {}):
        name = _snake(path[-1])
        found += _secrets_of(path, value)
        if name.endswith("_env") and _is_likely(name.removesuffix("_env")):
            _variables.add(str(value))
    for name, value in os.environ.items():
        if _holds_secret(name, value):
            found.append(value)
        found += (value[start:end] for start, end in _in_message(value))
        found += (part for key, part in re.findall(r"(\w+)=([^;\s]+)", value) if _holds_secret(key, part))
    _remember(found)
    _remember((os.environ.get(name, "") for name in _variables), SHORTEST // 2)


def learn_source(source: str) -> None:
    """Importing users' code may also have added to the environment."""
    _remember(source[start:end] for start, end in _in_message(source))
    learn()


def remember(secret: str) -> None:
    _remember([secret])


class WithSecrets:
    """It unpickles as `value`, and the process that unpickles it learns the secrets that this one knows."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        learn()
        return _arrive, (self._value, _known, _variables)


def _arrive(value: Any, known: set[str], variables: set[str]) -> Any:
    _variables.update(variables)
    _remember(known, 1)
    learn()
    return value


def mask(text: str) -> str:
    """For messages, tracebacks and logs."""
    return _replaced(text, secret_spans(text), MASK)


def mask_source(source: str) -> str:
    """Also any literal that looks random."""
    random = (match.span() for match in _QUOTED.finditer(source) if _is_random(match[0]))
    return _replaced(source, [*_occurrences(source, _unmistakable), *_in_message(source), *random], MASK)


def mask_data(value: Any) -> Any:
    """For prompts and completions, or rows of them, in which only a value that is known to be secret is one."""
    if isinstance(value, Mapping):
        return {name: mask_data(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(mask_data, value))
    return _replaced(value, _occurrences(value, _unmistakable), MASK) if isinstance(value, str) else value


def secret_spans(text: str) -> list[Span]:
    return [*_occurrences(text, _forms), *_in_message(text)]


def mask_cut_off(text: str) -> str:
    """For a log's last line, which may end within a secret."""
    sizes = [size for form in _forms for size in range(SHORTEST, len(form)) if text.endswith(form[:size])]
    return _replaced(text, secret_spans(text) + [(len(text) - size, len(text)) for size in sizes], MASK)


class Screen:
    """Masks what an episode's code shows to the model. What the row holds, or the model wrote, is data."""

    def __init__(self, prompt: str, columns: Mapping[str, Any], is_on: bool = True) -> None:
        self._seen, self._columns, self._is_on = [prompt], columns, is_on

    def allow(self, reply: str) -> None:
        self._seen.append(reply)

    def text(self, text: str) -> str:
        return _replaced(text, _occurrences(text, self._secrets_in(text)), MASK)

    def messages(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [message | {"content": self.text(message["content"])} for message in messages]

    def tokens(self, token_ids: list[int], tokenizer: Any) -> list[int]:
        """For code that keeps its own tokens. Only those that spell a secret change."""
        ids, decode = list(token_ids), tokenizer.decode

        def replace_first(secret: str) -> None:
            end = bisect.bisect_left(range(len(ids) + 1), True, key=lambda n: secret in decode(ids[:n]))
            start = bisect.bisect_left(range(end), True, key=lambda n: secret not in decode(ids[n:end])) - 1
            ids[start:end] = tokenizer.encode(decode(ids[start:end]).replace(secret, MASK), add_special_tokens=False)

        for secret in self._secrets_in(decode(ids)):
            while secret in decode(ids):
                replace_first(secret)
        return ids

    def _secrets_in(self, text: str) -> list[str]:
        if not self._is_on:
            return []
        shaped = {text[start:end] for start, end in _in_data(text)}
        row = str(self._columns) if shaped else ""
        found = [form for form in _unmistakable if form in text] + sorted(key for key in shaped if key not in row)
        found = [key for key in found if not any(key in seen for seen in self._seen)]
        if found:
            _once(notices.MASKED_FOR_MODEL)
        return found


def without_secrets(value: Any, path: tuple[Any, ...] = ()) -> Any:
    """Options as they are saved, with LEFT_OUT in each secret's place. `path` has the names that lead to `value`."""
    if isinstance(value, Mapping):
        return {name: without_secrets(item, (*path, name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(item, path) for item in value]
    if _is_secret_option(path, value):
        return LEFT_OUT
    if not isinstance(value, str):
        return value
    return _replaced(value, [*_occurrences(value, _unmistakable), *_in_option(value)], LEFT_OUT)


def differ(old: Any, new: Any) -> bool:
    """Whether two saved options, or sources, differ in more than secrets. Earlier versions left those out unmarked."""
    if old == new or LEFT_OUT in (old, new):
        return False
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        names = old.keys() | {name for name in new if not _was_left_out(name)}
        return any(differ(old.get(name, {}), new.get(name, {})) for name in names)
    if isinstance(old, str) and isinstance(new, str):
        return _bare(old) != _bare(new)
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return any(map(differ, old, new))
    return not all(value == LEFT_OUT for _, value in _leaves([old, new]))


@contextmanager
def masking_secrets(options: Mapping[str, Any]) -> Iterator[None]:
    """Masks rayrl's messages and errors within the block. Refuses saved options whose secrets were not given again."""
    if lacking := dict.fromkeys(".".join(map(str, path)) for path, value in _leaves(options) if LEFT_OUT in str(value)):
        raise UserError(
            f"A secret was left out of {', '.join(lacking)} when these options were saved. Give it again, as in "
            f"`--{next(iter(lacking))} VALUE`, or take the entry out of the file if it is not needed."
        )
    learn(options)

    def mask_record(record: logging.LogRecord) -> bool:
        record.msg, record.args = mask(record.getMessage()), ()
        return True

    notices.logger.addFilter(mask_record)
    try:
        yield
    except (UserError, RunError) as error:  # these may quote an actor's error, and are about to be printed
        error.args = (mask(str(error)),)
        raise
    finally:
        notices.logger.removeFilter(mask_record)


def worker_environment(passed: Collection[str]) -> dict[str, str]:
    """For a process that runs users' code: without the run's own secrets, but for those that are `passed` on."""
    return {name: value for name, value in os.environ.items() if name in passed or not _RUNS_OWN.fullmatch(name)}


def tell_withheld(code: str, option: str, passed: Collection[str]) -> None:
    """Ray's variables go unmentioned: a job always has some."""
    if names := [name for name in os.environ.keys() - worker_environment(passed) if not name.startswith("RAY_")]:
        notices.WITHHELD(code=code, names=", ".join(sorted(names)), option=option)


def _remember(secrets: Iterable[str], shortest: int = SHORTEST) -> None:
    """A line is masked by itself, and a header's value without its scheme."""
    lines = (re.sub(r"^(Bearer|Basic|Token) ", "", line.strip()) for each in secrets for line in each.splitlines())
    if new := {line for line in lines if len(line) >= shortest and line.strip("*-") and line != LEFT_OUT} - _known:
        _known.update(new)
        forms = {form for key in _known for form in _written_forms(key)}
        _forms[:] = sorted(forms, key=len, reverse=True)
        _unmistakable[:] = [form for form in _forms if not _PLAIN.fullmatch(form)]


def _written_forms(key: str) -> set[str]:
    in_urls = (quote(key, safe=safe, errors="replace") for safe in ("", "/"))
    return {key, unquote(key), *in_urls, json.dumps(key)[1:-1], repr(key)[1:-1]}


def _leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _leaves(item, (*path, name))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item, path)
    else:
        yield path, value


def _secrets_of(path: tuple[Any, ...], value: Any) -> list[str]:
    if _is_secret_option(path, value):
        return [str(value)]
    spans = _in_option(value) if isinstance(value, str) else ()
    return [value[start:end] for start, end in spans]


def _is_secret_option(path: tuple[Any, ...], value: Any) -> bool:
    """Below `kwargs`, where users pass what they like to their own code, a random value needs no telling name."""
    if not path or not isinstance(value, str | int) or isinstance(value, bool):  # `hf_token: true` says where to look
        return False
    name, text = _snake(path[-1]), str(value)
    if name.endswith("_env") and _is_likely(name.removesuffix("_env")):  # the key, in its variable's place
        return not re.fullmatch(r"[A-Z0-9_]*|[a-z0-9_]{,24}", text)
    if isinstance(value, int):
        return bool(_SECRET_NAME.search(name)) and len(text) >= 4
    # An entry of `credentials` is one too; but the first name below `kwargs` is a reward's.
    inner = path[3:-1] if path[:2] == ("reward", "kwargs") else path[:-1]
    if _holds_secret(name, text) or any(_SECRET_NAME.search(_snake(key)) and _holds_secret(key, text) for key in inner):
        return True
    is_free = any(str(key).endswith("kwargs") for key in path[:-1])
    return is_free and not _ORDINARY_NAME.search(name) and _is_random(text)


def _holds_secret(name: object, value: str) -> bool:
    name, value = _snake(name), value.strip()
    if value.lower() in ("", "empty", "none", "dummy", "unused", "true", "false") or _PATH.fullmatch(value):
        return False
    if _SECRET_NAME.search(name):
        return True
    if "webhook" in name and value.startswith("https://"):
        return True
    return _is_likely(name) and _is_keylike(value, "_./-" if name.endswith(("key", "keys")) else "_./")


def _is_likely(name: str) -> bool:
    return bool(_SECRET_NAME.search(name) or (_LIKELY_NAME.search(name) and not _ORDINARY_NAME.search(name)))


def _was_left_out(name: object) -> bool:
    return bool(_SECRET_NAME.search(_snake(name))) or _snake(name) == "token"


def _is_keylike(value: str, joints: str = "_./-") -> bool:
    """Not a path, a special token, a phrase, or a name made of words with `joints` between them."""
    if not re.fullmatch(r"[\w+/=.~:%!@#$^&*,-]{8,}", value, re.ASCII) or _PATH.fullmatch(value):
        return False
    return not all(map(_WORD.fullmatch, re.split(f"[:,@#={joints}]", value)))


def _is_random(value: str) -> bool:
    """A UUID, or one word with a long stretch in which letters and digits alternate."""
    if re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", value):
        return True
    if len(value) < 20 or "://" in value or not _is_keylike(value):
        return False
    return any(len(re.findall(r"[A-Za-z]\d|\d[A-Za-z]", run)) >= 2 for run in re.findall(r"[A-Za-z0-9]{14,}", value))


def _snake(name: object) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", str(name)).lower()


def _parameters(text: str) -> Iterator[tuple[str, str, Span]]:
    """Of each URL: the name, the value and where that is."""
    for url in _URL.finditer(text):
        for match in _PARAMETER.finditer(text, *url.span()):
            yield _snake(match[1]), match[2], match.span(2)


def _is_secret_parameter(name: str, value: str) -> bool:
    if not value or value.startswith(("{", "$")):  # a template's
        return False
    if _holds_secret(name, value) or (re.search(r"(^|_)(token|sig|signature)$", name) and _is_likely(name)):
        return True
    is_named = name in ("code", "appid", "app_id")
    return _is_keylike(value) if is_named else _is_random(value) and not _ORDINARY_NAME.search(name)


def _passwords(text: str) -> Iterator[Span]:
    """Of URLs' logins. One that has no password is a token, unless it is a plain user name."""
    for login in _LOGIN.finditer(text):
        user, _, password = login[1].partition(":")
        if user and (_is_random(user) or (not password and _is_keylike(user, "_."))):
            yield login.start(1), login.start(1) + len(user)
        if password and not password.startswith(("{", "$")):
            yield login.end(1) - len(password), login.end(1)


def _in_option(text: str) -> Iterator[Span]:
    yield from (match.span() for match in _VENDORS_KEY.finditer(text))
    yield from (match.span(1) for match in _PRIVATE_KEY.finditer(text))
    yield from _passwords(text)
    yield from (span for name, value, span in _parameters(text) if _is_secret_parameter(name, value))
    for match in _BEARER.finditer(text):
        if _is_keylike(match[group := match.lastindex or 0]):
            yield match.span(group)


def _in_message(text: str) -> Iterator[Span]:
    yield from _in_option(text)
    for match in _LITERAL.finditer(text):
        value = re.sub(r"^(Bearer|Basic|Token) ", "", match[4])
        is_variable = re.fullmatch(r"[A-Z]+(_[A-Z]+)+", value)
        if not (is_variable or re.search(r"[{ ]", value)) and _holds_secret(match[1] or match[2], value):
            yield match.end(4) - len(value), match.end(4)


def _in_data(text: str) -> Iterator[Span]:
    """Only what an example in a manual, or a token that the task hands to the model, would not look like."""
    yield from (match.span() for match in _VENDORS_KEY.finditer(text) if len(set(match[0])) > 10)
    yield from ((start, end) for start, end in _passwords(text) if _is_random(text[start:end]))
    for name, value, span in _parameters(text):
        if re.fullmatch(r"(api_?|access_|subscription_)?key|appid|client_secret", name) and _is_random(value):
            yield span


def _occurrences(text: str, secrets: Iterable[str]) -> list[Span]:
    return [match.span() for secret in secrets if secret in text for match in re.finditer(re.escape(secret), text)]


def _replaced(text: str, spans: Iterable[Span], by: str) -> str:
    """Spans that overlap become one."""
    pieces, at = [], 0
    for start, end in sorted(spans):
        if start >= at:
            pieces += [text[at:start], by]
        at = max(at, end)
    return "".join([*pieces, text[at:]])


def _bare(text: str) -> str:
    """Without logins, and without the parameters that hold a secret or are renewed with one."""

    def without_parameters(url: re.Match[str]) -> str:
        address, _, query = url[0].partition("?")
        pairs = ((_snake(name), value) for name, _, value in (pair.partition("=") for pair in query.split("&") if pair))
        kept = (pair for pair in pairs if not (pair[1] == MASK or _SIGNING.fullmatch(pair[0]) or _is_likely(pair[0])))
        return address + "".join(f"&{name}={value}" for name, value in kept)

    return _URL.sub(without_parameters, _LOGIN.sub("", text.replace(LEFT_OUT, MASK)))
