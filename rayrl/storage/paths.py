"""Paths that may be fsspec URLs, such as s3://bucket/key."""

import re
from pathlib import Path
from typing import cast

from rayrl.errors import UserError


def is_url(path: object) -> bool:
    return bool(re.match(r"[a-zA-Z][\w+.-]+://", str(path)))


def path_of(text: str) -> Path:
    """Returns a Path or, for a URL, an object that is used as a Path is, but is none."""
    if not is_url(text := text.removeprefix("file://")):
        return Path(text).expanduser()
    from upath import UPath

    try:
        path = UPath(text, use_listings_cache=False)  # other processes write there too
        _ = path.fs
    except (ImportError, ValueError) as error:
        raise UserError(f"{text} cannot be opened: {error}") from None
    return cast(Path, path)
