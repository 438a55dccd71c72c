"""What a saved model says of itself beyond the files of transformers and PEFT."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from rayrl.errors import UserError

from .source import ModelSource, model_file

NOTES_FILE = "rayrl.json"
ADAPTER_FOLDER = "adapter"  # within a model that was merged from a QLoRA adapter


class Notes(BaseModel):
    # The options of these names, with which it was trained.
    system_prompt: str | None = None
    prompt_template: str | None = None
    stop: tuple[str, ...] = ()

    needs_float32: bool = False  # in bfloat16 it is another model than its run evaluated
    four_bit_base: bool = False  # the adapter was trained on one. A whole model then holds it in ADAPTER_FOLDER

    def as_file(self) -> dict[str, bytes]:
        return {NOTES_FILE: self.model_dump_json(indent=2).encode()}


def read_notes(source: ModelSource) -> Notes:
    """Reads an adapter's own notes, else its base's. A model from elsewhere has the defaults."""
    file = model_file(source, NOTES_FILE)
    try:
        return Notes.model_validate_json(Path(file).read_bytes()) if file else Notes()
    except ValidationError as error:
        raise UserError(f"{file} is damaged: {error.errors()[0]['msg']}") from None
