"""The base of every config section. The string below a field is its help text."""

import difflib
import os
from typing import Any, get_origin

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator, model_validator


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _suggest_for_a_misspelt_key(cls, given: Any) -> Any:
        for key in given.keys() - cls.model_fields.keys() if isinstance(given, dict) else ():
            if close := difflib.get_close_matches(str(key), cls.model_fields, n=1):
                raise ValueError(f"Unknown option `{key}`. Did you mean `{close[0]}`?")
        return given

    @field_validator("*", mode="before")
    @classmethod
    def _accept_short_forms(cls, value: Any, info: ValidationInfo) -> Any:
        """A path object stands for its text; where a list is due, one value stands for a list of one, None for none."""
        if get_origin(cls.model_fields[str(info.field_name)].annotation) is not tuple:
            return _path_as_text(value)
        if value is None:
            return ()
        if isinstance(value, str | os.PathLike | int | float):
            value = [value]
        return [_path_as_text(item) for item in value] if isinstance(value, list | tuple) else value


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value
