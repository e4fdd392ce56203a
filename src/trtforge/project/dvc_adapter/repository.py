"""DVC's own files in a project, and the project's other revisions."""

from pathlib import Path

FOLDER = Path(".dvc")
LOCK = Path("dvc.lock")


def link_to_cache(project: Path) -> None:
    """Configure a new project to link its artifacts to the cache, so that none is stored twice."""
    (project / FOLDER / "config").write_text('[cache]\n    type = "reflink,hardlink,copy"\n')


def read_at(revision: str, path: str) -> bytes:
    """Return a file as it is in a git revision or a DVC experiment."""
    import dvc.api

    return dvc.api.read(path, rev=revision, mode="rb")
