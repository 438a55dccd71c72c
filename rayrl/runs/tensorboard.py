"""Metrics and samples for TensorBoard."""

import textwrap
import time
from pathlib import Path
from typing import Any

from tensorboardX import RecordWriter, summary
from tensorboardX.proto.event_pb2 import Event, SessionLog

from rayrl.records import Metrics

from .jsonl import Row

_MAX_CHARACTERS = 2000  # per text: tensorboardX checksums in pure Python, and samples.jsonl has the whole of it


class EventFile:
    """Writes one new event file, with no delay.

    `SummaryWriter` writes from a thread, so its file's size says nothing at a checkpoint, and it blocks for ever
    once a full disk has killed that thread.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        folder.mkdir(exist_ok=True)
        self._writer = RecordWriter(str(folder / f"events.out.tfevents.{time.time_ns()}"))
        self._write(file_version="brain.Event:2")
        # Tells a TensorBoard that is already running to forget what it has read from this step on.
        self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def write_metrics(self, step: int, metrics: Metrics) -> None:
        # Not `summary.scalar`, which imports torch for each NumPy value and rewrites names such as pass@8.
        values = [{"tag": name, "simple_value": float(value)} for name, value in metrics.items()]
        self._write(step=step, summary={"value": values})
        self._writer.flush()

    def write_sample(self, step: int, sample: Row) -> None:
        parts = [("Prompt", sample["prompt"])]
        parts += [(f"Reward {completion['reward']}", completion["text"]) for completion in sample["completions"]]
        markdown = "\n\n".join(f"**{title}**\n\n{_code_block(text)}" for title, text in parts)
        self._write(step=step, summary=summary.text("samples", markdown.encode(errors="replace").decode()))
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def _write(self, **fields: Any) -> None:
        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())


def _code_block(text: str) -> str:
    """Indents a text as a code block, since TensorBoard renders Markdown.
    Unlike a fenced block, an indented one cannot be closed by the text in it."""
    if len(text) > _MAX_CHARACTERS:
        text = f"{text[: _MAX_CHARACTERS // 2]}\n[...]\n{text[-_MAX_CHARACTERS // 2 :]}"
    return textwrap.indent(text, "    ")
