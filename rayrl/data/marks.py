"""The rest of a row: marks that say "do not train", and parts that no model will see."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from rayrl.images import images_in

from .messages import plain_name

# A turn or row is not trained on if one of these is false or 0, or if `masked` is true.
_TRAIN_KEYS = ("weight", "train", "training", "trainable", "loss", "loss_mask", "step_loss_mask")
_MEDIA = re.compile(r"(decoded_)?(image|img|picture|photo|video|audio)s?(_?(path|url|file|bytes|\d+)s?)?")
_ONLY_TEXT = "it reads no sound or video, and no images but those of data.image_column, if it has a vision tower"
_CONTEXT = (
    *("prompt", "question", "instruction", "input", "context", "contexts", "passage", "passages", "paragraph"),
    *("document", "documents", "background", "history", "choices", "options", "system_message", "functions"),
)
_REASONING = (
    *("reasoning", "reasoning_content", "thinking", "thought", "rationale"),
    *("cot", "complex_cot", "chain_of_thought", "deepseek_reasoning"),
)
_TOKEN_MASKS = ("labels", "loss_mask", "completion_mask", "assistant_masks")
_WATCHED = frozenset((*_CONTEXT, *_REASONING, *_TOKEN_MASKS, "label", "weight"))

# What JSON makes of a LaTeX command with a single backslash. A tab or line end alone proves nothing.
_EATEN_BACKSLASH = re.compile(
    r"\x08[a-z]{2,}|\x0c(?:rac|box|orall)"
    r"|\t(?:imes|heta|ext(?:bf|it|rm)?(?=\{)|frac|riangle|ilde)(?![a-z])|\r(?:ight(?:arrow|[)\]}|.\\])|angle\b|floor|ceil)"
    r"|\nabla(?![a-z])"
)
_ESCAPES = str.maketrans({"\x08": r"\b", "\x0c": r"\f", "\t": r"\t", "\r": r"\r", "\n": r"\n"})


def is_watched(name: str) -> bool:
    return name in _WATCHED or bool(_MEDIA.fullmatch(name))


def is_trained(marks: Mapping[str, Any]) -> bool:
    return not (any(_is_off(marks.get(key)) for key in _TRAIN_KEYS) or marks.get("masked") is True)


def marked_bad(columns: Mapping[str, Any]) -> str | None:
    """Why an SFT row is not to be trained on. `columns` are those with no other role, by plain name."""
    if str(columns.get("label")).strip().lower() == "false":
        return "its `label` is false, which marks a bad response"
    return "its `weight` is 0" if _is_off(columns.get("weight")) else None


def garbled(texts: Sequence[str]) -> str | None:
    for text in texts:
        if match := _EATEN_BACKSLASH.search(text):
            command = re.match(r"\\[a-z]+", match[0].translate(_ESCAPES))
            assert command
            return f"the backslash of {command[0]} was read as an escape; in JSON and Python, write \\{command[0]}"
    return None


def unseen(columns: Mapping[str, Any], texts: Sequence[str], turns: Sequence[dict], trains: bool) -> Iterator[str]:
    """News of those `columns` that look as if they were meant for the model, and are not in `texts`."""
    for column, value in columns.items():
        name = plain_name(column)
        if value is None or (isinstance(value, str | Collection) and not len(value)) or _is_within(value, texts):
            continue
        if _MEDIA.fullmatch(name):
            yield f"the model will not see the column {column!r}: {_ONLY_TEXT}"
        elif name in _CONTEXT:
            yield f"the model will not see the column {column!r}. To show it, put {{{column}}} in data.prompt_template"
        elif trains and name in _REASONING:
            yield f"the column {column!r} is not trained on. To train on reasoning, put it in the response"
        elif trains and name in _TOKEN_MASKS:
            yield f"the column {column!r} is not used: rayrl decides from the turns which tokens to train on"
        elif trains and name == "label" and str(value) in ("0", "0.0"):
            yield "rows whose `label` is 0 are trained on. If that marks a bad response, make it false"
    weights = [columns.get("weight"), *(turn.get("weight") for turn in turns)] if trains else []
    if any(isinstance(weight, int | float) and weight not in (0, 1) and weight == weight for weight in weights):
        yield "a `weight` other than 0 counts as 1"
    if any(_MEDIA.fullmatch(key) and value for turn in turns if not images_in([turn]) for key, value in turn.items()):
        yield f"the model will not see the images or sound in a message: {_ONLY_TEXT}"


def _is_off(value: Any) -> bool:
    return str(value).strip().lower() in ("0", "0.0", "false")


def _is_within(value: Any, texts: Sequence[str]) -> bool:
    if isinstance(value, Mapping):
        value = value.get("content", value.get("value", value))
    if isinstance(value, list | tuple):
        return all(_is_within(item, texts) for item in (*value[:20], *value[-1:]))
    return isinstance(value, str) and any(value.strip() in text for text in texts)
