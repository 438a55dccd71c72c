"""The logger that all of rayrl speaks to its user through."""

import logging
from collections.abc import Hashable

logger = logging.getLogger("rayrl")


class WarnOnce:
    """Of all the messages on one topic, only the first is shown."""

    def __init__(self) -> None:
        self._topics: set[Hashable] = set()

    def __call__(self, topic: Hashable, message: str, level: int = logging.WARNING) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            logger.log(level, message)
