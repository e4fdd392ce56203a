"""How the files that only running a function shows get into its stage's key.

A key is written before its stage runs, so it cannot hold their checksums. It holds a generation
instead: a name that is used only while every result that was stored under it is still right.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from trtforge.core.stored import digest
from trtforge.project.checksums import Checksums
from trtforge.project.dvc_adapter.cache import DvcCache
from trtforge.project.reads import RECORD, Reads


class Generations:
    """A chooser of generations, from the records of reads on disk and in DVC's cache."""

    def __init__(self, checksums: Checksums, trusts_untraced: bool) -> None:
        """With `trusts_untraced`, a record may hold though it is not complete."""
        self._checksums, self._trusts_untraced = checksums, trusts_untraced
        self._cache = DvcCache()

    def choose(self, outputs: Sequence[Path]) -> str:
        """Return the generation for the key of these folders. The present one stays while valid."""
        records: dict[str, list[Reads]] = defaultdict(list)
        for content in dict.fromkeys(self._stored(outputs)):
            if record := Reads.parse(content):
                records[record.generation].append(record)
        for generation, group in records.items():
            if all(map(self._holds, group)):
                return generation
        outdated = (record for group in records.values() for record in group)
        today = [asdict(record.now(self._checksums)) for record in outdated]
        return digest(today) if records else ""

    def _holds(self, record: Reads) -> bool:
        is_trusted = record.is_complete or self._trusts_untraced
        return is_trusted and record.now(self._checksums) == record

    def _stored(self, outputs: Sequence[Path]) -> Iterator[bytes]:
        for folder in outputs:
            if (folder / RECORD).is_file():
                yield (folder / RECORD).read_bytes()
        yield from self._cache.versions(outputs, RECORD)
