"""Which items are plain JPEG files, that the GPU and Pillow read alike. Pillow gets the others."""

import io
import os
import stat
import struct
from typing import Any

from PIL import ExifTags, Image

from trtforge.runtime.gpu.nvjpeg import Jpeg
from trtforge.tasks.modalities.decoded_size import expands_too_far
from trtforge.tasks.modalities.image_files import SEGMENTED_PIXEL_BYTES, memory_for

USUAL_BYTES, MOST_BYTES = 2**19, 2**26
MOST_PIXELS = 2**26
LEAST_SIDE = 32
START, END = b"\xff\xd8\xff", b"\xff\xd9"
BASELINE, HUFFMAN, SCAN, QUANTISATION, METADATA, ADOBE = 0xC0, 0xC4, 0xDA, 0xDB, 0xE1, 0xEE
# Each component's sampling: grey, and colour at 4:4:4, 4:2:2 and 4:2:0.
SAMPLINGS = (b"\x11", b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11")
# EXIF's tag with its type, in either byte order, and XMP's name.
ORIENTATIONS = (b"\x01\x12\x00", b"\x12\x01", b"tiff:Orientation")


def plain_jpeg(item: Any) -> Jpeg | None:
    """A whole baseline file, in grey or YCbCr, from a path or from bytes."""
    try:
        content = item if isinstance(item, bytes) else _read(item)
        return _parse(content) if content.startswith(START) else None
    except Exception:  # Pillow then says what is wrong with it.
        return None


def _read(item: Any) -> bytes:
    """In few system calls, since each hands the GIL to another thread."""
    if not isinstance(item, str | os.PathLike):
        return b""
    descriptor = os.open(item, os.O_RDONLY | os.O_NONBLOCK)
    try:
        content = os.pread(descriptor, USUAL_BYTES, 0)  # This fails for a pipe, and takes nothing.
        if len(content) < USUAL_BYTES:
            return content
        about = os.fstat(descriptor)
        is_fit = stat.S_ISREG(about.st_mode) and about.st_size <= MOST_BYTES
        return os.read(descriptor, about.st_size) if is_fit else b""
    finally:
        os.close(descriptor)


def _parse(content: bytes) -> Jpeg | None:
    at, frame, may_be_turned = 2, b"", False
    quantisers, codes = set[int](), set[int]()
    while True:
        lead, marker, length = struct.unpack_from(">BBH", content, at)
        body, at = content[at + 4 : at + 2 + length], at + 2 + length
        if lead != 0xFF or marker < BASELINE or marker == 0xFF or length < 2:
            return None
        if marker == SCAN:
            break
        if marker == BASELINE and not frame:
            frame = body
        elif marker == QUANTISATION:
            if len(body) % 65 or max(body[::65]) > 3:
                return None
            quantisers.update(body[::65])
        elif marker == HUFFMAN:
            while body:
                codes.add(body[0])
                body = body[17 + sum(body[1:17]) :]
        elif marker == METADATA:
            may_be_turned |= any(sign in body for sign in ORIENTATIONS)
        elif marker == ADOBE and body[11:12] != b"\x01" and body.startswith(b"Adobe"):
            return None  # Its colours are not YCbCr.
        elif marker < 0xD0:
            return None  # Another kind of frame, such as a progressive one.
    bits, height, width, components = struct.unpack_from(">BHHB", frame)
    if bits != 8 or frame[7::3] not in SAMPLINGS or frame[6::3] == b"RGB" or body[0] != components:
        return None
    # The GPU's decoder does not notice that a table is missing.
    used = {code for each in body[2:-3:2] for code in (each >> 4, 0x10 | each & 0x0F)}
    if not (quantisers.issuperset(frame[8::3]) and codes >= used):
        return None
    if min(width, height) < LEAST_SIDE or width * height > MOST_PIXELS:
        return None
    if expands_too_far(len(content), memory_for((width, height), SEGMENTED_PIXEL_BYTES)):
        return None  # The task decides whether that is too far for it.
    if content.rfind(END, at) < 0:  # It is cut short, which nvJPEG would not mind.
        return None
    return Jpeg(content, width, height, _orientation(content) if may_be_turned else 1)


def _orientation(content: bytes) -> int:
    with Image.open(io.BytesIO(content)) as image:
        found = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(found) if found in range(2, 9) else 1
