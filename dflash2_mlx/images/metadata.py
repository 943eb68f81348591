"""What a file says besides its pixels. Only the orientation counts, and the rest may be damaged.

Pillow refuses a file over a large profile or a tag of an odd type, and loses the tags that follow
a damaged one. So it gets the file without them.
"""

import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

ORIENTATION = 0x0112  # EXIF's tag

_PNG, _JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"
_PNG_PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_PNG_TEXTS = (b"tEXt", b"zTXt", b"iTXt")
_XMP_KEY, _EXIF_KEYS = b"XML:com.adobe.xmp", (b"Raw profile type exif", b"Raw profile type APP1")
_LONGEST_TEXT = 16 * 2**20  # of a compressed text, no more is unpacked
# A segment of a JPEG's header: any padding, its marker and its length. The scan's marker is 0xDA.
_SEGMENT = re.compile(rb"\xff+([\xc0-\xcf\xdb-\xfe])(..)", re.DOTALL)
_APP1, _JPEG_METADATA = 0xE1, {*range(0xE1, 0xEE), 0xEF}  # APP0 and APP14 give the colour space
_EXIF_OPENING = b"Exif\0\0"
_INTEGERS = {1: "B", 3: "H", 4: "I", 8: "h", 9: "i"}  # by TIFF's number for the type
_XMP_ORIENTATION = re.compile(rb"""tiff:Orientation\s*(?:=\s*["']|>)\s*([1-8])""")


class Parted(NamedTuple):
    file: bytes  # without its metadata, if it is a PNG or a JPEG
    exif: bytes = b""
    xmp: bytes = b""


def parted(data: bytes) -> Parted:
    if data.startswith(_PNG):
        return _parted_png(data)
    return _parted_jpeg(data) if data.startswith(_JPEG) else Parted(data)


def orientation(exif: bytes, xmp: bytes) -> int | None:
    """EXIF's number for how the stored pixels lie."""
    with suppress(struct.error):
        tiff = exif.removeprefix(_EXIF_OPENING)
        order = "<" if tiff.startswith(b"II") else ">"
        (start,) = struct.unpack_from(f"{order}I", tiff, 4)
        (count,) = struct.unpack_from(f"{order}H", tiff, start)
        for entry in range(start + 2, start + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(f"{order}HH", tiff, entry)
            if tag == ORIENTATION and kind in _INTEGERS:
                return struct.unpack_from(order + _INTEGERS[kind], tiff, entry + 8)[0]
    return int(found[1]) if (found := _XMP_ORIENTATION.search(xmp)) else None


def _parted_png(data: bytes) -> Parted:
    kept: list[bytes | memoryview] = [_PNG]
    exif, texts = b"", {}
    for kind, chunk in _chunks(data):
        if kind in _PNG_PIXELS:
            kept.append(chunk)
        elif kind == b"eXIf":
            exif = bytes(chunk[8:-4])
        elif kind in _PNG_TEXTS:
            key, _, rest = bytes(chunk[8:-4]).partition(b"\0")
            texts[key] = kind, rest
    for key in _EXIF_KEYS:
        if not exif and key in texts:
            with suppress(ValueError):  # ImageMagick writes a name, a length, and then hex
                exif = bytes.fromhex(b"".join(_text(*texts[key]).split()[2:]).decode())
    return Parted(b"".join(kept), exif, _text(*texts[_XMP_KEY]) if _XMP_KEY in texts else b"")


def _chunks(png: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Each chunk's type, and all its bytes: length, type, content and checksum."""
    start, kind = len(_PNG), b""
    while start + 8 <= len(png) and kind != b"IEND":
        length, kind = struct.unpack_from(">I4s", png, start)
        yield kind, memoryview(png)[start : start + length + 12]
        start += length + 12


def _text(kind: bytes, rest: bytes) -> bytes:
    """A text chunk's text, from what follows its key."""
    if kind == b"tEXt" or (kind == b"iTXt" and rest.startswith(b"\0")):
        return rest.lstrip(b"\0")
    packed = rest[1:] if kind == b"zTXt" else rest[2:].split(b"\0", 2)[-1]
    try:
        return zlib.decompressobj().decompress(packed, _LONGEST_TEXT)
    except zlib.error:
        return b""


def _parted_jpeg(data: bytes) -> Parted:
    kept, exif, xmp, start = [_JPEG], b"", [], len(_JPEG)
    while segment := _SEGMENT.match(data, start):
        marker, stop = ord(segment[1]), segment.start(2) + int.from_bytes(segment[2])
        content = data[segment.end() : stop]
        if marker not in _JPEG_METADATA:
            kept.append(data[start:stop])
        elif marker == _APP1 and content.startswith(_EXIF_OPENING):
            exif = exif or content
        elif marker == _APP1:
            xmp.append(content)
        start = stop
    return Parted(b"".join([*kept, memoryview(data)[start:]]), exif, b"".join(xmp))
