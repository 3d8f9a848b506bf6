"""The part of encoding that needs no fitting: checks raw rows, and makes their numbers and keys."""

from recjax.data.parser.rows import Parser

__all__ = ["Parser"]
