"""`trtforge init`: a new project, with git and DVC set up."""

import shutil
import subprocess
import sys
from pathlib import Path

import trtforge
from trtforge.errors import TrtforgeError, listed

TEMPLATES = ("dvc.yaml", "params.yaml", "stages")
IGNORED = ("/models/", "/reports/stale/", "/.venv/", "__pycache__/")


def init_project(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise TrtforgeError(f"{folder} is a file.", "Name a folder.")
    if taken := [name for name in (*TEMPLATES, "models", "reports") if (folder / name).exists()]:
        raise TrtforgeError(f"{folder} already has {listed(taken)}.", "Name a new folder.")
    if not shutil.which("git"):
        raise TrtforgeError("git is not installed.", "Install it, and run this again.")
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / ".git").exists():
        _run(folder, "git", "init", "--quiet")
    if not (folder / ".dvc").exists():
        _run(folder, sys.executable, "-m", "dvc", "init", "--quiet")
        (folder / ".dvc/config").write_text('[cache]\n    type = "reflink,hardlink,copy"\n')
    templates = _templates()
    for file in (templates / "dvc.yaml", templates / "params.yaml", *templates.glob("stages/*.py")):
        target = folder / file.relative_to(templates)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, target)
    (folder / "data").mkdir(exist_ok=True)
    with (folder / ".gitignore").open("a") as ignore:
        ignore.write("\n" * bool(ignore.tell()) + "\n".join(IGNORED) + "\n")


def _templates() -> Path:
    """The wheel's copy of the repository's own files or, in a checkout, those files."""
    library = Path(trtforge.__file__).parent
    return library / "templates" if (library / "templates").is_dir() else library.parents[1]


def _run(folder: Path, *command: str) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise TrtforgeError(f"`{' '.join(command)}` failed in {folder}.", done.stderr.strip())
