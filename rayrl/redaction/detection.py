"""What counts as a secret, by its name, its place and its shape."""

import base64
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

Span = tuple[int, int]


class Found(NamedTuple):
    span: Span
    is_guess: bool = False  # an id looks the same, so files lose it but the model reads it


# Names are matched in snake case. These hold a secret whatever it looks like.
SECRET_NAME = re.compile(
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
_QUALIFIED_NAME = re.compile(  # `API_KEY_PROD`
    r"(^|_)(api_?key|secret_key|password|(hf|auth|access|api|github)_token)_(?!(\w+_)?(env|var)$)\w+$"
)
_PUBLIC_PART = re.compile(
    r"(^|_)(user(name)?|email|host|port|region|endpoint|url|type|project|database)$"
)  # of a login
_NO_KEY = re.compile(r"|empty|none|dummy|unused|placeholder|true|false|not[ _-]?(needed|used|required)", re.IGNORECASE)

_VENDORS_KEY = re.compile(
    r"(?<![A-Za-z0-9_-])(sk-(?=[\w-]{0,200}?[A-Za-z0-9]{20})(?=[\w-]{0,200}?\d)[\w-]{20,}"
    r"|(hf|gh[pousr]|gsk|r8|[sr]k_live)_[A-Za-z0-9]{24,}|(github_pat_|wandb_v1_|glpat-|xox[abprs]-)[\w-]{20,}"
    r"|(xai|tvly|pplx|nvapi)-(?=[\w-]{0,200}?\d)[\w-]{30,}|AIza[\w-]{35}|A[KS]IA(?![A-Z0-9]{9}EXAMPLE)[A-Z0-9]{16}\b)",
    re.ASCII,
)
_BEARER = re.compile(r"\b(?:Bearer|Basic) ([\w.~+/=-]{8,})|(?<![\w-])(eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,})", re.ASCII)
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----([\w+/=\s\\]{32,})")
LOGIN = re.compile(r"(?<=://)(?<!abfs://)(?<!abfss://)([^\s/?#\"']*)@")  # Azure puts a container's name there
_PARAMETER = re.compile(r"[?&]([\w.%-]{1,64})=([^\s&#\"'\\]*)")
URL = re.compile(r"(?:://|(?<=url: )/)[^\s\"']+")  # `requests` leaves the host out of some errors
_LITERAL = re.compile(  # `name = "…"`, `name: str = "…"`, `"name": "…"`, `["name"] = "…"`, `get("NAME", "…")`
    r"(?<![\w-])(?:([A-Za-z_][\w-]{0,63})[\"'\]]{0,2} ?(?:: str[\w |]{0,8}=|[=:])|(?<=\([\"'])([A-Z_]{1,64})[\"'],)"
    r"\s{0,64}[bfr]?([\"'])([^\"'\n]{8,4096})\3"
)
_SETTING = re.compile(  # `--name value`, `name=value`, `name: value`
    r"(?<![\w-])(?:--([A-Za-z][\w-]{0,63})[ =]|([A-Za-z][\w-]{0,63})(?:=|: ))(?=([^\s;,&\"']{8,4096}))"
)
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_KEY_PARAMETERS = ("code", "appid", "app_id")
_WORD = re.compile(
    r"([A-Za-z][a-z]{0,19}([A-Z][a-z]{2,15})*|[A-Z]{1,15})(\d{1,2}[A-Za-z]?)?|\d{0,3}[a-zB]?|(19|20)\d\d"
)
_PATH = re.compile(  # a key in base64 may begin with a slash too
    r"(~|\.\.?)?/(?!(?=([^A-Z]*[A-Z]){6})[A-Za-z0-9+/=]{39,}$).*|.*\.(jsonl?|ya?ml|txt|pem|key|py|csv|parquet)"
)


def leaves(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from leaves(item, (*path, name))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item, path)
    else:
        yield path, value


def secrets_of_option(path: tuple[Any, ...], value: Any) -> Iterator[tuple[str, bool]]:
    """Yields the secrets in an option's value, each with whether it is a guess."""
    if is_secret_option(path, value):
        yield str(value), not _is_named_secret(path, value) or _is_label(path[-1], str(value))
    if isinstance(value, str):
        yield from values_of(value, within_option(path, value))


def secrets_of_variable(name: str, value: str) -> Iterator[tuple[str, bool]]:
    if _holds_secret(name, value):
        yield value, False
    yield from values_of(value, in_settings(value))


def values_of(text: str, found: Iterable[Found]) -> Iterator[tuple[str, bool]]:
    return ((text[slice(*span)], is_guess) for span, is_guess in found)


def is_secret_option(path: tuple[Any, ...], value: Any) -> bool:
    """Tells whether an option's whole value is a secret.
    Below `kwargs`, where users pass what they like to their own code, a random value needs no telling name."""
    if not path or not isinstance(value, str | int) or isinstance(value, bool):  # `hf_token: true` says where to look
        return False
    is_free = _is_free(path) and isinstance(value, str) and not _ORDINARY_NAME.search(snake(path[-1]))
    return _is_named_secret(path, value) or (is_free and is_random(str(value)))


def within_option(path: tuple[Any, ...], text: str) -> Iterator[Found]:
    return in_settings(text) if _is_free(path) else in_option(text)


def _is_free(path: tuple[Any, ...]) -> bool:
    return any(str(key).endswith("kwargs") for key in path[:-1])


def _is_named_secret(path: tuple[Any, ...], value: str | int) -> bool:
    name, text = snake(path[-1]), str(value)
    if name.endswith("_env") and is_likely(name.removesuffix("_env")):  # the key, in its variable's place
        return not re.fullmatch(r"[A-Z0-9_]*|[a-z0-9_]{,24}", text)
    if isinstance(value, int):
        return bool(SECRET_NAME.search(name)) and len(text) >= 4
    # An entry of `credentials` is one too; but the first name below `kwargs` is a reward's.
    inner = path[3:-1] if path[:2] == ("reward", "kwargs") else path[:-1]
    is_entry = not _PUBLIC_PART.search(name) and any(
        SECRET_NAME.search(snake(key)) and _holds_secret(key, text) for key in inner
    )
    return is_entry or _holds_secret(name, text)


def _holds_secret(name: object, value: str) -> bool:
    name, value = snake(name), value.strip()
    if _NO_KEY.fullmatch(value) or _PATH.fullmatch(value):
        return False
    if SECRET_NAME.search(name):
        return True
    if "webhook" in name and value.startswith("https://"):
        return True
    if is_likely(name):
        return is_keylike(value, "_./+-" if name.endswith(("key", "keys")) else "_./")
    is_qualified = _QUALIFIED_NAME.search(name) and not _ORDINARY_NAME.search(name)
    return bool(is_qualified) and (is_random(value) or (is_keylike(value) and bool(re.fullmatch(r"[\w-]{16,}", value))))


def is_likely(name: str) -> bool:
    return bool(SECRET_NAME.search(name) or (_LIKELY_NAME.search(name) and not _ORDINARY_NAME.search(name)))


def is_keylike(value: str, joints: str = "_./-") -> bool:
    """Tells whether a value could be a key: it is no path, special token,
    phrase, or name made of words with `joints` between them."""
    if not re.fullmatch(r"[\w+/=.~:%!@#$^&*,-]{8,}", value, re.ASCII) or _PATH.fullmatch(value):
        return False
    return not all(map(_WORD.fullmatch, re.split(f"[:,@#={joints}]", value)))


def is_random(value: str) -> bool:
    """Tells whether a value is a UUID, or one word with a long stretch in which letters and digits alternate."""
    if _UUID.fullmatch(value):
        return True
    if len(value) < 20 or "://" in value or not is_keylike(value):
        return False
    return any(len(re.findall(r"[A-Za-z]\d|\d[A-Za-z]", run)) >= 2 for run in re.findall(r"[A-Za-z0-9]{14,}", value))


def _is_label(name: object, value: str) -> bool:
    """Tells whether a value may just name a record: `key="PROJ-1234"`, `Key="2024/INV-0012.pdf"`, `?code=SAVE20NOW`."""
    name = snake(name)
    if SECRET_NAME.search(name) or not re.search(r"(^|_)(keys?|code|signature)$", name) or is_random(value):
        return False
    return bool(re.search(r"/.*\.\w+$", value)) or (len(value) < 16 and (value.isupper() or not value.isalnum()))


def _is_login(encoded: str) -> bool:
    """Tells whether a word after "Basic" is a user and a password as HTTP writes them, and not part of a sentence."""
    if not re.fullmatch(r"([A-Za-z0-9+/]{4})+([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?", encoded):
        return False
    return bool(re.fullmatch(rb"[ -9;-~]*:[ -~]*", base64.b64decode(encoded)))


def snake(name: object) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", str(name)).lower()


def _parameters(text: str) -> Iterator[tuple[str, str, Span]]:
    """Yields the name, value and span of each parameter of each URL."""
    for url in URL.finditer(text):
        for match in _PARAMETER.finditer(text, *url.span()):
            yield snake(match[1]), match[2], match.span(2)


def _is_secret_parameter(name: str, value: str) -> bool:
    if not value or value.startswith(("{", "$")):  # a template's
        return False
    if _holds_secret(name, value) or (re.search(r"(^|_)(token|sig|signature)$", name) and is_likely(name)):
        return True
    is_named = name in _KEY_PARAMETERS
    return is_keylike(value) if is_named else is_random(value) and not _ORDINARY_NAME.search(name)


def _passwords(text: str) -> Iterator[Span]:
    """Yields the spans of passwords in URLs' logins.
    A login that has no password is a token, unless it is a plain user name."""
    for login in LOGIN.finditer(text):
        user, _, password = login[1].partition(":")
        if user and (is_random(user) or (not password and is_keylike(user, "_."))):
            yield login.start(1), login.start(1) + len(user)
        if password and not password.startswith(("{", "$")):
            yield login.end(1) - len(password), login.end(1)


def in_option(text: str) -> Iterator[Found]:
    yield from (Found(match.span()) for match in _VENDORS_KEY.finditer(text))
    yield from (Found(match.span(1)) for match in _PRIVATE_KEY.finditer(text))
    yield from map(Found, _passwords(text))
    for name, value, span in _parameters(text):
        if _is_secret_parameter(name, value):
            is_id = _UUID.fullmatch(value) and not (is_likely(name) or name in _KEY_PARAMETERS)
            yield Found(span, bool(is_id) or _is_label(name, value))
    for match in _BEARER.finditer(text):
        is_key = _is_login if match[0].startswith("Basic") else is_keylike
        if is_key(match[group := match.lastindex or 0]):
            yield Found(match.span(group))


def in_message(text: str) -> Iterator[Found]:
    yield from in_option(text)
    for match in _LITERAL.finditer(text):
        value = re.sub(r"^(Bearer|Basic|Token) ", "", match[4])
        is_variable = re.fullmatch(r"[A-Z]+(_[A-Z]+)+", value)
        if not (is_variable or re.search(r"[{ ]", value)) and _holds_secret(name := match[1] or match[2], value):
            yield Found((match.end(4) - len(value), match.end(4)), _is_label(name, value))


def in_settings(text: str) -> Iterator[Found]:
    """Finds the secrets in a connection string, a header, a command line or JSON."""
    yield from in_message(text)
    for match in _SETTING.finditer(text):
        name, value = match[1] or match[2], match[3]
        is_given = (match[2] and "=" in match[0]) or is_keylike(value)  # not "The secret: patience"
        if is_given and not value.startswith(("{", "$")) and _holds_secret(name, value):
            yield Found(match.span(3), _is_label(name, value))


def in_data(text: str) -> Iterator[Span]:
    """Finds the secrets in data, sparing what looks like an example in a manual,
    or a token that the task hands to the model."""
    yield from (match.span() for match in _VENDORS_KEY.finditer(text) if len(set(match[0])) > 10)
    yield from ((start, end) for start, end in _passwords(text) if is_random(text[start:end]))
    for name, value, span in _parameters(text):
        if re.fullmatch(r"(api_?|access_|subscription_)?key|appid|client_secret", name) and is_random(value):
            yield span
