"""`trtforge init` and `trtforge upgrade`: writing a project's files."""

import os
import shutil
import subprocess
import sys
from itertools import count
from pathlib import Path

import trtforge
from trtforge.core.errors import TrtforgeError, listed
from trtforge.core.stored import write_atomically
from trtforge.project.dvc_adapter import repository
from trtforge.project.generated import generated_files, is_unedited, with_own_additions
from trtforge.project.layout import DVC_YAML, PARAMS, SCRIPTS
from trtforge.project.owner import claim_project

TEMPLATES = ("dvc.yaml", "params.yaml", "stages")
IGNORED = ("/models/", "/reports/report.html", "/reports/stale/", "/.venv/", "__pycache__/")


def init_project(folder: Path) -> None:
    """Make a new project, with git and DVC set up."""
    if folder.exists() and not folder.is_dir():
        raise TrtforgeError(f"{folder} is a file.", "Name a folder.")
    if taken := [name for name in (*TEMPLATES, "models", "reports") if (folder / name).exists()]:
        raise TrtforgeError(f"{folder} already has {listed(taken)}.", "Name a new folder.")
    if not shutil.which("git"):
        raise TrtforgeError("git is not installed.", "Install it, and run this again.")
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / ".git").exists():
        _run(folder, "git", "init", "--quiet")
    if not (folder / repository.FOLDER).exists():
        _run(folder, sys.executable, "-m", "dvc", "init", "--quiet")
        repository.link_to_cache(folder)
    for path, text in generated_files().items():
        write_atomically(folder / path, text.encode())
    shutil.copyfile(_example_params(), folder / PARAMS)
    (folder / "data").mkdir(exist_ok=True)
    with (folder / ".gitignore").open("a") as ignore:
        ignore.write("\n" * bool(ignore.tell()) + "\n".join(IGNORED) + "\n")


def upgrade_project() -> list[str]:
    """Renew dvc.yaml and the scripts in this folder, and say what was done to each."""
    if not (SCRIPTS / "probe.py").exists():
        raise TrtforgeError(
            "this folder is no trtforge project.",
            "Run this beside its dvc.yaml, or make one with `trtforge init`.",
        )
    claim_project(os.getpid())
    done = []
    for path, text in generated_files().items():
        own = path.read_text("utf-8-sig", "replace") if path.exists() else None
        if path == DVC_YAML and own is not None and not is_unedited(own):
            text = with_own_additions(text)
        if own == text:
            continue
        if own is None or is_unedited(own):
            done.append(f"Wrote {path}.")
        else:
            names = (path.with_name(f"{path.name}.old{number or ''}") for number in count())
            kept = shutil.copyfile(path, next(name for name in names if not name.exists()))
            what = "any changes to trtforge's own stages" if path == DVC_YAML else "your changes"
            done.append(f"Wrote {path}. You had edited it: copy {what} over from {kept}.")
        write_atomically(path, text.encode())
    return done


def _example_params() -> Path:
    """The wheel's copy of the repository's own file or, in a checkout, that file."""
    library = Path(trtforge.__file__).parent
    packaged = library / "project/templates" / PARAMS
    return packaged if packaged.exists() else library.parents[1] / PARAMS


def _run(folder: Path, *command: str) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise TrtforgeError(f"`{' '.join(command)}` failed in {folder}.", done.stderr.strip())
