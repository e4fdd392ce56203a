"""Which model a report is about."""

from pydantic import BaseModel

from trtforge.core.errors import listed

SHOWN_FILES = 4


class ModelSource(BaseModel):
    """A model's source, and the checksums that identify it."""

    name: str
    """As `source` gives it in `params.yaml`."""
    revision: str | None = None
    """The commit of a model from the hub."""
    files: dict[str, str] = {}
    """The SHA-256 of each local file that the model was made from, by its path."""

    def __str__(self) -> str:
        if [*self.files] == [self.name]:
            return f"{self.name} (SHA-256 {self.files[self.name]})"
        details = [f"commit {self.revision}"] if self.revision else []
        files = [f"{path} has SHA-256 {checksum}" for path, checksum in self.files.items()]
        details += files[:SHOWN_FILES]
        if more := len(files[SHOWN_FILES:]):
            details.append(f"results.json lists {more} more files")
        return f"{self.name} ({'; '.join(details)})" if details else self.name

    def change_from(self, before: "ModelSource") -> str | None:
        """What differs, as the end of a sentence. None if it is the same model."""
        if (self.name, self.revision) != (before.name, before.revision):
            return f"it was {before}, and is now {self}"
        paths = sorted({*self.files, *before.files})
        changed = [path for path in paths if self.files.get(path) != before.files.get(path)]
        return f"the content of {listed(changed)} differs" if changed else None
