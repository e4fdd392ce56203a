"""The limit on how much memory a small image or audio file may take once it is decoded."""

from trtforge.core.errors import TrtforgeError

ALWAYS_ALLOWED = 2**29
"""The bytes of memory that a file of any size may take."""
MOST_EXPANSION = 1000
"""Beyond that, a file may take this many times its own size. Photos and recordings take less."""


def expands_too_far(file_bytes: int, memory_bytes: int) -> bool:
    """Whether a file of this size is a decompression bomb, if it needs this much memory."""
    return memory_bytes > max(ALWAYS_ALLOWED, MOST_EXPANSION * file_bytes)


def check_expansion(what: str, file_bytes: int, memory_bytes: int, way_out: str) -> None:
    """Refuse a decompression bomb. `what` names the file, and says what its header claims."""
    if expands_too_far(file_bytes, memory_bytes):
        raise TrtforgeError(
            f"{what}, so its {file_bytes:,} bytes would take {memory_bytes >> 20:,} MiB of memory. "
            f"The limit is {ALWAYS_ALLOWED >> 20} MiB, or {MOST_EXPANSION:,} times a file's size.",
            way_out,
        )
