"""A table of interchangeable parts, such as tasks, whose modules are imported only when needed."""

import pkgutil
from typing import Generic, TypeVar

T = TypeVar("T")


class Registry(dict[str, str], Generic[T]):
    """Maps each name to the `module:attribute` of its implementation."""

    def load(self, name: str) -> T:
        """Import the implementation with this name."""
        return pkgutil.resolve_name(self[name])

    def module(self, name: str) -> str:
        """The name of the module that holds an implementation, for a stage's cache key."""
        return self[name].partition(":")[0]

    def modules(self) -> list[str]:
        """The names of all of their modules."""
        return list(dict.fromkeys(map(self.module, self)))
