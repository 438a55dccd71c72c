"""Imports users' functions by name, sends them to actors, and records their source. Every worker imports this."""

from .importing import extend_path, import_paths, load
from .pickling import pack, portable
from .source_code import Code, code_of

__all__ = ["Code", "code_of", "extend_path", "import_paths", "load", "pack", "portable"]
