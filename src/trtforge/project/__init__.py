"""A project's folders and cache keys. No other package knows where anything lives."""

from trtforge.project.layout import Cell

__all__ = ["Cell"]
