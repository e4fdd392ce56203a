"""The library's source lies above this folder in a checkout, and inside it in an sdist."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SERVING = ("__init__.py", "py.typed", "core", "runtime", "tasks", "serve")


class AddLibrary(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Add the packages that serving needs, and the licence."""
        here = Path(self.root)
        top = here if (here / "src").is_dir() else here.parent
        is_sdist, added = self.target_name == "sdist", build_data["force_include"]
        for file in (top / "src/trtforge").rglob("*"):
            parts = file.relative_to(top / "src/trtforge").parts
            if file.is_file() and parts[0] in SERVING and "__pycache__" not in parts:
                added[str(file)] = str(file.relative_to(top if is_sdist else top / "src"))
        added[str(top / "LICENSE")] = "LICENSE" if is_sdist else "trtforge/LICENSE"
