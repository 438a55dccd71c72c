"""Finds evaluation prompts that are repeated, or that are also trained on."""

from collections.abc import Iterable, Mapping, Sequence

from rayrl.notices import logger

from .shapes import Example


class Overlap:
    """Prompts are the same if they are but for letter case, white space and the system message. The tasks of an
    environment or agent, which reads the other columns too, are the same only as `whole_rows`."""

    def __init__(self, sets: Mapping[str, Sequence[Example]], whole_rows: bool = False) -> None:
        self._key = (lambda example: hash(repr(example.columns))) if whole_rows else _key
        self._sets = {name: [self._key(example) for example in examples] for name, examples in sets.items()}
        self._unmet = {name: set(keys) for name, keys in self._sets.items()}
        for name, keys in self._sets.items():
            if repeats := len(keys) - len(self._unmet[name]):
                logger.warning(
                    f"In the evaluation set {name}, {repeats:,} of {len(keys):,} rows repeat an earlier prompt. "
                    "Standard errors count each prompt once."
                )

    def report(self, training: Iterable[Example]) -> None:
        """For rows that are all at hand."""
        known = set().union(*self._sets.values())
        trained = known.intersection(map(self._key, training)) if known else set()
        for name, keys in self._sets.items():
            if count := sum(key in trained for key in keys):
                del self._unmet[name]
                logger.warning(
                    f"In the evaluation set {name}, {count:,} of {len(keys):,} prompts are also in the training data. "
                    "That overlap flatters its scores."
                )

    def watch(self, drawn: Example) -> None:
        """For a stream's rows, as they come."""
        key = self._key(drawn) if self._unmet else None
        for name in [name for name, keys in self._unmet.items() if key in keys]:
            del self._unmet[name]
            logger.warning(
                f"{drawn.where} is trained on, and is also in the evaluation set {name}. "
                "Such overlap flatters its scores; other such rows are not announced."
            )


def _key(example: Example) -> int:
    content = example.prompt or next(iter(example.responses), "")
    texts = [content] if isinstance(content, str) else [m["content"] for m in content if m["role"] != "system"]
    return hash((" ".join(" ".join(texts).lower().split()), repr(example.pictures)))
