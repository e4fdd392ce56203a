"""The library's source lies above this folder in a checkout, and inside it in an sdist."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class AddLibrary(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Add its files, and the licence."""
        here = Path(self.root)
        top = here if (here / "src").is_dir() else here.parent
        is_sdist, added = self.target_name == "sdist", build_data["force_include"]
        for file in (top / "src/trtforge").rglob("*"):
            if file.is_file() and "__pycache__" not in file.parts:
                added[str(file)] = str(file.relative_to(top if is_sdist else top / "src"))
        added[str(top / "LICENSE")] = "LICENSE" if is_sdist else "trtforge/LICENSE"
