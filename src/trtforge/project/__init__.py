"""A project's stages, folders and cache keys. No package below it knows where anything lives."""

from trtforge.project.cell import Cell

__all__ = ["Cell"]
