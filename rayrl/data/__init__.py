"""Turns users' data into records: sources yield rows, shapes read them as examples, the renderer tokenises those, the
screen keeps the ones that can be used, and the loader orders them."""

from .inspection import read_rows
from .loader import DataLoader
from .loading import Data, open_data
from .shapes import Kind

__all__ = ["Data", "DataLoader", "Kind", "open_data", "read_rows"]
